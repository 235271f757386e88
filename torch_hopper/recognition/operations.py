"""Watches what a forward does to tensors.

Two polynomials that agree on random values are the same. So a forward may move data, add and
multiply as it likes, and samples settle whether the result is right. Any other function could hide
where no sample falls, as a clamp does. Of those, it may use only the ones that the block's formula
has. It may not look at values, gradients or the size of the batch at all.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch_internals import tree_leaves
from .verdicts import Unsuitable

BATCH = 2
ACTIVATION_FUNCTIONS = "silu", "sigmoid", "gelu", "tanh", "erf", "relu"
"""However one of our activations is spelled, it takes one of these, once."""
_RESHAPES = {"view", "reshape", "expand", "unflatten", "new_zeros", "new_empty"}
_SPLITS = {"split", "chunk", "tensor_split", "unbind"}
_CASTS = {"to", "type", "type_as", "float", "double"}
_MOVES = {
    *(_RESHAPES | _SPLITS | _CASTS),
    *("getitem", "setitem", "transpose", "permute", "movedim", "swapaxes", "mT", "flatten"),
    *("squeeze", "unsqueeze", "view_as", "reshape_as", "expand_as", "contiguous", "clone"),
    *("cat", "concat", "concatenate", "stack", "repeat_interleave", "empty_like", "zeros_like"),
    "copy",
}
_POLYNOMIALS = {"add", "sub", "mul", "neg", "square", "sum", "mean"}
_ARITHMETIC = {"add", "sub", "mul", "div", "pow"}
_SPELLINGS = {"truediv": "div", "itruediv": "div", "rtruediv": "rdiv", "clip": "clamp"}
_SPELLINGS |= {prefix + name: name for name in _ARITHMETIC for prefix in "ri" if name != "pow"}
_SPELLINGS |= {"rdiv": "rdiv", "rsub": "sub"}
_QUERIES = {"dtype", "device", "ndim", "dim", "is_floating_point"}


class Operation(NamedTuple):
    name: str
    numbers: tuple[float, ...]
    """Its arguments that are plain numbers."""
    is_polynomial: bool


def _refuse_extent(*_: Any) -> NoReturn:
    raise Unsuitable("it depends on the length or the size of the batch")


class Extent:
    """A size that differs from call to call. It is good only for making a shape.

    It is known to be positive, so the forward may compare it with 0, and take 0 from it.
    """

    def __init__(self, value: int, leaks: set[int]) -> None:
        self.value, self.leaks = value, leaks

    def __index__(self) -> int:
        """PyTorch's argument parser asks too. `Operations` forgives that."""
        self.leaks.add(id(self))
        return self.value

    def __mul__(self, other: Any) -> "Extent":
        if not isinstance(other, int | Extent):
            _refuse_extent()
        return Extent(self.value * _plain(other), self.leaks)

    def __eq__(self, other: Any) -> bool:
        """Sizes that differ in the samples may be equal in a real call."""
        return (isinstance(other, Extent) and self.value == other.value) or _refuse_extent()

    def __gt__(self, other: Any) -> bool:
        return (type(other) is int and other == 0 and self.value > 0) or _refuse_extent()

    def __neg__(self) -> "Extent":
        return Extent(-self.value, self.leaks)

    def __lt__(self, other: Any) -> bool:
        return not self > other

    def __sub__(self, other: Any) -> "Extent":
        return self if self > other else _refuse_extent()

    __rmul__ = __mul__
    __bool__ = __int__ = __float__ = __hash__ = __le__ = __ge__ = _refuse_extent
    __add__ = __radd__ = __rsub__ = __pow__ = __mod__ = _refuse_extent
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse_extent


class Operations(TorchFunctionMode):
    """Lists the operations, and stops at the first one that is not allowed, before it runs.

    Args:
        length: of the samples. It divides none of their other sizes.
        dtype: of the samples.
        functions: those that are allowed although they are no polynomials.
    """

    def __init__(self, length: int, dtype: torch.dtype, functions: Collection[str]) -> None:
        super().__init__()
        self.length, self.dtype, self.functions = length, dtype, functions
        self.listed: list[Operation] = []
        self.leaks: set[int] = set()
        self._known: dict[int, Tensor] = {}
        self._is_watching, self._has_gradients = True, torch.is_grad_enabled()

    def admit(self, values: Any) -> Any:
        """The forward may compute with the tensors among these."""
        self._known |= {id(x): x for x in tree_leaves(values) if isinstance(x, Tensor)}
        return values

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = before

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        keywords = kwargs or {}
        if not self._is_watching:
            return function(*args, **keywords)
        name = _name_of(function)
        given = tree_leaves((args, keywords))
        if any(isinstance(x, Tensor) and id(x) not in self._known for x in given):
            raise Unsuitable("it uses positions, a mask or another tensor that it should not need")
        if name in _QUERIES:
            return function(*args, **keywords)
        if name in ("shape", "size"):
            shape = tuple(self._extent(args[0], dim) for dim in range(args[0].dim()))
            dim = keywords.get("dim", *args[1:] or [None])
            return shape if dim is None else shape[dim]
        if name == "getitem" and _takes_last_of_all(*args):
            return args[0]
        if extents := {id(x) for x in given if isinstance(x, Extent)}:
            if name == "tensor_split" and _cuts_at_end(*args, **keywords):
                self.leaks -= extents
                return self.admit(function(*_plain(args), **keywords))
            if name not in _RESHAPES:
                _refuse_extent()
            args, keywords = _plain(args), {key: _plain(x) for key, x in keywords.items()}
            self.leaks -= extents
        if torch.is_grad_enabled() != self._has_gradients:
            raise Unsuitable("it switches gradients on or off")
        if name == "dropout":
            return self.admit(self._dropout(*args, **keywords))
        self._check(name, args, keywords, given)
        result = function(*args, **keywords)
        if name in _CASTS and result.dtype not in (self.dtype, torch.float32, torch.float64):
            raise Unsuitable(f"it rounds to {result.dtype}")
        return self.admit(result)

    def _varies(self, tensor: Tensor, dim: int) -> bool:
        dim, size = dim % tensor.dim(), tensor.shape[dim]
        return size % self.length == 0 or (dim == 0 and size == BATCH and tensor.dim() > 1)

    def _extent(self, tensor: Tensor, dim: int) -> Any:
        size = tensor.shape[dim]
        return Extent(size, self.leaks) if self._varies(tensor, dim) else size

    def _dropout(self, x: Tensor, p: float, training: bool, inplace: bool = False) -> Tensor:
        """It draws nothing: see `dropped`."""
        if p == 0 or not training:
            return x
        if inplace or "dropout" not in self.functions:
            raise Unsuitable("it has dropout")
        self.listed.append(Operation("dropout", (p,), False))
        return dropped(x)

    def _check(self, name: str, args: tuple, keywords: dict, given: list) -> None:
        if name in ("getitem", "setitem"):
            cut = _indexed_dims(args[0], args[1])
        else:
            cut = [keywords.get("dim", *args[1 + (name != "unbind") :][:1] or [0])]
        if name in (*_SPLITS, "getitem", "setitem") and any(self._varies(args[0], d) for d in cut):
            raise Unsuitable("it treats some tokens differently from others")
        if name in _MOVES:
            return
        numbers = tuple(x for x in given if isinstance(x, int | float) and not isinstance(x, bool))
        by_number = len(args) == 2 and isinstance(args[1], int | float) and not keywords
        is_polynomial = name in _POLYNOMIALS or (
            by_number and (name == "div" or (name == "pow" and args[1] in (1, 2, 3)))
        )
        if not is_polynomial and name not in self.functions:
            raise Unsuitable(f"it computes something other than the usual, with {name}")
        self.listed.append(Operation(name, numbers, is_polynomial))


def dropped(x: Tensor) -> Tensor:
    """What a trial takes for dropout."""
    return x * torch.linspace(0, 2, x.shape[-1], dtype=x.dtype)


def _cuts_at_end(tensor: Tensor, places: Any, dim: int = 0) -> bool:
    """Whether the first part is the whole."""
    return _plain(places) == (tensor.shape[dim],)


def _takes_last_of_all(tensor: Tensor, index: Any) -> bool:
    """As `x[:, :, -length:]` does."""
    *others, last = index if isinstance(index, tuple) and index else (index,)
    if not (isinstance(last, slice) and isinstance(last.start, Extent)):
        return False
    is_open = last.stop is last.step is None and all(x == slice(None) for x in others)
    return is_open and last.start.value == -tensor.shape[len(others)]


def _name_of(function: Any) -> str:
    name = function.__name__
    name = (function.__self__.__name__ if name == "__get__" else name).strip("_")
    return _SPELLINGS.get(name, name)


def _plain(value: Any) -> Any:
    if isinstance(value, Extent):
        return value.value
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def _indexed_dims(tensor: Tensor, index: Any) -> list[int]:
    parts = [x for x in (index if isinstance(index, tuple) else (index,)) if x is not None]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (tensor.dim() - len(parts) + 1)
    return [dim for dim, part in enumerate(parts) if part != slice(None)]
