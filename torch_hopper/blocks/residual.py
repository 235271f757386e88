"""The ways in which a branch leaves the residual stream and joins it, in one pass each.

Where no kernel takes the arguments, plain ops compute the same.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..ops.norm.modulated import takes_width
from ..runtime.checks import HALVES, broadcasts
from . import linear
from .linear import AnyLinear, Linear
from .mlp import Mlp, feed_forward
from .norm import AnyNorm, Norm, fork, normalise

_ops = torch.ops.hopper
_FEWEST_ROWS = 8
"""Of a sample. A CTA stays within one, so fewer would leave it idle."""


def _vectors(factor: Tensor, x: Tensor) -> Tensor | None:
    """What broadcasts against `x` as [samples or 1, width], unless it varies in other ways."""
    if not (x.dim() > 1 and broadcasts(factor.shape, x.shape)):
        return None
    samples, *middle, width = (*[1] * (x.dim() - factor.dim()), *factor.shape)
    is_long = samples == 1 or x.numel() >= _FEWEST_ROWS * samples * x.shape[-1]
    if not (is_long and all(size == 1 for size in middle) and factor.is_floating_point()):
        return None
    return factor.reshape(samples, width).expand(samples, x.shape[-1])


class _ModulatedFork(torch.autograd.Function):
    """As `norm._Fork`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, options: dict[str, Any]) -> Any:
        ctx.save_for_backward(x, weight)
        bias_dtype = None if bias is None else bias.dtype
        ctx.rest = bias_dtype, options["centred"], options["eps"], options["weight_offset"]
        return _ops._modulated_norm.default(x, weight, bias, **options), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_stream: Tensor) -> Any:
        tensors = grad_out, grad_stream, *ctx.saved_tensors
        return *_ops._modulated_norm_backward.default(*tensors, *ctx.rest), None


def _modulation(
    norm: AnyNorm, x: Tensor, scale: Tensor | None, shift: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None, dict[str, Any]] | None:
    """The weight, the bias and the options of `_modulated_norm`, if that op can do it."""
    if not (isinstance(norm, Norm) and takes_width(x.shape[-1])):
        return None
    weight: Any = x.new_zeros(1, x.shape[-1]) if scale is None else _vectors(scale, x)
    bias: Any = None if shift is None else _vectors(shift, x)
    if weight is None or (bias is None and shift is not None):
        return None
    offset = 1.0
    if norm.weight is not None or norm.bias is not None:  # the norm's own go into the samples'
        wide = torch.promote_types(weight.dtype, torch.float32)
        weight, offset = weight.to(wide) + 1, 0.0
        if norm.bias is not None:
            bias = weight * norm.bias if bias is None else bias.addcmul(weight, norm.bias)
        if norm.weight is not None:
            weight = weight * (norm.weight.to(wide) + norm.weight_offset)
    if bias is not None and bias.shape != weight.shape:
        weight, bias = torch.broadcast_tensors(weight, bias)
    options = {"centred": norm.is_centred, "eps": norm.eps, "weight_offset": offset}
    return weight, bias, {**options, "out_dtype": dtype}


def _modulate_plainly(
    norm: AnyNorm, x: Tensor, scale: Tensor | None, shift: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """As exactly as the widest of the arguments is."""
    wide = x.dtype
    for factor in (scale, shift):
        wide = wide if factor is None else torch.promote_types(wide, factor.dtype)
    out = normalise(norm, x, wide)
    out = out if scale is None else out * (1 + scale)
    return (out if shift is None else out + shift).to(dtype or x.dtype)


def modulate(
    norm: AnyNorm,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`norm(x) * (1 + scale) + shift`, in `dtype` or else in that of `x`."""
    if (found := _modulation(norm, x, scale, shift, dtype)) is None:
        return _modulate_plainly(norm, x, scale, shift, dtype)
    return _ops._modulated_norm.default(x, found[0], found[1], **found[2])


def fork_modulated(
    norm: AnyNorm,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`modulate`, and the `x` to which the branch's output is to be added."""
    is_recorded = x.requires_grad and torch.is_grad_enabled() and not are_transforms_active()
    if is_recorded and (found := _modulation(norm, x, scale, shift, dtype)) is not None:
        return _ModulatedFork.apply(x, *found)
    return modulate(norm, x, scale, shift, dtype), x


def _can_add(stream: Tensor, update: Tensor) -> bool:
    return stream.shape == update.shape and linear.can_add(stream, update)


def gated_sum(residual: Tensor, update: Tensor, gate: Tensor | None) -> Tensor:
    """`residual + gate * update`, in the residual's dtype."""
    if gate is None:
        return (residual + update).to(residual.dtype)
    is_taken = _can_add(residual, update) and update.dtype in HALVES and update.shape[-1] % 8 == 0
    if is_taken and (vectors := _vectors(gate, update)) is not None:
        return _ops._gated_sum.default(residual, update, vectors)
    return torch.addcmul(residual, update, gate).to(residual.dtype)


class _Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return _ops._scale_gradient.default(x, factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Rescale.apply(grad, *ctx.saved_tensors), None


def rescale(stream: Tensor, factor: Tensor) -> Tensor:
    """By a constant of one element, which PyTorch broadcasts at half the memory's rate."""
    return _Rescale.apply(stream, factor.float().reshape(()))


def _fills_tiles(rows: int, samples: int) -> bool:
    """A gate in the epilogue rules out small tiles and split-K, and each sample starts a tile."""
    return rows * samples >= 512 and (samples == 1 or rows >= 2048 or rows % 128 == 0)


def _in_epilogue(
    block: AnyLinear | Mlp, x: Tensor, residual: Tensor, gate: Tensor
) -> Tensor | None:
    """None unless `_gated_branch` takes them."""
    layers: list[Any] = [*block.inner, block.outer] if isinstance(block, Mlp) else [block]
    if len(layers) > 2 or not all(map(_is_dense, layers)):
        return None
    x, vectors, is_recorded = linear.narrowed(x), _vectors(gate, residual), torch.is_grad_enabled()
    saves = is_recorded and (gate.requires_grad or are_transforms_active())
    dtypes = (x.dtype,) if saves else (x.dtype, torch.float32)
    if vectors is None or x.dtype not in HALVES or residual.dtype not in dtypes:
        return None
    sizes, width, samples = x.shape[:-1], layers[-1].weight.shape[0], vectors.shape[0]
    if residual.shape != (*sizes, width) or width % 8 or not samples:
        return None
    if not _fills_tiles(math.prod(sizes) // samples, samples):
        return None
    parameters = [None, None, *(tensor for layer in layers for tensor in layer[:2])][-4:]
    activation = block.activation if isinstance(block, Mlp) else "none"
    arguments = x, residual, vectors, *parameters, activation, saves, is_recorded
    return _ops._gated_branch.default(*arguments)[0]


def _is_dense(layer: AnyLinear) -> bool:
    is_ours = isinstance(layer, Linear) and isinstance(layer.weight, Tensor)
    return is_ours and layer.adapter is None and layer.fp8_recipe is None  # type: ignore[union-attr]


def add_gated(block: AnyLinear | Mlp, x: Tensor, residual: Tensor, gate: Tensor | None) -> Tensor:
    """`residual + gate * block(x)`, in the residual's dtype."""
    compute: Any = feed_forward if isinstance(block, Mlp) else linear.apply
    if gate is None:
        return compute(block, x, residual).to(residual.dtype)
    out = _in_epilogue(block, x, residual, gate)
    return gated_sum(residual, compute(block, x), gate) if out is None else out


def add_normalised(norm: AnyNorm, update: Tensor, stream: Tensor) -> Tensor:
    """`stream + norm(update)`."""
    if not (isinstance(norm, Norm) and _can_add(stream, update)):
        return stream + normalise(norm, update)
    weight, bias, centred, eps, offset = norm
    return _ops._norm_then_add.default(
        update, stream, weight, bias, centred=centred, eps=eps, weight_offset=offset
    )


def fork_sum(
    norm: AnyNorm | None, update: Tensor, stream: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`fork(norm, stream + update, dtype)`. Its backward rounds the update's gradient too."""
    if not (isinstance(norm, Norm) and _can_add(stream, update)):
        return fork(norm, stream + update, dtype)
    options = {"eps": norm.eps, "weight_offset": norm.weight_offset}
    options["out_dtype"] = dtype or stream.dtype  # type: ignore[assignment]
    if norm.is_centred:
        return _ops.add_layer_norm.default(update, stream, norm.weight, norm.bias, **options)
    return _ops.add_rms_norm.default(update, stream, norm.weight, **options)
