"""The norm forward kernel.

A block takes a few narrow rows, or one row, or its part of a row that spans a cluster. The row
stays packed in registers between its one read and its one write. Several blocks share an SM, so
that one's sums hide behind the others' traffic. Each also brings a later block's rows into the L2,
which keeps the memory busy while all of them sum.
"""

from typing import Any

from cutlass import Int64, cute

from ...specs.base import ITEM_BYTES
from ...specs.norm import MAX_THREADS, Geometry, NormForward, Parameter, Problem, Rows
from ..common import cluster, ptx
from ..common.control import Value, when
from ..common.launch import await_earlier_kernels, device, host, scalar_arguments, tensor_argument
from ..common.shared import Arena
from .moments import Moments
from .row_sums import RowSums
from .rows import RowPart

_SHARED_BYTES = 2048
_PREFETCH_DISTANCE = 2**21
"""In bytes. Four times as far, the L2 gives lines up before they are read."""
_PREFETCHED_WIDTH = 128
_SCALARS = Rows, Rows, Parameter, Parameter, Problem, Geometry


class Forward:
    def __init__(self, spec: NormForward) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        """out, the address of residual_out; input, residual, weight, bias; the sizes."""
        return tensor_argument(self.spec.out_dtype, 2), Int64(0), *map(scalar_arguments, _SCALARS)

    @host
    def __call__(
        self,
        out: cute.Tensor,
        residual_out: Int64,
        source: tuple,
        residual: tuple,
        weight: tuple,
        bias: tuple,
        problem: tuple,
        division: tuple,
        stream: Any,
    ) -> None:
        """One tuple of all the tuples would cost host time."""
        scalars = source, residual, weight, bias, problem, division
        named = [kind(*values) for kind, values in zip(_SCALARS, scalars, strict=True)]
        geometry = Geometry(*division)
        fits_twice = self.spec.vector == 8 and self.spec.residual == "none"
        self.norm_forward(Int64(out.iterator.toint()), residual_out, *named).launch(
            grid=ptx.ceil_div(out.shape[0], geometry.block_rows) * geometry.cluster,
            block=geometry.row_threads * geometry.block_rows,
            cluster=(geometry.cluster, 1, 1) if self.spec.wide else None,
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=2 if fits_twice else 1,
            smem=_SHARED_BYTES,
            stream=stream,
            use_pdl=True,
        )

    @device
    def norm_forward(
        self,
        out: Int64,
        residual_out: Int64,
        source: Rows,
        residual: Rows,
        weight: Parameter,
        bias: Parameter,
        problem: Problem,
        geometry: Geometry,
    ) -> None:
        spec, part = self.spec, RowPart(self.spec, problem, geometry)
        sums = RowSums(Arena(clustered=True, size=_SHARED_BYTES), part, geometry)
        block = cluster.index() if spec.wide else cute.arch.block_idx()[0]
        row = block * geometry.block_rows + part.row_in_block
        dtypes = [spec.dtype, spec.residual][: 1 + (spec.residual != "none")]
        inputs = source, residual
        addresses = part.addresses(row, inputs, dtypes)
        remaining, indices = part.remaining(row), range(len(part.offsets))
        await_earlier_kernels()
        vectors, *others = (
            [part.load(address, remaining, index, dtype) for index in indices]
            for address, dtype in zip(addresses, dtypes, strict=True)
        )
        with when(problem.width >= _PREFETCHED_WIDTH):
            row_bytes = problem.width * sum(ITEM_BYTES[dtype] for dtype in dtypes)
            part.prefetch(row + ptx.ceil_div(_PREFETCH_DISTANCE, row_bytes), inputs, dtypes)
        if others:
            vectors = list(map(self.add, vectors, *others))
            target = part.output_address(residual_out, row, spec.residual)
            for index, words in enumerate(vectors):
                part.store(target, remaining, index, words, spec.residual)

        moments = Moments(
            part, sums, remaining, lambda i: ptx.unpack(vectors[i], spec.source_dtype)
        )
        target = part.output_address(out, row, spec.out_dtype)
        for index in indices:
            pairs = zip(
                moments.normalised(index), part.parameter(weight, remaining, index), strict=True
            )
            results = [x * (w + problem.weight_offset) for x, w in pairs]
            if spec.centred:
                pairs = zip(results, part.parameter(bias, remaining, index), strict=True)
                results = [y + b for y, b in pairs]
            part.store(target, remaining, index, ptx.pack(results, spec.out_dtype), spec.out_dtype)

    def add(self, source: list[Value], residual: list[Value]) -> list[Value]:
        terms = ptx.unpack(source, self.spec.dtype), ptx.unpack(residual, self.spec.residual)
        return ptx.pack([x + r for x, r in zip(*terms, strict=True)], self.spec.residual)
