"""Chooses an implicit GEMM's tile, cluster and split-K from a model of its time, in cycles.

Unlike in a GEMM, memory is no limit, as taps find their pixels in the L2. And a weight's gradient
has few tiles, so its splits are cut to fill whole waves.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from operator import itemgetter

from ..base import ITEM_BYTES, ceil_div
from ..gemm.kernels import BLOCK_BYTES, Gemm, Problem, Raster
from ..gemm.rules import Plan
from ..tile_counter import run_length

_CLUSTERS = (1, 1), (2, 1), (1, 2)
_MOST_WAVES = 8
_LEAST_BLOCKS, _MOST_BLOCKS = 4, 4096
"""Of one part of a split K. The tensor cores truncate, so longer sums would drift."""
_BAND_BYTES = 16e6
"""Of the weights, which stay in the L2 while the pixels stream past."""
_STAGED_BYTE, _L2_BYTE, _LOADED_BYTE, _STORED_BYTE = 0.012, 1.1e-4, 0.001, 0.022
_CLUSTER, _SPLIT, _SPLIT_ELEMENT = 600, 4700, 0.0044
_LAST_EPILOGUE = 3.6
_SHARED_TILE, _NARROW_MMA = 1.06, 1.3
"""Relative times: of a tile that warpgroups share, and of an MMA of 64 columns."""


def _splits(tiles: int, blocks: int, clusters: int) -> set[int]:
    least, most = ceil_div(blocks, _MOST_BLOCKS), max(blocks // _LEAST_BLOCKS, 1)
    filling = (waves * clusters // tiles for waves in range(_MOST_WAVES + 1))
    return {min(max(splits, least), most) for splits in filling}


def _cycles(spec: Gemm, raster: Raster, waves: float, blocks: int) -> float:
    tiling, ctas = spec.tiling, raster.cluster_rows * raster.cluster_columns
    staged = BLOCK_BYTES * (tiling.rows + tiling.columns) * _STAGED_BYTE
    rows = tiling.rows / raster.cluster_columns + tiling.columns / raster.cluster_rows
    l2 = BLOCK_BYTES * rows * raster.clusters * ctas * _L2_BYTE
    mma = spec.block_cycles * (_NARROW_MMA if tiling.columns == 64 else 1)
    limit = (mma**6 + staged**6 + l2**6) ** (1 / 6)
    main_loop = blocks * (limit + BLOCK_BYTES * rows * _LOADED_BYTE)
    epilogue = tiling.rows * tiling.columns * ITEM_BYTES[spec.out_dtype] * _STORED_BYTE
    if tiling.ping_pong:
        busy = waves * max(main_loop, main_loop / 2 + epilogue) + _LAST_EPILOGUE * epilogue
    else:
        busy = waves * (main_loop * _SHARED_TILE + epilogue)
    return busy + _CLUSTER * (ctas - 1)


def plans(spec: Gemm, problem: Problem, sms: int) -> Iterator[tuple[float, Plan]]:
    """Every way to run it, with its cycles. `spec.tile` is ignored."""
    (m, n, k, _), whole_blocks = problem, problem.k * ITEM_BYTES[spec.a.dtype] // BLOCK_BYTES
    for tile, cluster in product(spec.tiles, _CLUSTERS):
        whole = replace(spec, tile=tile)
        tiling, clusters = whole.tiling, sms // (cluster[0] * cluster[1])
        columns = ceil_div(n, tiling.columns * cluster[1])
        tiles = ceil_div(m, tiling.rows * cluster[0]) * columns
        bands = 1 if spec.can_split else max(round(2 * n * k / _BAND_BYTES), 1)
        for splits in _splits(tiles, whole_blocks, clusters) if spec.can_split else (1,):
            form = whole.with_output(dtype="float32") if splits > 1 else whole
            count, blocks = tiles * splits, ceil_div(whole_blocks, splits)
            raster = Raster(min(clusters, count), *cluster, ceil_div(columns, bands), 1, splits)
            waves: float = ceil_div(count, clusters)
            if waves > 1:  # at the power limit, a last wave that leaves SMs idle runs faster
                waves -= 0.2 * (waves - count / clusters)
            cycles = _cycles(form, raster, waves, blocks)
            cycles += (splits > 1) * (_SPLIT + splits * m * n * _SPLIT_ELEMENT)
            run = run_length(count / clusters, blocks * form.block_cycles + 1000)
            yield cycles, Plan(form, raster, run)


@lru_cache(maxsize=4096)
def choose(spec: Gemm, problem: Problem, sms: int) -> Plan:
    return min(plans(spec, problem, sms), key=itemgetter(0))[1]
