"""One GEMM on the weights of several layers that share an input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.launching import dtype_name
from ...runtime.op import Call
from ...specs.gemm import parts, stacked
from ..gemm.launch import Operands
from ..gemm.matrices import describe
from .steps import GemmInto


class StackedGemm(Call):
    """`GemmInto` with the joined weights as `b`, for an `out` whose rows are aligned.

    The forward multiplies by their transpose, and its `low_rank` has an up for each weight.
    """

    def __init__(
        self,
        out: Tensor,
        a: Tensor,
        weights: Sequence[Tensor],
        is_backward: bool,
        *,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        low_rank: Sequence[Tensor] = (),
    ) -> None:
        self.out, self.a, self.weights, self.is_backward = out, a, weights, is_backward
        self.terms, self.low_rank = (bias, addend), low_rank

    def reference(self) -> None:
        joined = torch.cat(list(self.weights))
        b = joined if self.is_backward else joined.T
        GemmInto(self.out, self.a, b, *self.terms, low_rank=self.low_rank).reference()

    def launch(self) -> None:
        (first, *_), is_backward = self.weights, self.is_backward
        operands = Operands(self.a, first, -1 - is_backward, transposed=(False, is_backward))

        def stack_of(tensors: Sequence[Tensor]) -> stacked.Stack:
            second, third = map(operands.inputs.dense_in, (tensors[1], tensors[-1]))
            return stacked.Stack(second, third, *(len(tensors[at]) for at in (0, 1, -1)))

        dtype, matrix = operands.b.dtype, operands.b.matrix
        operands.b = stacked.StackedLoader(
            dtype, is_backward, matrix=matrix, stack=stack_of(self.weights)
        )
        operands.problem = operands.problem._replace(n=self.out.shape[1])
        if is_backward or not self.low_rank:
            steps = operands.low_rank(self.low_rank)
        else:
            low, *ups = self.low_rank
            a, b = map(operands.inputs.dense_in, (low, ups[0]))
            rank, stack = ups[0].shape[1], stack_of(ups)
            steps = [
                stacked.StackedLowRank(a=a, b=b, rank=rank, stack=stack, total_rank=low.shape[1])
            ]
        target = describe(self.out)
        assert target
        store = parts.Store(dtype_name(self.out.dtype), matrix=target)
        operands.run(*steps, *operands.linear_steps(*self.terms), store)
