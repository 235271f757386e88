"""Attention over a K/V cache: split-KV as in Flash-Decoding (Dao et al., 2023), with pack-GQA.

It is the forward kernel with one consumer warpgroup and other streams. A tile's rows are all the
queries of all the query heads of one K/V head, and it sees one split of the keys. Each split writes
its own output and log-sum-exp, as one more batch, which `Merge` then combines.

Keys arrive 16 at a time, each piece from its own page, and clipped at the cache's length.
"""

from functools import partial

from ...specs.attention.kernels import PAGE_MULTIPLE, AttentionOverCache, Heads, Pages, PageStrides
from ..common import ptx, tma
from ..common.dsl import Int32, Int64, TensorMap, Value, either, select, when
from ..common.kernel import Maps
from ..common.pipeline import PipelineState
from ..common.segments import FAR, WRAP
from ..common.shared import Arena, Tile
from .forward import ForwardKernel
from .loading import Stream
from .softmax import Normaliser
from .tensors import Place
from .work import Work


class Cached(ForwardKernel[AttentionOverCache]):
    def tensor_maps(self) -> Maps:
        spec = self.spec
        return {
            "q": self.query_map(spec.q, self.tiling.rows, spec.head_dim),
            "k": self._cache_map(spec.k, spec.k_strides, self.key_units),
            "v": self._cache_map(spec.v, spec.v_strides, self.value_units),
        }

    def _cache_map(self, cache: Heads, units: PageStrides, columns: int) -> TensorMap:
        """Clips as for packed sequences. A piece's end is counted in units."""
        extents = [cache.width, FAR, self.spec.problem.kv_heads, 2**31 - 1, FAR + 1]
        strides = [cache.row_stride, cache.head_stride, units.unit, WRAP - Int64(cache.row_stride)]
        return tma.tile_map(cache.address, extents, strides, PAGE_MULTIPLE, columns)

    def kv_stream(self, arena: Arena, tile: Tile, maps: Maps, name: str) -> Stream:
        stream = _PagedStream(arena, tile, self.tiling.stages, maps[name], self.spec.problem)
        stream.pages = self.spec.pages
        stream.strides = self.spec.k_strides if name == "k" else self.spec.v_strides
        return stream

    def output_scale(self, work: Work) -> Value:
        return 1.0

    def write(self, work: Work, warp: Value, output: list[Value], rows: list[Normaliser]) -> None:
        scale = self.output_scale(work)
        work = work._replace(batch=work.batch * self.spec.iterator.splits + work.split)
        self.write_output(work, warp, output, [row.factor * scale for row in rows])
        as_terms = partial(self.write_lse, work, warp, [[row.base, row.rest] for row in rows])
        if not self.spec.can_skip_merge:
            return as_terms()
        as_sum = partial(self.write_lse, work, warp, [[row.base + row.rest] for row in rows])
        either(self.spec.skips_merge != 0, as_sum, as_terms)


class _PagedStream(Stream):
    pages: Pages
    strides: PageStrides

    def _locate(self, place: Place, position: Value) -> tuple[Value, Value]:
        """A piece's coordinates in the clipped dimension and in that of the ends."""
        pages, valid = self.pages, ptx.clamp(place.length - position, 0, PAGE_MULTIPLE)
        index, slot = ptx.unsigned_divmod(place.origin + position, pages.size)
        entry = pages.table + 4 * ptx.advanced(Int64(index), (place.batch, pages.table_stride))
        listed = ptx.load("global", entry, Int32, guard=(pages.table != 0) & (valid > 0))[0]
        page = select(pages.table != 0, ptx.clamp(listed, 0, pages.pages - 1), place.batch)
        return FAR - valid, page * self.strides.page + (slot + valid) * self.strides.slot

    def load(self, state: PipelineState, place: Place, policy: int | None = None) -> None:
        firsts = range(0, self.tile.rows, PAGE_MULTIPLE)
        located = self._locate(
            place, place.position + PAGE_MULTIPLE * (ptx.lane_index() & (len(firsts) - 1))
        )
        pieces = [[ptx.shuffle(value, lane) for value in located] for lane in range(len(firsts))]
        tile = self.tile.stage(state.wait_empty())
        with when(ptx.elected()):
            state.full.arrive_expecting(tile.size)
            for first, (row, end) in zip(firsts, pieces, strict=True):
                outer = row, place.head, end, FAR
                tma.load_tile(self.descriptor, tile.from_row(first), outer, state.full)
        state.advance()
