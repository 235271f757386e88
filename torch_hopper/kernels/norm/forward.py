"""The norm forward kernel.

A block takes a few narrow rows, or one row, or its part of a row that spans a cluster. The row
stays packed in registers between its one read and its one write. Several blocks share an SM, so
that one's sums hide behind the others' traffic. Each also brings a later block's rows into the L2,
which keeps the memory busy while all of them sum.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from ...specs.norm import MAX_THREADS, SUMS_BYTES, Geometry, NormForward, Problem, Strides
from ..common import cluster, ptx
from ..common.control import Value, when
from ..common.launch import await_earlier_kernels, device, host, scalar_arguments, tensor_argument
from ..common.shared import Arena
from .moments import Moments
from .row_sums import RowSums
from .rows import RowPart, Rows

_PREFETCHED_WIDTH = 128
_LAYOUT = Strides, Strides, Problem, Geometry


class Forward:
    def __init__(self, spec: NormForward) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        layout: tuple = tuple(map(scalar_arguments, _LAYOUT))
        return tensor_argument(self.spec.out_dtype, 2), *map(Int64, [0] * 5), Int32(0), layout

    @host
    def __call__(
        self,
        out: cute.Tensor,
        residual_out: Int64,
        source: Int64,
        residual: Int64,
        weight: Int64,
        bias: Int64,
        rows_ahead: Int32,
        layout: tuple,
        stream: Any,
    ) -> None:
        """A tuple that holds no address is converted once, which saves host time."""
        named: list[Any] = [kind(*values) for kind, values in zip(_LAYOUT, layout, strict=True)]
        *strides, problem, geometry = named
        fits_twice = self.spec.vector == 8 and self.spec.residual == "none"
        self.norm_forward(
            (Int64(out.iterator.toint()), residual_out),
            tuple(map(Rows, (source, residual), strides)),
            (weight, bias),
            problem,
            geometry,
            rows_ahead,
        ).launch(
            grid=ptx.ceil_div(out.shape[0], geometry.block_rows) * geometry.cluster,
            block=(geometry.row_threads, geometry.block_rows),
            cluster=(geometry.cluster, 1, 1) if self.spec.wide else None,
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=2 if fits_twice else 1,
            preferred_smem_carveout=-1,  # the driver's choice, so that compiling asks no GPU
            smem=SUMS_BYTES,
            stream=stream,
            use_pdl=True,
        )

    @device
    def norm_forward(
        self,
        outputs: tuple,
        inputs: tuple,
        parameters: tuple,
        problem: Problem,
        geometry: Geometry,
        rows_ahead: Int32,
    ) -> None:
        spec, dtypes = self.spec, self.spec.input_dtypes
        part = RowPart(spec, problem, geometry)
        sums = RowSums(Arena(clustered=spec.wide, size=SUMS_BYTES), part, geometry)
        block = cluster.index() if spec.wide else cute.arch.block_idx()[0]
        row = block * geometry.block_rows + part.row_in_block
        addresses = part.addresses(row, inputs, dtypes)
        remaining, indices = part.remaining(row), range(len(part.offsets))
        await_earlier_kernels()
        vectors, *others = (
            [part.load(address, remaining, index, dtype) for index in indices]
            for address, dtype in zip(addresses, dtypes, strict=True)
        )
        with when(problem.width >= _PREFETCHED_WIDTH):
            part.prefetch(row + rows_ahead, inputs, dtypes)
        if others:
            vectors = list(map(self.add, vectors, *others))
            target = part.output_address(outputs[1], row, spec.residual)
            for index, words in enumerate(vectors):
                part.store(target, remaining, index, words, spec.residual)

        moments = Moments(
            part, sums, remaining, lambda i: ptx.unpack(vectors[i], spec.source_dtype)
        )
        target = part.output_address(outputs[0], row, spec.out_dtype)

        def write(dtype: str) -> None:
            for index in indices:
                weights, *biases = (
                    part.parameter(base, dtype, remaining, index)
                    for base in parameters[: 1 + spec.centred]
                )
                pairs = zip(moments.normalised(index), weights, strict=True)
                results = [x * (w + problem.weight_offset) for x, w in pairs]
                if biases:
                    results = [y + b for y, b in zip(results, *biases, strict=True)]
                words = ptx.pack(results, spec.out_dtype)
                part.store(target, remaining, index, words, spec.out_dtype)

        part.with_parameter_dtype(write)

    def add(self, source: list[Value], residual: list[Value]) -> list[Value]:
        terms = ptx.unpack(source, self.spec.dtype), ptx.unpack(residual, self.spec.residual)
        return ptx.pack([x + r for x, r in zip(*terms, strict=True)], self.spec.residual)
