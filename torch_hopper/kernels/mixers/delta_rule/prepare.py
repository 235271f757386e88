"""Computes an item's C, P and factors. A CTA is one warpgroup, and several share an SM.

One tile holds P up to its diagonal and A^T above it. A goes through shared memory to two warps, in
which each thread solves for one row of C by substitution, in fp32.
"""

from dataclasses import replace

from ....specs.base import SHARED_BYTES
from ....specs.mixers.delta_rule import CHUNK, DeltaPrepare, Factor, factor_bytes
from ...common import ptx, tma
from ...common.dsl import Float32, Value, cta_index, loop, select, thread_index, when
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.mma import Accumulator, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.shared import Arena, Tile
from ...common.wgmma import Registers
from .. import staging
from ..sequences import sequence_map
from ..staging import Target
from . import channel_gate, chunks, head_gate
from .chunks import Chunk, Factors, matrix_map
from .gate import Item
from .precision import fp16_scales

_PITCH = 4 * CHUNK + 16
"""Of A's rows, so that neither its stores nor its loads have bank conflicts."""
_TILE_BYTES, _SMALL_BYTES = 2 * CHUNK * CHUNK, 1664
_SMALLEST_SQUARE = 2.0**-120
_MOST_REPETITION = 4.0
"""Of a key's squared overlaps with later ones, times its beta's square. Up to there, one rounding
of the errors changes a gate's gradient by less than 1%."""


class Prepare(Kernel[DeltaPrepare]):
    @property
    def _scratch_bytes(self) -> int:
        return 4 * _TILE_BYTES if self.spec.gates_channels else CHUNK * _PITCH

    @property
    def _shared_bytes(self) -> int:
        return 4 * CHUNK * self.spec.key_tile + self._scratch_bytes + _SMALL_BYTES

    def tensor_maps(self) -> Maps:
        spec, problem = self.spec, self.spec.problem
        items, sequences = spec.workspace.slots * problem.heads, problem.sequences
        maps = {"pairs": matrix_map(spec.workspace.pairs, 2 * items, CHUNK, CHUNK)}
        for name, tensor in (("q", spec.inputs.q), ("k", spec.inputs.k)):
            maps[name] = sequence_map(tensor, sequences, problem.key_heads, CHUNK, CHUNK)
        if spec.gates_channels:
            maps["decayed"] = matrix_map(
                spec.workspace.decayed, 4 * items, CHUNK, problem.key_width
            )
        return maps

    def launch(self) -> Launch:
        spec, size = self.spec, self._shared_bytes
        ctas_per_sm = min(2 if spec.gates_channels else 4, SHARED_BYTES // (size + 1024))
        return Launch(spec.workspace.slots * spec.problem.heads, 128, size, ctas_per_sm=ctas_per_sm)

    def run(self, maps: Maps) -> None:
        spec, arena = self.spec, Arena(size=self._shared_bytes)
        q, k = (SharedMatrix(arena.tiles(CHUNK, spec.key_tile), spec.dtype) for _ in range(2))
        self.maps, self._scratch = maps, arena.take(self._scratch_bytes, 1024)
        factors, self._maxima = Factors(arena.take(Factor.Q_SCALE), False), arena.take(48)
        self._lengths = arena.take(8 * CHUNK)
        self._loaded = PipelineState(Pipeline(arena, 1).add_producers())
        initialise_pipelines(arena)
        await_earlier_kernels()
        slot, head = ptx.unsigned_divmod(cta_index(), spec.problem.heads)
        chunk, warp = Chunk.in_slot(spec.problem.sequences, slot), ptx.warp_index()
        item = Item(spec.problem, chunk, head, warp, q, k, spec.inputs.g, factors)
        size = factor_bytes(spec.key_tile, spec.gates_channels)
        self._factors = ptx.advanced(spec.workspace.factors, (cta_index(), size))
        with when(chunk.exists):
            self._prepare(item)

    def _prepare(self, item: Item) -> None:
        warp, factors = item.warp, item.factors
        with when(warp == 0):
            self._load(item)
        self._loaded.wait_full()
        diagonal = self._find_norms(item)
        ptx.sync_threads()
        with when(warp == 0):
            self._write_factors(item)

        rows, columns = PerRow.indices(warp), PerColumn.indices(CHUNK)
        pairs = self._decayed_pairs(item, where(rows == columns, diagonal, 0.0))
        q_rows, k_rows = (factors.rows(norm, warp) for norm in (Factor.Q_NORM, Factor.K_NORM))
        k_columns = factors.columns(Factor.K_NORM)
        if self.spec.gates_channels:
            q_rows *= PerRow.load(self._lengths, warp)
            k_rows *= PerRow.load(self._lengths + 4 * CHUNK, warp)
            k_columns *= PerColumn.load(self._lengths + 4 * CHUNK, CHUNK)
        pairs *= k_columns
        scores = (pairs * (q_rows * item.problem.scale)).tril(warp)
        overlaps = (pairs * k_rows).triu(warp, 1)
        beta = factors.rows(Factor.BETA, warp)
        repetition = (overlaps * overlaps).reduce_rows() * (beta * beta)
        if self.spec.gates_channels:
            tma.wait_sources_read()
            ptx.sync_threads()
        addresses = rows * 4 + (columns * _PITCH + self._scratch)
        elementwise(lambda at, value: ptx.store("shared", at, [value]), addresses, overlaps)

        # Behind the barrier in `_maxima_of`, q and k are free to hold the results.
        corrections, staged = (Tile(x.tile.address, CHUNK, CHUNK) for x in (item.q, item.k))
        largest, repeats = self._maxima_of(warp, 0, scores.values, repetition.values)
        self._write_scalar("repeats", select(repeats > _MOST_REPETITION, 1.0, 0.0))
        scale, inverse = fp16_scales(largest)
        self._write_scalar("of_scores", inverse)
        SharedMatrix(staged, "float16").store(scores * scale, warp)
        self._solve(item, corrections)
        ptx.fence_async_proxy()
        ptx.sync_threads()
        targets = (Target(self.maps["pairs"], [0, 2 * item.index + index]) for index in range(2))
        staging.send(warp, *zip((corrections, staged), targets, strict=True))
        tma.wait_sources_read()

    def _load(self, item: Item) -> None:
        """By one warp."""
        problem, chunk, full, lane = item.problem, item.chunk, self._loaded.full, ptx.lane_index()
        coordinates = chunk.coordinates(chunks.key_head_of(problem, item.head))
        with when(ptx.elected()):
            full.arrive_expecting(2 * item.q.tile.size)
            tma.load_tile(self.maps["q"], item.q.tile, coordinates, full)
            tma.load_tile(self.maps["k"], item.k.tile, coordinates, full)
        tokens, beta = (2 * lane, 2 * lane + 1), self.spec.inputs.beta
        places = ((chunk.address(beta, x, item.head), x < chunk.tokens) for x in tokens)
        betas = [chunks.load_beta(problem, *place) for place in places]
        logs = [Float32(0)] * 2 if self.spec.gates_channels else head_gate.log_decays(item)
        for factor, pair in ((Factor.BETA, betas), (Factor.LOG_DECAY, logs)):
            ptx.store("shared", item.factors.address + 8 * lane, pair, offset=int(factor))

    def _find_norms(self, item: Item) -> PerRow:
        """Under a gate for each channel, q and k become fp16 of length 1, and it returns q . k."""
        units = []
        for index, matrix in enumerate((item.q, item.k)):
            tile, offset = matrix.load(item.warp), 4 * CHUNK * index
            squares = (tile * tile).reduce_rows()
            norms = PerRow(chunks.inverse_norm(item.problem, square) for square in squares)
            norms.store(item.factors.address + (Factor.Q_NORM + offset), item.warp)
            if self.spec.gates_channels:
                squares = elementwise(ptx.fmax, squares, _SMALLEST_SQUARE)
                inverse = PerRow(ptx.compute("rsqrt.approx.f32", Float32, x) for x in squares)
                (squares * inverse).store(self._lengths + offset, item.warp)
                units.append(replace(matrix, dtype="float16"))
                units[-1].store(tile * inverse, item.warp)
        if not units:
            return PerRow([0.0, 0.0])
        ptx.sync_warp()
        return (units[0].load(item.warp) * units[1].load(item.warp)).reduce_rows()

    def _write_factors(self, item: Item) -> None:
        """By one warp, with two tokens in each lane."""
        lane, kept = ptx.lane_index(), (Factor.Q_NORM, Factor.K_NORM, Factor.LOG_DECAY, Factor.BETA)
        address = item.factors.address + 8 * lane
        pairs = {x: ptx.load("shared", address, Float32, 2, offset=int(x)) for x in kept}
        logs, scale = pairs[Factor.LOG_DECAY], item.problem.scale

        def decayed(norm: Factor, logs: list[Value]) -> list[Value]:
            return [x * ptx.exp2(log) for x, log in zip(pairs[norm], logs, strict=True)]

        pairs[Factor.Q_SCALE] = [x * scale for x in decayed(Factor.Q_NORM, logs)]
        pairs[Factor.K_SCALE] = decayed(Factor.K_NORM, logs)
        if not self.spec.gates_channels:
            last = ptx.shuffle(logs[1], 31)
            pairs[Factor.END] = decayed(Factor.K_NORM, [last - log for log in logs])
            self._write_scalar("decay", ptx.exp2(last))
        for factor, pair in pairs.items():
            ptx.store("global", ptx.advanced(self._factors, (lane, 8)), pair, offset=int(factor))

    def _decayed_pairs(self, item: Item, diagonal: RegisterTile) -> RegisterTile:
        if not self.spec.gates_channels:
            return head_gate.decayed_pairs(item)
        pairs, scratch = Accumulator(CHUNK), Tile(self._scratch, CHUNK, CHUNK)
        pairs.set(diagonal)
        decays = self._factors + int(Factor.END)
        results = channel_gate.Decayed(self.spec.dtype, self.maps["decayed"], decays, self._lengths)
        units = item._replace(
            q=replace(item.q, dtype="float16"), k=replace(item.k, dtype="float16")
        )
        for panel in loop(0, self.spec.key_tile // 64):
            channel_gate.add_decayed_pairs(units, panel, pairs, scratch, results)
        return pairs.tile

    def _maxima_of(self, warp: Value, first_slot: int, *lists: list[Value]) -> list[Value]:
        """Each list's largest magnitude in all threads."""
        slots = [self._maxima + 16 * (first_slot + index) for index in range(len(lists))]
        for slot, values in zip(slots, lists, strict=True):
            largest = ptx.tree_reduce(ptx.fmax, list(map(ptx.fabs, values)))
            largest = ptx.lanes_reduce(ptx.fmax, largest, 32)
            ptx.store("shared", slot + 4 * warp, [largest], ptx.lane_index() == 0)
        ptx.sync_threads()
        return [ptx.tree_reduce(ptx.fmax, ptx.load("shared", slot, Float32, 4)) for slot in slots]

    def _write_scalar(self, name: str, value: Value) -> None:
        offset = Factor.SCALARS + 4 * chunks.Scalars._fields.index(name)
        ptx.store("global", self._factors, [value], thread_index() == 0, offset)

    def _solve(self, item: Item, corrections: Tile) -> None:
        """Row i of C is the x of x (I + beta A) = A_i. CTAs differ in which warps work."""
        half = (item.warp + cta_index()) & 3
        index, row = 32 * half + ptx.lane_index(), Registers(CHUNK, Float32(0))

        def load(address: Value, count: int) -> list[Value]:
            offsets = range(0, 4 * count, 16)
            return [x for at in offsets for x in ptx.load("shared", address, Float32, 4, offset=at)]

        def eliminate(tokens: range) -> None:
            x = row.get()
            for token in tokens:
                address = item.factors.address + (Factor.BETA + 4 * token)
                update = -x[token] * ptx.load("shared", address, Float32)[0]
                overlaps = load(self._scratch + token * _PITCH, token)
                x[:token] = map(ptx.fma, overlaps, [update] * token, x)
            row.set(x)

        with when(half < 2):
            row.set(load(self._scratch + index * _PITCH, CHUNK))
            with when(half == 1):
                eliminate(range(CHUNK - 2, 30, -1))
            eliminate(range(30, 0, -1))
        scale, inverse = fp16_scales(*self._maxima_of(item.warp, 2, row.get()))
        self._write_scalar("of_corrections", inverse)
        with when(half < 2):
            words = ptx.pack([value * scale for value in row.get()], "float16")
            for first in range(0, len(words), 4):
                address = corrections.lane_address(index, 2 * first)
                ptx.store("shared", address, words[first : first + 4])
