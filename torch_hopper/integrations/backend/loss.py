"""A linear layer whose logits only a cross-entropy reads."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...functional.loss import linear_cross_entropy, with_pytorchs_edge_cases
from .effects import can_merge
from .graph import (
    RESHAPES,
    arguments,
    constant,
    example,
    half_result,
    insert,
    is_call,
    only_reader,
    replace,
    takes_ours,
)

_NAMES = "input target weight size_average ignore_index reduce reduction label_smoothing"


class _Linear(NamedTuple):
    node: Node
    input: Any
    weight: Any
    bias: Any
    result: Tensor


def _as_linear(node: Any) -> _Linear | None:
    """If it multiplies in 16 bits, by its operands' dtype or by autocast."""
    if not is_call(node, F.linear) or (result := half_result(node)) is None:
        return None
    source, weight, bias = arguments(node, "input weight bias").values()
    weights, biases = example(weight), example(bias)
    is_plain = weights is not None and weights.dim() == 2
    if not is_plain or (biases is not None and biases.shape != result.shape[-1:]):
        return None
    return _Linear(node, source, weight, bias, result)


def fuse_head(node: Node) -> None:
    if not is_call(node, F.cross_entropy) or not takes_ours(node):
        return
    call = arguments(node, _NAMES, ignore_index=-100, reduction="mean", label_smoothing=0.0)
    logits, target, result = map(example, (call["input"], call["target"], node))
    if logits is None or target is None or result is None or target.dtype != torch.int64:
        return
    if logits.dim() < 2 or any(call[x] is not None for x in ("weight", "size_average", "reduce")):
        return
    nodes, rows = _chain(node, call["input"], logits.dim())
    if not (layer := _as_linear(nodes[-1])) or not all(map(only_reader, nodes[1:])):
        return
    options = {
        name: constant(call[name]) for name in ("ignore_index", "reduction", "label_smoothing")
    }
    # Otherwise the backward computes the logits again, which costs more than Inductor's passes.
    is_summed = options["reduction"] != "none" and options["label_smoothing"] == 0
    wins = not result.requires_grad or (is_summed and layer.result.dtype == torch.bfloat16)
    if wins and can_merge(nodes):
        source, dtype = layer.input, layer.result.dtype
        if (value := source.meta["example_value"]).dtype != dtype:  # a norm can then give that
            source = insert(layer.node, value.to(dtype), "to", source, dtype)
        operands = source, rows, layer.weight, call["target"], layer.bias
        replace(nodes, head_loss, *operands, result.dtype, **options)


def head_loss(
    source: Tensor,
    rows: Any,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    **options: Any,
) -> Tensor:
    tokens = source[rows].reshape(*target.shape, source.shape[-1])
    loss = linear_cross_entropy(tokens, weight, target, bias, **options)
    return with_pytorchs_edge_cases(loss, target, weight.shape[0], options).to(dtype)


def _chain(loss: Node, logits: Any, rank: int) -> tuple[list[Any], Any]:
    """The nodes from the loss back to the first that does more than select or regroup tokens.

    Also gives the index that selects them.
    """
    nodes: list[Any] = [loss, logits]
    rows: Any = ()
    if rank > 2:  # the classes are then in dimension 1
        dims = logits.args[1:] if is_call(logits, "transpose", torch.transpose) else ()
        if rank != 3 or dims not in ((1, 2), (2, 1), (1, -1), (-1, 1), (-1, -2), (-2, -1)):
            return [loss], rows
        nodes.append(logits.args[0])
    while _keeps_tokens(nodes[-1]):
        nodes.append(nodes[-1].args[0])
    if _selects_tokens(nodes[-1]):
        source, rows = nodes[-1].args
        nodes.append(source)
        while is_call(nodes[-1], "float"):
            nodes.append(nodes[-1].args[0])
    return nodes, rows


def _keeps_tokens(node: Any) -> bool:
    if not is_call(node, *RESHAPES, "float", "to") or not node.args:
        return False
    result, source = example(node), example(node.args[0])
    if result is None or source is None or result.device != source.device:
        return False
    is_exact = result.dtype in (source.dtype, torch.float32)
    return is_exact and result.shape[-1:] == source.shape[-1:]


def _selects_tokens(node: Any) -> bool:
    """By slices that leave the last dimension alone, and so apply to the layer's input too."""
    if not is_call(node, operator.getitem) or (source := example(node.args[0])) is None:
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    if not all(item is ... or isinstance(item, slice | int) for item in index):
        return False
    return index[-1:] == (slice(None),) or (... not in index and len(index) < source.dim())
