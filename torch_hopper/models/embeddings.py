"""Adds an embedding's gradient to the rows of `.grad` that were looked up.

For every micro-batch, PyTorch would fill a whole table with zeros, and then add all of it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from ..autograd.accumulation import add_to_gradient
from . import linears

_LEAST_ELEMENTS = 2**26
"""A smaller table is added sooner than the further kernels are launched."""
_LEAST_ROWS_PER_TOKEN = 4
_dense_gradient = torch.ops.aten.embedding_dense_backward.default


def _add_rows(total: Tensor, grad: Tensor, tokens: Tensor, padding: int) -> None:
    """Equal tokens are first summed in fp32. The rows that this leaves over add zeros."""
    tokens, count = tokens.flatten().long(), tokens.numel()
    places = torch.searchsorted(tokens.sort().values, tokens.contiguous())
    sums = _dense_gradient(grad.reshape(count, -1), places, count, -1, False)
    rows = torch.arange(count, device=tokens.device).scatter_(0, places, tokens)
    if padding >= 0:
        sums.masked_fill_((rows == padding)[:, None], 0)
    total.index_add_(0, rows, sums)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, tokens: Tensor, padding: int, out: list[Tensor]
    ) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.rows, ctx.padding = len(weight), padding
        return out[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (tokens,), found = ctx.saved_tensors, None

        def add(total: Tensor) -> None:
            _add_rows(total, grad, tokens, ctx.padding)

        if internals.is_last_backward(grad):
            found = add_to_gradient(ctx.next_functions[0][0], grad.dtype, add)
        if found is None:
            found = _dense_gradient(grad, tokens, ctx.rows, ctx.padding, False)
        return found, None, None, None


def _reroute(table: nn.Embedding, args: tuple, out: Tensor) -> Tensor | None:
    is_lookup = type(out) is Tensor and out.grad_fn and out.grad_fn.name() == "EmbeddingBackward0"
    if not (
        is_lookup and args and 0 < _LEAST_ROWS_PER_TOKEN * args[0].numel() <= len(table.weight)
    ):
        return None
    padding = -1 if table.padding_idx is None else table.padding_idx % len(table.weight)
    return _Lookup.apply(table.weight, args[0], padding, [out])


def _is_accumulating(table: Any) -> bool:
    if type(table) is not nn.Embedding or not linears.is_bare(table):
        return False
    weight = table.weight
    is_usual = type(weight) is nn.Parameter and not (table.sparse or table.scale_grad_by_freq)
    return is_usual and weight.numel() >= _LEAST_ELEMENTS and weight.grad is not None


def adding_rows(model: Any) -> AbstractContextManager:
    """Around one forward of a transformers model."""
    if torch.compiler.is_compiling() or internals.is_watched():
        return nullcontext()
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return nullcontext()
    return table.register_forward_hook(_reroute) if _is_accumulating(table) else nullcontext()
