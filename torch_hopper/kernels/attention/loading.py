"""The producer warps: one plans tiles and loads their rows, and two stream the columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from ...specs.attention import Problem, Tiling
from ..common import ptx, tma
from ..common.control import Value, loop, select, when
from ..common.launch import Strided
from ..common.shared import Arena, Tile
from ..common.sync import Cursor, Ring
from .schedule import Planner, Schedule
from .work import Work, WorkQueue

# TMA must clip a packed sequence at its own end, or a NaN in the next one would leak in. So the
# row dimension is declared _FAR long, and every sequence is addressed as if it ended there. One
# more dimension adds the sequence's true end. Another takes _FAR rows off again: at index _FAR,
# the stride `_WRAP - row stride` overflows 64 bits.
_FAR = 2**30
_WRAP = 2**33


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
        [dim, select(packed, _FAR, length), heads, select(packed, length + 1, batches), _FAR + 1],
        [
            row_stride,
            head_stride,
            select(packed, row_stride, batch_stride),
            select(packed, _WRAP - row_stride, 0),
        ],
        rows,
        columns,
    )


@dataclass(frozen=True)
class Statistic:
    """One float for each query, from a [batch, heads, length] tensor."""

    source: Strided
    convert: Callable[[Value], Value]
    doubled: bool = False
    """Each pair is stored twice, which is how an accumulator holds it."""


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
    ) -> None:
        self.tile = tile
        self.ring = Ring(arena, stages, 2 if statistic else 1, readers)
        self._map, self._is_query_side, self._statistic = tensor_map, is_query_side, statistic
        self._statistics_size = tile.rows * (8 if statistic.doubled else 4) if statistic else 0
        self._statistics = arena.take(self._statistics_size * stages)

    def statistics(self, stage: Value) -> Value:
        return self._statistics + stage * self._statistics_size

    def load(
        self,
        cursor: Cursor,
        work: Work,
        query_head: Value,
        place: tuple[Value, Value, Value],
        packed: Value,
    ) -> None:
        """Load the tile at `place`: its position, and its sequence's origin and length."""
        position, origin, length = place
        head = query_head if self._is_query_side else work.kv_head
        rows = [ptx.lane_index() + first for first in range(0, self.tile.rows, 32)]
        values = []
        if self._statistic:
            first = self._statistic.source.at(work.batch, head) + Int64(origin + position) * 4
            for row in rows:
                values += ptx.load("global", first + 4 * row, Float32, guard=position + row < length)
        stage = cursor.wait_empty()
        with when(ptx.elected()):
            cursor.full.arrive_expecting(self.tile.size)
            outer = _coordinates(work, head, place, packed)
            tma.load_tile(self._map, self.tile.stage(stage), outer, cursor.full)
        if self._statistic:
            for row, value in zip(rows, values, strict=True):
                doubled, words = self._statistic.doubled, [self._statistic.convert(value)]
                address = self.statistics(stage) + 4 * (row + (row & -2) if doubled else row)
                for offset in (0, 8) if doubled else (0,):
                    ptx.store("shared", address, words, row < self.tile.rows, offset)
            ptx.sync_warp()
            cursor.full.arrive()
        cursor.advance()

    def prefetch(self, work: Work, place: tuple[Value, Value, Value], packed: Value) -> None:
        head = work.head if self._is_query_side else work.kv_head
        with when(ptx.elected()):
            tma.prefetch_tile(self._map, self.tile, _coordinates(work, head, place, packed))


def _coordinates(
    work: Work, head: Value, place: tuple[Value, Value, Value], packed: Value
) -> list[Value]:
    position, origin, length = place
    return [
        position + select(packed, _FAR - length, 0),
        head,
        select(packed, origin + length, work.batch),
        select(packed, _FAR, 0),
    ]


def producer_roles(
    schedule: Schedule,
    tiling: Tiling,
    queue: WorkQueue,
    rows: Sequence[Stream],
    columns: Sequence[Stream],
    members: Value = 1,
    look_ahead: Callable[[Work], None] | None = None,
) -> list[Callable[[], None]]:
    """Each block of columns is visited once for each of the `members` query heads of a tile."""
    packed = schedule.rows.packed

    def plan() -> None:
        outbox, cursors = Cursor(queue.ring), [Cursor(stream.ring) for stream in rows]

        def start(work: Work) -> None:
            queue.publish(outbox, work)
            if look_ahead:
                look_ahead(work)
            # Rows that see nothing may hold anything, so they read as zeros too.
            position = select(work.first_column < work.columns, work.row, work.rows)
            place = position, work.row_origin, work.rows
            if tiling.row_stages == 1 and not tiling.rows_in_registers:
                for stream in rows:
                    stream.prefetch(work, place, packed)
            for stream, cursor in zip(rows, cursors, strict=True):
                stream.load(cursor, work, work.head, place, packed)

        Planner(schedule, tiling).run(start)
        queue.publish(outbox, Work())

    def streamer(stream: Stream) -> Callable[[], None]:
        def run() -> None:
            cursor = Cursor(stream.ring)
            with queue.each() as slot:
                work = queue.read(slot)
                for index in loop(0, work.blocks):
                    place = work.column(index), work.column_origin, work.columns
                    for member in loop(0, members):
                        stream.load(cursor, work, work.head * members + member, place, packed)

        return run

    return [plan, *map(streamer, columns)]
