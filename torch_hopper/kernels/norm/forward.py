"""The forward of RMSNorm (arXiv:1910.07467) and of LayerNorm (arXiv:1607.06450).

    every warp      loads its vectors -> sums (`row_sums.py`) -> normalises -> stores
    shared memory   only the warps' partial sums, behind a named barrier for each row

A CTA takes a few narrow rows, or one row, or its part of a row that spans a cluster. The row
stays packed in registers between its one read and its one write. Several CTAs share an SM, so
that one's sums hide behind the others' traffic. Each also brings a later CTA's rows into the L2,
which keeps the memory busy while all of them sum.
"""

from typing import Any

from ...specs.norm.kernels import MAX_THREADS, SUMS_BYTES, NormForward
from ..common import ptx
from ..common.dsl import Value, either, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from .moments import Moments
from .row_sums import RowSums
from .rows import PREFETCHED_WIDTH, RowPart


class Forward(Kernel[NormForward]):
    part_type: type[Any] = RowPart

    def launch(self) -> Launch:
        spec, geometry = self.spec, self.spec.geometry
        return Launch(
            grid=ptx.ceil_div(spec.problem.rows, geometry.cta_rows) * geometry.cluster,
            threads=(geometry.row_threads, geometry.cta_rows),
            shared_bytes=SUMS_BYTES,
            cluster=geometry.cluster if spec.wide else None,
            ctas_per_sm=2 if spec.vector != 4 and spec.residual == "none" else 1,
            max_threads=MAX_THREADS,
        )

    def run(self, maps: Maps) -> None:
        spec, dtypes, part = self.spec, self.spec.input_dtypes, self.part_type(self.spec)
        problem, geometry, inputs = spec.problem, spec.geometry, (spec.source, spec.addend)
        sums = RowSums(Arena(clustered=spec.wide, size=SUMS_BYTES), part)
        row = part.cta() * geometry.cta_rows + part.row_in_cta
        addresses = part.addresses(row, inputs, dtypes)
        remaining, indices = part.remaining(row), range(len(part.offsets))
        await_earlier_kernels()
        vectors, *others = (
            [part.load(address, remaining, index, dtype) for index in indices]
            for address, dtype in zip(addresses, dtypes, strict=True)
        )
        with when(problem.width >= PREFETCHED_WIDTH):
            part.prefetch(row + spec.rows_ahead, inputs, dtypes)
        if others and not spec.adds_last:
            vectors = [self.add(part, *pair) for pair in zip(vectors, *others, strict=True)]
            target = part.output_address(spec.residual_out, row, spec.residual)
            for index, words in enumerate(vectors):
                part.store(target, remaining, index, words, spec.residual)

        moments = Moments(
            part, sums, remaining, lambda i: part.unpack(vectors[i], spec.source_dtype)
        )
        target = part.output_address(spec.out, row, spec.out_dtype)

        def write(dtype: str) -> None:
            for index in indices:
                weights, *biases = (
                    part.parameter(base, dtype, remaining, index)
                    for base in (spec.weight, spec.bias)[: 1 + spec.has_bias]
                )
                pairs = zip(moments.normalised(index), weights, strict=True)
                results = [x * (w + problem.weight_offset) for x, w in pairs]
                if biases:
                    results = [y + b for y, b in zip(results, *biases, strict=True)]
                if spec.adds_last:
                    residual = part.unpack(others[0][index], spec.residual)
                    results = [y + r for y, r in zip(results, residual, strict=True)]
                words = part.pack(results, spec.out_dtype)
                part.store(target, remaining, index, words, spec.out_dtype)

        def write_scale() -> None:
            address, is_first = ptx.advanced(spec.row_scales, (row, 4)), part.first_column == 0
            ptx.store("global", address, [moments.scale], is_first & (remaining > 0))

        if spec.can_give_scales:
            either(spec.row_scales != 0, write_scale, lambda: part.with_parameter_dtype(write))
        else:
            part.with_parameter_dtype(write)

    def add(self, part: RowPart, source: list[Value], residual: list[Value]) -> list[Value]:
        terms = part.unpack(source, self.spec.dtype), part.unpack(residual, self.spec.residual)
        return part.pack([x + r for x, r in zip(*terms, strict=True)], self.spec.residual)
