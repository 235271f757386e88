"""Rounds the length of a small batch up, so that changing lengths share a few launch plans.

To plan a length takes the host about as long as the rest of a small step. A batch with a padding
mask or with packed documents has a new one at nearly every step. So each layer appends tokens that
no query sees, and drops their results, whose gradients are therefore zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._torch_internals import is_watched, version_of
from ..functional.described_attention import AttentionCall
from .norm import Norm

_MOST_WORK, _MOST_WASTE = 2**36, 2**33
"""In tokens times a layer's parameters. With more work, the GPU hides the planning."""
_WIDEST_BUCKET, _DOCUMENTS = 64, 32


def bucket_length(batch: int, length: int, parameters: int) -> int:
    per_position = max(batch * parameters, 1)
    width = min(_WIDEST_BUCKET, length // 4, _MOST_WASTE // per_position)
    if width < 2 or per_position * length > _MOST_WORK:
        return length
    return length + -length % (1 << (width.bit_length() - 1))


def takes_zeros(block: Any) -> bool:
    """Not if a norm without an epsilon makes NaN of them, which a zero gradient would not hide."""
    if isinstance(block, Norm):
        return block.eps != 0
    return not isinstance(block, tuple) or all(map(takes_zeros, block))


def _hides_appended_tokens(x: Tensor, tables: Any, call: AttentionCall) -> bool:
    batch, length, _ = x.shape
    if call.keys != length or (call.sinks is not None and call.sinks.dim() > 1):
        return False
    if tables is not None and any(table.shape[1] != length for table in tables):
        return False
    if call.bias is None:
        return call.cu_seqlens is not None and batch == 1
    return call.bias.dtype == torch.bool and call.bias.shape[1:] == (1, 1, length)


def _with_last_document(bounds: Tensor, lengths: tuple[int, int]) -> Tensor:
    """It holds the appended tokens. Empty ones follow, so that the number changes seldom too."""
    more = _DOCUMENTS - len(bounds) % _DOCUMENTS
    return pad(bounds.clamp(max=lengths[0]), (0, more), value=lengths[1])


class Lengthening:
    """What the layers of one forward share. It also serves their recomputation, which so agrees."""

    def __init__(self) -> None:
        self._is_allowed = not is_watched()  # selective checkpointing expects the same ops again
        self._copies: dict[tuple, tuple[Tensor, Tensor]] = {}

    def _once(self, extend: Any, tensor: Tensor, amount: Any) -> Tensor:
        key = id(tensor), tensor.is_inference() or version_of(tensor), amount
        if key not in self._copies:
            self._copies[key] = tensor, extend(tensor, amount)
        return self._copies[key][1]

    def apply(self, x: Tensor, tables: Any, call: AttentionCall, parameters: int) -> tuple:
        """A layer's arguments, which are longer where that pays."""
        length = bucket_length(x.shape[0], x.shape[1], parameters)
        more = length - x.shape[1]
        if not (more and self._is_allowed and _hides_appended_tokens(x, tables, call)):
            return x, tables, call
        if tables is not None:
            tables = tuple([self._once(pad, table, (0, 0, 0, more)) for table in tables])
        if call.bias is not None:
            call = call._replace(keys=length, bias=self._once(pad, call.bias, (0, more)))
        elif call.cu_seqlens is not None:
            lengths = x.shape[1], length
            of_q, of_k = (self._once(_with_last_document, y, lengths) for y in call.cu_seqlens)
            call = call._replace(keys=length, cu_seqlens=(of_q, of_k))
        return pad(x, (0, 0, 0, more)), tables, call


def shortened(results: tuple[Tensor, ...], length: int) -> tuple[Tensor, ...]:
    if not (extra := results[0].shape[1] - length):
        return results
    return tuple([pad(result, (0, 0, 0, -extra)) for result in results])
