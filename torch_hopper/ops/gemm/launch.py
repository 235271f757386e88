"""Composes GEMMs from their parts, and runs them on Hopper."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...runtime.checks import FLOAT8, HALVES
from ...runtime.hardware import gpu_of, green_sms
from ...runtime.launching import address, dtype_name, launch, round_up
from ...runtime.tile_counters import tile_counter_for
from ...specs.base import ceil_div
from ...specs.gemm import parts, rules
from ...specs.gemm.kernels import Gemm, Problem, SplitSum
from ...specs.gemm.parts import Matrix, Scales, Step
from .matrices import Matrices, as_halves, describe, new_output, padded_width, rows_of, trimmed

_OPERAND_DTYPES = (*HALVES, *FLOAT8, torch.int8, torch.uint8)


class Operands:
    """One GEMM's A and B. It makes the parts that read further inputs, and keeps all alive."""

    compose: Callable[..., Gemm] = Gemm

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        k_dim: int = -2,
        transposed: tuple[bool | None, bool | None] = (None, None),
    ) -> None:
        """`k_dim` is B's dimension of K: -1 for a linear layer's weight.

        An operand is read as it lies, unless `transposed` demands a layout, which may cost a copy.
        """
        self.inputs, self._like = Matrices(), a
        self.a, self.b = self._loader(a, -1, transposed[0]), self._loader(b, k_dim, transposed[1])
        batches = max(len(operand) if operand.dim() == 3 else 1 for operand in (a, b))
        self.problem = Problem(a.shape[-2], b.shape[-3 - k_dim], a.shape[-1], batches)
        self.scheduler: parts.Scheduler = parts.Batched()
        self.main_loop = parts.MainLoop()

    def _loader(self, tensor: Tensor, k_dim: int, transposed: bool | None) -> parts.Loader:
        if transposed is None and tensor.itemsize > 1:
            matrix, transposed = self.inputs.as_it_lies(tensor, k_dim)
        else:
            matrix = self.inputs.dense_in(tensor, -3 - k_dim if transposed else k_dim)
        dtype = dtype_name(tensor.dtype, _OPERAND_DTYPES)
        return parts.TmaLoader(dtype, bool(transposed), matrix=matrix)

    def _in_operand_dtype_or_float32(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == self._like.dtype else tensor.float()

    def bias(self, bias: Tensor | None) -> parts.Bias:
        if bias is None:
            return parts.Bias()
        bias = self._in_operand_dtype_or_float32(bias)
        return parts.Bias(vectors=self.inputs.vectors(bias), is_float32=int(bias.itemsize == 4))

    def linear_steps(
        self, bias: Tensor | None, addend: Tensor | None, alpha: float = 1.0, beta: float = 1.0
    ) -> list[Step]:
        """For `alpha * a @ b + beta * addend + bias`. One kernel serves with and without each."""
        if self._like.itemsize == 1:
            return []
        added = parts.Addend()
        if addend is not None and beta != 0:
            addend = self._in_operand_dtype_or_float32(addend)
            matrix = self.inputs.dense_in(addend)
            added = parts.Addend(matrix=matrix, beta=beta, is_float32=int(addend.itemsize == 4))
        return [parts.Scale(alpha=alpha), added, self.bias(bias)]

    def low_rank(self, term: Sequence[Tensor]) -> list[Step]:
        """Adds `low @ up.T`, if `term` has those. A gate's `up` is in halves, or is two tensors."""
        if not term:
            return []
        low, *ups = term
        a = self.inputs.dense_in(low, -1 - self.a.transposed)
        b, second, *_ = *(self.inputs.dense_in(up, -1 - self.b.transposed) for up in ups), Matrix()
        return [parts.LowRank(a=a, b=as_halves(b), second=second, rank=ups[0].shape[-1])]

    def dense_scales(self, scales: Tensor, size: int) -> Scales:
        """`scales` is [..., scale blocks, size], or has 1 in the place of either."""
        matrix = self.inputs.whole_vectors(scales.expand(*scales.shape[:-1], size))
        return Scales(matrix.address, 1, matrix.stride // 4, matrix.batch_stride // 4)

    def compute(self, steps: Sequence[Step], sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new tensor of `sizes` and then the output's width."""
        (m, n, _, _), name = self.problem, dtype_name(dtype)
        if n != padded_width(n, dtype):
            spec, sms = self._composed(*steps, parts.Store(name)), gpu_of(self._like.device).sms
            if spec.has_unaligned_form and rules.prefers_unaligned_store(spec, self.problem, sms):
                out = self._like.new_empty((*sizes, n))
                self.run(*steps, parts.UnalignedStore(name, matrix=rows_of(out, m)))
                return out
        return trimmed(self.store(steps, new_output(self._like, sizes, n, dtype)), n)

    def store(self, steps: Sequence[Step], out: Tensor) -> Tensor:
        """Into a contiguous tensor whose rows are whole vectors."""
        self.run(*steps, parts.Store(dtype_name(out.dtype), matrix=rows_of(out, self.problem.m)))
        return out

    def run_and_sum_rows(self, *epilogue: Step) -> Tensor:
        """`run`, for a transposed A. Returns parts of its rows' sums, as [parts, 1, padded M]."""
        self.main_loop, (m, n, _, _) = parts.SummingLoop(), self.problem
        spec, raster, _ = self._plan(self._composed(*epilogue))
        count = raster.splits * ceil_div(n, spec.tile_width)
        sums = self._like.new_empty((count, 1, round_up(m, 8)), dtype=torch.float32)
        self.main_loop = parts.SummingLoop(sums=address(sums))
        self.run(*epilogue)
        return sums

    def _composed(self, *epilogue: Step) -> Gemm:
        return self.compose(self.a, self.b, epilogue, self.scheduler, self.main_loop)

    def _plan(self, spec: Gemm) -> rules.Plan:
        """A green context may have been made without regard to which SMs can form a cluster."""
        device = self._like.device
        sms = gpu_of(device).sms
        plan = rules.choose(spec, self.problem, sms)
        if plan.raster.cluster_rows * plan.raster.cluster_columns > 2 and green_sms(device):
            return rules.choose(spec, self.problem, sms, most_ctas=2)
        return plan

    def run(self, *epilogue: Step) -> None:
        """The rows of a `Store` must have room for a multiple of four columns."""
        problem, device, scheduler = self.problem, self._like.device, self.scheduler
        planned, raster, run = self._plan(self._composed(*epilogue))
        if run:
            scheduler = replace(scheduler, tile_counter=tile_counter_for(device, run))
        spec = self.compose(
            self.a,
            self.b,
            epilogue,
            scheduler,
            self.main_loop,
            planned.tile,
            problem=problem,
            raster=raster,
        )
        if raster.splits == 1:
            return launch(spec, device)
        if spec.output.is_transposed:
            problem = problem._replace(m=problem.n, n=problem.m)
        sizes = problem.batches, raster.splits, problem.m
        memory = new_output(self._like, sizes, problem.n, torch.float32)
        partials = rows_of(memory, problem.m)
        launch(spec.with_output(dtype=spec.partial_dtype, matrix=partials), device)
        total = SplitSum(
            spec.out_dtype,
            problem=problem,
            out=spec.output.matrix,
            partials=partials,
            splits=raster.splits,
        )
        return launch(total, device)


def accumulate(c: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> None:
    if c.stride(-1) != 1 and c.stride(-2) == 1:
        c, a, b = c.mT, b.mT, a.mT
    operands = Operands(a, b)
    steps, width = operands.linear_steps(None, c, alpha, beta), c.shape[-1]
    # TMA and split-K's reduction write whole vectors.
    if width == padded_width(width, c.dtype) and (in_place := describe(c)):
        operands.run(*steps, parts.Store(dtype_name(c.dtype), matrix=in_place))
    else:
        c.copy_(operands.compute(steps, c.shape[:-1], c.dtype))


def grouped(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A group may start anywhere, so the dimension that is divided cannot be the dense one."""
    offsets, rows = offsets.contiguous(), len(a)
    if b.dim() == 3:
        operands = Operands(a, b, transposed=(False, None))
        operands.scheduler = parts.GroupedM(offsets=address(offsets))
        return operands.compute([operands.bias(bias)], (rows,), dtype)
    operands = Operands(a, b, transposed=(True, True))
    operands.scheduler = parts.GroupedK(offsets=address(offsets))
    operands.problem = operands.problem._replace(batches=len(offsets))
    return operands.compute([], (len(offsets), rows), dtype)
