"""Other libraries' norms. Their names do not tell `w` from `1 + w`, nor plain from grouped ones."""

from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional.norm import layer_norm, rms_norm
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.recognise import recognise
from ..recognition.trial import Trial
from ..recognition.verdicts import Unsuitable
from ..runtime.checks import HALVES
from ..specs.norm.kernels import MAX_WIDTH
from .adoption import add_attribute, adopted, change_class
from .modules import LayerNorm, RMSNorm

ROOTS = "rsqrt", "sqrt", "pow", "rms_norm", "layer_norm"
ROW_SIZES = 1.0, 1e-9, 100.0, 1e-6, 1e-3, 3e3, 0.05
"""Rows far below the root of the epsilon show it."""


class NormSettings(NamedTuple):
    is_centred: bool
    eps: float
    weight_offset: float
    has_bias: bool


def check_width(width: int) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise Unsuitable(f"its width is {width}, and the kernels take 1 to {MAX_WIDTH}")


def _recognise(trial: Trial) -> NormSettings:
    module = trial.module
    trial.check_arguments()
    real_weight = trial.peek(module, "weight")
    if not isinstance(real_weight, Tensor) or real_weight.dim() != 1:
        raise Unsuitable("it does not consist of one weight vector and an epsilon")
    (width,) = real_weight.shape
    check_width(width)
    trial.choose_length([width])
    weight, bias = (trial.sample(trial.randn(width)) for _ in range(2))
    trial.replace_tensor(module, "weight", by=weight)
    trial.replace_tensor(module, "bias", by=bias)
    x = trial.rows(width, sizes=ROW_SIZES)
    actual = trial.run_on_rows(x, functions=(*ROOTS, "div", "rdiv"))
    names = [operation.name for operation in trial.functions()]
    if sum(name in ROOTS for name in names) == 1 and len(names) <= 2:
        for eps in (*trial.numbers("add", "rms_norm", "layer_norm"), 0.0):
            for is_centred, has_option in product((False, True), repeat=2):
                if is_centred:
                    expected = F.layer_norm(x, (width,), weight, bias if has_option else None, eps)
                    settings = NormSettings(True, eps, 0.0, has_option)
                else:
                    expected = F.rms_norm(x, (width,), weight + has_option, eps)
                    settings = NormSettings(False, eps, float(has_option), False)
                if trial.agree(actual, expected):
                    return settings
    raise Unsuitable("it computes something other than a norm of the last dimension")


def norm_settings(module: Any, guard: Guard) -> NormSettings | None:
    try:
        return recognise(module, _recognise, guard)
    except Unsuitable:
        return None


def adopt_norm(module: Any) -> None:
    mixin = AdoptedLayerNorm if _configure(module).is_centred else AdoptedRMSNorm
    change_class(module, adopted(module.__class__, mixin))


def _configure(module: Any) -> NormSettings:
    """Adds the attributes of PyTorch's norms, for code that reads them. No call depends on them."""
    settings = recognise(module, _recognise, Guard())
    usual: dict[str, Any] = {"eps": settings.eps, "weight_offset": settings.weight_offset}
    usual |= {"normalized_shape": tuple(module.weight.shape), "elementwise_affine": True}
    for name, value in (usual | {"bias": None} if settings.is_centred else usual).items():
        if name not in vars(module) and not isinstance(getattr(module, name, None), Tensor):
            add_attribute(module, name, value)
    return settings


def _may_narrow(x: Tensor, weight: Tensor) -> bool:
    """T5's norm gives its weight's dtype, on which the next layer relies. No trial mixes dtypes."""
    return weight.dtype in HALVES and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


class AdoptedNorm:
    """Its old class builds it, and that class's `forward` says what it computes."""

    _original: Any

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        self._original.__init__(self, *args, **keywords)
        _configure(self)

    def forward(self: Any, *args: Any, **keywords: Any) -> Tensor:
        settings = bound(self, norm_settings) if len(args) == 1 and not keywords else None
        if settings is None or (
            args[0].dtype is torch.float32 and _may_narrow(args[0], self.weight)
        ):
            return self._original.forward(self, *args, **keywords)
        is_centred, eps, offset, has_bias = settings
        if is_centred:
            return layer_norm(args[0], self.weight, self.bias if has_bias else None, eps=eps)
        return rms_norm(args[0], self.weight, eps=eps, weight_offset=offset)

    def extra_repr(self) -> str:
        return self._original.extra_repr(self)


class AdoptedRMSNorm(AdoptedNorm, RMSNorm):
    pass


class AdoptedLayerNorm(AdoptedNorm, LayerNorm):
    pass
