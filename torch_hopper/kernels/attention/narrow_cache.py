"""Attention over an e4m3 cache, which is widened in shared memory, exactly.

    warp 0         schedules tiles; loads Q
    warps 1, 2     stream K and V, as bytes  --pipelines-->  warpgroup 2
    warpgroup 1    as in `cached.py`
    warpgroup 2    two warps widen K to Q's dtype, and two widen V  --pipelines-->  warpgroup 1

Most of shared memory holds the bytes that are on their way. One stage of each wide tile is enough,
as it is filled again during the softmax.
"""

from functools import partial
from itertools import product

from ...specs.attention.kernels import AttentionOverNarrowCache
from ..common import ptx
from ..common.dsl import Int32, Value, either, instruction, loop, select
from ..common.pipeline import PipelineState
from ..common.roles import Role
from ..common.shared import Arena, Tile
from ..common.wgmma import Registers
from .cached import Cached
from .head_scales import HeadScaledSteps, head_scale
from .loading import Buffers, Stream
from .work import Work

_WIDENERS = 2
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
        places = list(product(range(0, rows, 32), range(0, wide.tile.columns, 16)))
        with self.queue.each() as slot:
            work = self.queue.read(slot)
            # The sign of K's scale goes into K, as the softmax takes none.
            signs = None if side else select(head_scale(spec.scale_k, work) < 0, -0x7F7F7F80, 0)
            for _ in loop(0, work.blocks):
                source = narrow.tile.stage(read.wait_full()).from_row(part * rows)
                # In registers first, so that only the stores lie between two MMAs on the tile.
                pieces = {place: _widened(source, *place, signs, dtype) for place in places}
                ptx.finish_shared_accesses()
                read.release()
                written.wait_empty()
                for place, piece in pieces.items():
                    _write(wide.tile.from_row(part * rows), *place, piece.get())
                ptx.finish_shared_accesses()
                written.full.arrive()
                written.advance()

    def output_scale(self, work: Work) -> Value:
        return head_scale(self.spec.scale_v, work)


def _widened(tile: Tile, first: int, column: int, signs: Value, dtype: str) -> Registers:
    """16 elements of each of the 32 rows from `first` on, a row for each lane."""
    address = tile.from_row(first).lane_address(ptx.lane_index(), column // 2)
    narrow = ptx.load("shared", address, Int32, 4)
    signed = narrow if signs is None else [word ^ signs for word in narrow]
    words = [x for w in signed for x in instruction(_TO_HALVES, w, outputs=[Int32] * 2, pure=True)]
    piece = Registers(len(words), Int32(0))
    piece.set(words if dtype == "float16" else ptx.pack(ptx.unpack(words, "float16"), dtype))
    piece.pin()
    return piece


def _write(tile: Tile, first: int, column: int, words: list[Value]) -> None:
    for half in range(2):
        address = tile.from_row(first).lane_address(ptx.lane_index(), column + 8 * half)
        ptx.store("shared", address, words[4 * half : 4 * half + 4])
