"""Gradients of the blocks. Their callers cast for autocast."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..ops.blocks.blocks import GatedMlp, GatedMlpBackward, Project, ProjectBackward
from ..ops.blocks.projections import FIELDS, SLOTS
from .registry import Context, register_gradient, register_no_gradient

_LAYER_ARGUMENTS = SLOTS * FIELDS
_SCALES = slice(FIELDS - 1, None, FIELDS)


def _save(ctx: Context, args: tuple, *activations: Tensor | None) -> tuple:
    """Frozen layers without adapters need no input."""
    ctx.set_materialize_grads(False)
    layers = list(args[-_LAYER_ARGUMENTS:])
    ctx.dtype, ctx.scales, layers[_SCALES] = args[0].dtype, layers[_SCALES], [None] * SLOTS
    needs_input = any(ctx.needs_input_grad[len(args) - _LAYER_ARGUMENTS :])
    return args[0] if needs_input else None, *activations, *layers


def _saved(ctx: Context, grad: Tensor) -> tuple[list, list]:
    """The incoming gradient and the activations, and the layers."""
    saved = ctx.saved_tensors
    layers = list(saved[-_LAYER_ARGUMENTS:])
    layers[_SCALES] = ctx.scales
    narrow = grad if grad.dtype == ctx.dtype else grad.to(ctx.dtype)
    return [narrow, *saved[:-_LAYER_ARGUMENTS]], layers


def _needs(flags: Sequence[bool]) -> list[int]:
    of_adapters = any(flags[2::FIELDS]) or any(flags[3::FIELDS])
    return [int(any(flags[0::FIELDS])), int(any(flags[1::FIELDS])), int(of_adapters)]


def _of_each_argument(layers: Sequence[Any], gradients: Sequence[Tensor | None]) -> list:
    """Cuts the joined `Gradients` into views."""
    each: list[Tensor | None] = [None] * len(layers)
    for kind, whole in enumerate(gradients[:3]):
        if whole is None:
            continue
        places = [at for at in range(kind, len(layers), FIELDS) if layers[at] is not None]
        sizes = [layers[at].shape[0] for at in places]
        pieces = whole.split_with_sizes(sizes) if len(places) > 1 else [whole]
        for at, piece in zip(places, pieces, strict=True):
            each[at] = piece
    each[3::FIELDS] = gradients[3 : 3 + len(layers) // FIELDS]
    return each


def _refuse_others(others: Sequence[Tensor | None]) -> None:
    """What was saved stays in the graph, so that a double backward reaches it."""
    if any(other is not None for other in others):
        raise NotImplementedError("torch_hopper: the backward of a fused block has no gradient")


def _project_backward(ctx: Context, grad: Tensor | None, *others: Tensor | None) -> tuple:
    _refuse_others(others)
    if grad is None:
        return ()
    (activations, layers), flags = _saved(ctx, grad), ctx.needs_input_grad
    needs = [int(flags[0]), *_needs(flags[3:])]
    grad_input, grad_dropped, *gradients = ProjectBackward.op(*activations, needs, *layers)
    of_residual = grad if flags[1] else None
    return grad_input, of_residual, grad_dropped, *_of_each_argument(layers, gradients)


def _save_mlp(ctx: Context, args: tuple, outputs: tuple) -> tuple:
    ctx.activation = args[2]
    return _save(ctx, args, *outputs[1:])


def _mlp_backward(ctx: Context, grad: Tensor | None, *others: Tensor | None) -> tuple:
    _refuse_others(others)
    if grad is None:
        return ()
    (activations, layers), flags, inner = _saved(ctx, grad), ctx.needs_input_grad, 2 * FIELDS
    if activations[2] is None:
        raise RuntimeError("torch_hopper: this MLP was traced without gradients, and saved nothing")
    needs = [int(flags[0]), *_needs(flags[4 : 4 + inner]), *_needs(flags[4 + inner :])]
    grad_input, *gradients = GatedMlpBackward.op(*activations, ctx.activation, needs, *layers)
    return (
        *(grad_input, grad if flags[1] else None, None, None),
        *_of_each_argument(layers[:inner], gradients[:6]),
        *_of_each_argument(layers[inner:], gradients[6:]),
    )


register_gradient(
    Project, lambda ctx, args, outputs: _save(ctx, args, args[2], outputs[1]), _project_backward
)
register_gradient(GatedMlp, _save_mlp, _mlp_backward)
register_no_gradient(ProjectBackward)
register_no_gradient(GatedMlpBackward)
