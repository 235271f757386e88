"""The gradient of a layer with a sparse weight."""

from torch import Tensor

from ..ops.gemm.linear import Linear
from ..ops.gemm.sparse import Densify, SparseLinear, Sparsify
from .registry import Context, Gradients, Needs, register_gradient, register_no_gradient


def _freeze(ctx: Context, outputs: tuple, weight: Tensor) -> tuple:
    ctx.mark_non_differentiable(*outputs)
    return ()


def _save(
    ctx: Context,
    out: Tensor,
    source: Tensor,
    values: Tensor,
    metadata: Tensor,
    bias: Tensor | None = None,
) -> tuple:
    ctx.in_features = source.shape[-1]
    return values, metadata


def _backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    """Along N, over which the input's gradient sums, the weight has no pattern."""
    if needs.values:
        raise NotImplementedError(
            "torch_hopper: a sparse weight has no gradient, so give sparse_linear values.detach()"
        )
    gradients = {"bias": grad if needs.bias else None}
    if needs.input:
        gradients["input"] = Linear.op(grad, Densify.op(*ctx.saved_tensors)[:, : ctx.in_features].T)
    return gradients


register_gradient(Sparsify, _freeze, lambda *_: {})
register_gradient(SparseLinear, _save, _backward)
register_no_gradient(Densify)
