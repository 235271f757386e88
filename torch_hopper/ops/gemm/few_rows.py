"""Runs the GEMM of few rows, which takes its matrices as they lie."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.checks import FLOAT8, HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import ALIGNMENT, address, aligned, dtype_name, launch, round_up
from ...specs.base import FLOATS
from ...specs.gemm.kernels import Elements, FewRows, Problem
from ...specs.gemm.parts import Scales
from ...specs.gemm.rules import prefers_few_rows


def suits(a: Tensor, weight: Tensor) -> bool:
    """For `a @ weight.T`."""
    if a.dim() != 2 or weight.dim() != 2 or weight.stride(1) != 1:
        return False
    problem, sms = Problem(a.shape[0], *weight.shape), gpu_of(a.device).sms
    return a.dtype in (*HALVES, *FLOAT8) and prefers_few_rows(problem, sms, a.itemsize)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _row_bytes(tensor: Tensor) -> int:
    return tensor.stride(0) * tensor.itemsize if tensor.dim() == 2 and tensor.shape[0] > 1 else 0


def floats_of(tensor: Tensor | None) -> Elements:
    if tensor is None:
        return Elements()
    return Elements(address(tensor), _row_bytes(tensor), FLOATS.index(dtype_name(tensor.dtype)))


def _access(a: Tensor, weight: Tensor) -> int:
    offsets = (tensor.data_ptr() % ALIGNMENT for tensor in (a, weight))
    return math.gcd(ALIGNMENT, a.shape[1] * a.itemsize, _row_bytes(a), _row_bytes(weight), *offsets)


def compute(
    a: Tensor,
    weight: Tensor,
    sizes: Sequence[int],
    dtype: torch.dtype,
    bias: Tensor | None,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scales: tuple[Scales, Scales] = (Scales(), Scales()),
    out: Tensor | None = None,
) -> Tensor:
    """A new tensor of `sizes` and then the output's width, or else the matrix `out`."""
    names, a = (dtype_name(a.dtype), dtype_name(weight.dtype)), _with_dense_rows(a)
    if _access(a, weight) == 1:
        width = round_up(a.shape[1], ALIGNMENT)
        a, weight = (aligned(tensor.view(torch.uint8), width) for tensor in (a, weight))
    addends = [t if t is None else _with_dense_rows(t) for t in (addend if beta else None, bias)]
    problem = Problem(a.shape[0], *weight.shape)
    stride = problem.n if out is None else out.stride(0)
    out = a.new_empty((*sizes, problem.n), dtype=dtype) if out is None else out
    spec = FewRows(
        *names,
        problem=problem,
        access=_access(a, weight),
        a=Elements(address(a), _row_bytes(a)),
        b=Elements(address(weight), _row_bytes(weight)),
        out=Elements(address(out), stride * out.itemsize, FLOATS.index(dtype_name(dtype))),
        addend=floats_of(addends[0]),
        bias=floats_of(addends[1]),
        alpha=alpha,
        beta=beta,
        row_scales=scales[0],
        column_scales=scales[1],
    )
    launch(spec, a.device)
    return out
