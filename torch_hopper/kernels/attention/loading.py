"""The producer warps: one schedules tiles and loads their rows, and others stream the columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ...specs.attention.parts import Problem
from ..common import ptx, tma
from ..common.dsl import Float32, TensorMap, Value, loop, select, when
from ..common.pipeline import Pipeline, PipelineState
from ..common.queue import WorkQueue
from ..common.roles import Role
from ..common.shared import Arena, Tile
from .schedulers.scheduler import Scheduler
from .tensors import Place, query_index
from .work import Work


@dataclass(frozen=True)
class Statistic:
    """One float for each query."""

    address: Value
    write: Callable[[Value, list[Value], list[Value]], None]
    """Takes a stage, and each lane's queries and their values."""


class Buffers:
    """The stages of one tensor in shared memory, and their pipeline."""

    def __init__(self, arena: Arena, tile: Tile, stages: int) -> None:
        self.tile, self.pipeline = tile, Pipeline(arena, stages)

    def load_block(self, state: PipelineState, work: Work, start: Value, query_head: Value) -> None:
        """If it is one of the columns' streams: what a tile needs of it from `start` on."""
        raise NotImplementedError


class Stream(Buffers):
    """A tensor's way into its buffers, with an optional statistic beside each tile."""

    def __init__(
        self,
        arena: Arena,
        tile: Tile,
        stages: int,
        descriptor: TensorMap,
        problem: Problem,
        is_query_side: bool = False,
        statistic: Statistic | None = None,
    ) -> None:
        super().__init__(arena, tile, stages)
        self.descriptor, self._problem = descriptor, problem
        self.is_query_side, self._statistic = is_query_side, statistic
        self.pipeline.add_producers(2 if statistic else 1)

    def load_block(self, state: PipelineState, work: Work, start: Value, query_head: Value) -> None:
        head = query_head if self.is_query_side else work.kv_head
        self.load(state, Place(work.batch, head, start, work.column_origin, work.columns))

    def load(self, state: PipelineState, place: Place, policy: int | None = None) -> None:
        rows, values = [ptx.lane_index() + first for first in range(0, self.tile.rows, 32)], []
        if self._statistic:
            index = query_index(
                self._problem, place.batch, place.head, place.origin + place.position
            )
            for row in rows:
                address = self._statistic.address + 4 * index + 4 * row
                values += ptx.load(
                    "global", address, Float32, guard=place.position + row < place.length
                )
        stage = state.wait_empty()
        with when(ptx.elected()):
            state.full.arrive_expecting(self.tile.size)
            outer = place.coordinates(self._problem.query_bounds != 0)
            tma.load_tile(self.descriptor, self.tile.stage(stage), outer, state.full, policy=policy)
        if self._statistic:
            self._statistic.write(stage, rows, values)
            ptx.sync_warp()
            state.full.arrive()
        state.advance()


def producer_roles(
    scheduler: Scheduler,
    queue: WorkQueue[Work],
    rows: Sequence[Stream],
    columns: Sequence[Sequence[Buffers]],
    members: Value = 1,
) -> list[Role]:
    """Each of `columns` takes a warp. A block is visited for each of a tile's `members` heads."""

    def schedule() -> None:
        outbox, states = PipelineState(queue.pipeline), [PipelineState(s.pipeline) for s in rows]

        def start(work: Work) -> None:
            queue.publish(outbox, work)
            # Rows that see nothing may hold anything, so they read as zeros too.
            position = select(work.first_column < work.columns, work.row, work.rows)
            for stream, state in zip(rows, states, strict=True):
                head = work.head if stream.is_query_side else work.kv_head
                place = Place(work.batch, head, position, work.row_origin, work.rows)
                stream.load(state, place, policy=tma.EVICT_FIRST)
            scheduler.dynamic_scheduler.wait_for_demand(work.blocks)

        scheduler.run(start)
        queue.publish(outbox, Work())
        scheduler.dynamic_scheduler.leave()

    def stream_columns(streams: Sequence[Buffers]) -> None:
        states = [PipelineState(stream.pipeline) for stream in streams]
        with queue.each() as slot:
            work = queue.read(slot)
            for index in loop(0, work.blocks):
                position = scheduler.iterator.column(work, index)
                for member in loop(0, members):
                    for stream, state in zip(streams, states, strict=True):
                        stream.load_block(state, work, position, work.head * members + member)
                if streams is columns[0]:
                    scheduler.dynamic_scheduler.note_load(index, work.blocks)

    queue.add_readers(len(columns))
    return [schedule, *(partial(stream_columns, streams) for streams in columns)]
