"""Computes C, P and the factors of a chunk, for a few heads with the same keys.

A CTA is one warpgroup, and several share an SM. One tile holds P up to its diagonal and A^T above
it. Where the scans cannot take q and k as given, it also writes their copies: decayed by each
channel's gate, or bf16 of fp16.
"""

from collections.abc import Callable
from functools import partial

from ....specs.base import SHARED_BYTES
from ....specs.mixers.delta_rule import CHUNK, COPIES, MOST_PREPARED_HEADS, DeltaPrepare, Factor
from ...common import ptx, tma
from ...common.dsl import Float32, Int32, Value, Var, cta_index, loop, maximum, thread_index, when
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.mma import Accumulator, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerRow, RegisterTile, column_offsets, first_column, where
from ...common.shared import Arena, Tile
from .. import staging
from ..sequences import sequence_map
from ..staging import Target, columns_of
from . import channel_gate, chunks, head_gate, sensitivity
from .channel_gate import Gates
from .chunks import Chunk, Factors, gate_map, load_tiles, matrix_map
from .gate import Item
from .pairs import all_boxes, pair_maps
from .precision import in_either_precision, in_parts, operand
from .sensitivity import Keys
from .solve import Solver
from .sums import local_diagonal, local_products

_TILE_BYTES, _EXCHANGE_BYTES = 2 * CHUNK * CHUNK, 128
_SMALL_BYTES = MOST_PREPARED_HEADS * Factor.Q_SCALE + _EXCHANGE_BYTES + 16


class Prepare(Kernel[DeltaPrepare]):
    _first_part = 0
    """Of C and P: the first that it writes."""

    @property
    def _sizes(self) -> list[int]:
        """In bytes: of q and k, which the parts of C and P replace; of the gates; of scratch."""
        spec = self.spec
        return [
            max(4 * CHUNK * spec.key_tile, 4 * _TILE_BYTES),
            4 * CHUNK * spec.key_tile * spec.gates_channels,
            max(spec.operand_copies * _TILE_BYTES, Solver.BYTES),
        ]

    def tensor_maps(self) -> Maps:
        spec, problem, copies = self.spec, self.spec.problem, self.spec.operand_copies
        items, sequences = spec.workspace.slots * problem.heads, problem.sequences
        maps = pair_maps(spec.workspace, items)
        for name, tensor in (("q", spec.inputs.q), ("k", spec.inputs.k)):
            maps[name] = sequence_map(tensor, sequences, problem.key_heads, CHUNK, CHUNK)
        if copies:
            address = spec.workspace.copies
            maps["copies"] = matrix_map(address, copies * items, CHUNK, problem.key_width)
        if spec.gates_channels:
            maps["g"] = gate_map(problem, spec.inputs.g)
        return maps

    def launch(self) -> Launch:
        spec, size = self.spec, sum(self._sizes) + _SMALL_BYTES
        ctas_per_sm = min(2 if spec.gates_channels else 4, SHARED_BYTES // (size + 1024))
        items = spec.workspace.slots * spec.problem.heads
        return Launch(
            ptx.unsigned_divmod(items, spec.cta_heads)[0], 128, size, ctas_per_sm=ctas_per_sm
        )

    def run(self, maps: Maps) -> None:
        spec, self.maps, arena = self.spec, maps, Arena(size=sum(self._sizes) + _SMALL_BYTES)
        keys, gates, scratch = (arena.take(size, 1024) for size in self._sizes)
        q, k = (SharedMatrix(Tile(keys, CHUNK, spec.key_tile).stage(i), spec.dtype) for i in (0, 1))
        self._gates = Tile(gates, CHUNK, 2 * spec.key_tile)
        self._results, self._scratch = Tile(keys, CHUNK, CHUNK), Tile(scratch, CHUNK, CHUNK)
        self._norms = Factors(arena.take(MOST_PREPARED_HEADS * Factor.Q_SCALE), False)
        self._exchange, self._loaded = (
            arena.take(_EXCHANGE_BYTES),
            Pipeline(arena, 1).add_producers(),
        )
        initialise_pipelines(arena)
        await_earlier_kernels()
        self._work(q, k)

    def _work(self, q: SharedMatrix, k: SharedMatrix) -> None:
        item = self._first_item(cta_index(), q, k)
        with when(item.chunk.exists):
            self._prepare(item)

    def _first_item(self, work: Value, q: SharedMatrix, k: SharedMatrix) -> Item:
        problem = self.spec.problem
        slot, head = ptx.unsigned_divmod(work * self.spec.cta_heads, problem.heads)
        chunk = Chunk.in_slot(problem.sequences, slot)
        return Item(problem, chunk, head, ptx.warp_index(), q, k, self._norms)

    def _later(self, first: Item, index: Value) -> Item:
        """One of the CTA's items. Only the first one's factors have the norms."""
        factors = Factors(first.factors.address + index * int(Factor.Q_SCALE), False)
        return first._replace(head=first.head + index, factors=factors)

    def _prepare(self, item: Item, earlier_works: Value = 0) -> None:
        spec, warp, levels, position = self.spec, item.warp, None, PipelineState(self._loaded)
        position.advance(earlier_works)
        with when(warp == 0):
            self._load_tiles(item)
        with when(warp < spec.cta_heads):
            self._load_scalars(self._later(item, warp))
        position.wait_full()
        keys = self._find_norms(item)
        if spec.gates_channels:
            levels, weakest = self._accumulate_gates(item)
        else:
            ptx.sync_threads()
        with when(warp < spec.cta_heads):
            self._write_factors(self._later(item, warp))

        pairs = self._pairs(item, levels, False)
        if spec.gates_channels:
            self._finish(item, keys, pairs, weakest, partial(self._pairs, item, levels, True))
        else:
            for index in range(1) if spec.operand_copies else loop(0, spec.cta_heads):
                later = self._later(item, index)
                last = later.factors.address + (Factor.LOG_DECAY + 4 * (CHUNK - 1))
                decayed = pairs * head_gate.between(later.factors, warp)
                self._finish(later, keys, decayed, *ptx.load("shared", last, Float32))
        tma.wait_sources_read()

    def _finish(
        self,
        item: Item,
        keys: Keys,
        decayed: RegisterTile,
        log_decay: Value,
        in_two_parts: Callable[[], RegisterTile] | None = None,
    ) -> None:
        warp, pairs, solver = (
            item.warp,
            Accumulator(CHUNK),
            Solver(self._scratch.address, item.warp),
        )
        beta, overlaps = item.factors.rows(Factor.BETA, warp), decayed.triu(warp, 1)
        if not self.spec.operand_copies:
            solver.share(overlaps, beta)
            tma.wait_sources_read()
        excesses = self._of_all_warps(warp, 0, keys.excesses(overlaps, beta))
        is_precise = sensitivity.is_precise(excesses, log_decay)
        self._write_scalar(item, Factor.IS_PRECISE, Int32(is_precise))
        pairs.set(decayed)
        if in_two_parts:
            with when(is_precise):
                pairs.set(in_two_parts())
        if self.spec.operand_copies:
            in_either_precision(is_precise, partial(self._write_copies, item))
            with staging.filling(warp):
                solver.share(pairs.tile.triu(warp, 1), beta)
        in_either_precision(is_precise, partial(self._write_pairs, item, pairs.tile, solver))

    def _write_pairs(
        self, item: Item, pairs: RegisterTile, solver: Solver, is_precise: bool
    ) -> None:
        """Behind a barrier since their last use, q and k are free to hold the results."""
        warp, tiles = item.warp, [self._results.stage(index) for index in range(2 + 2 * is_precise)]
        for part, tile in zip(in_parts(pairs.tril(warp), is_precise), tiles[1::2], strict=True):
            operand(tile).store(part, warp)
        corrections = solver.solve(pairs.triu(warp, 1), is_precise)
        for part, tile in zip(in_parts(corrections, is_precise), tiles[::2], strict=True):
            operand(tile).T.store(part, warp)
        ptx.fence_async_proxy()
        ptx.sync_threads()
        parts = range(self._first_part, 1 + is_precise)
        staging.send(warp, *all_boxes(self.maps, self._results, item.index, parts))

    def _load_tiles(self, item: Item) -> None:
        """By one warp."""
        outer = item.chunk.coordinates(chunks.key_head_of(item.problem, item.head))
        tiles = [(getattr(item, name).tile, Target(self.maps[name], outer)) for name in "qk"]
        if self.spec.gates_channels:
            tiles.append((self._gates, Target(self.maps["g"], item.chunk.coordinates(item.head))))
        load_tiles(PipelineState(self._loaded), *tiles)

    def _load_scalars(self, item: Item) -> None:
        """By one warp, with two tokens in each lane."""
        inputs, chunk, lane = self.spec.inputs, item.chunk, ptx.lane_index()
        tokens, logs = (2 * lane, 2 * lane + 1), [Float32(0)] * 2
        places = ((chunk.address(inputs.beta, x, item.head), x < chunk.tokens) for x in tokens)
        betas = [chunks.load_beta(item.problem, *place) for place in places]
        if not self.spec.gates_channels:
            logs = head_gate.log_decays(item, inputs.g)
        for factor, pair in ((Factor.BETA, betas), (Factor.LOG_DECAY, logs)):
            ptx.store("shared", item.factors.address + 8 * lane, pair, offset=int(factor))

    def _find_norms(self, item: Item) -> Keys:
        for matrix, factor in ((item.q, Factor.Q_NORM), (item.k, Factor.K_NORM)):
            products = _local_products(matrix, matrix, item.warp)
            squares = local_diagonal(products)
            norms = PerRow(chunks.inverse_norm(item.problem, square) for square in squares)
            norms.store(self._norms.address + int(factor), item.warp)
        return Keys.of(products, squares, norms)

    def _accumulate_gates(self, item: Item) -> tuple[Value, Value]:
        """Returns how many levels they need, and the logarithm of the weakest channel's decay."""
        levels, weakest = Var(Int32(1)), Var(Float32(-ptx.FLOAT_MAX))
        for panel in loop(0, self.spec.key_tile // 64):
            gates = Gates(self._gates, 4 * panel + item.warp)
            levels.set(maximum(levels.get(), gates.levels_needed(gates.accumulate())))
            exists = PerRow.indices(gates.warp) < item.problem.key_width
            logs = where(exists, gates.at(CHUNK - 1), -ptx.FLOAT_MAX)
            weakest.set(ptx.tree_reduce(ptx.fmax, [weakest.get(), *logs]))
        of_warp = [Float32(levels.get()), ptx.lanes_reduce(ptx.fmax, weakest.get(), 32, 4)]
        of_warps = zip(*self._of_all_warps(item.warp, 1, of_warp), strict=True)
        count, log_decay = (ptx.tree_reduce(ptx.fmax, values) for values in of_warps)
        count = ptx.uniform(Int32(count))
        self._write_scalar(item, Factor.LEVELS, count)
        return count, log_decay

    def _write_factors(self, item: Item) -> None:
        """By one warp, with two tokens in each lane."""
        lane, target = ptx.lane_index(), chunks.factor_address(self.spec.workspace, item.index)
        sources = dict.fromkeys((Factor.Q_NORM, Factor.K_NORM), self._norms)
        sources |= dict.fromkeys((Factor.LOG_DECAY, Factor.BETA), item.factors)
        pairs = {
            factor: ptx.load("shared", source.address + 8 * lane, Float32, 2, offset=int(factor))
            for factor, source in sources.items()
        }
        logs, scale = pairs[Factor.LOG_DECAY], item.problem.scale

        def decayed(norm: Factor, logs: list[Value]) -> list[Value]:
            return [x * ptx.exp2(log) for x, log in zip(pairs[norm], logs, strict=True)]

        pairs[Factor.Q_SCALE] = [x * scale for x in decayed(Factor.Q_NORM, logs)]
        pairs[Factor.K_SCALE] = decayed(Factor.K_NORM, logs)
        if not self.spec.gates_channels:
            last = ptx.shuffle(logs[1], 31)
            pairs[Factor.END] = decayed(Factor.K_NORM, [last - log for log in logs])
            ptx.store("global", target, [ptx.exp2(last)], lane == 0, int(Factor.DECAY))
            chunks.clear_flags(self.spec.workspace, item.index, lane == 0)
        for factor, pair in pairs.items():
            ptx.store("global", ptx.advanced(target, (lane, 8)), pair, offset=int(factor))

    def _pairs(self, item: Item, levels: Value, is_precise: bool) -> RegisterTile:
        """With their norms and the scale, but without the decay of a head's gate."""
        warp, norms = item.warp, self._norms
        offsets = PerRow.indices(warp) - first_column(), column_offsets(CHUNK)
        if self.spec.gates_channels:
            pairs = channel_gate.decayed_pairs(item, self._gates, levels, self._scratch, is_precise)
            diagonal = local_diagonal(_local_products(item.q, item.k, warp))
            pairs = where(offsets[0] == offsets[1], diagonal, pairs)
        else:
            pairs = head_gate.undecayed_pairs(item)
        q_rows, k_rows = (norms.rows(norm, warp) for norm in (Factor.Q_NORM, Factor.K_NORM))
        of_rows = where(offsets[0] >= offsets[1], q_rows * item.problem.scale, k_rows)
        return pairs * of_rows * norms.columns(Factor.K_NORM)

    def _write_copies(self, item: Item, is_precise: bool) -> None:
        spec, warp = self.spec, item.warp
        factors = chunks.factor_address(spec.workspace, item.index)
        for panel in loop(0, spec.key_tile // 64):
            q, k = (columns_of(matrix, panel).T.load(warp) for matrix in (item.q, item.k))
            tiles = {"queries": q, "keys": k}
            if spec.gates_channels:
                from_start, to_end, over_all = Gates(self._gates, 4 * panel + warp).whole_chunk()
                tiles = {"queries": q * from_start, "keys": k * from_start, "end_keys": k * to_end}
                for channel, decay in zip(PerRow.indices(4 * panel + warp), over_all, strict=True):
                    address = ptx.advanced(factors, (channel, 4))
                    ptx.store(
                        "global", address, [decay], ptx.lane_index() & 3 == 0, int(Factor.END)
                    )
            results, first = [], spec.operand_copies * item.index
            for name, tile in tiles.items():
                parts = in_parts(tile, is_precise and name != "queries")
                for index, part in enumerate(parts, COPIES[name]):
                    target = Target(self.maps["copies"], [0, first + index], 64 * panel)
                    results.append((part, operand(self._scratch.stage(index)).T, target))
            staging.write(warp, *results)  # type: ignore[arg-type]

    def _of_all_warps(self, warp: Value, slot: int, values: list[Value]) -> list[list[Value]]:
        """Up to four values of each, through a barrier."""
        address, vector = self._exchange + 64 * slot, (values * 4)[:4]
        ptx.store("shared", address + 16 * warp, vector, ptx.lane_index() == 0)
        ptx.sync_threads()
        vectors = (ptx.load("shared", address, Float32, 4, offset=16 * index) for index in range(4))
        return [vector[: len(values)] for vector in vectors]

    def _write_scalar(self, item: Item, factor: Factor, value: Value) -> None:
        address = chunks.factor_address(self.spec.workspace, item.index, factor)
        ptx.store("global", address, [value], thread_index() == 0)


def _local_products(left: SharedMatrix, right: SharedMatrix, warp: Value) -> RegisterTile:
    rows = left.tile.from_row(16 * warp).read_operand()
    columns = rows if right is left else right.tile.from_row(16 * warp).read_operand()
    return local_products(rows, columns, left.dtype)
