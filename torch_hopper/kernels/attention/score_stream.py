"""Streams a tensor that is shaped like the scores, such as a bias, and reads it as they lie.

A stage holds one block for the whole CTA, always with queries as its rows.
"""

from ...specs.attention.kernels import SCORE_STAGES, Attention
from ...specs.attention.parts import REPEATED_KEYS, Bias
from ..common import ptx, tma
from ..common.dsl import Int32, TensorMap, Value, select, when
from ..common.mma import SharedMatrix
from ..common.pipeline import PipelineState
from ..common.shared import Arena, Tile
from ..common.wgmma import column_of, row_of
from .loading import Buffers
from .masks.band import BLOCK_ALIGNMENT
from .work import Block, Work


def _streamed(spec: Attention) -> Bias:
    return next(c for c in spec.score_changes if isinstance(c, Bias) and c.score_bytes)


def score_box(spec: Attention, transposed: bool) -> tuple[int, int]:
    """Of a stage: its queries, and its width in 16 bits."""
    queries, keys = (spec.tiling.rows, spec.tiling.block)[:: -1 if transposed else 1]
    return queries, keys * spec.score_bytes // 2


def score_map(spec: Attention, transposed: bool) -> TensorMap:
    part, problem = _streamed(spec), spec.problem
    keys = select(part.key_stride != 0, problem.keys, REPEATED_KEYS)
    extents = (keys * spec.score_bytes + 1) >> 1, problem.queries, problem.heads, problem.batches
    strides = part.query_stride, part.head_stride, part.batch_stride
    return tma.tile_map(part.address, extents, strides, *score_box(spec, transposed))


class ScoreStream(Buffers):
    def __init__(
        self, arena: Arena, tile: Tile, descriptor: TensorMap, spec: Attention, transposed: bool
    ) -> None:
        super().__init__(arena, tile, SCORE_STAGES)
        self._descriptor, self._part, self._transposed = descriptor, _streamed(spec), transposed
        self.pipeline.add_producers().add_consumers(4 * spec.tiling.warpgroups)

    def load_block(self, state: PipelineState, work: Work, start: Value, query_head: Value) -> None:
        query, key = (work.row, start)[:: -1 if self._transposed else 1]
        # Only a block past the end can start anywhere.
        key = select(self._part.key_stride != 0, key & -BLOCK_ALIGNMENT, 0)
        tile = self.tile.stage(state.wait_empty())
        with when(ptx.elected()):
            state.full.arrive_expecting(tile.size)
            outer, column = (query, query_head, work.batch), key * self._part.score_bytes >> 1
            tma.load_tile(self._descriptor, tile, outer, state.full, column)
        state.advance()


def read_scores(block: Block, dtype: str) -> list[Value]:
    """For each of this thread's scores, a float, or a word that is 0 for False."""
    tile, lane, count = block.streamed, ptx.lane_index(), block.width // 2
    assert tile
    size = {"bool": 1, "float32": 4}.get(dtype, 2)
    if size == 2:
        return SharedMatrix(tile, dtype, block.transposed).load(block.warp).values
    if not block.transposed:
        rows = tile.from_row(16 * block.warp)
        pairs = [
            rows.from_row(8 * row_of(i)).lane_address(
                lane >> 2, column_of(i) * size // 2, 2 * size * (lane & 3)
            )
            for i in range(0, count, 2)
        ]
        if size == 4:
            return ptx.unpack([x for at in pairs for x in ptx.load("shared", at, Int32, 2)], dtype)
        words = (ptx.load_element("shared", address, 2) for address in pairs)
        return [word & byte for word in words for byte in (0xFF, 0xFF00)]

    def address(first_query: int, query: Value, key: Value) -> Value:
        first = 16 * size * block.warp
        queries = tile.from_panel(first >> 7).from_row(first_query)
        return queries.lane_address(query, 0, (first & 127) + key * size)

    elements = [
        ptx.load_element(
            "shared",
            address(column_of(i) & -8, 2 * (lane & 3) + (i & 1), (lane >> 2) + 8 * row_of(i)),
            size,
        )
        for i in range(count)
    ]
    return elements if size == 1 else ptx.unpack(elements, dtype)
