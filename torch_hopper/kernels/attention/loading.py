"""The producer warps: one plans tiles and loads their rows, and two stream the columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from ...specs.attention import Problem, Tiling
from ..common import ptx, tma
from ..common.control import Value, loop, select, when
from ..common.launch import Strided
from ..common.queue import WorkQueue
from ..common.segments import FAR, WRAP
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, Ring
from .schedule import Planner, Schedule
from .work import Work


def sequence_map(tensor: cute.Tensor, problem: Problem, rows: int, columns: int) -> TensorMap:
    """The TMA descriptor of a [batch, length, heads, dim] tensor, dense or packed."""
    batches, length, heads, dim = tensor.shape
    # DLPack may give a dimension of size 1 any stride.
    batch_stride, row_stride, head_stride = (
        select(tensor.shape[axis] > 1, Int64(tensor.stride[axis]), 0) for axis in range(3)
    )
    packed = problem.query_bounds != 0
    return tma.tile_map(
        tensor.iterator.toint(),
        [dim, select(packed, FAR, length), heads, select(packed, length + 1, batches), FAR + 1],
        [
            row_stride,
            head_stride,
            select(packed, row_stride, batch_stride),
            select(packed, WRAP - row_stride, 0),
        ],
        rows,
        columns,
    )


@dataclass(frozen=True)
class Statistic:
    """One float for each query, from a [batch, heads, length] tensor."""

    source: Strided
    write: Callable[[Value, list[Value], list[Value]], None]
    """Takes a stage, and each lane's queries and their values."""


class Stream:
    """A tensor's way into shared memory, with an optional statistic beside each tile."""

    def __init__(
        self,
        arena: Arena,
        tensor_map: TensorMap,
        tile: Tile,
        stages: int,
        readers: int,
        is_query_side: bool,
        statistic: Statistic | None = None,
        writers: int = 1,
    ) -> None:
        self.tile, self.tensor_map = tile, tensor_map
        self.ring = Ring(arena, stages, 2 if statistic else writers, readers)
        self.is_query_side, self._statistic = is_query_side, statistic

    def load(
        self,
        cursor: Cursor,
        work: Work,
        query_head: Value,
        place: tuple[Value, Value, Value],
        packed: Value,
        policy: int | None = None,
    ) -> None:
        """Load the tile at `place`: its position, and its sequence's origin and length."""
        position, origin, length = place
        head = query_head if self.is_query_side else work.kv_head
        rows = [ptx.lane_index() + first for first in range(0, self.tile.rows, 32)]
        values = []
        if self._statistic:
            first = self._statistic.source.at(work.batch, head) + Int64(origin + position) * 4
            for row in rows:
                values += ptx.load(
                    "global", first + 4 * row, Float32, guard=position + row < length
                )
        stage = cursor.wait_empty()
        with when(ptx.elected()):
            cursor.full.arrive_expecting(self.tile.size)
            outer = coordinates(work, head, place, packed)
            tma.load_tile(
                self.tensor_map, self.tile.stage(stage), outer, cursor.full, policy=policy
            )
        if self._statistic:
            self._statistic.write(stage, rows, values)
            ptx.sync_warp()
            cursor.full.arrive()
        cursor.advance()


def coordinates(
    work: Work, head: Value, place: tuple[Value, Value, Value], packed: Value
) -> list[Value]:
    position, origin, length = place
    return [
        position + select(packed, FAR - length, 0),
        head,
        select(packed, origin + length, work.batch),
        select(packed, FAR, 0),
    ]


def producer_roles(
    schedule: Schedule,
    tiling: Tiling,
    queue: WorkQueue[Work],
    rows: Sequence[Stream],
    columns: Sequence[Sequence[Stream]],
    members: Value = 1,
) -> list[Callable[[], None]]:
    """Each of `columns` takes a warp.

    A block is visited for each of a tile's `members` query heads.
    """
    packed = schedule.rows.packed

    def plan() -> None:
        outbox, cursors = Cursor(queue.ring), [Cursor(stream.ring) for stream in rows]

        def start(work: Work) -> None:
            queue.publish(outbox, work)
            # Rows that see nothing may hold anything, so they read as zeros too.
            position = select(work.first_column < work.columns, work.row, work.rows)
            place = position, work.row_origin, work.rows
            for stream, cursor in zip(rows, cursors, strict=True):
                stream.load(cursor, work, work.head, place, packed, policy=tma.EVICT_FIRST)

        Planner(schedule, tiling, rotates=columns[0][0].is_query_side).run(start)
        queue.publish(outbox, Work())

    def streamer(streams: Sequence[Stream]) -> Callable[[], None]:
        def run() -> None:
            cursors = [Cursor(stream.ring) for stream in streams]
            with queue.each() as slot:
                work = queue.read(slot)
                for index in loop(0, work.blocks):
                    place = work.column(index), work.column_origin, work.columns
                    for member in loop(0, members):
                        for stream, cursor in zip(streams, cursors, strict=True):
                            stream.load(cursor, work, work.head * members + member, place, packed)

        return run

    return [plan, *map(streamer, columns)]
