"""Attention itself. A node of the kind "attention" takes q, k and v with their tokens first."""

from typing import Any

import torch
from torch import Tensor

from .._torch_internals import without_autocast
from ..functional.attention import fmha, fmha_varlen
from ..functional.sdpa import scaled_dot_product_attention
from ..specs.attention.kernels import MAX_FORWARD_HEAD_DIM
from . import views
from .linears import scaled
from .nodes import Call, Graph, Node

_LEAST_QUERIES = 8
"""Fewer are a step of decoding, where `fmha` is known to win only on many keys."""


def is_wanted() -> bool:
    """The user may have asked for one of PyTorch's other ways, as for a double backward."""
    return torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.cudnn_sdp_enabled()


def suits(queries: Any, head_dims: list[Any], masks: list[Any], dropout_p: Any) -> bool:
    """Whether our kernels take it and win."""
    # With dropout, a checkpoint's run without gradients must choose as the other one does.
    has_gradient = not dropout_p and any(x is not None and x.requires_grad for x in masks)
    is_plain = isinstance(dropout_p, int | float) and 0 <= dropout_p < 1 and not has_gradient
    fits = all(0 < size <= MAX_FORWARD_HEAD_DIM for size in head_dims)
    return is_wanted() and is_plain and fits and queries >= _LEAST_QUERIES


def with_operands(graph: Graph, node: Node, heads: Any, **options: Any) -> Node:
    function, args, keywords = node.call
    call = Call(function, (*heads, *args[3:]), {**keywords, **options})
    return graph.add("attention", tuple(heads), call, node.shape, node.dtype)


def _unrepeated(graph: Graph, x: Node) -> Node:
    """Keys or values with their heads first, before each head was repeated for its queries."""
    copy = views.same(graph, x)
    if copy.kind != "view" or views.locate(graph, copy).base is not copy:
        return x
    repeated = copy.operands[0]
    _, shape, strides, _ = views.locate(graph, repeated)
    if len(shape) != 5 or strides[2] != 0 or (shape[0], *shape[3:]) != (x.shape[0], *x.shape[2:]):
        return x
    return views.same(graph, views.view(graph, Tensor.select, repeated, 2, 0))


def our_sdpa(
    graph: Graph, node: Node, q: Node, k: Node, v: Node, options: dict[str, Any]
) -> Node | None:
    """With these arguments, in the place of `node`, unless it would not win."""
    mask, dropout_p = options.get("attn_mask"), options.get("dropout_p", 0.0)
    head_dims = [q.shape[-1], v.shape[-1]]
    is_taken = node.dtype in graph.gemm_dtypes and not node.is_written  # our backward reads it
    if not (is_taken and suits(graph.hint(q.shape[-2]), head_dims, [mask], dropout_p)):
        return None
    if len(q.shape) != 4:
        return graph.call("fused", node, scaled_dot_product_attention, q, k, v, **options)
    keys = [_unrepeated(graph, x) for x in (k, v)]
    k, v = keys if keys[0].shape[1] == keys[1].shape[1] else (k, v)
    q, k, v = [views.transposed(graph, views.same(graph, x)) for x in (q, k, v)]
    causal, scale = options.get("is_causal", False), options.get("scale")
    options = {"softmax_scale": scale, "causal": causal, "align": "top_left", "bias": mask}
    like = torch.Size((*q.shape[:3], v.shape[3])), node.dtype
    new = graph.call("attention", like, fmha, q, k, v, dropout_p=dropout_p, **options)
    return views.transposed(graph, new)


def replace_sdpa(graph: Graph, node: Node) -> None:
    if new := our_sdpa(graph, node, *node.operands):
        graph.replace({node: views.laid_out_like(graph, node, new)})


def _fmha_varlen(*args: Any, **options: Any) -> Tensor:
    with without_autocast():  # PyTorch's takes no notice of it
        return fmha_varlen(*args, **options)


def replace_varlen(graph: Graph, node: Node) -> None:
    """If nothing reads more than its output."""
    *arguments, causal, scale, window = node.operands
    (out, *others), (length, _, size) = node.users, node.operands[0].shape
    is_taken = node.dtype in graph.gemm_dtypes and not (others or out.is_written or node.is_kept)
    if is_taken and out.operands[1] == 0 and suits(graph.hint(length), [size], [], 0.0):
        options = {"softmax_scale": scale, "causal": causal, "window_size": tuple(window)}
        call = Call(_fmha_varlen, tuple(arguments), options)
        graph.replace({out: graph.add("attention", node.operands[:3], call, out.shape, out.dtype)})


def fold_scale(graph: Graph, node: Node) -> None:
    """A factor on the queries or on the keys goes into the softmax's scale."""
    for at in (0, 1):
        product = views.locate(graph, node.operands[at]).base
        x, factor = scaled(graph, product)
        if x is product or factor <= 0 or x.dtype is not product.dtype:
            continue
        found = list(views.readers(product))
        if len(found) > 1 or found[0] != (node, node.operands[at]):
            continue
        if (scale := node.call.keywords.get("softmax_scale")) is None:
            scale = int(node.operands[0].shape[-1]) ** -0.5
        new = with_operands(graph, node, node.operands, softmax_scale=scale * factor)
        graph.replace({product: views.view(graph, Tensor.__getitem__, x, ...), node: new})
