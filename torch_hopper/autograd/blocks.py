"""Gradients of the blocks. Their callers cast for autocast."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from .._torch_internals import any_requires_grad
from ..ops.blocks.blocks import GatedMlp, GatedMlpBackward, Project, ProjectBackward
from ..ops.blocks.gated_branch import GatedBranch
from ..ops.blocks.gated_sum import GatedSum, GatedSumBackward, GatedSumInPlace
from ..ops.blocks.projections import FIELDS, SLOTS, Layer
from ..ops.blocks.quantized import (
    QuantizedGatedMlp,
    QuantizedGatedMlpBackward,
    QuantizedProject,
    QuantizedProjectBackward,
)
from .registry import (
    Context,
    Gradients,
    Needs,
    register_gradient,
    register_mutation,
    register_no_gradient,
)

_LAYER_ARGUMENTS = SLOTS * FIELDS
_SCALES = slice(Layer._fields.index("scale"), _LAYER_ARGUMENTS, FIELDS)
_Names = tuple[Any, ...]
_ALL: _Names = tuple(Layer._make(f"{x}{slot}" for x in Layer._fields) for slot in range(SLOTS))
"""The names of each layer's arguments."""
_INNER, _OUTER = _ALL[:2], _ALL[2:]


def _save(ctx: Context, source: Tensor, rest: tuple, *activations: Tensor | None) -> tuple:
    """`rest` is the op's last arguments. Frozen layers without adapters need no input."""
    ctx.set_materialize_grads(False)
    tensors = list(rest)
    ctx.dtype, ctx.scales, tensors[_SCALES] = source.dtype, rest[_SCALES], [None] * SLOTS
    return source if any_requires_grad(*rest) else None, *activations, *tensors


def _saved(ctx: Context, grad: Tensor, count: int) -> tuple[Tensor, tuple, list]:
    """The incoming gradient in the input's dtype, `count` activations, and the last arguments."""
    saved = ctx.saved_tensors
    rest = list(saved[count:])
    rest[_SCALES] = ctx.scales
    narrow = grad if grad.dtype == ctx.dtype else grad.to(ctx.dtype)
    return narrow, saved[:count], rest


@cache
def _flags(needs: Needs, *groups: _Names) -> list[int]:
    """Of the input, and then of the weights, the biases and the adapters of each group."""
    flags = [needs.input]
    for group in groups:
        weights, biases, downs, ups, _ = zip(*group, strict=True)
        flags += [any(getattr(needs, x) for x in names) for names in (weights, biases, downs + ups)]
    return list(map(int, flags))


def _of_each_layer(group: _Names, layers: Sequence[Any], joined: Sequence[Any]) -> Gradients:
    """Cuts the joined gradients of `Projections` into views."""
    weights, biases, downs, *ups = joined
    gradients = {names.up: up for names, up in zip(group, ups, strict=False)}
    for field, whole in enumerate((weights, biases, downs)):
        if whole is not None:
            pairs = zip(group, layers[0 if whole is biases else field :: FIELDS], strict=False)
            rows = {names[field]: x.shape[0] for names, x in pairs if x is not None}
            pieces = whole.split_with_sizes(list(rows.values())) if len(rows) > 1 else [whole]
            gradients.update(zip(rows, pieces, strict=True))
    for names, bias in zip(group, layers[1::FIELDS], strict=False):
        if bias is None:
            gradients.pop(names.bias, None)
    return gradients


def _refuse_others(others: Sequence[Tensor | None]) -> None:
    """What was saved stays in the graph, so that a double backward reaches it."""
    if any(other is not None for other in others):
        raise NotImplementedError("torch_hopper: the backward of a fused block has no gradient")


def _save_project(
    ctx: Context, outputs: tuple, source: Tensor, residual: Any, dropped: Any, *layers: Any
) -> tuple:
    _out, low = outputs
    return _save(ctx, source, layers, dropped, low)


def _project_backward(
    op: Any, ctx: Context, needs: Needs, grad: Tensor | None, *others: Any
) -> Gradients:
    _refuse_others(others)
    if grad is None:
        return {}
    narrow, activations, layers = _saved(ctx, grad, 3)
    of_input, of_dropped, *joined = op(
        narrow, *activations, _flags(needs, _ALL), *layers, **ctx.options
    )
    return {
        "input": of_input,
        "residual": grad if needs.residual else None,
        "dropped": of_dropped,
        **_of_each_layer(_ALL, layers, joined),
    }


def _save_mlp(
    ctx: Context,
    outputs: tuple,
    source: Tensor,
    residual: Tensor | None,
    activation: str,
    saves: bool,
    *layers: Any,
) -> tuple:
    ctx.activation = activation
    _out, preact, inner_low, outer_low = outputs
    return _save(ctx, source, layers, preact, inner_low, outer_low)


def _mlp_backward(
    op: Any, ctx: Context, needs: Needs, grad: Tensor | None, *others: Any
) -> Gradients:
    _refuse_others(others)
    if grad is None:
        return {}
    narrow, (source, preact, *lows), layers = _saved(ctx, grad, 4)
    if preact is None:
        raise RuntimeError("torch_hopper: this MLP was traced without gradients, and saved nothing")
    of_input, *joined = op(
        narrow,
        source,
        preact,
        *lows,
        ctx.activation,
        _flags(needs, _INNER, _OUTER),
        *layers,
        **ctx.options,
    )
    half = len(joined) // 2
    return {
        "input": of_input,
        "residual": grad if needs.residual else None,
        **_of_each_layer(_INNER, layers, joined[:half]),
        **_of_each_layer(_OUTER, layers[len(_INNER) * FIELDS :], joined[half:]),
    }


def _save_gated_sum(
    ctx: Context, out: Tensor, residual: Tensor, update: Tensor, gate: Tensor
) -> tuple:
    ctx.dtype = update.dtype
    return update if gate.requires_grad else None, gate


def _gated_sum_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    of_update, of_gate = GatedSumBackward.op(grad, *ctx.saved_tensors, ctx.dtype)
    return {"residual": grad, "update": of_update, "gate": of_gate}


def _save_branch(
    ctx: Context, outputs: tuple, source: Tensor, residual: Tensor, gate: Tensor, *rest: Any
) -> tuple:
    ctx.set_materialize_grads(False)
    parameters, ctx.activation, ctx.dtype = rest[:4], rest[4], source.dtype
    return source if any_requires_grad(*parameters) else None, gate, *outputs[1:], *parameters


def _branch_backward(ctx: Context, needs: Needs, grad: Tensor | None, *others: Any) -> Gradients:
    _refuse_others(others)
    if grad is None:
        return {}
    source, gate, update, preact, *parameters = ctx.saved_tensors
    inner, outer, empty = Layer(*parameters[:2]), Layer(*parameters[2:]), Layer()
    if (needs.gate and update is None) or (inner.weight is not None and preact is None):
        raise RuntimeError(
            "torch_hopper: this block was traced without gradients, and saved nothing"
        )
    of_update, of_gate = GatedSumBackward.op(grad, update, gate, ctx.dtype)
    gradients, of_outer = {"residual": grad, "gate": of_gate}, [needs.weight, needs.bias, False]
    if inner.weight is None:
        flags = list(map(int, [needs.input, *of_outer]))
        found = ProjectBackward.op(of_update, source, None, None, flags, *outer, *empty, *empty)
        return gradients | {"input": found[0], "weight": found[2], "bias": found[3]}
    flags = list(map(int, [needs.input, needs.inner_weight, needs.inner_bias, False, *of_outer]))
    gradients["input"], *joined = GatedMlpBackward.op(
        of_update, source, preact, None, None, ctx.activation, flags, *inner, *empty, *outer
    )
    gradients["inner_weight"], gradients["inner_bias"] = joined[:2]
    gradients["weight"], gradients["bias"] = joined[len(joined) // 2 :][:2]
    return gradients


register_gradient(GatedBranch, _save_branch, _branch_backward, is_pure=True)
register_gradient(GatedSum, _save_gated_sum, _gated_sum_backward, is_pure=True)
register_no_gradient(GatedSumBackward)
register_mutation(GatedSumInPlace)
for _call, _backward_call, _saving, _backward in (
    (Project, ProjectBackward, _save_project, _project_backward),
    (GatedMlp, GatedMlpBackward, _save_mlp, _mlp_backward),
    (QuantizedProject, QuantizedProjectBackward, _save_project, _project_backward),
    (QuantizedGatedMlp, QuantizedGatedMlpBackward, _save_mlp, _mlp_backward),
):
    register_gradient(_call, _saving, partial(_backward, _backward_call.op), is_pure=True)
    register_no_gradient(_backward_call)
