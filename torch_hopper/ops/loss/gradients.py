"""Multiplies chunks of the logits' gradient into those of the input, the weight and the bias."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.launching import address, dtype_name, trimmed
from ...specs.gemm import parts
from ...specs.loss.rules import Chunks
from ..gemm.launch import Operands
from ..gemm.matrices import describe
from .logits import Chunk, Logits, move_rows


def _accumulate(out: Tensor, a: Tensor, b: Tensor, scheduler: parts.Counted, adds: bool) -> None:
    operands, matrix = Operands(a, b, transposed=(scheduler.dimension == "k", True)), describe(out)
    assert matrix
    operands.scheduler = scheduler
    operands.problem = operands.problem._replace(batches=len(out) if out.dim() == 3 else 1)
    addend = parts.Addend(matrix=matrix, beta=1.0, is_float32=int(out.itemsize == 4))
    operands.run(
        addend if adds else parts.Addend(), parts.Store(dtype_name(out.dtype), matrix=matrix)
    )


class WeightFactors(NamedTuple):
    """The weight's gradient is `grad_logits.T @ (rows * scales)`, over the first `counted` rows."""

    grad_logits: Tensor
    rows: Tensor
    scales: Tensor
    counted: Tensor


def multiply(out: Tensor, factors: WeightFactors, factor: Tensor, adds: bool) -> None:
    """Writes or adds `factor` times the weight's gradient."""
    grad_logits, rows, scales, count = map(Tensor.contiguous, factors)
    scaled, scales, counted = torch.empty_like(rows), scales * factor, parts.Count(address(count))
    move_rows(rows, scaled, len(rows), count=counted, scales=address(scales))
    scheduler = parts.Counted(dimension="k", count=counted, accumulates=int(adds))
    _accumulate(out, grad_logits[:, : len(out)].T, scaled, scheduler, adds)


class Gradients:
    def __init__(self, logits: Logits, plan: Chunks, needs: Sequence[bool]) -> None:
        self._logits, (tokens, width, vocabulary), like = logits, logits.sizes, logits.source
        self._source = self._partials = self._weight = self._bias = None
        if needs[0]:
            self._source = like.new_empty(tokens, width)
            self._partials = logits.new_floats(plan.splits, plan.rows, width)
        if needs[1]:
            dtype = torch.float32 if plan.sums_in_float32 else logits.head.weight.dtype
            self._weight = like.new_empty(vocabulary, width, dtype=dtype)
        if needs[2]:  # as that of a weight whose inputs are ones
            self._bias, self._ones = logits.new_floats(vocabulary, 8), like.new_ones(plan.rows, 8)

    def add(self, chunk: Chunk, columns: range, gradient: Tensor, factors: int = 0) -> None:
        """`factors` is the address of one for each row. They go into the chunk's source."""
        rows, adds = len(chunk.source), chunk.counted.first > 0
        words = slice(columns.start, columns.stop)
        gradient, logits = gradient[:rows, : len(columns)], self._logits
        if self._source is not None and self._partials is not None:
            scheduler = parts.Counted(dimension="m", count=chunk.counted)
            _accumulate(
                self._partials[:, :rows],
                gradient,
                logits.weight[words],
                scheduler,
                columns.start > 0,
            )
            if columns.stop == logits.sizes[2]:
                placing = {"count": chunk.counted, "scatters": chunk.order, "scales": factors}
                move_rows(self._partials, self._source, rows, **placing)  # type: ignore[arg-type]
        scheduler = parts.Counted(dimension="k", count=chunk.counted, accumulates=int(adds))
        if self._weight is not None:
            if factors:
                move_rows(chunk.source, chunk.source, rows, count=chunk.counted, scales=factors)
            _accumulate(self._weight[words], gradient.T, chunk.source, scheduler, adds)
        if self._bias is not None:
            ones = self._ones[:rows]
            if factors:
                move_rows(ones.fill_(1), ones, rows, count=chunk.counted, scales=factors)
            _accumulate(self._bias[words], gradient.T, ones, scheduler, adds)

    def finish(self) -> tuple[Tensor | None, ...]:
        head, self._partials = self._logits.head, None
        source, weight = (
            None if padded is None else trimmed(padded, given.shape[1]).to(given.dtype)
            for padded, given in ((self._source, head.source), (self._weight, head.weight))
        )
        return (
            source,
            weight,
            None
            if self._bias is None
            else self._bias[:, 0].clone(memory_format=torch.contiguous_format),
        )
