"""The attention kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from ..base import FLOAT8, HALVES, Spec
from ..family import Family
from . import kernels, masks, parts
from .kernels import (
    FORWARD_BUCKETS,
    HEAD_DIM_BUCKETS,
    LISTED,
    MAX_HEAD_DIM,
    WIDE_BUCKET,
    AttentionBackward,
    AttentionForward,
    AttentionOverCache,
    AttentionOverNarrowCache,
    ScaledAttentionForward,
)
from .parts import Alibi, Bias, Dropout, GroupedAlibi, ScoreChange, Softcap

_E4M3 = FLOAT8[0]
_PADDING, _DENSE_MASK = Bias("bool"), Bias("bool", per_query=True)


def _both_ways(
    dtype: str, buckets: Iterable[tuple[int, int]], *changes: ScoreChange, **other_parts: Any
) -> Iterator[Spec]:
    for dims in buckets:
        forward = AttentionForward(dtype, *dims, changes, **other_parts)
        yield from (forward, *_backward_of(forward))


def _backward_of(spec: Spec) -> Iterator[Spec]:
    """The kernel for dQ, whose variants are the others."""
    if isinstance(spec, AttentionForward) and spec.head_dim <= MAX_HEAD_DIM:
        shared = spec.dtype, spec.head_dim, spec.value_dim, spec.score_changes, spec.dropout
        yield AttentionBackward(*shared, gradients="q", **(LISTED if spec.is_listed else {}))


def _core() -> Iterator[Spec]:
    usual, capped = ((64, 64), (128, 128)), ((128, 128), (256, 256))
    of_encoders = (32, 32), (64, 64)
    for half in HALVES:
        yield from _both_ways(half, HEAD_DIM_BUCKETS)
        yield from _both_ways(half, HEAD_DIM_BUCKETS, _PADDING)
    yield from _both_ways("bfloat16", usual, **LISTED)
    yield from _both_ways("bfloat16", capped, Softcap())
    yield from _both_ways("bfloat16", capped, Softcap(), _PADDING)
    yield from _both_ways("bfloat16", (*of_encoders, *usual), dropout=Dropout())
    yield from _both_ways("bfloat16", (*of_encoders, *usual), _PADDING, dropout=Dropout())
    yield from _both_ways("bfloat16", usual, _DENSE_MASK)
    yield from (ScaledAttentionForward(_E4M3, *dims) for dims in ScaledAttentionForward.buckets)


def _options(dtype: str) -> Iterator[Spec]:
    """Each by itself, and each beside padding."""
    for padding in ([], [_PADDING]):
        yield from _both_ways(dtype, HEAD_DIM_BUCKETS, Softcap(), *padding)
        yield from _both_ways(dtype, HEAD_DIM_BUCKETS, *padding, Alibi())
        yield from _both_ways(dtype, HEAD_DIM_BUCKETS, *padding, dropout=Dropout())
    for bias_dtype, per_query in product(("bool", dtype, "float32"), (False, True)):
        yield from _both_ways(dtype, HEAD_DIM_BUCKETS, Bias(bias_dtype, per_query))
    for dims, bias_dtype in product(HEAD_DIM_BUCKETS, (dtype, "float32")):
        learned = Bias(bias_dtype, per_query=True, gradient="float32")
        yield AttentionBackward(dtype, *dims, (learned,), gradients="q")


def _wide_heads(dtype: str) -> Iterator[Spec]:
    """Plain, and with masks. Their backward takes a dense mask as an additive bias."""
    for changes in ((), (_PADDING,), (_DENSE_MASK,), (Bias(dtype, per_query=True),)):
        yield from _both_ways(dtype, FORWARD_BUCKETS, *changes)
        if _DENSE_MASK not in changes:
            yield AttentionBackward(dtype, *WIDE_BUCKET, changes, gradients="q")


def _rest() -> Iterator[Spec]:
    for half in HALVES:
        yield from _both_ways(half, FORWARD_BUCKETS, **LISTED)
        yield from _options(half)
        yield from _wide_heads(half)
        for dims in HEAD_DIM_BUCKETS:
            yield AttentionOverNarrowCache(half, *dims)
            yield AttentionOverCache(half, *dims, (GroupedAlibi(),))
    for dims in ScaledAttentionForward.buckets:
        yield from (ScaledAttentionForward(_E4M3, *dims, result=x) for x in (*HALVES, _E4M3))
        yield ScaledAttentionForward("int8", *dims)


FAMILY = Family([kernels, masks, parts], _core, _rest, forecast=_backward_of)
