"""The gradients of q, k, g and beta, for a few chunks of key heads, one after the other.

A producer warp streams each head's dO, dU, E, S and dS' in blocks of 64 value channels. Each of two
consumer warpgroups has 64 key channels as its rows, and sums over the values:

    S dO^T, S dU^T, dS' E^T     the gradients of Qs, Ks and Ke
    dO E^T, or dU E^T           that of P in the first warpgroup, and of A in the second

Those two then cross in shared memory, and `head_gate.py` or `channel_gate.py` takes them through
the decays. The diagonal of dU E^T is beta's gradient.
"""

from collections.abc import Callable
from functools import partial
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
from ...common.dsl import Float32, Value, cta_index, loop, minimum, select, thread_index, when
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, where
from ...common.roles import run_roles, specialised_launch
from ...common.shared import Arena, Tile
from .. import staging
from ..sequences import sequence_map
from ..staging import Target, columns_of, sync_consumers
from . import chunks
from .channel_gate import ChannelGateBackward
from .chunks import Chunk, Factors, gate_map, load_tiles, matrix_map
from .gate import Item, StateTerms, Totals, pinned
from .head_gate import HeadGateBackward, diagonal_of
from .precision import in_either_precision, operand
from .sums import column_sums

_STAGES, _WARPS, _VECTOR_BYTES = 2, 8, 4 * CHUNK
_ZEROS = MAX_HEAD_DIM
"""A column past every head, from which TMA reads zeros."""


class Work(NamedTuple):
    chunk: Chunk
    key_head: Value
    target_head: Value
    """Of the gradients of q and k."""
    part: Value
    first_head: Value
    stop_head: Value


class Positions(NamedTuple):
    keys: PipelineState
    gates: PipelineState
    factors: PipelineState
    blocks: PipelineState


class Gradients(Kernel[DeltaGradients]):
    def tensor_maps(self) -> Maps:
        spec, problem, workspace = self.spec, self.spec.problem, self.spec.workspace
        items, values = workspace.slots * problem.heads, problem.value_width
        maps = {"grad_out": sequence_map(spec.grad_out, problem.sequences, problem.heads, 64, 64)}
        tensors = *spec.inputs[:2], *spec.grads[:2]
        for name, tensor in zip(("q", "k", "grad_q", "grad_k"), tensors, strict=True):
            heads = spec.target_heads if name.startswith("grad") else problem.key_heads
            maps[name] = sequence_map(tensor, problem.sequences, heads, CHUNK, 64)
        for name in ("states", "grad_states", "errors", "grad_updates"):
            columns = problem.key_width if name.endswith("states") else CHUNK
            maps[name] = matrix_map(getattr(workspace, name), 2 * items, values, columns)
        if spec.gates_channels:
            maps |= {
                "g": gate_map(problem, spec.inputs.g),
                "grad_g": gate_map(problem, spec.grads.g),
            }
        return maps

    @property
    def _parts(self) -> Value:
        return ptx.ceil_div(self.spec.problem.key_width, GRADIENT_CHANNELS)

    @property
    def _works(self) -> Value:
        return self.spec.workspace.slots * self.spec.target_heads * self._parts

    def launch(self) -> Launch:
        return specialised_launch(ptx.ceil_div(self._works, self.spec.cta_works), 2)

    def run(self, maps: Maps) -> None:
        spec, self.maps, arena = self.spec, maps, Arena()
        self._q, self._k = (
            SharedMatrix(arena.tiles(CHUNK, GRADIENT_CHANNELS), spec.dtype) for _ in range(2)
        )
        self._states = arena.tiles(64, GRADIENT_CHANNELS, 2 * _STAGES)
        self._tokens = arena.tiles(CHUNK, 64, 3 * _STAGES)
        self._gate = (ChannelGateBackward if spec.gates_channels else HeadGateBackward)(arena)
        self._factor_bytes = factor_bytes(0, spec.gates_channels)
        self._factors = arena.take(_STAGES * self._factor_bytes)
        self._diagonals = arena.take(_STAGES * _VECTOR_BYTES)
        self._dots = arena.take(_WARPS * 2 * _VECTOR_BYTES)
        self._projection = arena.take(4 * _VECTOR_BYTES)
        self._pipelines = [
            Pipeline(arena, stages).add_producers().add_consumers(_WARPS)
            for stages in (1, 1, _STAGES, _STAGES)
        ]
        initialise_pipelines(arena)
        run_roles(
            [partial(self._on_works, self._produce)],
            lambda warp: self._on_works(partial(self._consume, warp)),
            2,
        )

    def _on_works(self, run: Callable[[Positions, Work], None]) -> None:
        problem, first = self.spec.problem, cta_index() * self.spec.cta_works
        at, targets = Positions(*map(PipelineState, self._pipelines)), self.spec.target_heads
        group = 1 if self.spec.gates_channels else chunks.group_of(problem)
        for index in loop(first, minimum(first + self.spec.cta_works, self._works)):
            rest, part = ptx.unsigned_divmod(index, self._parts)
            slot, target = ptx.unsigned_divmod(rest, targets)
            chunk = Chunk.in_slot(problem.sequences, slot)
            with when(chunk.exists):
                key_head = chunks.key_head_of(problem, target * group)
                run(at, Work(chunk, key_head, target, part, target * group, (target + 1) * group))

    def _item(self, work: Work, head: Value) -> Value:
        return work.chunk.slot * self.spec.problem.heads + head

    def _produce(self, at: Positions, work: Work) -> None:
        """q, k and the gates come last, as their buffers come back last."""
        spec, maps, first_key = self.spec, self.maps, GRADIENT_CHANNELS * work.part
        for head in loop(work.first_head, work.stop_head):
            item, size = self._item(work, head), self._factor_bytes
            target, full = self._factors + at.factors.wait_empty() * size, at.factors.full
            with when(ptx.elected()):
                full.arrive_expecting(size)
                tma.load_bytes(target, chunks.factor_address(spec.workspace, item), size, full)
            at.factors.advance()
            for turn in loop(0, _passes(chunks.is_precise(spec.workspace, item))):
                for value in loop(0, spec.problem.value_width, 64):
                    self._load_block(at.blocks, work, head, value, turn)
            if isinstance(self._gate, ChannelGateBackward):
                source = Target(maps["g"], work.chunk.coordinates(head), 2 * first_key)
                at.gates.wait_empty()
                load_tiles(at.gates, (self._gate.tile, source))
            with when(head == work.first_head):
                outer = work.chunk.coordinates(work.key_head)
                sources = (Target(maps[name], outer, first_key) for name in "qk")
                at.keys.wait_empty()
                load_tiles(at.keys, *zip((self._q.tile, self._k.tile), sources, strict=True))

    def _load_block(
        self, blocks: PipelineState, work: Work, head: Value, value: Value, turn: Value
    ) -> None:
        maps, item, first_key = self.maps, self._item(work, head), GRADIENT_CHANNELS * work.part
        of_forward, of_backward = ([value, 2 * item + part] for part in (turn & 1, turn >> 1))
        sources = (
            Target(maps["states"], of_forward, first_key),
            Target(maps["grad_states"], of_backward, first_key),
            Target(
                maps["grad_out"], work.chunk.coordinates(head), select(turn == 2, _ZEROS, value)
            ),
            Target(maps["grad_updates"], of_backward),
            Target(maps["errors"], of_forward),
        )
        load_tiles(blocks, *zip(self._block(blocks.wait_empty()), sources, strict=True))

    def _block(self, stage: Value) -> list[Tile]:
        """S^T, dS'^T, dO, dU^T and E^T."""
        tiles = [self._states.stage(2 * stage + index) for index in range(2)]
        return tiles + [self._tokens.stage(3 * stage + index) for index in range(3)]

    def _consume(self, warp: Value, at: Positions, work: Work) -> None:
        spec, gate = self.spec, self._gate
        totals = Totals(Accumulator(CHUNK), Accumulator(CHUNK), spec.grads.g, work.part)
        for total in totals[:2]:
            total.fill(-0.0)
        heads = work.first_head, work.stop_head
        for head in heads[:1] if spec.gates_channels else loop(*heads):
            stage = at.factors.wait_full()
            factors = Factors(self._factors + stage * self._factor_bytes, spec.gates_channels)
            terms, pairs = self._sum_over_values(warp, at.blocks, factors)
            item = Item(spec.problem, work.chunk, head, pinned(warp), self._q, self._k, factors)
            diagonal = self._diagonals + stage * _VECTOR_BYTES
            pairs = self._of_given_pairs(item, pairs, diagonal, work.part)
            at.keys.wait_full()
            if spec.gates_channels:
                at.gates.wait_full()
            add = partial(gate.add, item, pairs, _scaled(terms, factors), totals)
            in_either_precision(factors.is_precise, add)
            if isinstance(gate, ChannelGateBackward):
                ptx.fence_async_proxy()
                staging.sync_warpgroup(warp)
                first = 2 * (GRADIENT_CHANNELS * work.part + 64 * (warp >> 2))
                target = Target(self.maps["grad_g"], work.chunk.coordinates(head), first)
                staging.send(warp, (columns_of(operand(gate.tile), warp >> 2, 128).tile, target))
            of_diagonal = PerColumn.load(diagonal, CHUNK)
            totals.q.set(totals.q.tile + self._k.T.load(warp) * of_diagonal)
            totals.k.set(totals.k.tile + self._q.T.load(warp) * of_diagonal)
            tma.wait_sources_read()
            ptx.finish_shared_accesses()
            at.factors.release()
            if spec.gates_channels:
                at.gates.release()
        self._write(work, warp, totals)
        ptx.finish_shared_accesses()
        at.keys.release()

    def _sum_over_values(
        self, warp: Value, blocks: PipelineState, factors: Factors
    ) -> tuple[StateTerms, RegisterTile]:
        sums = of_q, of_k, of_end, pairs = [Accumulator(CHUNK) for _ in range(4)]
        of_decay, group = wgmma.Registers(2, Float32(0)), warp >> 2
        count = ptx.ceil_div(self.spec.problem.value_width, 64) * _passes(factors.is_precise)
        for _ in loop(0, count):
            *states, grad_out, grad_updates, errors = map(operand, self._block(blocks.wait_full()))
            state, grad_state = (columns_of(matrix, group).T for matrix in states)
            of_pairs = PackedTile(64, "bfloat16")
            for index, matrix in enumerate((grad_out, grad_updates.T)):
                with when(group == index):
                    of_pairs.pack(matrix.load(warp & 3))
            of_q.start(state, grad_out.T, accumulate=True)
            of_k.start(state, grad_updates, accumulate=True)
            of_end.start(grad_state, errors, accumulate=True)
            pairs.start(of_pairs, errors, accumulate=True)
            if not self.spec.gates_channels:  # the totals leave no registers for what follows
                wgmma.finish(*sums)
            products = state.load(warp & 3) * grad_state.load(warp & 3)
            of_decay.set(PerRow(of_decay.get()) + products.reduce_rows())
            of_decay.pin()
            wgmma.finish(*sums)
            ptx.finish_shared_accesses()
            blocks.release()
        return StateTerms(of_q.tile, of_k.tile, of_end.tile, PerRow(of_decay.get())), pairs.tile

    def _of_given_pairs(
        self, item: Item, pairs: RegisterTile, shared_diagonal: Value, part: Value
    ) -> RegisterTile:
        """Shares the diagonal of P's gradient, and writes the gradient of beta."""
        factors, warp, is_of_scores = item.factors, item.warp & 3, item.warp < 4
        q_norm, k_norm = (factors.rows(norm, warp) for norm in (Factor.Q_NORM, Factor.K_NORM))
        beta, diagonal = factors.rows(Factor.BETA, warp), diagonal_of(pairs, warp)
        of_rows = where(is_of_scores, q_norm * item.problem.scale, -(k_norm * beta))
        with when(is_of_scores):
            (diagonal * of_rows * k_norm * beta).store(shared_diagonal, warp)
        writes = ~is_of_scores & (part == 0) & (ptx.lane_index() & 3 == 0)
        for token, gradient in zip(PerRow.indices(warp), diagonal, strict=True):
            with when(writes & (token < item.chunk.tokens)):
                address = item.chunk.address(self.spec.grads.beta, token, item.head)
                ptx.store_rounded(address, 0, gradient, item.problem.beta_dtype)
        return pairs * of_rows * (factors.columns(Factor.K_NORM) * factors.columns(Factor.BETA))

    def _write(self, work: Work, warp: Value, totals: Totals) -> None:
        """So far the norms count as constants. Their gradient takes away what is along q or k."""
        spec, thread, group = self.spec, thread_index() - 128, warp >> 2
        matrices, gradients = (self._q, self._k), (totals.q.tile, totals.k.tile)
        address = ptx.advanced(
            chunks.factor_address(spec.workspace, self._item(work, work.first_head)), (thread, 4)
        )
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
        results, outer = [], work.chunk.coordinates(work.target_head)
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


def _passes(is_precise: Value) -> Value:
    """Over the values. A second has the remainders of S and E, and a third those of dS' and dU."""
    return select(is_precise, 3, 1)
