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

_PER_K = {16: 13.5, 64: 16.5, 128: 21.0, 256: 19.0}
"""Of a tile, by its tokens."""
_PER_TILE, _PER_TILE_TOKEN, _PER_KERNEL = 1500, 12, 4000
_MEMORY_BYTES, _L2_BYTES, _MULTIPLY_ADDS = 1700, 2500, 1950
"""In a cycle. The last is that of one SM in the plain GEMM."""
_MOST_SPLITS = 16


class Plan(NamedTuple):
    cycles: float
    tokens: int
    splits: int
    split_k: int
    ctas: int


def _plan(spec: QuantizedGemm, problem: Problem, splits: int, sms: int) -> Plan:
    (m, n, k, batches), block_k = problem, spec.tiling.block_k
    split_k = ceil_div(k, splits * block_k) * block_k
    splits, busy = ceil_div(k, split_k), min(batches, m)
    # Experts get unequal shares, so each has half a tile to spare.
    token_tiles = ceil_div(m, spec.tokens) if busy == 1 else max(m / spec.tokens + busy / 2, busy)
    tiles = round(token_tiles * ceil_div(n, spec.tile_rows) * splits)
    per_tile = _PER_TILE + _PER_TILE_TOKEN * spec.tokens + _PER_K[spec.tokens] * split_k
    memory = busy * n * k / FORMATS[spec.format].per_byte / _MEMORY_BYTES
    cycles = max(ceil_div(tiles, sms) * per_tile, memory)
    if splits > 1:
        cycles += _PER_KERNEL + 8 * splits * m * n / _L2_BYTES
    return Plan(cycles, spec.tokens, splits, split_k, min(tiles, sms))


def _widening_first(format: str, problem: Problem, sms: int) -> float:
    m, n, k, batches = problem
    widening = batches * n * k * (2 + 1 / FORMATS[format].per_byte) / _MEMORY_BYTES
    reading = 2 * min(batches, m) * n * k / _MEMORY_BYTES
    return 2 * _PER_KERNEL + widening + max(m * n * k / (sms * _MULTIPLY_ADDS), reading)


def plans(format: str, problem: Problem, sms: int) -> Iterator[Plan]:
    for tokens in TILINGS:
        spec = QuantizedGemm(format, "bfloat16", tokens)
        for splits in range(1, _MOST_SPLITS + 1) if problem.m <= 8 * tokens else [1]:
            yield _plan(spec, problem, splits, sms)


@lru_cache(maxsize=1024)
def choose(format: str, problem: Problem, sms: int) -> Plan | None:
    """None where widening first is faster. `problem.batches` counts experts, which share `m`."""
    best = min(plans(format, problem, sms))
    return best if best.cycles < _widening_first(format, problem, sms) else None
