"""Describes tensors to the GEMM kernels, and copies those that TMA cannot address."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.launching import ALIGNMENT, address, aligned, launch, round_up
from ...specs.gemm.kernels import BLOCK_BYTES, CopyRows, Problem
from ...specs.gemm.parts import Matrix


def describe(tensor: Tensor, dense: int = -1) -> Matrix | None:
    """A matrix or a batch. None unless dimension `dense` has stride 1, and all is aligned."""
    shape, strides, strided = tensor.shape, tensor.stride(), -3 - dense
    size, start = tensor.itemsize, address(tensor)
    stride = strides[strided] * size if shape[strided] > 1 else 0
    batch_stride = strides[0] * size if len(shape) == 3 and shape[0] > 1 else 0
    if (
        (strides[dense] != 1 and shape[dense] > 1)
        or start % ALIGNMENT
        or (stride | batch_stride) % ALIGNMENT
    ):
        return None
    return Matrix(start, stride, batch_stride)


def is_column_major(matrix: Tensor) -> bool:
    return matrix.stride(-2) == 1 and matrix.stride(-1) != 1


def padded_width(width: int, dtype: torch.dtype) -> int:
    return round_up(width, ALIGNMENT // dtype.itemsize)


def new_output(like: Tensor, sizes: Sequence[int], width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((*sizes, padded_width(width, dtype)), dtype=dtype)


def rows_of(output: Tensor, rows: int) -> Matrix:
    """A contiguous tensor as batches of `rows` rows."""
    stride = output.shape[-1] * output.itemsize
    return Matrix(address(output), stride, rows * stride)


def as_halves(batches: Matrix) -> Matrix:
    """Of a matrix that was described with its halves as batches."""
    return Matrix(batches.address, batches.stride, half_stride=batches.batch_stride)


def _copy_rows(tensor: Tensor, source: Matrix, rows: Sequence[int], width: int) -> Tensor:
    """As a contiguous tensor of `width`. `source` describes it as `rows`, or batches of rows."""
    out, units = tensor.new_empty((*tensor.shape[:-1], width)), tensor.itemsize // 2
    *batches, count = rows
    head = 0 if width == padded_width(width, out.dtype) else ALIGNMENT // 2 - 1
    spec = CopyRows(
        problem=Problem(count, head + units * width, 0, *batches),
        out=rows_of(out, count),
        source=source,
        source_width=units * min(tensor.shape[-1], width),
        out_width=units * width,
    )
    launch(spec, out.device)
    return out


def trimmed(output: Tensor, width: int) -> Tensor:
    """A contiguous tensor without the padding of its rows."""
    if output.shape[-1] == width:
        return output
    rows = output.numel() // output.shape[-1]
    return _copy_rows(output, rows_of(output, rows), [rows], width)


class Matrices:
    """The inputs of one launch. It keeps them alive, since any may be a temporary."""

    def __init__(self) -> None:
        self._kept_alive: list[Tensor] = []

    def dense_in(self, tensor: Tensor, dense: int = -1) -> Matrix:
        # TMA counts 8-bit elements in pairs, so an odd one out needs a zero beside it.
        is_whole = tensor.shape[dense] * tensor.itemsize % 2 == 0
        if is_whole and (matrix := describe(tensor, dense)):
            self._kept_alive.append(tensor)
            return matrix
        tensor = tensor if dense == -1 else tensor.mT
        # TMA is a fifth slower on rows that straddle the L2's lines, so long ones start on a line.
        is_long = tensor.shape[-1] * tensor.itemsize >= 4 * BLOCK_BYTES
        tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return self.whole_vectors(tensor, BLOCK_BYTES if is_long else ALIGNMENT)

    def as_it_lies(self, tensor: Tensor, k_dim: int) -> tuple[Matrix, bool]:
        """Also tells whether it is transposed: dense in the dimension that is not `k_dim`."""
        if matrix := describe(tensor, k_dim):
            self._kept_alive.append(tensor)
            return matrix, False
        other = -3 - k_dim
        is_transposed = tensor.stride(other) == 1 and tensor.shape[other] > 1
        return self.dense_in(tensor, other if is_transposed else k_dim), is_transposed

    def vectors(self, tensor: Tensor) -> Matrix:
        """One vector, or one for each batch. Kernels read them in pairs."""
        if (
            tensor.dim() == 1
            and tensor.stride(0) == 1
            and (tensor.data_ptr() % 8 | tensor.shape[0] % 2) == 0
        ):
            self._kept_alive.append(tensor)
            return Matrix(address(tensor))
        return self.whole_vectors(tensor.unsqueeze(-2))

    def whole_vectors(self, tensor: Tensor, size: int = ALIGNMENT) -> Matrix:
        """With rows that can be read `size` bytes at a time, to their end."""
        width = round_up(tensor.shape[-1], size // tensor.itemsize)
        is_ready = width == tensor.shape[-1] and describe(tensor)
        if not is_ready and tensor.itemsize > 1 and tensor.stride(-1) == 1 and tensor.numel():
            steps = (tensor.itemsize * stride for stride in tensor.stride()[-2::-1])
            tensor = _copy_rows(tensor, Matrix(address(tensor), *steps), tensor.shape[:-1], width)
        self._kept_alive.append(aligned(tensor, width))
        matrix = describe(self._kept_alive[-1])
        assert matrix
        return matrix
