"""`sparsify` and `sparse_linear`."""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...reference import sparse as sparse_reference
from ...runtime.autocast import Autocast
from ...runtime.checks import HALVES, check_sizes, check_tensor, floats_on, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.launching import ALIGNMENT, as_matrix, dtype_name, launch, round_up
from ...runtime.op import Call
from ...runtime.sharding import Sharding, row_letters
from ...specs.gemm import sparse
from ...specs.gemm.kernels import Problem
from ...specs.gemm.parts import Matrix
from .gemm import check_addend, check_operands
from .launch import Operands
from .matrices import Matrices, new_output, rows_of, trimmed


def _kept(columns: int) -> int:
    return (columns + 3) // 4 * 2


def _convert(
    kind: type[sparse.Sparsify],
    dense: Matrix,
    values: Matrix,
    metadata: Matrix,
    like: Tensor,
    columns: int,
) -> None:
    """`like` has a row for each of the weight's."""
    dtype_name(like.dtype, HALVES)
    row_blocks, column_blocks, words = sparse.metadata_shape(len(like), columns)
    problem = Problem(row_blocks, column_blocks * words)
    spec = kind(
        problem=problem, out=metadata, dense=dense, values=values, rows=len(like), columns=columns
    )
    launch(spec, like.device)


class Sparsify(Call, schema="sparsify(Tensor weight) -> (Tensor values, Tensor metadata)"):
    autocast = Autocast(("weight",))

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.device = weight, weight.device
        check_tensor("weight", weight, weight.device, floats_on(weight.device, HALVES))
        if weight.dim() != 2:
            refuse_shape("weight", weight, "[out_features, in_features]")
        check_sizes(N=weight.shape[0], K=weight.shape[1])

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        """A shard of the rows might end inside a block of metadata."""
        return Sharding({"weight": ".."}, ["..", "..."])

    def allocate(self) -> tuple[Tensor, Tensor]:
        rows, columns = self.weight.shape
        return self.weight.new_empty((rows, _kept(columns))), self._new_metadata()

    def _new_metadata(self) -> Tensor:
        return self.weight.new_empty(sparse.metadata_shape(*self.weight.shape), dtype=torch.int32)

    def reference(self) -> tuple[Tensor, Tensor]:
        values, metadata = self.allocate()
        kept, positions = sparse_reference.sparsify(self.weight)
        return values.copy_(kept), metadata.copy_(positions)

    def launch(self) -> tuple[Tensor, Tensor]:
        weight, (rows, columns) = self.weight, self.weight.shape
        if weight.numel() == 0:
            return self.allocate()
        values, metadata = (
            new_output(weight, (rows,), _kept(columns), weight.dtype),
            self._new_metadata(),
        )
        inputs = Matrices()
        dense = inputs.whole_vectors(weight, 2 * ALIGNMENT)
        outputs = rows_of(values, rows), rows_of(metadata.flatten(1), len(metadata))
        _convert(sparse.Sparsify, dense, *outputs, weight, columns)
        return trimmed(values, _kept(columns)), metadata


class Densify(Call, schema="_densify(Tensor values, Tensor metadata) -> Tensor"):
    """The pruned weight, with its columns padded to a multiple of 4."""

    def __init__(self, values: Tensor, metadata: Tensor) -> None:
        self.values, self.metadata, self.device = values, metadata, values.device
        self.shape = values.shape[0], 2 * values.shape[1]
        check_tensor(
            "metadata", metadata, self.device, (torch.int32,), sparse.metadata_shape(*self.shape)
        )

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return Sharding({"values": "..", "metadata": "..."}, [".."])

    def allocate(self) -> Tensor:
        return self.values.new_empty(self.shape)

    def reference(self) -> Tensor:
        return self.allocate().copy_(sparse_reference.densify(self.values, self.metadata))

    def launch(self) -> Tensor:
        values, (rows, columns) = self.values, self.shape
        if values.numel() == 0:
            return self.allocate()
        inputs, dense = Matrices(), values.new_empty((rows, round_up(columns, 16)))
        sources = inputs.whole_vectors(values), inputs.dense_in(self.metadata.flatten(1))
        _convert(sparse.Densify, rows_of(dense, rows), *sources, values, columns)
        return trimmed(dense, columns)


class SparseLinear(
    Call,
    schema="sparse_linear(Tensor input, Tensor values, Tensor metadata, Tensor? bias=None)"
    " -> Tensor",
):
    autocast = Autocast(("input", "values"))
    batched_as_rows = ("input",)
    checkpoint = Checkpoint.SAVE

    def __init__(
        self, source: Tensor, values: Tensor, metadata: Tensor, bias: Tensor | None = None
    ) -> None:
        self.source, self.values, self.metadata, self.bias = source, values, metadata, bias
        self.device = source.device
        check_operands(source, values, ("input", "values"))
        if source.dim() == 0:
            refuse_shape("input", source, "[..., in_features]")
        *self.sizes, self.k = source.shape
        if values.dim() != 2 or values.shape[1] != _kept(self.k):
            refuse_shape("values", values, f"[out_features, {_kept(self.k)}], as sparsify gives")
        self.width = values.shape[0]
        check_sizes(M=math.prod(self.sizes), N=self.width, K=self.k)
        shape = sparse.metadata_shape(self.width, self.k)
        check_tensor("metadata", metadata, self.device, (torch.int32,), shape)
        check_addend("bias", bias, source, (self.width,))

    def flops(self) -> int:
        """Those of the dense layer, as for any other mask."""
        return 2 * self.source.numel() * self.width

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows = row_letters(given.input) + "."
        return Sharding({"input": rows, "values": "..", "metadata": "...", "bias": "."}, [rows])

    def allocate(self) -> Tensor:
        return self.source.new_empty((*self.sizes, self.width))

    def reference(self) -> Tensor:
        weight = sparse_reference.densify(self.values, self.metadata)[:, : self.k]
        return self.allocate().copy_(reference.product(self.source, weight.T, self.bias))

    def launch(self) -> Tensor:
        source, dtype = self.source, dtype_name(self.source.dtype, HALVES)
        if source.numel() == 0 or self.width == 0:
            return (
                self.allocate().zero_() if self.bias is None else self.allocate().copy_(self.bias)
            )
        operands = Operands(self.values, as_matrix(source), -1, (False, False))
        metadata = operands.inputs.dense_in(self.metadata.flatten(1))
        operands.a = sparse.SparseLoader(dtype, matrix=operands.a.matrix, metadata=metadata)
        operands.main_loop = sparse.SparseLoop()
        operands.problem, bias = operands.problem._replace(k=self.k), operands.bias(self.bias)
        out = new_output(source, self.sizes, self.width, source.dtype)
        operands.run(
            sparse.RowBias(vectors=bias.vectors, is_float32=bias.is_float32),
            sparse.TransposedStore(dtype, matrix=rows_of(out, operands.problem.n)),
        )
        return trimmed(out, self.width)
