"""Chooses a GEMM's tile, cluster, raster and split-K from a model of its time, in cycles."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

from ..base import ITEM_BYTES, ceil_div
from ..tile_counter import run_length
from .compositions import activated, dense
from .kernels import BLOCK_BYTES, FEW_ROWS, THIN, Gemm, Problem, Raster
from .parts import Batched, Loader, Triangular

_FILLS = 0.5, 1, 2, 3
"""Split-K is weighed where it fills so many waves."""
_PAIRS, _QUADS = ((2, 1), (1, 2)), ((2, 2), (4, 1), (1, 4))
_STRANDED_SMS = 16
"""Clusters of four may leave two SMs idle in each of the 8 GPCs."""
_BAND_BYTES = 16e6
"""Of one operand, which stay in the L2 while the other streams past."""
_FEW_ROWS_BYTES = 8192
_LONG_GROUP, _SHORT_K = 8192, 256
_LEAST_TILE_CYCLES = 1000
"""What the scheduler's warp takes to find and to publish one."""
_GATHERED_ROW_CYCLES = 1.6
"""What a row that `cp.async` loads adds to a block."""
_STRADDLING = {16: (0.56, 1.46), 32: (0.24, 0.52), 64: (0.0, 0.38)}
"""For rows whose pitch is only a multiple of so many bytes, and which thus straddle the L2's lines:
the cycles that each adds to its SM's intake, and the share that it adds to the L2's work."""


class _Costs(NamedTuple):
    """In cycles. Fitted to timings of every plan; `benchmarks/gemm_sweep.py` checks them."""

    l2_byte: tuple[float, float] = 9.5e-5, 1.3e-4
    """For all SMs together, when the L2 is the limit: in up to two waves, and in more."""
    staged_byte: float = 0.0016
    """For one SM, when its own intake is the limit. The next three add to it."""
    requested_byte: float = 0.0114
    multicast_byte: float = 0.0067
    missing_line: float = 0.7
    """For each row of A or column of B that TMA fills with zeros."""
    block: float = 246
    """The least that a block takes, however small."""
    loaded_byte: float = 0.0019
    """What each load adds in any case, mostly through the power that it draws."""
    tile: float = 80
    """Of a tile's start and end, where both warpgroups share it."""
    stored_byte: float = 0.022
    activation: float = 0.08
    """For each element."""
    last_epilogue: tuple[float, float] = 0.64, 2.06
    """What the last one adds, in epilogues, as nothing hides it: if shared, and in ping-pong."""
    cluster: float = 70
    late_start: tuple[float, float] = 750, 1620
    """If too few SMs are free for the next kernel's start: without split-K, and with it."""
    split: float = 1900
    """More than its time on the GPU, as a further launch also costs the host."""
    split_part: float = 25
    split_round: float = 720
    """For each 8 parts, which `SplitSum` loads together."""
    split_element: float = 0.0022
    memory_byte: float = 5.5e-4
    wider_operand: float = 0.1
    """The share of its intake that one wave loses, if pairs of tiles of 64 rows share a wider B."""
    reread: float = 0.4
    """The share that an operand's time in memory grows by, if several clusters read it."""


_COSTS = _Costs()
_SHARING = 1.04
"""The time of a dense 16-bit main loop that shares a tile, relative to ping-pong."""


class Plan(NamedTuple):
    spec: Gemm
    """Plans are cached, so its run-time arguments are not the caller's."""
    raster: Raster
    run: int
    """See `run_length`."""


def _boxes(loader: Loader, lines: int, sharers: int) -> tuple[int, float]:
    """What TMA rounds the rows or columns up to, and the share of the last box that a CTA loads."""
    return min(lines, 64) if loader.transposed else 1, 1 / sharers


class _Form:
    """One tile and cluster of a spec, with all of the model that no size changes."""

    def __init__(self, spec: Gemm, cluster: tuple[int, int]) -> None:
        tiling, costs, self.cluster = spec.tiling, _COSTS, cluster
        self.specs = spec, spec.with_output(dtype=spec.partial_dtype)
        """Without split-K, and with it. Likewise `_epilogues`."""
        self.ctas, self.tiling = cluster[0] * cluster[1], tiling
        self._rows, self._columns = tiling.rows * cluster[0], spec.tile_width * cluster[1]
        self._divides, self._block_k = spec.scheduler.divides, spec.block_k
        self._is_plain = spec.scheduler == Batched()
        self._can_split = spec.can_split and spec.tile in self.specs[1].tiles
        self.mma_cycles = spec.block_cycles
        shared = zip(spec.operand_bytes, reversed(cluster), strict=True)
        self._staged = sum(
            size * (costs.staged_byte + (sharers > 1) * costs.multicast_byte)
            for size, sharers in shared
        )
        self._line_bytes = spec.line_bytes(spec.a), spec.line_bytes(spec.b)
        self._requested = (
            tiling.rows * self._line_bytes[0] / cluster[1],
            tiling.columns * self._line_bytes[1] / cluster[0],
        )
        self._staged += sum(self._requested) * costs.requested_byte
        sides = cluster if cluster[0] != cluster[1] else (tiling.rows, tiling.columns)
        self._goes_across = sides[0] > sides[1]
        """Whether neighbouring clusters of one wave share A: they share what a cluster does not."""
        self._shares_wider = cluster == (2, 1) and tiling.columns > tiling.rows == 64
        self._boxes = (
            _boxes(spec.a, tiling.rows, cluster[1]),
            _boxes(spec.b, tiling.columns, cluster[0]),
        )
        self.least_block = max(self.mma_cycles, self._staged, costs.block)
        self._gathering = 0 if spec.a.uses_tma else tiling.rows * _GATHERED_ROW_CYCLES
        self._sharing = _SHARING if ITEM_BYTES[spec.a.dtype] == 2 and not self._divides else 1
        activation = (not spec.is_linear) * costs.activation
        self._is_triangular = isinstance(spec.scheduler, Triangular)
        stored_byte = costs.stored_byte * (1 + self._is_triangular)
        self._epilogues = [
            tiling.rows * tiling.columns * (size * stored_byte + activation)
            for size in (ITEM_BYTES[form.out_dtype] for form in self.specs)
        ]

    def shape(self, problem: Problem) -> tuple[int, int, int, int]:
        """How many rows and columns of cluster tiles, such tiles in all, and blocks of K there are.

        Groups are taken to be equal, and each to end half way through a tile.
        """
        m, n, k, batches = problem
        rows, columns = -(-m // self._rows), -(-n // self._columns)
        work_count = rows * columns * batches
        if self._divides == "m":
            work_count = min(m // self._rows + (batches + 1) // 2, m) * columns
            rows = ceil_div(rows, batches)
        elif self._is_triangular:
            work_count = ceil_div(columns * (columns + 1) // 2, self.ctas) * batches
        elif self._divides == "k":
            k = k // batches + self._block_k // 2
        return rows, columns, work_count, -(-k // self._block_k)

    def outgrows(self, problem: Problem) -> bool:
        """Whether half of each cluster would have nothing to compute."""
        (rows, columns), (m, n, _, _) = self.cluster, problem
        return (rows > 1 and 2 * m <= self._rows) or (columns > 1 and 2 * n <= self._columns)

    def misfits_groups(self, problem: Problem) -> bool:
        """In 16 bits, multicast gains groups of rows only about 1%.

        A taller cluster wastes more than that at each group's end, and a short K waits for both.
        """
        if self._divides != "m" or ITEM_BYTES[self.specs[0].a.dtype] != 2:
            return False
        is_wasteful = self.cluster[0] > 1 and problem.m < _LONG_GROUP * problem.batches
        return is_wasteful or (self.ctas > 1 and problem.k <= _SHORT_K)

    def clusters(self, sms: int) -> int:
        """How many run at once."""
        return (sms if self.ctas <= 2 else sms - _STRANDED_SMS) // self.ctas

    def _is_one_grid(self, problem: Problem, work_count: int, sms: int) -> bool:
        """Whether one wave takes it, and has several rows and columns of clusters."""
        is_grid = self._is_plain and problem.m > self._rows and problem.n > self._columns
        return is_grid and work_count <= self.clusters(sms)

    def splits(self, work_count: int, blocks: int, sms: int) -> list[int]:
        """Those that are worth weighing, in order. Clusters of four take only one wave."""
        clusters, most = self.clusters(sms), max(blocks // 2, 1)
        if self.ctas > 2 and work_count > clusters:
            return []
        if not self._can_split or work_count > 1.5 * clusters:
            return [1]
        fills = _FILLS[:2] if self.ctas > 2 else _FILLS
        counts = (min(int(fill * clusters / max(work_count, 1)), most) for fill in fills)
        return sorted({1, *counts} - {0})

    def cycles(
        self,
        problem: Problem,
        work_count: int,
        blocks: int,
        is_split: bool,
        sms: int,
        straddling: tuple,
    ) -> tuple[float, int]:
        """What the SMs take, and how many are busy. `straddling` is A's and B's."""
        clusters, costs = self.clusters(sms), _COSTS
        ctas, epilogue = min(clusters, work_count) * self.ctas, self._epilogues[is_split]
        a, b = self._requested
        (intake_a, share_a), (intake_b, share_b), loaded = *straddling, a + b
        (box_a, of_a), (box_b, of_b) = self._boxes
        missing = (-problem.m % box_a * of_a + -problem.n % box_b * of_b) * self.tiling.depth
        intake = self._staged + (a * intake_a + b * intake_b) / BLOCK_BYTES
        intake += missing * costs.missing_line / -(-work_count // clusters)
        l2 = (loaded + a * share_a + b * share_b) * ctas * costs.l2_byte[work_count > 2 * clusters]
        # A soft maximum: a second limit that is near costs time too.
        limit = (self.mma_cycles**6 + intake**6 + l2**6 + costs.block**6) ** (1 / 6)
        if self._shares_wider and self._is_one_grid(problem, work_count, sms):
            limit += costs.wider_operand * intake
        main_loop = blocks * (limit + loaded * costs.loaded_byte + self._gathering)
        waves: float = -(-work_count // clusters)
        if waves > 1:  # at the power limit, a last wave that leaves SMs idle runs a little faster
            waves -= 0.2 * (waves - work_count / clusters)
        if self.tiling.ping_pong:
            each = max(main_loop, main_loop / 2 + epilogue)
            busy = waves * each
        else:
            busy = waves * (main_loop * self._sharing + epilogue + costs.tile)
        busy += costs.last_epilogue[self.tiling.ping_pong] * epilogue
        return max(busy, (waves - 1) * _LEAST_TILE_CYCLES * self.ctas), ctas

    def plan(self, problem: Problem, splits: int, sms: int) -> Plan:
        (rows, columns, work_count, blocks), spec = self.shape(problem), self.specs[splits > 1]
        work_count, blocks, clusters = work_count * splits, -(-blocks // splits), self.clusters(sms)
        sides = self._rows, self.tiling.columns * self.cluster[1]
        # Bands run along the longer side, whose operand is then read least often.
        flipped = rows * sides[0] > columns * sides[1]
        across, side = (columns, sides[1]) if flipped else (rows, sides[0])
        square = (clusters * sides[0] * sides[1]) ** 0.5 / side
        widest = max(square, _BAND_BYTES / (side * blocks * self._line_bytes[flipped]))
        band = ceil_div(across, max(round(across / widest), 1))
        if self._is_one_grid(problem, work_count, sms):
            flipped, band = self._goes_across, columns if self._goes_across else rows
        if self._divides == "m":
            band = band if flipped else max(band, round(square))
        else:
            clusters = min(clusters, work_count)
        # Smaller operands may still be in the L2 at the next call.
        per_line = (problem.batches == 1) * problem.k * ITEM_BYTES[spec.a.dtype]
        streams_a = columns == 1 and problem.m * per_line > _BAND_BYTES
        streams_b = rows == 1 and problem.n * per_line > _BAND_BYTES
        caching = map(int, (streams_a, streams_b))
        raster = Raster(clusters, *self.cluster, band, int(flipped), splits, *caching)
        tile_cycles = blocks * self.mma_cycles + _LEAST_TILE_CYCLES
        run = run_length(work_count / clusters, tile_cycles) if self.ctas <= 2 else 0
        return Plan(spec, raster, run)


@cache
def _forms(spec: Gemm) -> list[_Form]:
    is_one_column = isinstance(spec.scheduler, Triangular) or spec.output.takes_whole_rows
    shares_a = spec.a.uses_tma and not is_one_column
    # Beside gathered rows, a shared B saves less than the taller tiles waste at a group's end.
    shares_b = spec.b.uses_tma and (spec.a.uses_tma or spec.a.transposed)
    is_plain = spec.scheduler == Batched() and spec.a.uses_tma and spec.b.uses_tma
    clusters = [
        (rows, columns)
        for rows, columns in ((1, 1), *_PAIRS, *_QUADS * is_plain)
        if (shares_b or rows == 1) and (shares_a or columns == 1)
    ]
    tiled = [replace(spec, tile=tile) for tile in spec.tiles]
    # Each CTA loads an equal part of B's tile, in whole groups of 8 rows.
    return [_Form(x, shape) for shape in clusters for x in tiled if x.tile_width >= 8 * shape[0]]


def plans(spec: Gemm, problem: Problem, sms: int) -> Iterator[Plan]:
    """Every way to run a GEMM. `spec.tile` is ignored."""
    for form in _forms(spec):
        _, _, work_count, blocks = form.shape(problem)
        yield from (
            form.plan(problem, splits, sms) for splits in form.splits(work_count, blocks, sms)
        )


def _straddling(loader: Loader, size: int, k: int) -> tuple[float, float]:
    """Of a contiguous operand, so that a view gets the same plan, and thus the same bits."""
    pitch = (size if loader.transposed else k) * ITEM_BYTES[loader.dtype]
    return _STRADDLING.get(math.gcd(pitch, BLOCK_BYTES), (0.0, 0.0))


@lru_cache(maxsize=4096)
def choose(spec: Gemm, problem: Problem, sms: int, most_ctas: int = 4) -> Plan:
    """The fastest of `plans`, in clusters of at most so many CTAs."""
    _, form, splits = _fastest(spec, problem, sms, most_ctas)
    return form.plan(problem, splits, sms)


@lru_cache(maxsize=16)
def _fastest(spec: Gemm, problem: Problem, sms: int, most_ctas: int) -> tuple[float, _Form, int]:
    """Its cycles, form and splits. Each new shape pays for this, so a bound rules most out."""
    (m, n, k, batches), divides, costs = problem, spec.scheduler.divides, _COSTS
    line = k * ITEM_BYTES[spec.a.dtype] * costs.memory_byte
    of_a = line * m * (1 if divides else batches) / spec.a.compression
    of_b = line * n * (1 if divides == "k" else batches * (1 if divides else spec.b.halves))
    per_split = costs.split_part + batches * m * n * costs.split_element
    least, best = math.inf, None
    straddling = _straddling(spec.a, m, k), _straddling(spec.b, n, k)
    for form in _forms(spec):
        if form.ctas > most_ctas or form.outgrows(problem) or form.misfits_groups(problem):
            continue
        rows, columns, whole_work, whole_blocks = form.shape(problem)
        if whole_work * form.ctas * whole_blocks * form.least_block >= least * sms:
            continue
        # Groups are unequal, so their mean does not tell which are read again.
        reread = 0 if divides else of_a * (columns > 1) + of_b * (rows > 1)
        memory = of_a + of_b + costs.reread * reread
        for splits in form.splits(whole_work, whole_blocks, sms):
            total = costs.split + splits * per_split + -(-splits // 8) * costs.split_round
            total *= splits > 1
            if max(total, memory) >= least:
                break
            work_count, blocks = whole_work * splits, -(-whole_blocks // splits)
            if (
                total + -(-work_count // form.clusters(sms)) * 0.8 * blocks * form.least_block
                >= least
            ):
                continue
            busy, ctas = form.cycles(problem, work_count, blocks, splits > 1, sms, straddling)
            total = ((total + busy) ** 4 + memory**4) ** (1 / 4) + costs.cluster * (form.ctas > 1)
            # The next GEMM needs as many clusters again, and `SplitSum` only a few SMs.
            is_late = ctas > 0.91 * sms if splits > 1 else 2 * work_count > form.clusters(sms)
            total += costs.late_start[splits > 1] * is_late
            if total < least:
                least, best = total, (form, splits)
    assert best
    return least, *best


def prefers_few_rows(problem: Problem, sms: int, item_bytes: int = 2) -> bool:
    """`FewRows` never splits K, so its columns alone must keep enough SMs loading.

    TMA is faster beyond one wave and on long rows, if it can address them.
    """
    (m, n, k, batches), wave = problem, 2 * FEW_ROWS * sms
    is_faster = (n <= wave and k * item_bytes <= _FEW_ROWS_BYTES) or k * item_bytes % 16 > 0
    return m <= FEW_ROWS and batches == 1 and 6 * n >= wave and is_faster


def prefers_thin(problem: Problem, sms: int) -> bool:
    """TMA takes as long for a row of 64 bytes as for one of 128. That shows from a few waves on."""
    m, n, k, _ = problem
    return max(n, k) <= THIN and (n | k) % 8 == 0 and m >= 1024 * sms


def _pass_cycles(problem: Problem) -> float:
    """Of a further kernel that reads and writes the output."""
    elements = problem.batches * problem.m * problem.n
    return _COSTS.split + _COSTS.split_round + elements * _COSTS.split_element


@lru_cache(maxsize=1024)
def prefers_unaligned_store(spec: Gemm, problem: Problem, sms: int) -> bool:
    """It has fewer tiles and no split-K. The other way is to pad the rows, and then trim them."""
    direct, padded = (_fastest(x, problem, sms, 4)[0] for x in (spec.unaligned(), spec))
    return direct < padded + _pass_cycles(problem)


@lru_cache(maxsize=1024)
def prefers_unfused(problem: Problem, activation: str, sms: int) -> bool:
    """Fusing rules out split-K and the finer tiles. In one long wave, a launch costs less."""
    if problem.k % 8 and prefers_few_rows(problem, sms):  # which spares a copy of the weight
        return True
    if problem.m * problem.n > 128 * 256 * sms or problem.k < 1024:
        return False
    specs = dense("bfloat16", "bfloat16"), activated("bfloat16", activation)
    plain, fused = (replace(spec, tile="") for spec in specs)  # as `choose` will ask for them
    halved = problem._replace(n=problem.n // fused.b.halves)
    apart = _fastest(plain, problem, sms, 4)[0] + _pass_cycles(problem)
    return apart < _fastest(fused, halved, sms, 4)[0]
