"""Chooses between widening a weight in the GEMM's registers, and widening it first.

Times are in cycles of an H100.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..base import ceil_div
from ..gemm.kernels import Problem
from .formats import FORMATS
from .kernels import TILINGS, QuantizedGemm

_PER_K = {16: 11.5, 64: 19.0, 128: 26.0, 256: 20.0}
"""Of a tile, by its tokens."""
_PER_TILE, _PER_TILE_TOKEN, _PER_KERNEL = 1500, 12, 4000
_MEMORY_BYTES, _L2_BYTES, _MULTIPLY_ADDS = 1700, 3500, 1950
"""In a cycle. The last is that of one SM in the plain GEMM."""
_MOST_SPLITS = 16


class Plan(NamedTuple):
    cycles: float
    tokens: int
    splits: int
    split_k: int
    ctas: int
    leaders: int = 0


def _tile(spec: QuantizedGemm, k: int) -> float:
    return _PER_TILE + _PER_TILE_TOKEN * spec.tokens + _PER_K[spec.tokens] * k


def _total(spec: QuantizedGemm, problem: Problem, tiles: float, splits: int) -> float:
    """`tiles` is the time of the busiest SM."""
    m, n, k, batches = problem
    memory = min(batches, m) * n * k / FORMATS[spec.format].per_byte / _MEMORY_BYTES
    summing = _PER_KERNEL + 8 * splits * m * n / _L2_BYTES if splits > 1 else 0
    return max(tiles, memory) + summing


def _even(spec: QuantizedGemm, problem: Problem, splits: int, sms: int) -> Plan:
    (m, n, k, batches), block_k = problem, spec.tiling.block_k
    split_k = ceil_div(k, splits * block_k) * block_k
    splits, busy = ceil_div(k, split_k), min(batches, m)
    # Experts get unequal shares, so each has half a tile to spare.
    token_tiles = ceil_div(m, spec.tokens) if busy == 1 else max(m / spec.tokens + busy / 2, busy)
    tiles = round(token_tiles * ceil_div(n, spec.tile_rows) * splits)
    cycles = _total(spec, problem, ceil_div(tiles, sms) * _tile(spec, split_k), splits)
    return Plan(cycles, spec.tokens, splits, split_k, min(tiles, sms))


def _uneven(spec: QuantizedGemm, problem: Problem, sms: int) -> Iterator[Plan]:
    """The SMs that one wave leaves idle take the end of every tile's K."""
    (m, n, k, batches), block_k = problem, spec.tiling.block_k
    tiles = ceil_div(m, spec.tokens) * ceil_div(n, spec.tile_rows)
    if batches == 1 and tiles < sms:
        ends = ceil_div(tiles, sms - tiles)
        overheads = (ends - 1) * _tile(spec, 0) / _PER_K[spec.tokens]
        split_k = ceil_div(int(ends * k + overheads), (ends + 1) * block_k) * block_k
        if ends > 1 and split_k < k:
            cycles = _total(spec, problem, _tile(spec, split_k), 2)
            yield Plan(cycles, spec.tokens, 2, split_k, sms, leaders=tiles)


def _widening_first(format: str, problem: Problem, sms: int) -> float:
    m, n, k, batches = problem
    widening = batches * n * k * (2 + 1 / FORMATS[format].per_byte) / _MEMORY_BYTES
    reading = 2 * min(batches, m) * n * k / _MEMORY_BYTES
    return 3 * _PER_KERNEL // 2 + widening + max(m * n * k / (sms * _MULTIPLY_ADDS), reading)


def plans(format: str, problem: Problem, sms: int) -> Iterator[Plan]:
    for tokens in TILINGS:
        spec = QuantizedGemm(format, "bfloat16", tokens=tokens)
        for splits in range(1, _MOST_SPLITS + 1) if problem.m <= 8 * tokens else [1]:
            yield _even(spec, problem, splits, sms)
        yield from _uneven(spec, problem, sms)


@lru_cache(maxsize=1024)
def choose(format: str, problem: Problem, sms: int) -> Plan | None:
    """None where widening first is faster. `problem.batches` counts experts, which share `m`."""
    best = min(plans(format, problem, sms))
    return best if best.cycles < _widening_first(format, problem, sms) else None
