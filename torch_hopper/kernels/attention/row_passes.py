"""The two memory-bound kernels around the one-pass backward.

A warp takes 16 queries of one head.
"""

from ...specs.attention.kernels import CHUNK_ROWS, AttentionDelta, AttentionRounding
from ...specs.attention.parts import Problem
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    Var,
    cta_index,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.segments import Extent
from .composition import mask_of
from .corrections import is_coarse, write_corrections
from .delta import start_row
from .query_gradient import first_chunk
from .tensors import extents, row_address
from .work import Work

_WARPS = 4


def _launch(problem: Problem, chunks: Value, ctas_per_sm: int = 0) -> Launch:
    ctas = ptx.ceil_div(problem.batches * chunks * problem.heads, _WARPS)
    return Launch(ctas, 32 * _WARPS, ctas_per_sm=ctas_per_sm)


def _locate(problem: Problem, chunks: Value) -> tuple[Value, Value, Value]:
    """This warp's batch, chunk and head. Neighbours take neighbouring heads."""
    await_earlier_kernels()
    rest, head = ptx.unsigned_divmod(cta_index() * _WARPS + ptx.warp_index(), problem.heads)
    return *ptx.unsigned_divmod(rest, chunks), head


class Delta(Kernel[AttentionDelta]):
    def launch(self) -> Launch:
        # The rare corrections must not cost the occupancy that the loads need.
        return _launch(self.spec.problem, self.spec.chunks, ctas_per_sm=6)

    def run(self, maps: Maps) -> None:
        spec, problem, lane = self.spec, self.spec.problem, ptx.lane_index()
        batch, chunk, head = _locate(problem, spec.chunks)
        with when(batch < problem.batches):
            rows = [chunk * CHUNK_ROWS + (lane >> 2) + half for half in (0, 8)]
            started = [start_row(spec, batch, head, row, row < problem.queries) for row in rows]
            address = row_address(spec.grad_q, batch, chunk, head) + Int64(16 * lane)
            for offset in range(0, 4 * CHUNK_ROWS * spec.head_dim, 512):
                ptx.store("global", address, [0] * 4, offset=offset)
            upper, lower = (finish()[0] for finish in started)
            with when(ptx.any_lane(is_coarse(upper) | is_coarse(lower))):
                self._correct(batch, head, chunk * CHUNK_ROWS)

    def _correct(self, batch: Value, head: Value, first: Value) -> None:
        """The 16 rows from `first` on, which may belong to several packed sequences."""
        spec, problem = self.spec, self.spec.problem
        mask = mask_of(spec, transposed=False)
        kv_head = ptx.unsigned_divmod(
            head, ptx.unsigned_divmod(problem.heads, problem.kv_heads)[0]
        )[0]
        for sequence in loop(0, select(problem.query_bounds != 0, problem.sequences, 1)):
            (row_origin, rows), (column_origin, columns) = (
                e.sequence(sequence) for e in extents(problem)
            )
            row, stop = maximum(first - row_origin, 0), first + CHUNK_ROWS - row_origin
            with when(row < minimum(rows, stop)):
                work = Work(
                    row=row, rows=rows, columns=columns, head=head, kv_head=kv_head, batch=batch
                )
                work = work._replace(row_origin=row_origin, column_origin=column_origin)
                write_corrections(spec, mask, mask.aligned(work), stop)


class Rounding(Kernel[AttentionRounding]):
    def launch(self) -> Launch:
        return _launch(self.spec.problem, self.spec.chunks)

    def run(self, maps: Maps) -> None:
        spec, pieces = self.spec, self.spec.head_dim // 8
        batch, chunk, head = _locate(spec.problem, spec.chunks)
        with when(batch < spec.problem.batches):
            # A lane takes the registers of four lanes: eight columns of two rows.
            places = [
                ptx.unsigned_divmod(ptx.lane_index() + i, pieces) for i in range(0, 8 * pieces, 32)
            ]
            source = row_address(spec.copy, batch, chunk, head)
            quads = [
                [
                    ptx.load("global", source + Int64(512 * piece + 64 * row + 16 * i), Float32, 4)
                    for i in range(4)
                ]
                for row, piece in places
            ]
            first_row, end = _chunk_rows(extents(spec.problem)[0], chunk)
            for (row, piece), quad in zip(places, quads, strict=True):
                for half in range(2):
                    values = [
                        x * spec.scale for four in quad for x in four[2 * half : 2 * half + 2]
                    ]
                    target_row = first_row + row + 8 * half
                    address = row_address(spec.grad_q, batch, target_row, head) + Int64(16 * piece)
                    exists = (target_row < end) & (8 * piece < spec.grad_q.width)
                    ptx.store("global", address, ptx.pack(values, self.spec.dtype), exists)


def _chunk_rows(extent: Extent, chunk: Value) -> tuple[Value, Value]:
    """The chunk's first row in the tensor, and the end of its segment."""
    first_row, end = Var(chunk * CHUNK_ROWS), Var(extent.length)
    with when(extent.packed):
        low, high = Var(Int32(0)), Var(extent.segments)
        with repeat_while(lambda: high.get() - low.get() > 1):
            middle = (low.get() + high.get()) >> 1
            is_reached = first_chunk(extent.origin(middle), middle) <= chunk
            low.set(select(is_reached, middle, low.get()))
            high.set(select(is_reached, high.get(), middle))
        origin, length = extent.segment(low.get())
        first_row.set(origin + (chunk - first_chunk(origin, low.get())) * CHUNK_ROWS)
        end.set(origin + length)
    return first_row.get(), end.get()
