"""Runs fp32 GEMMs: it splits both operands into bf16 pieces, and multiplies those."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.checks import check_sizes
from ...runtime.launching import address, launch, round_up
from ...specs.gemm.float32 import PIECE_BLOCK, PIECES, PiecesLoop, SplitIntoPieces, Strided, Unscale
from ...specs.gemm.kernels import Problem
from .launch import Operands
from .matrices import Matrices, is_column_major, rows_of


def _pieces(lines: Tensor) -> Tensor:
    """[..., lines, K] to [..., lines, 3 * padded K], dense in the same dimension."""
    *batch, count, k = lines.shape
    rows_are_k, padded_k = is_column_major(lines) and count > 1, round_up(k, PIECE_BLOCK)
    if rows_are_k:
        # Long rows start on a line of the L2.
        shape = PIECES * padded_k, round_up(count, 64 if count > 256 else 8)
        problem, source = Problem(padded_k, count, 0, *batch), lines.mT
    else:
        shape = count, PIECES * padded_k
        problem, source = Problem(count, padded_k, 0, *batch), lines
    inputs, out = Matrices(), lines.new_empty((*batch, *shape), dtype=torch.bfloat16)
    matrix = rows_of(out, shape[0])
    piece_stride = PIECE_BLOCK * (matrix.stride if rows_are_k else out.itemsize)
    spec = SplitIntoPieces(
        problem=problem,
        out=matrix._replace(half_stride=piece_stride),
        source=inputs.whole_vectors(source),
        k=k,
        rows_are_k=int(rows_are_k),
    )
    launch(spec, lines.device)
    return out[..., :count].mT if rows_are_k else out


def _strided(lines: Tensor) -> Strided:
    batch_stride = lines.stride(0) if lines.dim() == 3 else 0
    return Strided(address(lines), 4 * lines.stride(-2), 4 * lines.stride(-1), 4 * batch_stride)


def compute(
    a: Tensor,
    weight: Tensor,
    sizes: Sequence[int],
    bias: Tensor | None,
    addend: Tensor | None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """For `a @ weight.mT`: a new tensor of `sizes` and then the output's width."""
    check_sizes(**{"three times K": PIECES * a.shape[-1]})
    operands = Operands(_pieces(a), _pieces(weight), k_dim=-1)
    operands.main_loop = PiecesLoop()
    unscale = Unscale(a=_strided(a), b=_strided(weight), k=a.shape[-1])
    steps = unscale, *operands.linear_steps(bias, addend, alpha, beta)
    return operands.compute(steps, sizes, torch.float32)
