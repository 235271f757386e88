"""Attention over an e4m3 cache, which is widened in shared memory, exactly.

    warp 0         schedules tiles; loads Q
    warps 1, 2     stream K and V, as bytes  --pipelines-->  warpgroup 2
    warpgroup 1    as in `cached.py`
    warpgroup 2    two warps widen K to Q's dtype, and two widen V  --pipelines-->  warpgroup 1

Most of shared memory holds the bytes that are on their way. One stage of each wide tile is enough,
as it is filled again during the softmax.
"""

from functools import partial

from ...specs.attention.kernels import AttentionOverNarrowCache
from ..common import ptx
from ..common.dsl import Int32, Value, either, instruction, loop, select
from ..common.pipeline import PipelineState
from ..common.roles import Role
from ..common.shared import Arena, Tile
from .cached import Cached
from .head_scales import HeadScaledSteps, head_scale
from .loading import Buffers, Stream
from .work import Work

_WIDENERS = 2
_ROWS = 16
"""Of one trip of a widening loop. Longer loops and the softmax overflow the instruction cache."""
_TO_HALVES = (
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)


class _Steps(HeadScaledSteps):
    spec: AttentionOverNarrowCache

    def signed_scale(self, work: Work) -> Value:
        return self.spec.scale * head_scale(self.spec.scale_k, work)


class NarrowCache(Cached):
    spec: AttentionOverNarrowCache
    steps, has_busy_producers, helpers = _Steps, True, 1

    def producers(
        self, arena: Arena, q: Stream, k: Stream, v: Stream
    ) -> tuple[list[Role], Buffers, Buffers]:
        roles, *_ = super().producers(arena, q, k, v)
        keys, values = (
            Buffers(arena, arena.last_tiles(self.tiling.block, 2 * narrow.tile.columns, 1), 1)
            for narrow in (k, v)
        )
        self._pairs = (k, keys), (v, values)
        self.queue.add_readers(2 * _WIDENERS)
        for narrow, wide in self._pairs:
            narrow.pipeline.add_consumers(_WIDENERS)
            wide.pipeline.add_producers(_WIDENERS)
        return roles, keys, values

    def consume(self, warp: Value) -> None:
        keys, values = (partial(self._widen, side, warp & 1) for side in range(2))
        either(warp < 4, partial(super().consume, warp), partial(either, warp < 6, keys, values))

    def _widen(self, side: int, part: Value) -> None:
        (narrow, wide), spec = self._pairs[side], self.spec
        read, written = PipelineState(narrow.pipeline), PipelineState(wide.pipeline)
        rows, dtype = self.tiling.block // _WIDENERS, spec.dtype
        with self.queue.each() as slot:
            work = self.queue.read(slot)
            # The sign of K's scale goes into K, as the softmax takes none.
            signs = None if side else select(head_scale(spec.scale_k, work) < 0, -0x7F7F7F80, 0)
            for _ in loop(0, work.blocks):
                source = narrow.tile.stage(read.wait_full())
                written.wait_empty()
                for row in loop(part * rows, (part + 1) * rows, _ROWS):
                    _widen_rows(source.from_row(row), wide.tile.from_row(row), signs, dtype)
                ptx.finish_shared_accesses()
                read.release()
                written.full.arrive()
                written.advance()

    def output_scale(self, work: Work) -> Value:
        return head_scale(self.spec.scale_v, work)


def _widen_rows(narrow: Tile, wide: Tile, signs: Value, dtype: str) -> None:
    """Of each 16 x 32 elements, a lane takes half a row."""
    row, half = ptx.lane_index() & 15, ptx.lane_index() & 16
    columns = range(0, wide.columns, 32)
    pieces = [
        ptx.load("shared", narrow.lane_address(row, at // 2, half), Int32, 4) for at in columns
    ]
    for column, piece in zip(columns, pieces, strict=True):
        for index in range(2):
            address = wide.lane_address(row, column, 2 * half + 16 * index)
            ptx.store("shared", address, _widened(piece[2 * index : 2 * index + 2], signs, dtype))


def _widened(narrow: list[Value], signs: Value, dtype: str) -> list[Value]:
    signed = narrow if signs is None else [word ^ signs for word in narrow]
    words = [x for w in signed for x in instruction(_TO_HALVES, w, outputs=[Int32] * 2, pure=True)]
    return words if dtype == "float16" else ptx.pack(ptx.unpack(words, "float16"), dtype)
