"""A head whose logits are computed only if something other than a cross-entropy asks for them.

The model's own code still scales them, caps them and calls its loss. So whatever it does with its
labels, and whichever other losses it adds, stay as they are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_internals import (
    are_transforms_active,
    is_in_autograd_function,
    tree_map_only,
)
from ..blocks.linear import gemm_dtype, is_plain, narrowed
from ..functional.loss import linear_cross_entropy, with_pytorchs_edge_cases
from .linears import FusedLinear
from .logit_formula import Formula, unavailable
from .logit_nodes import late_logits, late_logits_and_loss


def _fused_loss(formula: Formula, target: Tensor, options: dict[str, Any]) -> Tensor:
    hidden, weight, bias, scale, cap = formula
    rows = hidden.reshape(-1, hidden.shape[-1])
    loss = linear_cross_entropy(
        rows, weight, target, bias, logit_scale=scale * (cap or 1.0), softcap=cap or 0.0, **options
    )
    return with_pytorchs_edge_cases(loss, target, weight.shape[0], options)


def _plain_loss(options: dict[str, Any], logits: Tensor, target: Tensor) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(
        rows.to(torch.promote_types(rows.dtype, torch.float32)), target, **options
    )


def _is_positive(factor: Any) -> bool:
    return isinstance(factor, int | float) and 0 < factor < math.inf


class Deferred:
    """Stands for the logits inside the model's own code. Dynamo traces it better than a tensor."""

    def __init__(
        self,
        formula: Formula | None,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        origin: "Deferred | None" = None,
    ) -> None:
        self.formula, self.shape, self.dtype, self.device = formula, shape, dtype, device
        self.origin = origin
        """The logits that these are a widened or flattened form of."""
        self.tensor: Tensor | None = None
        """Once it exists it may be edited in place, so nothing is deferred any more."""

    def _nearest_tensor(self) -> Tensor | None:
        if self.tensor is None and self.origin is not None:
            return self.origin._nearest_tensor()
        return self.tensor

    def _pending(self) -> Formula | None:
        """The formula, if a further step can be deferred."""
        return self.formula if self._nearest_tensor() is None and torch.is_grad_enabled() else None

    def computed(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        if self.formula is None:
            raise unavailable("they cannot outlast a compiled model's graph")
        is_recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
        if not is_recorded and is_in_autograd_function():
            raise unavailable("the model's own code has handed them to an autograd function")
        with torch.enable_grad():  # as in the call that deferred them
            if self.origin is None:
                self.tensor = self.formula.values(self.dtype)
            else:
                self.tensor = self.origin.computed().to(self.dtype).view(self.shape)
        return self.tensor

    def for_caller(self) -> Any:
        """What the model returns in place of this."""
        if self.tensor is not None or type(self._nearest_tensor()) is Tensor:
            return self.computed()
        if self.formula is None or torch.compiler.is_compiling():
            # As a graph's output, the head's input would cost a gradient of zeros in every step.
            return Deferred(None, self.shape, self.dtype, self.device)
        return late_logits(self.formula, self.shape, self.dtype)

    def _with(self, formula: Formula, scale: float, cap: float | None) -> "Deferred":
        changed = Formula(formula.hidden, formula.weight, formula.bias, scale, cap)
        return Deferred(changed, self.shape, self.dtype, self.device)

    def __mul__(self, factor: Any) -> Any:
        formula = self._pending()
        if formula is None or not _is_positive(factor):
            return self.computed() * factor
        if formula.cap is None:
            return self._with(formula, formula.scale * factor, None)
        return self._with(formula, formula.scale, formula.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if _is_positive(divisor) else self.computed() / divisor

    def tanh(self) -> Any:
        formula = self._pending()
        if formula is None or formula.cap is not None:
            return self.computed().tanh()
        return self._with(formula, formula.scale, 1.0)

    def view(self, *shape: Any) -> Any:
        formula = self._pending()
        if formula is None or len(shape) != 2 or shape[0] != -1 or shape[1] != self.shape[-1]:
            return self.computed().view(*shape)
        rows = math.prod(self.shape[:-1]), shape[1]
        origin = self if self.origin is None else self.origin
        return Deferred(formula, rows, self.dtype, self.device, origin)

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
        formula, is_usual = self._pending(), weight is size_average is reduce is None
        has_classes = len(self.shape) == 2 and target.dim() == 1 and target.dtype == torch.int64
        if formula is None or not (is_usual and has_classes):
            return None
        options = {"reduction": reduction, "label_smoothing": label_smoothing}
        options["ignore_index"] = ignore_index
        loss = _fused_loss(formula, target, options)
        if not torch.compiler.is_compiling():
            origin = self if self.origin is None else self.origin
            origin.tensor, loss = late_logits_and_loss(
                formula, origin.shape, origin.dtype, loss, target, partial(_plain_loss, options)
            )
        is_widened = self.dtype.itemsize < 4 and torch.is_autocast_enabled(self.device.type)
        dtype = torch.float32 if is_widened else self.dtype
        return loss if loss.dtype == dtype else loss.to(dtype)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        keywords = kwargs or {}
        if function is torch.tanh and args and not keywords:
            return args[0].tanh()
        if function is F.cross_entropy and args and isinstance(args[0], cls):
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
        """accelerate also calls it on what a compiled model returns."""
        if self.formula is not None and self._pending() is None:
            return self.computed().float()
        return Deferred(self.formula, self.shape, torch.float32, self.device, self)


def _operator(name: str) -> Callable[..., Tensor]:
    return lambda logits, *args, **options: getattr(logits.computed(), name)(*args, **options)


# Python looks operators up on the class, past `__getattr__`.
_ARITHMETIC = "add", "radd", "sub", "rsub", "rtruediv", "pow", "neg", "abs", "matmul"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_PROTOCOLS = "getitem", "setitem", "len", "array", "dlpack", "dlpack_device"
for _name in (*_ARITHMETIC, *_COMPARISONS, *_PROTOCOLS):
    setattr(Deferred, f"__{_name}__", _operator(f"__{_name}__"))


class Head(FusedLinear):
    defers = False
    """Set by the model for the length of a training call."""
    tied: tuple[Tensor, Tensor] | None = None
    """For as long: the embedding's table, and its alias from `embeddings.py`."""

    def forward(self, input: Tensor) -> Any:
        # A transform of `torch.func` wraps tensors for one call, so it leaves nothing for later.
        can_wait = self.defers and not (
            are_transforms_active() or input.is_meta or self.is_patched()
        )
        if not (can_wait and torch.is_grad_enabled()):
            return super().forward(input)
        weight, dtype = self.weight, gemm_dtype(input)
        if not (dtype and weight.dtype in (dtype, torch.float32) and is_plain(weight)):
            return super().forward(input)
        if self.tied is not None and self.tied[0] is weight:
            weight = self.tied[1]
        hidden = narrowed(input)
        shape = *hidden.shape[:-1], weight.shape[0]
        return Deferred(Formula(hidden, weight, self.bias), shape, hidden.dtype, hidden.device)
