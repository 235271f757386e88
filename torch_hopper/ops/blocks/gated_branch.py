"""`_gated_branch`: `residual + gate * block(input)`, with the gate in the last GEMM's epilogue.

The block is a linear layer or an MLP. Its backward is that of `_gated_sum`, and then the block's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...runtime.checks import check_choice, check_tensor, refuse
from ...runtime.declarations import Checkpoint
from ...runtime.launching import as_matrix, dtype_name
from ...runtime.op import Call, Composed
from ...specs.gemm import parts
from ..gemm.launch import Operands
from ..gemm.linear import LinearAct
from ..gemm.matrices import rows_of
from ..norm.modulated import by_sample, check_vectors
from .projections import Layer, Projections, Run


class _GatedGemm(Call):
    """Each sample is a batch of the GEMM. It also gives what the gate multiplies, if it `saves`."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Any, residual: Tensor, gate: Tensor, saves: bool
    ) -> None:
        self.x, self.weight, self.bias, self.residual = x, weight, bias, residual
        self.gate, self.saves = gate, saves

    def allocate(self) -> tuple[Tensor, Tensor | None]:
        out = self.residual.new_empty(self.residual.shape)
        return out, torch.empty_like(out) if self.saves else None

    def reference(self) -> tuple[Tensor, Tensor | None]:
        (out, saved), update = self.allocate(), reference.product(self.x, self.weight.T, self.bias)
        out.copy_(update * self.gate[:, None] + self.residual)
        return out, None if saved is None else saved.copy_(update)

    def launch(self) -> tuple[Tensor, Tensor | None]:
        if self.x.numel() == 0 or self.weight.numel() == 0:
            return self.reference()
        (out, saved), rows = self.allocate(), self.x.shape[1]
        operands = Operands(self.x, self.weight, -1, (False, False))
        _, added, bias = operands.linear_steps(self.bias, self.residual)
        factors = operands.bias(self.gate)
        gated = parts.Gate(vectors=factors.vectors, is_float32=factors.is_float32)
        saving = parts.SavePreact(matrix=parts.Matrix() if saved is None else rows_of(saved, rows))
        operands.run(
            bias,
            saving,
            gated,
            added,
            parts.Store(dtype_name(out.dtype), matrix=rows_of(out, rows)),
        )
        return out, saved


class GatedBranch(
    Composed,
    schema="_gated_branch(Tensor input, Tensor residual, Tensor gate, Tensor? inner_weight,"
    " Tensor? inner_bias, Tensor weight, Tensor? bias, str activation, bool saves_update,"
    " bool saves_preact) -> (Tensor out, Tensor? update, Tensor? preact)",
):
    """The update has the residual's dtype, so it is saved only where that is the input's."""

    checkpoint = Checkpoint.SAVE

    def __init__(self, source: Tensor, residual: Tensor, gate: Tensor, *rest: Any) -> None:
        inner, outer, (self.activation, self.saves_update, saves) = rest[:2], rest[2:4], rest[4:]
        self.source, self.residual, self.gate, self.device = source, residual, gate, source.device
        *sizes, width = source.shape
        self.inner, self.rows, self.saves_preact = None, math.prod(sizes), saves
        if inner[0] is not None:
            check_choice("activation", self.activation, (*parts.UNGATED, *parts.GATED))
            self.inner = Projections(Layer(*inner), source, width)
            width = self.inner.width // (1 + (self.activation in parts.GATED))
        self.outer = Projections(Layer(*outer), source, width)
        dtypes = {source.dtype} if self.saves_update else {source.dtype, torch.float32}
        check_tensor("residual", residual, self.device, dtypes, (*sizes, self.outer.width))
        check_vectors("gate", gate, residual)
        if self.outer.width % 8:
            refuse("the weight's number of rows", self.outer.width, "a multiple of 8")

    def flops(self) -> int:
        return sum(layers.flops(self.rows) for layers in (self.inner, self.outer) if layers)

    def allocate(self) -> tuple:
        out, preact = self.residual.new_empty(self.residual.shape), None
        if self.inner and self.saves_preact:
            preact = self.source.new_empty(self.rows, self.inner.width)
        return out, torch.empty_like(out) if self.saves_update else None, preact

    def composed(self, run: Run) -> tuple:
        x, preact, samples = self.source, None, len(self.gate)
        if self.inner:
            tensors = as_matrix(x), self.inner.weight(run, 0), self.inner.layers[0].bias
            x, preact = run(
                LinearAct(*tensors, activation=self.activation, save_preact=self.saves_preact)
            )
        tensors = by_sample(x, samples), self.outer.weight(run, 0), self.outer.layers[0].bias
        residual = by_sample(self.residual, samples)
        outputs = run(_GatedGemm(*tensors, residual, self.gate, self.saves_update))
        # Detached, as autograd lets nobody edit a node's output in place if it is a view.
        shape = self.residual.shape
        return *(None if y is None else y.view(shape).detach() for y in outputs), preact
