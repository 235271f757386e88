"""Chooses a GEMM's tile, cluster, raster and split of K from a model of its time, in cycles."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from .base import ITEM_BYTES, ceil_div
from .gemm import BLOCK_BYTES, Gemm, Problem, Raster

_SPLITS = (1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 33, 66, 132)
_BAND_BYTES = 16e6
"""Of one operand, which stay in the L2 while the other streams past."""


class _Costs(NamedTuple):
    """In cycles. Fitted to timings of every plan; `benchmarks/gemm_sweep.py` checks them."""

    l2_byte: float
    """For all SMs together, when the L2 is the limit."""
    staged_byte: float
    """For one SM, when its own intake is the limit."""
    loaded_byte: float
    """What each load adds in any case, mostly through the power that it draws."""
    tile: float
    """Of a tile's start and end, where both warpgroups share it."""
    stored_byte: float
    activation: float
    """For each element."""
    last_epilogue: float
    """How much longer one warpgroup alone takes."""
    cluster: float
    split: float
    split_element: float
    memory_byte: float


_COSTS = _Costs(1.3e-4, 0.0145, 0.0019, 100, 0.022, 0.08, 3.6, 600, 5700, 0.0044, 5.5e-4)
_SHARING = {"": 1.04, "m": 0.96, "k": 1.0}
"""By what groups divide: the time of a 16-bit main loop that shares a tile, over taking turns."""


class Plan(NamedTuple):
    spec: Gemm
    """Plans are cached, so its run-time arguments are not the caller's."""
    raster: Raster


class _Shape(NamedTuple):
    """What one plan makes of a problem."""

    rows: int
    """In tiles of a cluster, like `columns`."""
    columns: int
    tickets: int
    blocks: int
    """Of K, for each ticket."""


def _shape(spec: Gemm, problem: Problem, cluster: tuple[int, int], splits: int) -> _Shape:
    """Groups are taken to be equal, and each to end half way through a tile."""
    (m, n, k, batches), tiling = problem, spec.tiling
    tile_rows, tile_columns = (
        tiling.rows * cluster[0],
        spec.tile_width * cluster[1],
    )
    rows, columns = ceil_div(m, tile_rows), ceil_div(n, tile_columns)
    tickets = rows * columns * batches * splits
    if spec.scheduler.divides == "m":
        tickets = min(m // tile_rows + (batches + 1) // 2, m) * columns
        rows = ceil_div(rows, batches)
    elif spec.scheduler.divides == "k":
        k = k // batches + spec.block_k // 2
    return _Shape(rows, columns, tickets, ceil_div(k, spec.block_k * splits))


def _raster(
    spec: Gemm, problem: Problem, cluster: tuple[int, int], splits: int, processors: int
) -> Raster:
    shape, tiling = _shape(spec, problem, cluster, splits), spec.tiling
    clusters = processors // (cluster[0] * cluster[1])
    sides = tiling.rows * cluster[0], tiling.columns * cluster[1]
    # Bands run along the longer side, whose operand is then read least often.
    flipped = shape.rows * sides[0] > shape.columns * sides[1]
    across, side = (shape.columns, sides[1]) if flipped else (shape.rows, sides[0])
    square = (clusters * sides[0] * sides[1]) ** 0.5 / side
    widest = max(square, _BAND_BYTES / (side * shape.blocks * BLOCK_BYTES))
    band = ceil_div(across, max(round(across / widest), 1))
    if spec.scheduler.divides == "m":
        band = band if flipped else max(band, round(square))
    else:
        clusters = min(clusters, shape.tickets)
    # Smaller operands may still be in the L2 at the next call.
    per_line = (problem.batches == 1) * problem.k * ITEM_BYTES[spec.a.dtype]
    streams_a = shape.columns == 1 and problem.m * per_line > _BAND_BYTES
    streams_b = shape.rows == 1 and problem.n * per_line > _BAND_BYTES
    caching = map(int, (streams_a, streams_b, shape.rows == 1))
    return Raster(clusters, *cluster, band, int(flipped), splits, *caching)


def plans(spec: Gemm, problem: Problem, processors: int) -> Iterator[Plan]:
    """Every way to run a GEMM. `spec.tile` is ignored."""
    for tile in spec.tiles:
        tiled = _with_tile(spec, tile)
        for cluster in ((1, 1), (2, 1), (1, 2)):
            whole = _shape(tiled, problem, cluster, 1)
            ctas = whole.tickets * cluster[0] * cluster[1]
            for splits in _SPLITS if spec.can_split else (1,):
                if splits == 1 or (4 * splits <= whole.blocks and splits * ctas <= 3 * processors):
                    form = tiled if splits == 1 else _for_partial_sums(tiled)
                    yield Plan(form, _raster(form, problem, cluster, splits, processors))


@cache
def _with_tile(spec: Gemm, tile: str) -> Gemm:
    return replace(spec, tile=tile)


@cache
def _for_partial_sums(spec: Gemm) -> Gemm:
    return spec.with_output(dtype=spec.partial_dtype)


def cycles(plan: Plan, problem: Problem) -> float:
    spec, raster, tiling = plan.spec, plan.raster, plan.spec.tiling
    shape = _shape(spec, problem, (raster.cluster_rows, raster.cluster_columns), raster.splits)
    ctas = min(raster.clusters, shape.tickets) * raster.cluster_rows * raster.cluster_columns
    # Rows past the end are zeros that TMA does not load.
    loaded = BLOCK_BYTES * (
        min(tiling.rows, problem.m) / raster.cluster_columns + tiling.columns / raster.cluster_rows
    )
    staged = BLOCK_BYTES * (tiling.rows + tiling.columns)
    area, costs = tiling.rows * tiling.columns, _COSTS
    limits = area / 32, loaded * ctas * costs.l2_byte, staged * costs.staged_byte
    # A soft maximum: a second limit that is near costs time too.
    main_loop = shape.blocks * (
        sum(limit**6 for limit in limits) ** (1 / 6) + loaded * costs.loaded_byte
    )
    epilogue = area * (
        ITEM_BYTES[spec.out_dtype] * costs.stored_byte + (not spec.is_linear) * costs.activation
    )
    # At the power limit, a last wave that leaves SMs idle runs the others a little faster.
    waves: float = ceil_div(shape.tickets, raster.clusters)
    waves -= 0.2 * (waves - shape.tickets / raster.clusters) * (waves > 1)
    if tiling.ping_pong:
        total = (
            waves * max(main_loop, (main_loop + 2 * epilogue) / 2) + costs.last_epilogue * epilogue
        )
    else:
        sharing = _SHARING[spec.scheduler.divides] if ITEM_BYTES[spec.a.dtype] == 2 else 1
        total = waves * (main_loop * sharing + epilogue + costs.tile)
    if raster.splits > 1:
        total += (
            costs.split
            + problem.batches * problem.m * problem.n * raster.splits * costs.split_element
        )
    m, n, k, batches = problem
    operands = k * (
        m * (1 if spec.scheduler.divides else batches)
        + n * (1 if spec.scheduler.divides == "k" else batches)
    )
    memory = operands * ITEM_BYTES[spec.a.dtype] * costs.memory_byte
    memory *= 1 + 0.4 * max(1 - ctas / 112, 0)  # fewer SMs keep too few bytes in flight
    return (total**4 + memory**4) ** (1 / 4) + costs.cluster * (
        raster.cluster_rows * raster.cluster_columns - 1
    )


@lru_cache(maxsize=4096)
def choose(spec: Gemm, problem: Problem, processors: int) -> Plan:
    return min(plans(spec, problem, processors), key=lambda plan: cycles(plan, problem))
