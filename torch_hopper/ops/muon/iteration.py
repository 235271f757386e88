"""Runs the Newton-Schulz iteration on Hopper. `specs/muon/kernels.py` explains its runs.

No pass normalises X: the first run's epilogues do. A polynomial holds its multiple of the identity
on its diagonal, which spares the next product an addend. Only the first run keeps that apart, as
in bf16 the same rounding in every row would act as a wrong norm. Runs of several steps need the
precision of fp16.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...reference.muon import reciprocal_norms
from ...runtime.checks import HALVES
from ...runtime.launching import dtype_name
from ...specs.base import ceil_div
from ...specs.gemm import parts
from ...specs.muon.kernels import Triple, gain_of, runs_of
from ..gemm.launch import Operands
from ..gemm.matrices import describe, new_output, padded_width
from .symmetric import scaled_steps, store_of, symmetric_product

WORKSPACE_BYTES = 2**30
_MAGNIFIED = 1024.0
"""Between runs, X is so many times too large. That keeps it from fp16's subnormal numbers."""


class _Batch(NamedTuple):
    """Of the workspace, which all chunks share."""

    rows: int
    columns: int
    dtype: torch.dtype

    @property
    def matrix_bytes(self) -> int:
        return self.rows * padded_width(self.columns, self.dtype) * self.dtype.itemsize

    def allocate(self, like: Tensor, count: int) -> Tensor:
        return new_output(like, (count, self.rows), self.columns, self.dtype)[..., : self.columns]


def orthogonalise(x: Tensor, out: Tensor, steps: Sequence[Triple], eps: float) -> None:
    """Both are [batch, rows, columns], and `out` is contiguous. It works in equal chunks."""
    (count, rows, columns), short = x.shape, min(x.shape[1:])
    runs, narrow = runs_of(steps, rows, columns), x.dtype if x.itemsize != 4 else torch.bfloat16
    dtype_name(narrow, HALVES)
    dtype, squares = (narrow, 2) if len(runs) == len(steps) else (torch.float16, 4)
    batches = {f"square {index}": _Batch(short, short, dtype) for index in range(squares)}
    batches["spare"] = _Batch(rows, columns, dtype)
    if x.dtype != narrow or not describe(x):
        batches["input"] = _Batch(rows, columns, narrow)
    if columns != padded_width(columns, out.dtype):
        batches["output"] = _Batch(rows, columns, out.dtype)
    most = WORKSPACE_BYTES // sum(batch.matrix_bytes for batch in batches.values())
    size = ceil_div(count, ceil_div(count, max(most, 1)))
    workspace = {name: batch.allocate(x, size) for name, batch in batches.items()}

    for first in range(0, count, size):
        chunk, target = x[first : first + size], out[first : first + size]
        buffers = {name: batch[: len(chunk)] for name, batch in workspace.items()}
        source = buffers.pop("input").copy_(chunk) if "input" in buffers else chunk
        result, spare = buffers.pop("output", target), buffers.pop("spare")
        _iterate(source, result, spare, list(buffers.values()), runs, eps)
        if result is not target:
            target.copy_(result)


def _iterate(
    x: Tensor,
    out: Tensor,
    spare: Tensor,
    squares: list[Tensor],
    runs: list[list[Triple]],
    eps: float,
) -> None:
    """X alternates between `spare` and the memory of `out`, and ends in the latter."""
    is_tall, borrowed = x.shape[-2] > x.shape[-1], out.view(spare.dtype)[..., : x.shape[-1]]
    targets = [*((borrowed, spare)[left % 2] for left in range(len(runs) - 1, 0, -1)), out]
    factors: Tensor | None = reciprocal_norms(x, eps)
    scale = 1.0
    for run, target in zip(runs, targets, strict=True):
        apart = 0.0 if factors is None else gain_of(run)
        polynomial = _polynomial(x.mT if is_tall else x, scale, factors, run, apart, squares)
        next_scale = 1.0 if target is out else _MAGNIFIED
        operands = Operands(x, polynomial.mT) if is_tall else Operands(polynomial, x)
        alpha = next_scale / scale
        steps = scaled_steps(operands, x, alpha, alpha * apart, factors)
        operands.run(*steps, store_of(parts.Store, target))
        x, scale, factors = target, next_scale, None


def _polynomial(
    x: Tensor,
    scale: float,
    factors: Tensor | None,
    run: list[Triple],
    apart: float,
    squares: list[Tensor],
) -> Tensor:
    """The product of a run's polynomials of `factors * x / scale`, less `apart` on its diagonal.

    Polynomials of one symmetric matrix commute, so their products are symmetric too.
    """
    gram, product, *rest = squares if len(run) > 1 else (t.view(x.dtype) for t in squares)

    def evaluate(out: Tensor, triple: Triple, less: float = 0.0) -> Tensor:
        a, b, c = triple
        return symmetric_product(out, gram, gram.mT, gram, alpha=c, beta=b, shift=a - less)

    squared = None if factors is None else factors * factors
    symmetric_product(gram, x, x.mT, alpha=scale**-2, factors=squared)
    if len(run) == 1:
        return evaluate(product, run[0], apart)
    latest, (following, scratch) = evaluate(product, run[0]), rest
    for index, triple in enumerate(run[1:], 2):
        symmetric_product(scratch, gram, latest.mT)
        symmetric_product(gram, latest, scratch.mT)
        latest = evaluate(following, triple)
        out, shift = (scratch.view(x.dtype), -apart) if index == len(run) else (scratch, 0.0)
        product, scratch = symmetric_product(out, product, latest.mT, shift=shift), product
    return product
