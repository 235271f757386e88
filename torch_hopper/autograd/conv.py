"""Gradients of the convolution and of GroupNorm.

A convolution is linear in its input and in its weight. So its gradients' gradients are the same
three ops again, and a gradient penalty works.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops.conv.conv import Conv, InputGradient, ParameterGradients, convolve
from ..ops.conv.group_norm import GroupNorm, GroupNormBackward
from ..ops.conv.images import channels_last
from ..ops.conv.upsampled import UpsampledConv, adjoint_padding, summed_taps, summed_taps_backward
from ..ops.gemm.linear import ActivationBackward
from ..reference.conv import channel_sums
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _window(ctx: Context) -> dict[str, Any]:
    return {name: ctx.options[name] for name in ("stride", "padding", "dilation")}


def _convolved(ctx: Context, *tensors: Tensor | None) -> Tensor:
    return Conv.op(*tensors, **_window(ctx), activation="none", save_preact=False)[0]


def _save_conv(
    ctx: Context, outputs: tuple, source: Tensor, weight: Tensor, bias: Any = None, _: Any = None
) -> tuple:
    ctx.set_materialize_grads(False)
    return source, weight, bias, outputs[1]


def _conv_backward(
    ctx: Context, needs: Needs, grad_out: Tensor | None, grad_preact: Tensor | None
) -> Gradients:
    (source, weight, bias, preact), window = ctx.saved_tensors, _window(ctx)
    gradients, grad = {"residual": grad_out if needs.residual else None}, grad_out
    if not (needs.input or needs.weight or needs.bias):
        return gradients
    if grad is not None and (activation := ctx.options["activation"]) != "none":
        preact = _convolved(ctx, source, weight, bias) if preact is None else preact
        pixels = grad.movedim(1, -1), preact.movedim(1, -1)
        grad = ActivationBackward.op(*pixels, activation).movedim(-1, 1)
    if grad_preact is not None:
        grad = grad_preact if grad is None else grad + grad_preact
    if grad is None:
        return gradients
    grad = channels_last(grad)  # once for both ops, and where a compiler can fuse it
    if needs.input:
        gradients["input"] = InputGradient.op(grad, source, weight, **window)
    if needs.weight:
        dtype = torch.float32 if ctx.has_master else None
        gradients["weight"], gradients["bias"] = ParameterGradients.op(
            grad, source, weight, bias if needs.bias else None, **window, out_dtype=dtype
        )
    elif needs.bias:
        gradients["bias"] = channel_sums(grad)
    return gradients


def _input_gradient_backward(ctx: Context, needs: Needs, outer: Tensor) -> Gradients:
    (grad, _, weight), gradients = ctx.saved_tensors, {}
    if needs.grad:
        gradients["grad"] = _convolved(ctx, outer, weight)
    if needs.weight:
        gradients["weight"] = ParameterGradients.op(grad, outer, weight, **_window(ctx))[0]
    return gradients


def _parameter_gradients_backward(
    ctx: Context, needs: Needs, of_weight: Tensor, of_bias: Tensor | None
) -> Gradients:
    (grad, source, *_), gradients = ctx.saved_tensors, {}
    of_weight = of_weight.to(source.dtype)
    if needs.grad:
        gradients["grad"] = _convolved(ctx, source, of_weight, of_bias)
    if needs.input:
        gradients["input"] = InputGradient.op(grad, source, of_weight, **_window(ctx))
    return gradients


def _upsampled_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    """In the adjoint convolution, the gradient and the input change places."""
    (source, weight, *_), scale, gradients = ctx.saved_tensors, ctx.options["scale"], {}
    grad, adjoint = channels_last(grad), summed_taps(weight, scale).transpose(0, 1)
    padding = adjoint_padding(weight.shape[2:], ctx.options["padding"])
    window = {"stride": scale, "padding": padding, "dilation": [1] * len(scale)}
    if needs.input:
        gradients["input"] = convolve(grad, adjoint, None, None, window, "none")
    if needs.weight:
        wide = torch.promote_types(weight.dtype, torch.float32)
        of_adjoint, _ = ParameterGradients.op(source, grad, adjoint, **window, out_dtype=wide)
        gradients["weight"] = summed_taps_backward(of_adjoint.transpose(0, 1), scale)
    if needs.bias:
        gradients["bias"] = channel_sums(grad)
    return gradients


def _save_group_norm(
    ctx: Context, outputs: tuple, source: Tensor, weight: Any = None, bias: Any = None
) -> tuple:
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)
    return source, outputs[1], weight, bias


def _group_norm_backward(ctx: Context, needs: Needs, grad: Tensor | None, _: Any) -> Gradients:
    if grad is None:
        return {}
    gradients = GroupNormBackward.op(
        channels_last(grad),
        *ctx.saved_tensors,
        groups=ctx.options["groups"],
        activation=ctx.options.get("activation", "none"),
        needs=[int(needs.input), int(needs.weight), int(needs.bias)],
    )
    return dict(zip(("input", "weight", "bias"), gradients, strict=True))


register_gradient(Conv, _save_conv, _conv_backward, is_pure=True)
register_gradient(InputGradient, None, _input_gradient_backward)
register_gradient(ParameterGradients, None, _parameter_gradients_backward)
register_gradient(UpsampledConv, None, _upsampled_backward)
register_gradient(GroupNorm, _save_group_norm, _group_norm_backward)
register_no_gradient(GroupNormBackward)
