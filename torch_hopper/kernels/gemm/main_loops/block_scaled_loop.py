"""Each block of K is scaled as it is promoted. A warp of its own loads the scales.

Beside each stage lie the scales of its rows, and then those of its columns.
"""

from collections.abc import Iterator

from ....specs.gemm import parts
from ...common import ptx, tma
from ...common.dsl import (
    Boolean,
    Float32,
    Int32,
    Value,
    Var,
    cta_index,
    instruction,
    loop,
    minimum,
    repeat_while,
    when,
)
from ...common.kernel import await_earlier_kernels
from ...common.pipeline import PipelineState
from ...common.wgmma import Registers, column_of, row_of
from ..part import Cta
from ..scales import of_group, scale_address
from ..work import Work
from .promoting_loop import PromotingLoop

_PREFETCHING_BLOCKS = 16
"""The last ones of a tile."""


class BlockScaledLoop(PromotingLoop[parts.BlockScaledLoop]):
    def join(self, cta: Cta) -> None:
        super().join(cta)
        self._stage_bytes = self.part.stage_bytes(self.spec.tiling)
        self._row_bytes = 4 * (self.spec.tiling.rows + 4)
        self._memory = cta.arena.take(self.spec.stages * self._stage_bytes)
        cta.stages.pipeline.add_producers()
        cta.queue.add_readers()
        cta.producers.append(self._load)

    def _load(self) -> None:
        state = PipelineState(self.cta.stages.pipeline)
        await_earlier_kernels()
        with self.cta.queue.each() as slot:
            work = self.cta.queue.read_uniform(slot)
            self._load_tile(state, work)
            for stages in self.cta.epilogue_stages:
                for _ in loop(0, stages(work)):
                    state.wait_empty()
                    state.full.arrive()
                    state.advance()
        instruction("cp.async.wait_all;")

    def _load_tile(self, state: PipelineState, work: Work) -> None:
        """By bulk copies. A copy for each lane would stall the MMAs by a tenth."""
        part, problem, tiling = self.part, self.spec.problem, self.spec.tiling
        columns = of_group(part.columns, self.spec, work)
        vectors = [(part.rows, work.row - self._skew(work), problem.m, tiling.rows + 4)]
        vectors += [(columns, work.column, problem.n, tiling.columns)] * part.per_column
        # The rows past the last group read one block past the end of K.
        first_block = 0 if self.spec.scheduler.divides == "m" else work.first_k >> 7
        sizes = [4 * ptx.clamp((end - first + 3) & -4, 0, most) for _, first, end, most in vectors]
        for index in loop(0, work.blocks):
            target = self._memory + state.wait_empty() * self._stage_bytes
            block, full = first_block + index, state.full
            with when(ptx.elected()):
                if not part.per_column:
                    for half in range(self.spec.b.halves):
                        column = minimum(work.column, problem.n - 1) + half * problem.n >> 7
                        source = scale_address(columns, column, block)
                        slot = target + (self._row_bytes + 4 * half)
                        instruction("cp.async.ca.shared.global [$0], [$1], 4;", slot, source)
                    instruction("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", full.address)
                full.arrive_expecting(sum(sizes))
                for (scales, first, _, most), size in zip(vectors, sizes, strict=True):
                    with when(size > 0):
                        tma.load_bytes(target, scale_address(scales, first, block), size, full)
                    target += 4 * most
                self._prefetch(work, work.blocks - 1 - index)
            state.advance()

    def _prefetch(self, work: Work, blocks_left: Value) -> None:
        """All CTAs end their tiles together, so each asks at other times for what it then reads."""
        for index, prefetch in enumerate(self.cta.prefetches):
            turn = cta_index() + index * _PREFETCHING_BLOCKS // len(self.cta.prefetches)
            with when(blocks_left == turn & (_PREFETCHING_BLOCKS - 1)):
                prefetch(work)

    def _skew(self, work: Work) -> Value:
        """How far into a vector of scales a tile starts."""
        return work.row & 3 if self.spec.scheduler.divides == "m" else 0

    def begin(self, work: Work) -> None:
        self._thread_row = self.consumer.rows[0] + (ptx.lane_index() >> 2) + self._skew(work)

    @property
    def _votes(self) -> bool:
        """Whether the loop's end takes `has_next`'s vote, and so compares nothing between MMAs."""
        is_dense = self.spec.scheduler == parts.Batched() and not self.spec.tiling.ping_pong
        return is_dense and not self.part.per_column

    def indices(self, blocks: Value) -> Iterator[Value]:
        if not self._votes:
            yield from super().indices(blocks)
            return
        counter, self._has_next = Var(Int32(0)), Var(Boolean(True))
        with repeat_while(self._has_next.get):
            index = counter.get()
            counter.add(1)
            yield index

    def has_next(self, index: Value, blocks: Value) -> Value:
        if not self._votes:
            return super().has_next(index, blocks)
        self._has_next.set(ptx.any_lane(super().has_next(index, blocks)))
        return self._has_next.get()

    def finish(self, accumulators: list[Registers]) -> None:
        ptx.finish_shared_accesses()
        super().finish(accumulators)

    def open_stage(self, stage: Value) -> None:
        """Loads the factors of this thread's rows. They include a scale that all columns share."""
        rows, first = self.consumer.rows, self._memory + stage * self._stage_bytes
        row_scales, self._stage_scales = first + 4 * self._thread_row, first
        self._factors = [
            [ptx.load("shared", row_scales, Float32, offset=256 * strip + at)[0] for at in (0, 32)]
            for strip in range(len(rows))
        ]
        if not self.part.per_column:
            shared = ptx.load("shared", first, Float32, self.spec.b.halves, offset=self._row_bytes)
            self._factors = [[x * y for x in pair] for pair in self._factors for y in shared]

    def promoted(self, totals: list[Value], terms: list[Value], piece: int) -> list[Value]:
        if self.part.per_column:
            address = self._stage_scales + self._row_bytes + 8 * (ptx.lane_index() & 3)
            pairs = [
                ptx.load("volatile.shared", address, Float32, 2, offset=4 * column_of(i))
                for i in range(0, len(terms), 4)
            ]
            terms = [term * pairs[i >> 2][i & 1] for i, term in enumerate(terms)]
        factors = [self._factors[piece][row_of(i)] for i in range(len(terms))]
        return list(map(ptx.fma, terms, factors, totals))
