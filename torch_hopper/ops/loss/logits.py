"""Runs the GEMM that makes logits, on chunks of the tokens that count."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...reference.loss import Head
from ...runtime.checks import HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, launch, round_up
from ...specs.base import ceil_div
from ...specs.gemm import parts
from ...specs.gemm.parts import LOGIT_TILE, SUMMARY_BYTES, Count
from ...specs.loss.kernels import MoveRows, OrderTokens, Summaries
from ..gemm.launch import Operands
from ..gemm.matrices import describe


def move_rows(source: Tensor, out: Tensor, rows: int, **fields: int | Count) -> None:
    """`source` may be a batch, which is added up."""
    matrices = describe(source), describe(out)
    assert matrices[0] and matrices[1]
    spec = MoveRows(
        dtype_name(source.dtype),
        dtype_name(out.dtype),
        rows=rows,
        width=out.shape[1],
        batches=len(source) if source.dim() == 3 else 1,
        source=matrices[0],
        out=matrices[1],
    )
    launch(replace(spec, **fields), out.device)  # type: ignore[arg-type]


class Chunk(NamedTuple):
    source: Tensor
    """Its tokens' rows, and then copies of the first. Zeros times an infinite weight would be NaN
    in rows that the gradients' GEMMs read."""
    counted: Count
    order: int
    targets: int


class Logits:
    """A head as the kernels take it: with aligned rows, and with its tokens in order."""

    def __init__(self, head: Head) -> None:
        self.head, self.device, dtype = head, head.source.device, head.source.dtype
        self.dtype, self.sms = dtype_name(dtype, HALVES), gpu_of(self.device).sms
        (tokens, width), vocabulary = head.source.shape, head.weight.shape[0]
        self.sizes = tokens, max(round_up(width, 8), 8), vocabulary
        weight = head.weight if head.weight.dtype == dtype else head.weight.to(dtype)
        self.source, self.weight = (aligned(x, self.sizes[1]) for x in (head.source, weight))
        copies = [(self.source, head.source), (self.weight, head.weight)]
        self.copied_bytes = sum(2 * used.numel() for used, given in copies if used is not given)
        self._bias = (
            None if head.bias is None else aligned(head.bias.float(), round_up(vocabulary, 8))
        )
        self._indices = head.source.new_empty(2 * tokens + 1, dtype=torch.int32)
        target, first = head.target.contiguous(), address(self._indices)
        self._order = OrderTokens(
            tokens=tokens,
            targets=address(target),
            is_long=int(target.itemsize == 8),
            ignore_index=head.ignore_index,
            vocabulary=vocabulary,
            order=first,
            columns=first + 4 * tokens,
            count=first + 8 * tokens,
        )
        launch(self._order, self.device)

    @property
    def count(self) -> Tensor:
        """Of the tokens that count."""
        return self._indices[-1:]

    def chunks(self, rows: int) -> Iterator[Chunk]:
        """They share their memory."""
        (tokens, width, _), order = self.sizes, self._order
        memory = self.source.new_empty(rows, width)
        for first in range(0, tokens, rows):
            size, count = min(rows, tokens - first), Count(order.count, first)
            chunk = Chunk(memory[:size], count, order.order + 4 * first, order.columns + 4 * first)
            move_rows(self.source, memory, size, count=count, gathers=chunk.order)
            yield chunk

    def new_floats(self, *shape: int) -> Tensor:
        return self.source.new_empty(shape, dtype=torch.float32)

    def new_summaries(self, rows: int) -> Tensor:
        """For `summaries_of`."""
        return self.new_floats(rows, ceil_div(self.sizes[2], LOGIT_TILE) * SUMMARY_BYTES // 4 + 2)

    def summaries_of(self, chunk: Chunk, memory: Tensor) -> Summaries:
        picked = address(memory) + 4 * (memory.numel() - 2 * len(memory))
        sizes = len(chunk.source), self.sizes[2]
        return Summaries(*sizes, chunk.counted, chunk.order, chunk.targets, picked, address(memory))

    def new_logits(self, rows: int, columns: int) -> Tensor:
        return self.source.new_empty(rows, round_up(columns, 64))

    def run(
        self, chunk: Chunk, columns: range, step: parts.Step, out: Tensor | None = None
    ) -> None:
        operands, head = (
            Operands(chunk.source, self.weight[columns.start : columns.stop], -1),
            self.head,
        )
        operands.scheduler = parts.Counted(dimension="m", count=chunk.counted)
        bias = None if self._bias is None else self._bias[columns.start : round_up(columns.stop, 2)]
        steps = [operands.bias(bias), parts.Scale(alpha=head.logit_scale)]
        steps += [parts.Softcap(cap=head.softcap)] * bool(head.softcap)
        if out is None:
            return operands.run(*steps, step, parts.Discard(self.dtype))
        matrix = parts.Matrix(address(out), out.stride(0) * out.itemsize)
        return operands.run(*steps, step, parts.Store(self.dtype, matrix=matrix))
