"""A thread's part of a row: where it lies, and its way in and out of registers."""

from collections.abc import Callable, Sequence
from functools import partial

from ...specs.base import ITEM_BYTES
from ...specs.norm.kernels import Norm, Rows
from ..common import cluster, ptx
from ..common.dsl import (
    Int32,
    Int64,
    Uint32,
    Value,
    Var,
    cta_count,
    cta_index,
    either,
    instruction,
    minimum,
    repeat_while,
    select,
    thread_index,
    when,
)

PREFETCHED_WIDTH = 128


class RowPart:
    """A few neighbouring threads hold a run of vectors, in turns. So every offset is a constant."""

    def __init__(self, spec: Norm) -> None:
        """A CTA is `row_threads` by `cta_rows`."""
        self.spec, self.problem, self.vector, tiling = spec, spec.problem, spec.vector, spec.tiling
        geometry, thread, row_in_cta = spec.geometry, thread_index(), thread_index(1)
        self.row_in_cta = Int32(0) if spec.wide else row_in_cta
        self.thread = self.row_in_cta * geometry.row_threads + thread
        """In the whole CTA."""
        self._row_threads = geometry.row_threads
        self.has_neighbours = not spec.wide and geometry.cta_rows > 1
        if spec.wide:
            thread += cluster.rank() * geometry.row_threads
        lanes = tiling.lanes
        self.first_column = (thread & -lanes) * tiling.elements + (
            thread & (lanes - 1)
        ) * self.vector
        self.offsets = range(0, lanes * tiling.elements, lanes * self.vector)
        """Of each vector from the first, in columns."""

    def cta(self) -> Value:
        """Its index among those that have other rows. A cluster counts as one."""
        return cluster.index() if self.spec.wide else cta_index()

    def ctas(self) -> Value:
        return cluster.count() if self.spec.wide else cta_count()

    def words(self, dtype: str) -> int:
        return self.vector * ITEM_BYTES[dtype] // 4

    def pack(self, values: Sequence[Value], dtype: str) -> list[Value]:
        """Of one vector. A single element takes a word of its own."""
        return (
            ptx.pack([*values, *values], dtype)[:1] if self.vector == 1 else ptx.pack(values, dtype)
        )

    def unpack(self, words: Sequence[Value], dtype: str) -> list[Value]:
        return ptx.unpack(words, dtype)[: self.vector]

    def remaining(self, row: Value) -> Value:
        """How many columns exist from this thread's first one on."""
        return select(row < self.problem.rows, self.problem.width - self.first_column, 0)

    def _at_first_column(self, address: Value, dtype: str) -> Value:
        return ptx.compute("mad.wide.u32", Int64, self.first_column, ITEM_BYTES[dtype], address)

    def addresses(self, row: Value, tensors: Sequence[Rows], dtypes: Sequence[str]) -> list[Value]:
        """Of this thread's first vector in each input."""
        problem, inner = self.problem, Var(row)
        bases = [Var(tensor.address) for tensor in tensors]
        # At most once. A plain branch would be flattened, and flat tensors would pay for it.
        with repeat_while(lambda: inner.get() >= problem.inner):
            rest, index = ptx.unsigned_divmod(inner.get(), problem.inner)
            outer, middle = ptx.unsigned_divmod(rest, problem.middle)
            inner.set(index)
            for base, strides in zip(bases, tensors, strict=True):
                base.add(Int64(outer) * strides.outer + Int64(middle) * strides.middle)
        return [
            self._at_first_column(base.get() + Int64(Uint32(inner.get())) * tensor.inner, dtype)
            for base, tensor, dtype in zip(bases, tensors, dtypes, strict=False)
        ]

    def output_address(self, base: Value, row: Value, dtype: str, is_padded: bool = False) -> Value:
        """The same in a dense output. With vectors, its width is padded to a multiple of 8."""
        multiple = 8 if is_padded or self.vector > 1 else 1
        pitch = ((self.problem.width + (multiple - 1)) & -multiple) * ITEM_BYTES[dtype]
        return self._at_first_column(ptx.compute("mad.wide.u32", Int64, row, pitch, base), dtype)

    def load(self, address: Value, remaining: Value, index: int, dtype: str) -> list[Value]:
        """A vector's packed words; zeros outside the tensor."""
        offset, words = self.offsets[index], self.words(dtype)
        start, exists = offset * ITEM_BYTES[dtype], remaining > offset
        if self.vector == 1:
            return [ptx.load_element("global", address, ITEM_BYTES[dtype], exists, start)]
        return [
            word
            for first in range(0, words, 4)
            for word in ptx.load("global", address, Int32, min(words, 4), exists, start + 4 * first)
        ]

    def prefetch(self, row: Value, tensors: Sequence[Rows], dtypes: Sequence[str]) -> None:
        """Brings this CTA's part of a row into the L2."""
        threads, remaining = self._row_threads, self.remaining(row)
        with when((thread_index() == 0) & (remaining > 7 * (self.vector == 1))):
            whole = remaining & -8 if self.vector == 1 else (remaining + 7) & -8
            count = minimum(whole, threads * self.spec.tiling.elements)
            for address, dtype in zip(self.addresses(row, tensors, dtypes), dtypes, strict=True):
                text = "cp.async.bulk.prefetch.L2.global [$0], $1;"
                instruction(
                    text, address & -16 if self.vector == 1 else address, count * ITEM_BYTES[dtype]
                )

    def store(
        self, address: Value, remaining: Value, index: int, words: Sequence[Value], dtype: str
    ) -> None:
        offset, size = self.offsets[index], ITEM_BYTES[dtype]
        if self.vector == 1:
            return ptx.store_element(address, words[0], size, remaining > offset, offset * size)
        return ptx.store("global", address, words, remaining > offset, offset * size)

    def with_parameter_dtype(self, body: Callable[[str], None]) -> None:
        """Each dtype gets its own code, in which no load waits for one in the other."""
        if self.spec.dtype == "float32":
            return body("float32")
        return either(
            self.problem.has_float32_parameters != 0,
            partial(body, "float32"),
            partial(body, self.spec.dtype),
        )

    def parameter(self, base: Value, dtype: str, remaining: Value, index: int) -> list[Value]:
        """One vector of a weight or bias; zeros where it is absent."""
        present = select(base != 0, remaining, 0)
        return self.unpack(
            self.load(self._at_first_column(base, dtype), present, index, dtype), dtype
        )
