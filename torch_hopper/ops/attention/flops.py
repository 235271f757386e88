"""The FLOPs of attention. Where lengths are meta or fake tensors, they are upper bounds."""

import math

from torch import Tensor

from ..._torch_internals import is_fake
from .inputs import AttentionInputs


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))


def _count_scores(inputs: AttentionInputs, max_seqlen_k: int | None) -> int:
    rows = math.prod(inputs.q.shape[:-1])
    if inputs.bounds and _has_values(inputs.bounds[0]):
        queries, keys = (cu_seqlens.diff().long() for cu_seqlens in inputs.bounds)
        return inputs.q.shape[1] * int((queries * keys).sum())
    return rows * (inputs.k.shape[-3] if max_seqlen_k is None else max_seqlen_k)


def forward_flops(inputs: AttentionInputs, max_seqlen_k: int | None = None) -> int:
    return 2 * _count_scores(inputs, max_seqlen_k) * (inputs.q.shape[-1] + inputs.v.shape[-1])


def backward_flops(inputs: AttentionInputs, max_seqlen_k: int | None = None) -> int:
    """The scores again, dQ and dK; then dP and dV."""
    scores = _count_scores(inputs, max_seqlen_k)
    return 2 * scores * (3 * inputs.q.shape[-1] + 2 * inputs.v.shape[-1])


def cache_flops(inputs: AttentionInputs, lengths: Tensor, capacity: int) -> int:
    batch, queries, heads, head_dim = inputs.q.shape
    keys = int(lengths.sum()) if _has_values(lengths) else batch * capacity
    return 2 * keys * queries * heads * (head_dim + inputs.v.shape[-1])
