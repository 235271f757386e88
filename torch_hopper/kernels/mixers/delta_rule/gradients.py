"""The gradients of q, k, g and beta, for one chunk of one key head and all its value heads.

A producer warp streams each head's dO, dU, E, S and dS' in blocks of 64 value channels. Each of two
consumer warpgroups has 64 key channels as its rows, and sums over the values:

    S dO^T, S dU^T, dS' E^T     the gradients of Qs, Ks and Ke
    dO E^T, or dU E^T           that of P in the first warpgroup, and of A in the second

Those two then cross in shared memory, and `head_gate.py` or `channel_gate.py` takes them through
the decays. The diagonal of dU E^T is beta's gradient.
"""

from typing import NamedTuple

from ....specs.mixers.delta_rule import (
    CHUNK,
    GRADIENT_CHANNELS,
    MAX_HEAD_DIM,
    DeltaGradients,
    Factor,
    factor_bytes,
)
from ...common import ptx, tma, wgmma
from ...common.dsl import Float32, Value, cta_index, loop, select, thread_index, when
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import Accumulator, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, where
from ...common.roles import run_roles, specialised_launch
from ...common.shared import Arena, Tile
from .. import staging
from ..sequences import sequence_map
from ..staging import Target, columns_of, sync_consumers
from .channel_gate import ChannelGateBackward
from .chunks import Chunk, Factors, Scalars, matrix_map
from .gate import Item, StateTerms, Totals, pinned
from .head_gate import HeadGateBackward
from .precision import has_two_parts
from .sums import column_sums

_STAGES, _WARPS, _VECTOR_BYTES = 2, 8, 4 * CHUNK
_ZEROS = MAX_HEAD_DIM
"""A column past every head, from which TMA reads zeros."""


class Work(NamedTuple):
    chunk: Chunk
    key_head: Value
    part: Value
    first_head: Value
    stop_head: Value


class Gradients(Kernel[DeltaGradients]):
    def tensor_maps(self) -> Maps:
        spec, problem, workspace = self.spec, self.spec.problem, self.spec.workspace
        items = workspace.slots * problem.heads
        keys, values = problem.key_width, problem.value_width
        maps = {"grad_out": sequence_map(spec.grad_out, problem.sequences, problem.heads, 64, 64)}
        tensors = *spec.inputs[:2], *spec.grads[:2]
        for name, tensor in zip(("q", "k", "grad_q", "grad_k"), tensors, strict=True):
            maps[name] = sequence_map(tensor, problem.sequences, problem.key_heads, CHUNK, 64)
        for name in ("states", "grad_states"):
            maps[name] = matrix_map(getattr(workspace, name), items, values, keys)
        for name in ("errors", "grad_updates"):
            maps[name] = matrix_map(getattr(workspace, name), 2 * items, CHUNK, values)
        return maps

    @property
    def _parts(self) -> Value:
        return ptx.ceil_div(self.spec.problem.key_width, GRADIENT_CHANNELS)

    def launch(self) -> Launch:
        spec = self.spec
        return specialised_launch(spec.workspace.slots * spec.problem.key_heads * self._parts, 2)

    def run(self, maps: Maps) -> None:
        spec, self.maps, arena = self.spec, maps, Arena()
        self._q, self._k = (self._matrix(arena.tiles(CHUNK, GRADIENT_CHANNELS)) for _ in range(2))
        self._states = arena.tiles(64, GRADIENT_CHANNELS, 2 * _STAGES)
        self._tokens = arena.tiles(CHUNK, 64, 3 * _STAGES)
        self._gate = (ChannelGateBackward if spec.gates_channels else HeadGateBackward)(arena)
        self._factor_bytes = factor_bytes(0, spec.gates_channels)
        self._factors = arena.take(_STAGES * self._factor_bytes)
        self._diagonal = arena.take(_VECTOR_BYTES)
        self._dots = arena.take(_WARPS * 2 * _VECTOR_BYTES)
        self._projection = arena.take(4 * _VECTOR_BYTES)
        self._keys = Pipeline(arena, 1).add_producers()
        self._heads, self._blocks = (
            Pipeline(arena, _STAGES).add_producers().add_consumers(_WARPS) for _ in range(2)
        )
        initialise_pipelines(arena)
        run_roles([self._produce], self._consume, 2)

    def _matrix(self, tile: Tile) -> SharedMatrix:
        return SharedMatrix(tile, self.spec.dtype)

    def _work(self) -> Work:
        problem = self.spec.problem
        rest, part = ptx.unsigned_divmod(cta_index(), self._parts)
        slot, key_head = ptx.unsigned_divmod(rest, problem.key_heads)
        group = ptx.unsigned_divmod(problem.heads, problem.key_heads)[0]
        chunk = Chunk.in_slot(problem.sequences, slot)
        return Work(chunk, key_head, part, key_head * group, (key_head + 1) * group)

    def _global_factors(self, work: Work, head: Value) -> Value:
        spec = self.spec
        item = work.chunk.slot * spec.problem.heads + head
        return ptx.advanced(spec.workspace.factors, (item, spec.workspace.factor_bytes))

    def _produce(self) -> None:
        problem, maps, work = self.spec.problem, self.maps, self._work()
        keys, heads, blocks = map(PipelineState, (self._keys, self._heads, self._blocks))
        chunk, first_key = work.chunk, GRADIENT_CHANNELS * work.part
        with when(chunk.exists):
            with when(ptx.elected()):
                keys.full.arrive_expecting(2 * self._q.tile.size)
                for name, matrix in (("q", self._q), ("k", self._k)):
                    outer = chunk.coordinates(work.key_head)
                    tma.load_tile(maps[name], matrix.tile, outer, keys.full, first_key)
            for head in loop(work.first_head, work.stop_head):
                size = self._factor_bytes
                target = self._factors + heads.wait_empty() * size
                with when(ptx.elected()):
                    heads.full.arrive_expecting(size)
                    tma.load_bytes(target, self._global_factors(work, head), size, heads.full)
                heads.advance()
                offset = Factor.SCALARS + 4 * Scalars._fields.index("repeats")
                address = self._global_factors(work, head)
                (repeats,) = ptx.load("global", address, Float32, offset=offset)
                for turn in loop(0, self._passes(repeats)):
                    for value in loop(0, problem.value_width, 64):
                        self._load_block(blocks, work, head, value, turn)

    def _passes(self, repeats: Value) -> Value:
        """Over the values. A second adds the products of E's remainder, and a third of dU's."""
        return select(ptx.uniform(repeats) != 0.0, 3, 1) if has_two_parts(self.spec.dtype) else 1

    def _load_block(
        self, blocks: PipelineState, work: Work, head: Value, value: Value, turn: Value
    ) -> None:
        maps, item = self.maps, work.chunk.slot * self.spec.problem.heads + head
        first_key, is_second, is_third = GRADIENT_CHANNELS * work.part, turn == 1, turn == 2
        sources = (
            Target(maps["states"], [value, item], select(is_second, _ZEROS, first_key)),
            Target(maps["grad_states"], [value, item], select(is_third, _ZEROS, first_key)),
            Target(maps["grad_out"], work.chunk.coordinates(head), select(is_third, _ZEROS, value)),
            Target(maps["grad_updates"], [0, 2 * item + (turn >> 1)], value),
            Target(maps["errors"], [0, 2 * item + (turn & 1)], value),
        )
        tiles = [matrix.tile for matrix in self._block(blocks.wait_empty())]
        with when(ptx.elected()):
            blocks.full.arrive_expecting(sum(tile.size for tile in tiles))
            for tile, (descriptor, outer, column) in zip(tiles, sources, strict=True):
                tma.load_tile(descriptor, tile, outer, blocks.full, column)
        blocks.advance()

    def _block(self, stage: Value) -> list[SharedMatrix]:
        """S^T, dS'^T, dO, dU and E."""
        tiles = [self._states.stage(2 * stage + index) for index in range(2)]
        tiles += [self._tokens.stage(3 * stage + index) for index in range(3)]
        return list(map(self._matrix, tiles))

    def _consume(self, warp: Value) -> None:
        spec, work = self.spec, self._work()
        keys, heads, blocks = map(PipelineState, (self._keys, self._heads, self._blocks))
        totals = Totals(Accumulator(CHUNK), Accumulator(CHUNK), spec.grads.g, work.part)
        with when(work.chunk.exists):
            keys.wait_full()
            for head in loop(work.first_head, work.stop_head):
                address = self._factors + heads.wait_full() * self._factor_bytes
                factors, g = Factors(address, spec.gates_channels), spec.inputs.g
                terms, pairs = self._sum_over_values(warp, blocks, factors)
                item = Item(
                    spec.problem, work.chunk, head, pinned(warp), self._q, self._k, g, factors
                )
                self._share(item, pairs, work.part)
                ptx.fence_async_proxy()
                sync_consumers()
                diagonal = PerColumn.load(self._diagonal, CHUNK)
                totals.q.set(totals.q.tile + self._k.T.load(warp) * diagonal)
                totals.k.set(totals.k.tile + self._q.T.load(warp) * diagonal)
                self._gate.finish(item, _scaled(terms, factors), totals)
                ptx.finish_shared_accesses()
                heads.release()
            self._write(work, warp, totals)

    def _sum_over_values(
        self, warp: Value, blocks: PipelineState, factors: Factors
    ) -> tuple[StateTerms, RegisterTile]:
        sums = of_q, of_k, of_end, pairs = [Accumulator(CHUNK) for _ in range(4)]
        of_decay, group = wgmma.Registers(2, Float32(0)), warp >> 2
        count = ptx.ceil_div(self.spec.problem.value_width, 64)
        for _ in loop(0, count * self._passes(factors.scalars().repeats)):
            *states, grad_out, grad_updates, errors = self._block(blocks.wait_full())
            state, grad_state = (columns_of(matrix, group).T for matrix in states)
            products = state.load(warp & 3) * grad_state.load(warp & 3)
            of_decay.set(PerRow(of_decay.get()) + products.reduce_rows())
            of_decay.pin()
            of_q.start(state, grad_out.T, accumulate=True)
            of_k.start(state, grad_updates.T, accumulate=True)
            of_end.start(grad_state, errors.T, accumulate=True)
            pairs.start(self._matrix(grad_out.tile.stage(group)), errors.T, accumulate=True)
            wgmma.finish(*sums)
            ptx.finish_shared_accesses()
            blocks.release()
        return StateTerms(of_q.tile, of_k.tile, of_end.tile, PerRow(of_decay.get())), pairs.tile

    def _share(self, item: Item, pairs: RegisterTile, part: Value) -> None:
        factors, warp, is_of_scores = item.factors, item.warp & 3, item.warp < 4
        q_norm, k_norm = (factors.rows(norm, warp) for norm in (Factor.Q_NORM, Factor.K_NORM))
        tokens, beta = PerRow.indices(warp), factors.rows(Factor.BETA, warp)
        of_rows = where(is_of_scores, q_norm * item.problem.scale, -(k_norm * beta))
        diagonal = where(tokens == PerColumn.indices(CHUNK), pairs, 0.0).reduce_rows()
        with when(is_of_scores):
            (diagonal * of_rows * k_norm * beta).store(self._diagonal, warp)
        writes = ~is_of_scores & (part == 0) & (ptx.lane_index() & 3 == 0)
        for token, gradient in zip(tokens, diagonal, strict=True):
            with when(writes & (token < item.chunk.tokens)):
                address = item.chunk.address(self.spec.grads.beta, token, item.head)
                ptx.store_rounded(address, 0, gradient, item.problem.beta_dtype)
        of_columns = factors.columns(Factor.K_NORM) * factors.columns(Factor.BETA)
        self._gate.share(item, pairs * of_rows * of_columns)

    def _write(self, work: Work, warp: Value, totals: Totals) -> None:
        """So far the norms count as constants. Their gradient takes away what is along q or k."""
        spec, thread, group = self.spec, thread_index() - 128, warp >> 2
        matrices, gradients = (self._q, self._k), (totals.q.tile, totals.k.tile)
        address = ptx.advanced(self._global_factors(work, work.first_head), (thread, 4))
        (norm,) = ptx.load("global", address, Float32, guard=thread < 2 * CHUNK)
        given = [matrix.T.load(warp) for matrix in matrices]
        for index, (tile, gradient) in enumerate(zip(given, gradients, strict=True)):
            address = self._dots + (2 * warp + index) * _VECTOR_BYTES + 8 * ptx.lane_index()
            ptx.store("shared", address, column_sums(tile * gradient))
        sync_consumers()
        with when(thread < 2 * CHUNK):
            parts = (self._dots + 4 * thread + 2 * _VECTOR_BYTES * i for i in range(_WARPS))
            dot = sum(ptx.load("shared", address, Float32)[0] for address in parts)
            normalises, is_whole = spec.problem.normalises != 0, self._parts == 1
            along = select(normalises & is_whole, dot * norm * norm, 0.0)
            scale = select(normalises & ~is_whole, spec.inverse_root_width / norm, 1.0)
            for index, value in enumerate((along, scale)):
                address = self._projection + 4 * thread
                ptx.store("shared", address, [value], offset=2 * _VECTOR_BYTES * index)
        sync_consumers()
        results, outer = [], work.chunk.coordinates(work.key_head)
        for index, name in enumerate(("grad_q", "grad_k")):
            along, scale = (
                PerColumn.load(self._projection + (index + i) * _VECTOR_BYTES, CHUNK)
                for i in (0, 2)
            )
            target = Target(self.maps[name], outer, GRADIENT_CHANNELS * work.part + 64 * group)
            staged = columns_of(matrices[index], group).T
            results.append((gradients[index] * scale - given[index] * along, staged, target))
        staging.write(warp, *results)
        tma.wait_sources_read()


def _scaled(terms: StateTerms, factors: Factors) -> StateTerms:
    beta = factors.columns(Factor.BETA)
    return terms._replace(
        q=terms.q * factors.columns(Factor.Q_SCALE),
        k=terms.k * -(factors.columns(Factor.K_SCALE) * beta),
        end_k=terms.end_k * (factors.columns(Factor.END) * beta),
    )
