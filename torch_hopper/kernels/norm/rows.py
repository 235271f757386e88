"""A thread's part of a row: where it lies, and its way in and out of registers."""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from ...specs.base import ITEM_BYTES
from ...specs.norm import Geometry, Norm, Parameter, Problem, Rows
from ..common import cluster, ptx
from ..common.control import Value, Var, select, when


class RowPart:
    """A few neighbouring threads hold a run of vectors, in turns. So every offset is a constant."""

    def __init__(self, spec: Norm, problem: Problem, geometry: Geometry) -> None:
        self.spec, self.problem, self.vector, tiling = spec, problem, spec.vector, spec.tiling
        self.row_in_block, thread = ptx.unsigned_divmod(ptx.thread_index(), geometry.row_threads)
        self._row_threads = geometry.row_threads
        if spec.wide:
            thread += cluster.rank() * geometry.row_threads
        lanes = tiling.lanes
        self.first_column = (thread & -lanes) * tiling.elements + (
            thread & (lanes - 1)
        ) * self.vector
        self.offsets = range(0, lanes * tiling.elements, lanes * self.vector)
        """Of each vector from the first, in columns."""

    def words(self, dtype: str) -> int:
        return self.vector * ITEM_BYTES[dtype] // 4

    def remaining(self, row: Value) -> Value:
        """How many columns exist from this thread's first one on."""
        return select(row < self.problem.rows, self.problem.width - self.first_column, 0)

    def _own(self, address: Value, dtype: str) -> Value:
        return ptx.compute("mad.wide.u32", Int64, self.first_column, ITEM_BYTES[dtype], address)

    def addresses(self, row: Value, tensors: Sequence[Rows], dtypes: Sequence[str]) -> list[Value]:
        """Of this thread's first vector in each input."""
        problem = self.problem
        addresses = [Var(t.address + Int64(row) * t.inner_stride) for t in tensors]
        with when(problem.inner != problem.rows):
            rest, inner = ptx.unsigned_divmod(row, problem.inner)
            outer, middle = ptx.unsigned_divmod(rest, problem.middle)
            for address, (base, *strides) in zip(addresses, tensors, strict=True):
                pairs = zip((outer, middle, inner), strides, strict=True)
                address.set(sum((Int64(index) * stride for index, stride in pairs), base))
        return [
            self._own(address.get(), dtype)
            for address, dtype in zip(addresses, dtypes, strict=False)
        ]

    def output_address(self, base: Value, row: Value, dtype: str) -> Value:
        """The same in an output, which is dense, with a width padded to a multiple of 8."""
        pitch = ((self.problem.width + 7) & -8) * ITEM_BYTES[dtype]
        return self._own(ptx.compute("mad.wide.u32", Int64, row, pitch, base), dtype)

    def load(self, address: Value, remaining: Value, index: int, dtype: str) -> list[Value]:
        """A vector's packed words; zeros outside the tensor."""
        offset = self.offsets[index]
        return ptx.load(
            "global",
            address,
            Int32,
            self.words(dtype),
            remaining > offset,
            offset * ITEM_BYTES[dtype],
        )

    def prefetch(self, row: Value, tensors: Sequence[Rows], dtypes: Sequence[str]) -> None:
        """Brings this block's part of a row into the L2."""
        threads, remaining = self._row_threads, self.remaining(row)
        with when((ptx.thread_index() == self.row_in_block * threads) & (remaining > 0)):
            count = ptx.minimum((remaining + 7) & -8, threads * self.spec.tiling.elements)
            for address, dtype in zip(self.addresses(row, tensors, dtypes), dtypes, strict=True):
                text = "cp.async.bulk.prefetch.L2.global [$0], $1;"
                ptx.instruction(text, address, count * ITEM_BYTES[dtype])

    def store(
        self, address: Value, remaining: Value, index: int, words: Sequence[Value], dtype: str
    ) -> None:
        offset = self.offsets[index]
        ptx.store("global", address, words, remaining > offset, offset * ITEM_BYTES[dtype])

    def parameter(self, source: Parameter, remaining: Value, index: int) -> list[Value]:
        """One vector of a weight or bias; zeros where it is absent."""
        dtype, offset = self.spec.dtype, self.offsets[index]
        values: list[Value] = [Float32(0)] * self.vector
        if dtype != "float32":
            address, present = (
                self._own(source.in_input_dtype, dtype),
                select(source.in_input_dtype != 0, remaining, 0),
            )
            values = ptx.unpack(self.load(address, present, index, dtype), dtype)
        address, guard = (
            self._own(source.in_float32, "float32"),
            (source.in_float32 != 0) & (remaining > offset),
        )
        return [
            value
            for first in range(0, self.vector, 4)
            for value in ptx.load_over(
                "global", address, values[first : first + 4], guard, 4 * (offset + first)
            )
        ]
