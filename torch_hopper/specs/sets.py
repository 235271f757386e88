"""The named sets of kernels that `build --set` compiles."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from . import attention
from .base import HALVES, Spec

SPEC_TYPES: dict[str, type[Spec]] = {
    spec_type.kind: spec_type
    for spec_type in (
        attention.AttentionForward,
        attention.AttentionBackward,
        attention.AttentionDelta,
        attention.AttentionRounding,
    )
}


def _attention(dtypes: Iterable[str], buckets: Iterable[tuple[int, int]], **options: Any) -> Iterator[Spec]:
    for dtype, (head_dim, value_dim) in product(dtypes, buckets):
        yield attention.AttentionForward(dtype, head_dim, value_dim, **options)
        if head_dim <= attention.MAX_HEAD_DIM:
            yield attention.AttentionBackward(dtype, head_dim, value_dim, gradients="q", **options)


def _closed(specs: Iterable[Spec]) -> list[Spec]:
    return list(dict.fromkeys(relative for spec in specs for relative in spec.relatives()))


def core() -> list[Spec]:
    """What common models train with."""
    usual = (64, 64), (128, 128)
    return _closed(
        [
            *_attention(HALVES, attention.HEAD_DIM_BUCKETS),
            *_attention(["bfloat16"], [(128, 128), (256, 256)], softcap=True),
            *_attention(["bfloat16"], usual, dropout=True),
            *_attention(["bfloat16"], usual, bias="bool"),
        ]
    )


def everything() -> list[Spec]:
    """Adds each attention option by itself."""
    options: list[dict[str, Any]] = [
        {"softcap": True},
        {"alibi": True},
        {"dropout": True},
        {"bias": "bool"},
        {"bias": "bool", "bias_per_query": True},
    ]
    single = [_attention(HALVES, attention.HEAD_DIM_BUCKETS, **option) for option in options]
    wide = _attention(HALVES, attention.FORWARD_BUCKETS)
    return _closed([*core(), *wide, *(spec for specs in single for spec in specs)])


SETS = {"core": core, "all": everything}
