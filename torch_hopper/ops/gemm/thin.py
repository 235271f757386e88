"""Runs the GEMM of many short rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, launch
from ...specs.gemm.kernels import Elements, Problem, Thin
from ...specs.gemm.rules import prefers_thin
from .few_rows import floats_of


def suits(a: Tensor, weight: Tensor, addend: Tensor | None, dtype: torch.dtype) -> bool:
    """For `a @ weight.T`."""
    if addend is not None or dtype not in HALVES or a.dim() != 2 or weight.dim() != 2:
        return False
    problem = Problem(a.shape[0], *weight.shape)
    return a.stride(1) == 1 and prefers_thin(problem, gpu_of(a.device).sms)


def compute(
    a: Tensor, weight: Tensor, sizes: Sequence[int], bias: Tensor | None, alpha: float = 1.0
) -> Tensor:
    """A new tensor of `sizes` and then the output's width."""
    problem, bias = Problem(a.shape[0], *weight.shape), None if bias is None else bias.contiguous()
    a, out = aligned(a, problem.k), a.new_empty((*sizes, problem.n))
    spec = Thin(
        dtype_name(a.dtype),
        problem=problem,
        a=Elements(address(a), 2 * a.stride(0)),
        b=Elements(address(weight), 2 * weight.stride(0)),
        b_k_stride=2 * weight.stride(1),
        out=Elements(address(out), 2 * problem.n),
        bias=floats_of(bias),
        alpha=alpha,
    )
    launch(spec, a.device)
    return out
