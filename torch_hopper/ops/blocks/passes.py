"""The memory-bound steps of a block: joining parameters, and the adapters' dropout."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...reference.dropout import kept_of_matrices
from ...runtime.checks import HALVES
from ...runtime.launching import (
    ALIGNMENT,
    address,
    aligned,
    dtype_name,
    launch,
    round_up,
)
from ...runtime.op import Call
from ...specs.blocks import kernels as specs
from ...specs.dropout import drop_threshold


class Joined(Call):
    """The elements of all the tensors in one vector, rounded to `dtype`."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.tensors, self.dtype = tensors, dtype

    def allocate(self) -> Tensor:
        return self.tensors[0].new_empty(sum(map(Tensor.numel, self.tensors)), dtype=self.dtype)

    def reference(self) -> Tensor:
        return torch.cat([tensor.flatten().to(self.dtype) for tensor in self.tensors])

    def _suits(self, tensor: Tensor) -> bool:
        is_whole = tensor.numel() % specs.VECTOR == tensor.data_ptr() % ALIGNMENT == 0
        is_taken = tensor.dtype == self.tensors[0].dtype and tensor.dtype in (
            self.dtype,
            torch.float32,
        )
        return is_whole and is_taken and tensor.is_contiguous() and tensor.numel() > 0

    def launch(self) -> Tensor:
        if self.dtype not in HALVES or not all(map(self._suits, self.tensors)):
            return self.reference()
        out, unused = self.allocate(), (0,) * (specs.JOINED_TENSORS - len(self.tensors))
        sizes = (*(tensor.numel() // specs.VECTOR for tensor in self.tensors), *unused)
        spec = specs.Join(
            *map(dtype_name, (self.tensors[0].dtype, self.dtype)),
            out=address(out),
            sources=(*map(address, self.tensors), *unused),
            ends=tuple(accumulate(sizes)),
            count=len(self.tensors),
            longest=max(sizes),
        )
        launch(spec, out.device)
        return out


class Dropout(NamedTuple):
    """Of the adapters' input. It only zeroes elements: the adapters' scales make up for that."""

    seed: Tensor
    probability: float
    first_stream: int = 0
    """Each adapter of an op has a mask of its own, and this is the number of the first."""

    def kept(self, shape: Sequence[int]) -> Tensor:
        return kept_of_matrices(self.seed, self.probability, shape, self.first_stream)

    def launch(self, kind: type[specs.AdapterDropout], matrix: Tensor, stacked: Tensor) -> None:
        copies, rows, width = stacked.shape
        spec = kind(
            dtype_name(matrix.dtype, HALVES),
            matrix=address(matrix),
            stride=matrix.stride(0) * matrix.itemsize,
            stacked=address(stacked),
            copies=copies,
            rows=rows,
            vectors=width // specs.VECTOR,
            seed=address(self.seed),
            first_stream=self.first_stream,
            threshold=drop_threshold(self.probability),
        )
        if stacked.numel():
            launch(spec, matrix.device)


class Dropped(Call):
    """[rows, width] -> [copies, rows, width]."""

    def __init__(self, x: Tensor, copies: int, dropout: Dropout) -> None:
        self.x, self.shape, self.dropout = x, (copies, *x.shape), dropout

    def reference(self) -> Tensor:
        return self.x.where(self.dropout.kept(self.shape), 0)

    def launch(self) -> Tensor:
        copies, rows, width = self.shape
        x = aligned(self.x, round_up(width, specs.VECTOR))
        out = x.new_empty(copies, rows, x.shape[1])
        self.dropout.launch(specs.SpreadDropped, x, out)
        return out[..., :width]


class DroppedBackward(Call):
    """Writes the gradient of `Dropped` to `out`."""

    def __init__(self, out: Tensor, grads: Tensor, dropout: Dropout) -> None:
        """Both are contiguous."""
        self.out, self.grads, self.dropout = out, grads, dropout

    def reference(self) -> None:
        self.out.copy_(self.grads.where(self.dropout.kept(self.grads.shape), 0).sum(0))

    def launch(self) -> None:
        width = self.out.shape[1]
        grads = aligned(self.grads, round_up(width, specs.VECTOR))
        total = self.out if grads.shape[2] == width else grads.new_empty(grads.shape[1:])
        self.dropout.launch(specs.SumDropped, total, grads)
        if total is not self.out:
            self.out.copy_(total[:, :width])
