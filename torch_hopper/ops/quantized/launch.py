"""Runs the kernels that read quantised weights."""

import torch
from torch import Tensor

from ...runtime.checks import FLOATS, HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import ALIGNMENT, address, aligned, dtype_name, launch
from ...specs.gemm.kernels import Problem, SplitSum
from ...specs.gemm.parts import Matrix
from ...specs.quantized import kernels as specs
from ...specs.quantized import rules
from ..gemm.matrices import rows_of
from .weights import Quantized


def widen(weight: Quantized, out: Tensor) -> None:
    """Into a contiguous tensor."""
    dtype = dtype_name(out.dtype, FLOATS)
    if out.numel():
        weight = weight.dense()
        described, size = weight.describe(), specs.VECTOR * weight.data.shape[-1] // out.shape[-1]
        starts = weight.data.data_ptr() % ALIGNMENT, described.stride, described.batch_stride
        is_whole = described.columns % specs.VECTOR == 0 and weight.has_groups_of(specs.VECTOR)
        width = specs.VECTOR if is_whole and not any(start % size for start in starts) else 1
        spec = specs.Dequantize(
            weight.format, dtype, weight.is_nested, weight=described, out=address(out), width=width
        )
        launch(spec, out.device)


def plan_for(rows: int, dtype: torch.dtype, weight: Quantized) -> rules.Plan | None:
    """Of `multiply`. None where it cannot take them, or where widening first is faster."""
    *_, batches, n, k = 1, *weight.shape
    is_whole = n % 8 == weight.data.shape[-1] % ALIGNMENT == 0
    is_whole = is_whole and weight.has_groups_of(specs.scale_step(weight.format))
    if not (is_whole and dtype in HALVES and rows and n and k):
        return None
    return rules.choose(weight.format, Problem(rows, n, k, batches), gpu_of(weight.data.device).sms)


def _as_addend(tensor: Tensor | None, like: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor if tensor.dtype == like.dtype else tensor.float()
    return aligned(torch.atleast_2d(tensor), tensor.shape[-1])


def _rows(matrix: Tensor | None) -> specs.Rows:
    if matrix is None:
        return specs.Rows()
    stride = matrix.stride(0) * matrix.itemsize
    return specs.Rows(address(matrix), stride, int(matrix.dtype == torch.float32))


def multiply(
    plan: rules.Plan,
    out: Tensor,
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    ends: Tensor | None = None,
) -> None:
    """Writes `x @ weight.T + bias + addend` to a matrix whose rows are aligned.

    Args:
        ends: for a batch of weights and of biases, where the rows of each end. Later rows of `out`
            are undefined.
    """
    x, (m, n) = aligned(x, x.shape[1]), out.shape
    weight = weight._replace(data=aligned(weight.data.view(torch.uint8), weight.data.shape[-1]))
    weight, bias, addend = weight.dense(), _as_addend(bias, x), _as_addend(addend, x)
    sums = out if plan.splits == 1 else out.new_empty(plan.splits * m, n, dtype=torch.float32)
    spec = specs.QuantizedGemm(
        weight.format,
        dtype_name(x.dtype),
        weight.is_nested,
        tokens=plan.tokens,
        weight=weight.describe(),
        x=_rows(x),
        rows=m,
        ends=address(ends),
        bias=_rows(bias),
        addend=_rows(addend),
        out=_rows(sums),
        splits=plan.splits,
        split_k=plan.split_k,
        ctas=plan.ctas,
        leaders=plan.leaders,
    )
    launch(spec, x.device)
    if plan.splits > 1:
        total = SplitSum(
            dtype_name(out.dtype),
            problem=Problem(m, n),
            out=Matrix(address(out), out.stride(0) * out.itemsize),
            partials=rows_of(sums, m),
            splits=plan.splits,
        )
        launch(total, x.device)
