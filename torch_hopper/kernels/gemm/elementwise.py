"""The memory-bound kernels around the products. A thread takes one vector of a matrix."""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.base import ITEM_BYTES
from ...specs.gemm import GATED, ActivationGradient, Matrix, Problem, SplitSum
from ..common import ptx
from ..common.control import Value, loop, when
from ..common.launch import (
    await_earlier_kernels,
    device,
    host,
    release_later_kernels,
    scalar_arguments,
    stream_anchor,
)
from ..common.wgmma import Registers
from .activations import differentiate

_THREADS = 256


class _Elementwise:
    """Takes `matrices` of `Problem.m` by `Problem.n`, with rows padded to whole vectors."""

    matrices: int
    vector: int

    def arguments(self) -> tuple:
        matrices = tuple(scalar_arguments(Matrix) for _ in range(self.matrices))
        return stream_anchor(), matrices, scalar_arguments(Problem)

    @host
    def __call__(self, anchor: cute.Tensor, matrices: tuple, sizes: tuple, stream: Any) -> None:
        problem = Problem(*sizes)
        vectors = (
            Int64(problem.batches) * Int64(problem.m) * Int64(ptx.ceil_div(problem.n, self.vector))
        )
        self.elementwise(tuple(Matrix(*fields) for fields in matrices), problem).launch(
            grid=Int32((vectors + (_THREADS - 1)) // _THREADS),
            block=_THREADS,
            stream=stream,
            use_pdl=True,
        )

    @device
    def elementwise(self, matrices: tuple, problem: Problem) -> None:
        index = cute.arch.block_idx()[0] * _THREADS + ptx.thread_index()
        rest, vector = ptx.unsigned_divmod(index, ptx.ceil_div(problem.n, self.vector))
        batch, row = ptx.unsigned_divmod(rest, problem.m)
        release_later_kernels()  # so that the next product prefetches meanwhile
        await_earlier_kernels()

        def address(matrix: Matrix, batch: Value, dtype: str) -> Value:
            within = Int64(row) * matrix.stride + Int64(vector) * (self.vector * ITEM_BYTES[dtype])
            return matrix.address + Int64(batch) * matrix.batch_stride + within

        with when(batch < problem.batches):
            self.compute(matrices, problem, batch, address)

    def compute(self, matrices: tuple, problem: Problem, batch: Value, address: Any) -> None:
        raise NotImplementedError


class SplitSumKernel(_Elementwise):
    """The parts, and the output. `Problem.k` counts the parts."""

    matrices, vector = 2, 4
    _LOADS = 4

    def __init__(self, spec: SplitSum) -> None:
        self.dtype = spec.out_dtype

    def compute(self, matrices: tuple, problem: Problem, batch: Value, address: Any) -> None:
        (parts, out), kind = matrices, Int32 if self.dtype == "int32" else Float32
        totals = Registers(self.vector, kind(0))
        for first in loop(0, problem.k, self._LOADS):
            loaded = [
                ptx.load(
                    "global",
                    address(parts, batch * problem.k + part, "float32"),
                    kind,
                    4,
                    part < problem.k,
                )
                for part in (first + i for i in range(self._LOADS))
            ]
            totals.set(
                [sum(terms[1:], terms[0]) for terms in zip(totals.get(), *loaded, strict=True)]
            )
        words = totals.get() if kind is Int32 else ptx.pack(totals.get(), self.dtype)
        ptx.store("global", address(out, batch, self.dtype), words)


class ActivationGradientKernel(_Elementwise):
    """The output's gradient, the saved input, and its gradient. A gate's halves are two batches."""

    matrices, vector = 3, 8

    def __init__(self, spec: ActivationGradient) -> None:
        self.spec = spec

    def compute(self, matrices: tuple, problem: Problem, batch: Value, address: Any) -> None:
        (grad_out, saved, gradient), dtype, name = matrices, self.spec.dtype, self.spec.activation
        sources = [(grad_out, 0), (saved, 0), *[(saved, 1)] * (name in GATED)]
        loaded = [ptx.load("global", address(*source, dtype), Int32, 4) for source in sources]
        elements = zip(*(ptx.unpack(words, dtype) for words in loaded), strict=True)
        results = (differentiate(name, *element)[:-1] for element in elements)
        for half, values in enumerate(zip(*results, strict=True)):
            ptx.store("global", address(gradient, half, dtype), ptx.pack(values, dtype))
