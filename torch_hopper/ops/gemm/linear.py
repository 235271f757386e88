"""`linear` and `linear_act`."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...runtime.autocast import Autocast
from ...runtime.checks import FLOATS, HALVES, check_choice, check_sizes, check_tensor, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.hardware import gpu_of
from ...runtime.launching import as_matrix
from ...runtime.op import Call
from ...runtime.sharding import Sharding, row_letters
from ...specs.gemm.kernels import THIN, Problem
from ...specs.gemm.parts import GATED, UNGATED
from ...specs.gemm.rules import prefers_unfused
from . import activation_launch, few_rows, float32, thin
from .gemm import OUT_DTYPE, check_addend, check_operands, checked_out_dtype
from .launch import Operands

LAYER = "Tensor input, Tensor weight, Tensor? bias=None"
_AUTOCAST = Autocast(("input", "weight"), master_weight="weight")


def activation_letters(tensor: Any, activation: str) -> str:
    """For sharding its input and its output. A split would part the gates from their values."""
    return row_letters(tensor) + ("." if activation in GATED else "n")


class Layer(Call):
    dtypes: ClassVar[tuple[torch.dtype, ...]] = HALVES

    def __init__(self, source: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.source, self.weight, self.bias, self.device = source, weight, bias, source.device
        self.check_dtypes()
        if source.dim() == 0:
            refuse_shape("input", source, "[..., in_features]")
        *self.sizes, in_features = source.shape
        if weight.dim() != 2 or weight.shape[1] != in_features:
            refuse_shape("weight", weight, f"[out_features, {in_features}]")
        self.width = weight.shape[0]
        check_sizes(M=math.prod(self.sizes), N=self.width, K=in_features)
        check_addend("bias", bias, source, (self.width,))

    def flops(self) -> int:
        return 2 * self.source.numel() * self.width

    def check_dtypes(self) -> None:
        check_operands(self.source, self.weight, ("input", "weight"), self.dtypes)

    @property
    def is_empty(self) -> bool:
        return self.source.numel() == 0 or self.width == 0


class Linear(Layer, schema=f"linear({LAYER}, Tensor? residual=None, *, {OUT_DTYPE}) -> Tensor"):
    autocast = _AUTOCAST
    batched_as_rows: ClassVar[tuple[str, ...]] = "input", "residual"
    checkpoint = Checkpoint.SAVE
    dtypes = FLOATS

    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(source, weight, bias)
        self.residual, self.dtype = residual, checked_out_dtype(source, out_dtype)
        check_addend("residual", residual, source, (*self.sizes, self.width))

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        rows = row_letters(given.input)
        inputs = {"input": rows + "k", "weight": "nk", "bias": "n", "residual": rows + "n"}
        return Sharding(inputs, [rows + "n"], ("bias", "residual"))

    def allocate(self) -> Tensor:
        return self.source.new_empty((*self.sizes, self.width), dtype=self.dtype)

    def reference(self) -> Tensor:
        return self.allocate().copy_(
            reference.product(self.source, self.weight.T, self.bias, self.residual)
        )

    def launch(self) -> Tensor:
        if self.is_empty:
            return self.reference()
        source = as_matrix(self.source)
        residual = None if self.residual is None else as_matrix(self.residual)
        if source.dtype == torch.float32:
            return float32.compute(source, self.weight, self.sizes, self.bias, residual)
        if few_rows.suits(source, self.weight):
            addends = self.bias, residual
            return few_rows.compute(source, self.weight, self.sizes, self.dtype, *addends)
        if self.width <= THIN and thin.suits(source, self.weight, residual, self.dtype):
            return thin.compute(source, self.weight, self.sizes, self.bias)
        operands = Operands(source, self.weight, k_dim=-1)
        return operands.compute(operands.linear_steps(self.bias, residual), self.sizes, self.dtype)


class LinearAct(
    Layer,
    schema=f"linear_act({LAYER}, *, str activation, bool save_preact=True)"
    " -> (Tensor out, Tensor? preact)",
):
    autocast = _AUTOCAST
    batched_as_rows = ("input",)
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        source: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: str,
        save_preact: bool = True,
    ) -> None:
        super().__init__(source, weight, bias)
        self.activation, self.saves = activation, save_preact
        check_choice("activation", activation, (*UNGATED, *GATED))
        if activation in GATED and self.width % 2 != 0:
            refuse_shape("weight", weight, f"of an even number of rows for {activation}")

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        out = activation_letters(given.input, given.activation)
        inputs = {"input": out[:-1] + ".", "weight": out[-1] + ".", "bias": out[-1]}
        return Sharding(inputs, [out, out if given.save_preact else None])

    def allocate(self) -> tuple[Tensor, Tensor | None]:
        out = self.source.new_empty(
            (*self.sizes, self.width // (2 if self.activation in GATED else 1))
        )
        return out, self.source.new_empty((*self.sizes, self.width)) if self.saves else None

    def reference(self) -> tuple[Tensor, Tensor | None]:
        (out, saved), preact = (
            self.allocate(),
            reference.product(self.source, self.weight.T, self.bias),
        )
        return out.copy_(
            reference.activate(self.activation, preact)
        ), None if saved is None else saved.copy_(preact)

    def launch(self) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            return self.reference()
        problem = Problem(math.prod(self.sizes), *self.weight.shape)
        is_dense_in_k = self.source.stride(-1) == self.weight.stride(-1) == 1
        if is_dense_in_k and prefers_unfused(problem, self.activation, gpu_of(self.device).sms):
            preact = Linear(self.source, self.weight, self.bias).launch()
            out = activation_launch.activate(preact, self.activation)
            return out, preact if self.saves else None
        return activation_launch.linear_act(
            self.source, self.weight, self.bias, self.activation, self.saves
        )


class ActivationBackward(
    Call, schema="_activation_backward(Tensor grad_out, Tensor preact, str activation) -> Tensor"
):
    def __init__(self, grad_out: Tensor, saved: Tensor, activation: str) -> None:
        self.grad_out, self.saved, self.activation, self.device = (
            grad_out,
            saved,
            activation,
            saved.device,
        )
        shape = *saved.shape[:-1], saved.shape[-1] // (2 if activation in GATED else 1)
        check_tensor("grad_out", grad_out, saved.device, (saved.dtype,), shape)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        letters = activation_letters(given.preact, given.activation)
        return Sharding({"grad_out": letters, "preact": letters}, [letters])

    def allocate(self) -> Tensor:
        return self.saved.new_empty(self.saved.shape)

    def reference(self) -> Tensor:
        operands = map(reference.widened, (self.grad_out, self.saved))
        return self.allocate().copy_(reference.activation_backward(self.activation, *operands))

    def launch(self) -> Tensor:
        if self.saved.numel() == 0:
            return self.allocate()
        return activation_launch.activation_backward(self.grad_out, self.saved, self.activation)
