"""Modules that share a structure need not share their arithmetic, so each kind is tried.

A recogniser is a function that takes a `Trial`. It replaces children by cheap maps, runs the
module's own `forward` on samples, and returns a plan or raises `Unsuitable`. No weight is read, so
it works on the meta device.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_internals import CHILDREN, tree_leaves, tree_map_only
from .attributes import Path, Proxies, Reader, original_class, path_of
from .code import CodeWatcher, enter
from .operations import BATCH, Operation, Operations
from .verdicts import Unsuitable

Map = Callable[[Tensor], Tensor]
_RANK = 4
ROW_SIZES = 1.0, 30.0, 0.05, 3e3, 2.0
"""A term of a high degree shows only in large values, and an activation's shape in small ones."""
_OTHER_RANKS: tuple[Map, ...] = (
    lambda x: x[0, 0],
    lambda x: x.flatten(0, 1),
    lambda x: x[:, :, None],
    lambda x: x[:, :, None, None],
)


class Trial:
    """`module` stands for the real one. All that is read from it becomes a condition."""

    def __init__(self, module: nn.Module, assumed: Mapping[str, Any]) -> None:
        self.reader, self.code = Reader(module, assumed), CodeWatcher()
        self._proxies = Proxies(self.reader, self.code)
        self.module = self._proxies.at(())
        self.forward = self.code.meet(self.code.guard.attribute(original_class(module), "forward"))
        self.operations: list[Operation] = []
        """Those of the last run, but for those that only move data."""
        self.calls: list[Path] = []
        """The replaced children that the last run has called, in order."""
        self.length = 5
        self._generator = torch.Generator().manual_seed(0)
        self._leaves: list[Tensor] = []
        self._mode: Any = None

    def children(self, module: Any = None) -> dict[str, Any]:
        found = getattr(self.module if module is None else module, CHILDREN)
        return {name: child for name, child in found.items() if child is not None}

    def peek(self, module: Any, *steps: Any) -> Any:
        """The real value, even if it is a tensor. Only its type and its shape may be relied on."""
        path = path_of(module)
        for step in steps:
            value = self.reader.read(path := (*path, step))
        return value

    def check_arguments(self, allowed: Collection[str] = ()) -> Collection[str]:
        """The names that the forward takes after its input, which must all be `allowed`."""
        _, _, *others = inspect.signature(self.forward).parameters.values()
        names = [other.name for other in others if other.kind is not other.VAR_KEYWORD]
        for name in names:
            if name not in allowed:
                raise Unsuitable(f"its forward also takes {name}")
        return names

    def choose_length(self, widths: Iterable[int]) -> None:
        """A prime that divides none of these, so that a size tells whether it holds the length."""
        sizes, primes = list(widths), (n for n in count(5) if all(n % d for d in range(2, n)))
        self.length = next(n for n in primes if all(size % n for size in sizes if size))

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=self._generator)

    def sample(self, values: Tensor) -> Tensor:
        """`agree` compares the gradients for it."""
        self._leaves.append(values.requires_grad_())
        return values

    def rows(self, *shape: int, sizes: Collection[float] = ROW_SIZES) -> Tensor:
        """A sample of [batch, length, *shape], whose tokens have these magnitudes in turn."""
        tokens = BATCH * self.length
        scales = torch.tensor([*sizes] * tokens, dtype=torch.float64)[:tokens]
        scales = scales.view(BATCH, self.length, *[1] * len(shape))
        return self.sample(self.randn(BATCH, self.length, *shape) * scales)

    def linear_map(self, in_features: int, out_features: int) -> Map:
        left, right = self.randn(_RANK, in_features), self.randn(_RANK, out_features)
        return lambda x: x.double() @ left.T @ right * (in_features * _RANK) ** -0.5

    def norm_map(self, *shape: int) -> Map:
        """It commutes with nothing."""
        weight = 100 * self.randn(*shape)
        return lambda x: x.double() * weight / (1 + x.double().norm(dim=-1, keepdim=True))

    def stand_in(self, function: Callable) -> Callable:
        """For the forward to call. What it does is not watched, and it gives the run's dtype."""

        def call(*args: Any, **keywords: Any) -> Any:
            with self._mode.paused():
                return self._given(function(*args, **keywords))

        return call

    def replace(self, child: Any, function: Callable) -> None:
        path = path_of(child)

        def call(*args: Any, **keywords: Any) -> Any:
            if path in self.calls:
                raise Unsuitable(f"it calls {path[-1]} twice")
            self.calls.append(path)
            return function(*args, **keywords)

        self._proxies.calls[path] = self.stand_in(call)

    def replace_tensor(self, module: Any, *steps: Any, by: Tensor) -> None:
        self._proxies.tensors[(*path_of(module), *steps)] = self.stand_in(lambda: by)

    def _given(self, values: Any) -> Any:
        def converted(x: Tensor) -> Tensor:
            return (
                self._mode.admit(x.to(self._mode.dtype, copy=True)) if x.is_floating_point() else x
            )

        return tree_map_only(Tensor, converted, values)

    def run(self, call: Callable, *args: Any, functions: Collection[str] = ()) -> Any:
        """The result of `call(*args)` in fp64. It must take the same steps in the other dtypes.

        Args:
            call: must run the code that is on trial through `call_forward`, or through `module`.
            args: their floating-point tensors are the only ones that it may compute with.
            functions: the names of those that it may use, although they are no polynomials.
        """
        lists = []
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            result = self._run_in(dtype, call, args, functions)
            lists.append((self._mode.listed, self.calls))
        if lists.count(lists[0]) != len(lists):
            raise Unsuitable("it depends on the dtype, or on whether gradients are wanted")
        self.operations = self._mode.listed
        return result

    def run_on_rows(self, *rows: Tensor, functions: Collection[str]) -> Any:
        """`run` of a forward that may get its rows under any number of dimensions."""
        result, calls = self.run(self.call_forward, *rows, functions=functions), self.calls
        for view in _OTHER_RANKS if isinstance(result, Tensor) else ():
            try:
                other = self._run_in(
                    result.dtype, self.call_forward, (*map(view, rows),), functions
                )
            except (RuntimeError, IndexError, ValueError, AssertionError):
                continue  # the plain model has no result from which ours could differ
            is_alike = self._mode.listed == self.operations and other.shape == view(result).shape
            if not (is_alike and _are_close(other, view(result), 3e-6)):
                raise Unsuitable("it depends on how many dimensions its input has")
        self.calls = calls
        return result

    def _run_in(
        self, dtype: torch.dtype, call: Callable, args: tuple, functions: Collection[str]
    ) -> Any:
        with torch.set_grad_enabled(dtype != torch.float16):
            self._mode, self.calls = Operations(self.length, dtype, functions), []
            given, self._proxies.unwatched = self._given(args), self._mode.paused
            with self.code.watching(), self._mode:
                result = enter(call, *given)
        self._check_run(result, args, given)
        return result

    def call_forward(self, *args: Any, **keywords: Any) -> Any:
        return enter(self.forward, self.module, *args, **keywords)

    def _check_run(self, result: Any, args: tuple, given: tuple) -> None:
        self._proxies.check_unchanged()
        if self._mode.leaks:
            raise Unsuitable("it depends on the length or the size of the batch")
        pairs = zip(tree_leaves(args), tree_leaves(given), strict=True)
        if any(isinstance(x, Tensor) and not torch.equal(x.to(y.dtype), y) for x, y in pairs):
            raise Unsuitable("it has a side effect: it writes to its input")
        if any(isinstance(x, Tensor) and x.dtype != self._mode.dtype for x in tree_leaves(result)):
            raise Unsuitable("its result has another dtype than its input")

    def functions(self) -> list[Operation]:
        """The operations of the last run that are no polynomials."""
        return [operation for operation in self.operations if not operation.is_polynomial]

    def numbers(self, *names: str) -> list[float]:
        """The plain numbers that these operations took in the last run."""
        found = (x for step in self.operations if step.name in names for x in step.numbers)
        return [float(x) for x in dict.fromkeys(found)]

    def agree(self, actual: Any, expected: Tensor) -> bool:
        """In values and in gradients, up to fp32's rounding, through which some blocks go."""
        if not isinstance(actual, Tensor) or actual.shape != expected.shape:
            return False
        if not (_are_close(actual, expected, 3e-6) and actual.requires_grad):
            return False
        incoming = self.randn(*actual.shape)
        gradients = [
            torch.autograd.grad(out, self._leaves, incoming, True, materialize_grads=True)
            for out in (actual, expected)
        ]
        return all(_are_close(x, y, 1e-3) for x, y in zip(*gradients, strict=True))


def _are_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool(((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
