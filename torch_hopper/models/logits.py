"""Logits that are computed only if something other than a cross-entropy asks for them.

The model's own code still scales them, caps them and calls its loss. So whatever it does with its
labels, and whichever other losses it adds, stay as they are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import tree_map_only
from ..functional.loss import linear_cross_entropy
from . import linears
from .linears import FusedLinear

_ops = torch.ops.hopper
_GONE = (
    "torch_hopper: a training call with labels makes no logits, and they can be computed only"
    " before its backward and outside a compiled model. Call the model without labels or in eval"
    ' mode, or use optimize(model, skip=["*lm_head"]).'
)


class Source:
    """What all the forms of one call's logits are made of."""

    def __init__(self, hidden: Tensor | None, weight: Any = None, bias: Any = None) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias

    def forget(self, *_: Any) -> None:
        """Once a backward has begun, the weight may change at any time."""
        self.hidden = self.weight = self.bias = None

    def rows(self, shape: tuple[int, ...]) -> Tensor:
        if self.hidden is None:
            raise RuntimeError(_GONE)
        return self.hidden.reshape(*shape[:-1], self.hidden.shape[-1])


class Deferred:
    """`scale * z`, or with a cap `cap * tanh(scale * z)`, where z is the head's output.

    It is no tensor, because Dynamo traces plain objects best.
    """

    def __init__(
        self,
        source: Source,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.source, self.shape, self.dtype, self.device = source, shape, dtype, device
        self.scale, self.cap = scale, cap
        self.values: Tensor | None = None
        """Once they exist they may be edited in place, so nothing is deferred any more."""

    def replaced(self, **changes: Any) -> "Deferred":
        fields: dict[str, Any] = {"source": self.source, "shape": self.shape, "dtype": self.dtype}
        fields.update(device=self.device, scale=self.scale, cap=self.cap)
        return Deferred(**{**fields, **changes})

    def computed(self) -> Tensor:
        if self.values is None:
            source = self.source
            with torch.enable_grad():  # as in the call that deferred them
                rows, slot = source.rows(self.shape), (source.weight, source.bias, None, None, 1.0)
                slots = *slot, *linears.EMPTY_SLOT * 2
                z = _ops._project.default(rows, None, None, *slots)[0]
                z = z if self.scale == 1 else z * self.scale
                self.values = (z if self.cap is None else z.tanh() * self.cap).to(self.dtype)
        return self.values

    def __mul__(self, factor: Any) -> Any:
        if self.values is not None or not isinstance(factor, int | float) or factor <= 0:
            return self.computed() * factor
        if self.cap is None:
            return self.replaced(scale=self.scale * factor)
        return self.replaced(cap=self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return (
            self * (1 / divisor) if isinstance(divisor, int | float) else self.computed() / divisor
        )

    def tanh(self) -> Any:
        is_first = self.values is None and self.cap is None
        return self.replaced(cap=1.0) if is_first else self.computed().tanh()

    def view(self, *shape: Any) -> Any:
        if (
            self.values is not None
            or len(shape) != 2
            or shape[0] != -1
            or shape[1] != self.shape[-1]
        ):
            return self.computed().view(*shape)
        rows = self.source.rows(self.shape).flatten(0, -2)
        return self.replaced(shape=(rows.shape[0], shape[1]))

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """None for the forms that no kernel computes."""
        is_usual = weight is None and size_average is None and reduce is None
        if not (is_usual and self.values is None and len(self.shape) == 2 and target.dim() == 1):
            return None
        loss = linear_cross_entropy(
            *(self.source.rows(self.shape), self.source.weight, target, self.source.bias),  # type: ignore[arg-type]
            reduction=reduction,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            logit_scale=self.scale * (self.cap or 1.0),
            softcap=self.cap or 0.0,
        )
        return loss.to(self.dtype)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        keywords = kwargs or {}
        if function is torch.tanh and args and not keywords:
            return args[0].tanh()
        if function is torch.nn.functional.cross_entropy and args and isinstance(args[0], cls):
            loss = args[0]._cross_entropy(*args[1:], **keywords)
            if loss is not None:
                return loss
        args, keywords = tree_map_only(cls, cls.computed, (args, keywords))
        return function(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.computed(), name)

    def float(self) -> Any:
        return self.replaced(dtype=torch.float32) if self.values is None else self.values.float()


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda logits, *operands: getattr(logits.computed(), name)(*operands)


# Python looks operators up on the class, past `__getattr__`.
_ARITHMETIC = "add", "radd", "sub", "rsub", "rtruediv", "pow", "neg", "matmul"
for _name in ("getitem", "setitem", "len", *_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Deferred, f"__{_name}__", _operator(f"__{_name}__"))

_PROPERTIES: Any = Tensor.shape, Tensor.dtype, Tensor.device, Tensor.ndim, Tensor.is_cuda
_HISTORY: Any = {Tensor.requires_grad: False, Tensor.grad_fn: None}
_OUTSIDE_THE_GRAPH = {descriptor.__get__: value for descriptor, value in _HISTORY.items()}
"""FSDP and DDP would otherwise make the values, to attach themselves to them."""
_NEEDS_NO_VALUES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.is_floating_point),
    *(descriptor.__get__ for descriptor in _PROPERTIES),
}


def _refuse_gradient(grad: Tensor | None) -> None:
    """Only an autograd function takes a tensor without asking its class."""
    if grad is not None:
        raise RuntimeError(
            "torch_hopper: deferred logits cannot enter an autograd function as they are."
            ' Pass logits.contiguous(), or use optimize(model, skip=["*lm_head"]).'
        )


class LateLogits(Tensor):
    """What a model's caller gets. Wrappers may look at it, or widen it, at no cost."""

    deferred: Deferred

    @staticmethod
    def of(deferred: Deferred) -> Tensor:
        blank = torch.full((), torch.nan, dtype=deferred.dtype, device=deferred.device)
        blank.requires_grad_().register_hook(_refuse_gradient)
        late = blank.expand(deferred.shape).as_subclass(LateLogits)
        late.deferred = deferred
        return late

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in _OUTSIDE_THE_GRAPH:
            return _OUTSIDE_THE_GRAPH[function]
        if function in _NEEDS_NO_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        # accelerate widens a model's outputs, and DDP may copy them inside an autograd function.
        is_copy = function is Tensor.clone and not torch.is_grad_enabled()
        if (is_copy or function is Tensor.float) and args[0].deferred.values is None:
            return cls.of(args[0].deferred.replaced() if is_copy else args[0].deferred.float())
        args, keywords = tree_map_only(cls, lambda x: x.deferred.computed(), (args, kwargs or {}))
        return function(*args, **keywords)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LateLogits(shape={list(self.shape)}, dtype={self.dtype})"


class Head(FusedLinear):
    defers = False
    """Set by the model for the length of a training call."""

    def forward(self, input: Tensor) -> Any:
        weight, dtype = self.weight, linears.gemm_dtype(input)
        is_taken = dtype is not None and weight.dtype in (dtype, torch.float32)
        if not (self.defers and is_taken and linears.is_plain(weight) and torch.is_grad_enabled()):
            return super().forward(input)
        hidden = linears.narrowed(input)
        shape = *hidden.shape[:-1], weight.shape[0]
        return Deferred(Source(hidden, weight, self.bias), shape, hidden.dtype, hidden.device)
