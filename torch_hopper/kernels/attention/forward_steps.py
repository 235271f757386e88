"""What a consumer warp of a forward kernel does."""

from cutlass import Float32, Int32, Int64

from ...specs.attention import Attention, Problem
from ...specs.base import ITEM_BYTES
from ..common import ptx, wgmma
from ..common.control import Value, Var, loop, repeat_while, select, when
from ..common.launch import (
    Strided,
)
from ..common.queue import WorkQueue
from ..common.sync import Cursor, Turns
from ..common.wgmma import Operand, Registers, by_columns, by_rows, row_of
from .band import Band
from .dropout import Dropout
from .loading import Stream
from .scores import Block, ScoreChange, Units
from .softmax import Keep, OnlineSoftmax, add_sink
from .storing import Output, Storer
from .work import Work


class Results:
    """Writes a finished tile."""

    def __init__(
        self,
        spec: Attention,
        problem: Problem,
        storer: Storer,
        warp: Value,
        out: Output,
        lse: Strided,
    ) -> None:
        self.spec, self.problem, self.storer, self.warp = spec, problem, storer, warp
        self.out, self.lse = out, lse

    def write(
        self, work: Work, output: list[Value], normalisers: list[tuple[Value, Value]]
    ) -> None:
        factors, lses = Registers(2, Float32(0)), Registers(2, Float32(0))

        def keep(rows: list[tuple[Value, Value]]) -> None:
            factors.set([row[0] for row in rows])
            lses.set([row[1] for row in rows])

        keep(normalisers)
        with when((self.problem.sinks != 0) & (work.sequence >= 0)):
            sink = ptx.load("global", self.problem.sinks + Int64(work.head) * 4, Float32)[0]
            keep([add_sink(*row, sink) for row in normalisers])
        scale = self.output_scale(work)
        scales = [factor * scale for factor in factors.get()]
        self.store(work, [value * scales[row_of(i)] for i, value in enumerate(output)])
        for row, lse in zip(work.thread_rows(self.warp), lses.get(), strict=True):
            address = self.lse.at(work.batch, work.head) + Int64(work.row_origin + row) * 4
            ptx.store("global", address, [lse], (row < work.rows) & (ptx.lane_index() & 3 == 0))

    def output_scale(self, work: Work) -> Value:
        return self.problem.keep_scale if self.spec.dropout else 1.0

    def store(self, work: Work, values: list[Value]) -> None:
        self.storer.write(work, self.warp, [(self.out, ptx.pack(values, self.spec.out_dtype))])


class ForwardSteps:
    def __init__(
        self,
        spec: Attention,
        problem: Problem,
        band: Band,
        heads: Value,
        queue: WorkQueue[Work],
        streams: tuple[Stream, Stream, Stream],
        results: Results,
        warp: Value,
    ) -> None:
        self.spec, self.tiling, self.problem = spec, spec.tiling, problem
        self.band, self.heads = band, heads
        self.queue, self.results, self.warp = queue, results, warp
        self.q, self.k, self.v = streams
        self.q_cursor, self.k_cursor, self.v_cursor = (Cursor(stream.ring) for stream in streams)
        self.opened, self.finished = Cursor(queue.ring), Cursor(queue.ring)
        self.turns = Turns(warp >> 2, self.tiling.groups, self.tiling.turns > 0)
        self.scores = wgmma.accumulator(self.tiling.block)
        self.output = wgmma.accumulator(spec.value_dim)
        self.weights = Registers(self.tiling.block * ITEM_BYTES[spec.dtype] // 8, Int32(0))
        self.softmax = OnlineSoftmax(Units(spec, problem))
        self.slot, self.blocks, self.column, self.column_step = (Var(Int32(0)) for _ in range(4))
        self.unmasked = Registers(2, Int32(0))

    def run(self) -> None:
        self.open_tile()
        self.step(opens=True, closes=False)
        with repeat_while(lambda: self.blocks.get() > 0):
            for _ in loop(1, self.blocks.get()):
                self.step(opens=False, closes=False)
            if self.tiling.row_stages > 1:
                self.q_cursor.release()
            self.open_tile()
            self.step(opens=True, closes=True)

    def open_tile(self) -> None:
        """Take the next tile. After the last one, a step runs on stale data, to no effect."""
        self.slot.set(self.opened.wait_full())
        self.opened.advance()
        work = self.queue.read(self.slot.get())
        self.blocks.set(ptx.uniform(work.blocks))
        self.column.set(ptx.uniform(work.first_column))
        self.column_step.set(ptx.uniform(work.column_step))
        starts = self.band.unmasked_starts(work, self.warp, self.tiling.block)
        self.unmasked.set(list(map(ptx.uniform, starts)))
        with when(self.blocks.get() > 0):
            self.q_cursor.wait_full()
            self.k_cursor.wait_full()

    def step(self, *, opens: bool, closes: bool) -> None:
        """One block of keys. It `opens` a tile, and `closes` the previous one if there is one."""
        has_previous = closes or not opens
        work = self.queue.read(self.slot.get())
        block = Block(work, self.warp, self.column.get(), self.tiling.block, work.head, False)
        problem = self.tile_problem()
        change, self.softmax.units = (
            ScoreChange(self.spec, problem, block),
            Units(self.spec, problem),
        )
        keep = self.weight_keeper(block)
        if not opens:
            self.k_cursor.wait_full()
        self.turns.wait()
        self.start_scores()
        if has_previous:
            values = self.values(self.v_cursor.wait_full())
            wgmma.start_product(self.output, self.weights, values, self.spec.dtype, accumulate=True)
        self.turns.hand_over()

        wgmma.finish(self.scores, pending=int(has_previous))
        self.k_cursor.release()
        if self.tiling.row_stages == 1:
            with when(block.start == work.first_column + (work.blocks - 1) * work.column_step):
                self.q_cursor.release()
        self.scores.set(change.apply(change.cap(self.scores.get())))
        self.mask_edge(block.start)
        previous_rows = self.softmax.state()
        if opens:
            self.softmax.restart(self.scores.get())

        if has_previous:
            wgmma.finish(self.output, self.weights)
            self.v_cursor.release()
        if opens:
            self.softmax.add_first(self.scores.get(), keep)
        else:
            self.softmax.add(self.scores.get(), keep, self.output)
        if closes:
            self.close_tile(previous_rows)
        self.column.add(self.column_step.get())

    def weight_keeper(self, block: Block) -> Keep:
        """Create it before waiting for the product: it starts the load of the seed."""
        unused = [Dropout(self.problem, self.heads, block)] if self.spec.dropout else []

        def keep(weights: list[Value]) -> None:
            if self.spec.dropout:
                # A second call draws the mask again, as there are no registers to hold it.
                dropout = unused.pop() if unused else Dropout(self.problem, self.heads, block)
                pairs = zip(dropout.kept(), weights, strict=True)
                weights = [select(kept, weight, 0.0) for kept, weight in pairs]
            self.weights.set(self.packed(weights))

        return keep

    def tile_problem(self) -> Problem:
        return self.problem

    def edge_scores(self) -> list[Value]:
        return self.scores.get()

    def values(self, stage: Value) -> Operand:
        return by_columns(self.v.tile.stage(stage))

    def packed(self, weights: list[Value]) -> list[Value]:
        return ptx.pack(weights, self.spec.dtype)

    def start_scores(self) -> None:
        tile = self.q.tile.stage(self.q_cursor.stage).from_row(64 * (self.warp >> 2))
        keys = by_rows(self.k.tile.stage(self.k_cursor.stage))
        wgmma.start_product(self.scores, by_rows(tile), keys, self.spec.dtype, accumulate=False)

    def mask_edge(self, start: Value) -> None:
        first, last = self.unmasked.get()
        with when((start < first) | (start > last)):
            work, scores = self.queue.read(self.slot.get()), self.edge_scores()
            self.scores.set(self.band.hide(scores, work, self.warp, start, float("-inf")))

    def close_tile(self, rows: list[tuple[Value, Value]]) -> None:
        normalisers = [self.softmax.normaliser(row) for row in rows]
        self.results.write(self.queue.read(self.finished.stage), self.output.get(), normalisers)
        self.finished.release()
        self.output.fill(0.0)
