"""All gradients of one head along one piece of a sequence, last chunk first, under a head's gate.

dS stays in the registers of two consumer warpgroups, so neither it nor dU passes through memory.
For each chunk, with a barrier after each line:

    64 value channels each    `steps.backward`, which leaves dS' and dV in shared memory; S . dS'
    64 key channels each      dO S^T, dV S^T and E dS'^T; and dO E^T or dV E^T, which give dP or dA
                              dP K, dA K, dP^T Q and dA^T K; their products with q and k

Those products give the gate's gradient as in `head_gate.py`, and what the norms take away. dq and
dk then replace q and k, and three warps beside the producer write them and the other gradients
(`backward_results.py`). A precise chunk takes three passes over the second line.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, FUSED_WIDTH, DeltaBackward, Factor, factor_bytes
from ...common import ptx, tma, wgmma
from ...common.dsl import (
    Float32,
    Int64,
    Value,
    cta_index,
    instruction,
    loop,
    minimum,
    select,
    thread_index,
    when,
)
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerRow, RegisterTile, elementwise, where
from ...common.roles import run_roles, specialised_launch
from ...common.shared import Arena, Tile
from .. import staging
from ..sequences import Slots, sequence_map
from ..staging import Target, columns_of, sync_consumers, sync_warpgroup
from . import backward_results, chunks, head_gate, steps
from .backward_results import Dots, Sums
from .chunks import Chunk, Factors, Segment, StoredState, load_tiles, matrix_map
from .gate import pinned
from .pairs import all_boxes, pair_maps
from .precision import (
    in_either_precision,
    in_parts,
    operand,
    start_product,
    transposed,
)
from .sums import column_sums, is_local_diagonal, local_products

_STAGES, _WARPS, _WRITERS = 2, 8, 3
_FACTOR_BYTES = factor_bytes(FUSED_WIDTH, False)


class Stage(NamedTuple):
    """What stays until a chunk's gradients are written."""

    q: SharedMatrix
    k: SharedMatrix
    factors: Factors
    sums: Sums


class Positions(NamedTuple):
    stages: PipelineState
    pairs: PipelineState
    grad_out: PipelineState
    saved: PipelineState
    """S and E."""
    results: PipelineState


class Terms(NamedTuple):
    """Tokens are their rows."""

    pairs: Accumulator
    end_k: Accumulator
    q: Accumulator
    k: Accumulator


class Backward(Kernel[DeltaBackward]):
    def tensor_maps(self) -> Maps:
        spec, problem, workspace = self.spec, self.spec.problem, self.spec.workspace
        items, sequences = workspace.slots * problem.heads, problem.sequences
        maps = pair_maps(workspace, items)
        for name, columns in (("states", problem.key_width), ("errors", CHUNK)):
            address = getattr(workspace, name)
            maps[name] = matrix_map(address, 2 * items, problem.value_width, columns, FUSED_WIDTH)
        for name, tensor in (("q", spec.inputs.q), ("k", spec.inputs.k)):
            maps[name] = sequence_map(tensor, sequences, problem.key_heads, CHUNK, CHUNK)
        for name, tensor in (("grad_out", spec.grad_out), ("grad_v", spec.grads.v)):
            maps[name] = sequence_map(tensor, sequences, problem.heads, CHUNK, CHUNK)
        return maps

    def launch(self) -> Launch:
        return specialised_launch(self.spec.pieces.slots * self.spec.problem.heads, 2)

    def run(self, maps: Maps) -> None:
        self.maps, arena = maps, Arena()
        self._keys = arena.tiles(CHUNK, FUSED_WIDTH, 2 * _STAGES)
        self._pairs = arena.tiles(CHUNK, CHUNK, 4)
        self._grad_out, self._grad_values, self._errors, self._state, self._grad_state = (
            operand(arena.tiles(*shape))
            for shape in [(CHUNK, FUSED_WIDTH)] * 2
            + [(FUSED_WIDTH, CHUNK)]
            + [(FUSED_WIDTH,) * 2] * 2
        )
        self._factors = arena.take(_STAGES * _FACTOR_BYTES)
        self._sums, self._diagonal = arena.take(_STAGES * Sums.BYTES), arena.take(4 * CHUNK)
        self._pipelines = [
            Pipeline(arena, _STAGES).add_producers().add_consumers(_WRITERS),
            *(Pipeline(arena, 1).add_producers().add_consumers(_WARPS) for _ in range(3)),
            Pipeline(arena, _STAGES).add_producers(_WARPS),
        ]
        initialise_pipelines(arena)
        writers = [partial(self._write, name) for name in ("q", "k", "gates")]
        run_roles([self._produce, *writers], self._consume, 2, busy_producers=True)

    def _start(self) -> Positions:
        """Finds the CTA's work."""
        problem, pieces = self.spec.problem, self.spec.pieces
        slot, self._head = ptx.unsigned_divmod(cta_index(), problem.heads)
        span, index = Slots(problem.sequences, CHUNK * pieces.chunks).locate(slot)
        self._piece = Segment.of(span, index, pieces)
        self._exists = (index >= 0) & (index < self._piece.count)
        self._steps = select(self._exists, self._piece.chunks, 0)
        return Positions(*map(PipelineState, self._pipelines))

    def _chunk(self, step: Value) -> Chunk:
        return self._piece.chunk(self.spec.problem.sequences, step, is_reversed=True)

    def _stage(self, index: Value) -> Stage:
        q, k = (operand(self._keys.stage(2 * index + offset)) for offset in range(2))
        factors = Factors(self._factors + index * _FACTOR_BYTES, False)
        return Stage(q, k, factors, Sums(self._sums + index * Sums.BYTES))

    def _produce(self) -> None:
        spec, maps, at = self.spec, self.maps, self._start()
        key_head = chunks.key_head_of(spec.problem, self._head)

        def load(position: PipelineState, *sources: tuple[Tile, str, list[Value]]) -> None:
            position.wait_empty()
            load_tiles(position, *((tile, Target(maps[x], outer)) for tile, x, outer in sources))

        def load_pairs(item: Value, is_precise: bool) -> None:
            at.pairs.wait_empty()
            load_tiles(at.pairs, *all_boxes(maps, self._pairs, item, range(1 + is_precise)))

        for step in loop(0, self._steps):
            chunk = self._chunk(step)
            stage, full = self._stage(at.stages.wait_empty()), at.stages.full
            item = chunk.slot * spec.problem.heads + self._head
            tokens = chunk.coordinates(self._head)
            with when(ptx.elected()):
                full.arrive_expecting(2 * stage.q.tile.size + _FACTOR_BYTES)
                factors = chunks.factor_address(spec.workspace, item)
                tma.load_bytes(stage.factors.address, factors, _FACTOR_BYTES, full)
                for name, matrix in (("q", stage.q), ("k", stage.k)):
                    tma.load_tile(maps[name], matrix.tile, chunk.coordinates(key_head), full)
            at.stages.advance()
            is_precise = chunks.is_precise(spec.workspace, item)
            in_either_precision(is_precise, partial(load_pairs, item))
            load(at.grad_out, (self._grad_out.tile, "grad_out", tokens))
            for part in loop(0, select(is_precise, 2, 1)):
                saved = (self._errors.tile, "errors"), (self._state.tile, "states")
                load(at.saved, *((tile, name, [0, 2 * item + part]) for tile, name in saved))

    def _write(self, name: str) -> None:
        spec, at = self.spec, self._start()
        for step in loop(0, self._steps):
            chunk, stage = self._chunk(step), self._stage(at.results.wait_full())
            if name == "gates":
                backward_results.write_gates(spec, chunk, self._head, stage.sums, stage.factors)
            else:
                tile = getattr(stage, name).tile
                backward_results.add_to_group(spec, chunk, self._head, name, tile)
            ptx.finish_shared_accesses()
            at.stages.release()
            at.results.advance()

    def _consume(self, warp: Value) -> None:
        at, state, values = self._start(), steps.State(FUSED_WIDTH), PerRow.indices(warp)
        state.set(self._grad_state_at(at_end=True).load(values, FUSED_WIDTH))
        for step in loop(0, self._steps):
            stage = self._stage(at.stages.wait_full())
            work = partial(self._step, warp, at, step, state, stage)
            in_either_precision(stage.factors.is_precise, work)
            ptx.sync_warp()
            at.results.full.arrive()
            at.results.advance()
            at.stages.advance()
        self._grad_state_at(at_end=False).store(values, state.tile)

    def _grad_state_at(self, at_end: bool) -> StoredState:
        spec, problem, piece = self.spec, self.spec.problem, self._piece
        inner, is_inner = piece.boundary(problem, spec.pieces, 0, self._head, at_end)
        states = spec.states.grad_last if at_end else spec.states.grad_first
        outer = chunks.state_address(problem, states, piece.span.index, self._head)
        address = select(is_inner, inner if at_end else Int64(0), outer)
        return StoredState(problem, address, is_inner, select(self._exists, problem.value_width, 0))

    def _step(
        self,
        warp: Value,
        at: Positions,
        step: Value,
        state: steps.State,
        stage: Stage,
        is_precise: bool,
    ) -> None:
        warp, of_decay = pinned(warp), Float32(0)
        terms = Terms(*(Accumulator(CHUNK) for _ in range(4)))
        state_parts, value_parts = self._scan(warp, at, state, stage, is_precise)
        if is_precise:
            remainder = operand(Tile(self._pairs.address, FUSED_WIDTH, FUSED_WIDTH))
            remainder.store(state_parts[1], warp)
            ptx.fence_async_proxy()
            sync_consumers()
            of_decay += self._add_pass(warp, terms, remainder)
            sync_consumers()
            self._grad_values.T.store(value_parts[0], warp)
            restore_state = self._set_aside(state)
            ptx.fence_async_proxy()
            sync_consumers()
        with when(warp == 0):
            target = Target(self.maps["grad_v"], self._chunk(step).coordinates(self._head))
            staging.send(warp, (self._grad_values.tile, target))
        if is_precise:
            of_decay += self._add_pass(warp, terms, self._grad_state)
            ptx.finish_shared_accesses()
            at.saved.release()
            at.saved.wait_full()

        self._last_pass(warp, terms, stage, of_decay, is_precise)
        ptx.finish_shared_accesses()
        at.grad_out.release()
        at.saved.release()
        self._through_pairs(pinned(warp), self._chunk(step), stage, terms, is_precise)
        if is_precise:
            restore_state()
            ptx.finish_shared_accesses()
            at.pairs.release()

    def _last_pass(
        self, warp: Value, terms: Terms, stage: Stage, of_decay: Value, is_precise: bool
    ) -> None:
        """Shares dP or dA: that of q_i . k_j or of k_i . k_j as given, for j < i.

        A load from shared memory would wait long behind these MMAs, so the factors come first.
        """
        rows, factors, is_of_scores = warp & 3, stage.factors, warp < 4
        start_pairs, start_end, start_k, start_q = self._pass(
            warp, terms, self._grad_state, accumulate=is_precise
        )
        if is_precise:  # beside the earlier passes' sums, the registers allow no overlap
            start_pairs()
            wgmma.finish(terms.pairs)
        q_norm, k_norm = (factors.rows(norm, rows) for norm in (Factor.Q_NORM, Factor.K_NORM))
        of_rows = where(is_of_scores, q_norm * self.spec.problem.scale, -k_norm)
        of_diagonal = of_rows * k_norm * factors.rows(Factor.BETA, rows)
        of_columns = factors.columns(Factor.K_NORM) * factors.columns(Factor.BETA)
        logs = factors.rows(Factor.LOG_DECAY, rows), factors.columns(Factor.LOG_DECAY)
        if not is_precise:
            start_pairs()
            start_end()
        weights = elementwise(ptx.exp2, logs[0] - logs[1]) * of_rows * of_columns
        if not is_precise:
            weights = RegisterTile(instruction("", updated=weights.values))
            wgmma.finish(terms.pairs, pending=1)
        diagonal = head_gate.diagonal_of(terms.pairs.tile, rows) * of_diagonal
        parts = in_parts((terms.pairs.tile * weights).tril(rows, -1), is_precise)
        for part in parts:
            part.pin()
        for start in (start_end, start_k, start_q) if is_precise else (start_k, start_q):
            start()
        for row, value in zip(PerRow.indices(rows), diagonal, strict=True):
            writes = is_of_scores & (ptx.lane_index() & 3 == 0)
            ptx.store("shared", self._diagonal + 4 * row, [value], writes)
        if is_precise:
            stage.sums.store_decay(warp, of_decay + self._decay_term(warp, self._grad_state))
        wgmma.finish(terms.end_k, pending=2)
        sync_warpgroup(warp)
        for part, matrix in zip(parts, self._pairs_of(warp >> 2, is_precise), strict=True):
            matrix.store(part, rows)
        wgmma.finish(terms.q, terms.k)

    def _set_aside(self, state: steps.State) -> Callable[[], None]:
        """Half of it, in the place of C and P: a precise chunk's passes need its registers."""
        values, address = state.tile.values, self._pairs.address + 16 * (thread_index() - 128)
        half = len(values) // 2
        offsets = {first: 4 * 32 * _WARPS * first for first in range(0, half, 4)}
        for first, offset in offsets.items():
            ptx.store("shared", address, values[first : first + 4], offset=offset)

        kept = wgmma.Registers(half, Float32(0))
        kept.set(value + 0.0 for value in values[half:])  # out of the MMA's block of registers
        kept.pin()

        def restore() -> None:
            vectors = (ptx.load("shared", address, Float32, 4, offset=x) for x in offsets.values())
            state.set(RegisterTile([*chain(*vectors), *kept.get()]))

        return restore

    def _scan(
        self, warp: Value, at: Positions, state: steps.State, stage: Stage, is_precise: bool
    ) -> list[list[PackedTile]]:
        """Returns the parts of dS' and of dV. It has shared the first of dS', and dV's last."""
        parts = []

        def share_state(_: int, of_state: list[PackedTile]) -> None:
            self._grad_state.store(of_state[0], warp)
            parts.append(of_state)

        def result(grad_updates: RegisterTile) -> None:
            at.saved.wait_full()
            stage.sums.store_beta(warp, column_sums(grad_updates * self._errors.load(warp)))
            parts.append(in_parts(grad_updates * stage.factors.columns(Factor.BETA), is_precise))
            self._grad_values.T.store(parts[1][-1], warp)
            if not is_precise:  # the sum of S * dS', which a precise chunk takes pass by pass
                states = self._state.tile.from_row(16 * warp).read_operand(), parts[0][0].get()
                products = where(is_local_diagonal(), local_products(*states, "bfloat16"), 0.0)
                stage.sums.store_decay(warp, sum(products))

        pairs = [operand(self._pairs.stage(index)) for index in range(2 + 2 * is_precise)]
        keys = [stage.k]
        operands = stage.factors, self._grad_out, keys, keys, pairs[::2], [stage.q], pairs[1::2]
        at.pairs.wait_full()
        at.grad_out.wait_full()
        steps.backward(state, steps.Stage(*operands), warp, share_state, result)
        ptx.finish_shared_accesses()
        if not is_precise:
            at.pairs.release()
        sync_consumers()
        return parts

    def _pass(
        self, warp: Value, terms: Terms, grad_state: SharedMatrix, accumulate: bool
    ) -> list[Callable[[], None]]:
        """What starts each of its MMAs."""
        state, of_pairs = columns_of(self._state, warp >> 2), self._grad_out.tile.stage(warp >> 2)
        products = [
            (terms.pairs, operand(of_pairs), self._errors),  # dV follows dO
            (terms.end_k, self._errors.T, columns_of(grad_state, warp >> 2)),
            (terms.k, self._grad_values, state),
            (terms.q, self._grad_out, state),
        ]
        return [partial(total.start, *pair, accumulate=accumulate) for total, *pair in products]

    def _add_pass(self, warp: Value, terms: Terms, grad_state: SharedMatrix) -> Value:
        """The first is that of the remainders of dS' and dV, where dO has none."""
        is_first = grad_state is not self._grad_state
        for start in self._pass(warp, terms, grad_state, accumulate=not is_first)[: 4 - is_first]:
            start()
        wgmma.finish(*terms)
        if is_first:
            terms.pairs.set(where(warp < 4, 0.0, terms.pairs.tile))
        return self._decay_term(warp, grad_state)

    def _decay_term(self, warp: Value, grad_state: SharedMatrix) -> Value:
        """This thread's share of the sum of S * dS'."""
        panels = [columns_of(matrix, warp >> 2).tile for matrix in (self._state, grad_state)]
        totals = wgmma.Registers(2, Float32(0))
        for row, column in product((0, 64), range(0, 64, 16)):
            words = (x.from_row(16 * (warp & 3) + row).read_block(column) for x in panels)
            products = list(map(operator.mul, *(ptx.unpack(x, "bfloat16") for x in words)))
            totals.set(sum(products[index::2], x) for index, x in enumerate(totals.get()))
            totals.pin()
        return operator.add(*totals.get())

    def _pairs_of(self, warpgroup: Value, is_precise: bool) -> list[SharedMatrix]:
        """dP or dA takes the place of the half of dS' that its warpgroup has read."""
        first = Tile(columns_of(self._grad_state, warpgroup).tile.address, CHUNK, CHUNK)
        return [operand(first.stage(part)) for part in range(1 + is_precise)]

    def _through_pairs(
        self,
        warp: Value,
        chunk: Chunk,
        stage: Stage,
        terms: Terms,
        is_precise: bool,
    ) -> None:
        rows, factors = warp & 3, stage.factors
        q, k = (columns_of(matrix, warp >> 2) for matrix in (stage.q, stage.k))
        scores, overlaps = (self._pairs_of(warpgroup, is_precise) for warpgroup in range(2))

        def dot_keys(total: Accumulator) -> PerRow:
            return (total.tile * k.load(rows)).reduce_rows()

        to_end = factors.rows(Factor.END, rows) * factors.rows(Factor.BETA, rows)
        scales = factors.rows(Factor.Q_SCALE, rows), -factors.rows(Factor.K_SCALE, rows), to_end
        for total, scale in zip((terms.q, terms.k, terms.end_k), scales, strict=True):
            total.set(total.tile * scale)
            total.pin()
        of_end = dot_keys(terms.end_k)
        sync_consumers()
        diagonal = PerRow.load(self._diagonal, rows)
        start_product(terms.q, scores, [k])
        start_product(terms.k, overlaps, [k])
        pending = start_product(terms.end_k, transposed(scores), [q])
        pending += start_product(terms.end_k, transposed(overlaps), [k])
        wgmma.finish(terms.q, terms.k, pending=pending)
        of_later, queries = dot_keys(terms.k), q.load(rows)
        of_query = (terms.q.tile * queries).reduce_rows()
        of_diagonal = (queries * k.load(rows)).reduce_rows() * diagonal
        wgmma.finish(terms.end_k)
        of_writing = dot_keys(terms.end_k)
        # The last token's `of_end` has no decay, so even its rounding could swamp the rest.
        is_last = PerRow.indices(rows) >= minimum(chunk.tokens, CHUNK) - 1
        from_start = of_query + of_later - where(is_last, 0.0, of_writing - of_end)
        along = of_query + of_diagonal, of_later + of_writing + of_diagonal
        stage.sums.store_dots(warp, Dots(from_start, of_end, *along))
        gradients = terms.q.tile, terms.k.tile + terms.end_k.tile
        norms = [factors.rows(norm, rows) for norm in (Factor.Q_NORM, Factor.K_NORM)]
        tma.wait_sources_read()
        sync_consumers()

        both = [stage.sums.load_dots(row) for row in PerRow.indices(rows)]
        tiles = q.load(rows), k.load(rows)
        for index, (gradient, matrix) in enumerate(zip(gradients, (q, k), strict=True)):
            projection = PerRow(dots[2 + index] for dots in both) * norms[index] * norms[index]
            projection = where(self.spec.problem.normalises != 0, projection, 0.0)
            matrix.store(gradient + tiles[1 - index] * diagonal - tiles[index] * projection, rows)
        ptx.fence_async_proxy()
