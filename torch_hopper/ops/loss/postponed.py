"""A summed loss that leaves the weight's GEMM to the backward, which can add to `.grad` in it.

Only the backward knows the gradient's scale, and whether it is wanted at all. So the forward keeps
the logits' gradient, where one chunk holds it, in the place of the weight's.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _torch_internals as internals
from ...reference import loss as reference
from ...reference.gemm import product
from ...runtime.hardware import gpu_of
from ...runtime.launching import aligned, as_matrix, round_up
from ...runtime.op import Call
from ...specs.loss import rules
from . import launch as loss_launch
from .gradients import WeightFactors, multiply
from .private import HEAD, LOGITS, SummedLoss

_FACTORS = "Tensor grad_logits, Tensor rows, Tensor scales, Tensor counted"


def _chunks(source: Tensor, weight: Tensor) -> rules.Chunks | None:
    """It may also take the memory that the weight's gradient would have."""
    sizes = source.numel() // source.shape[-1], weight.shape[1], len(weight)
    return rules.for_one_pass(*sizes, -weight.nbytes, False, gpu_of(source.device).sms)


def can_postpone(source: Tensor, weight: Tensor) -> bool:
    """Not under a checkpoint, whose two runs must save the same whatever `.grad` is."""
    if type(weight) is not torch.nn.Parameter or torch.compiler.is_compiling():
        return False
    if weight.grad is None or internals.is_watched() or internals.packs_saved_tensors():
        return False
    is_usual = type(source) is Tensor and source.dtype == torch.bfloat16 and source.numel() > 0
    is_whole = weight.dim() == 2 and weight.numel() > 0 and weight.shape[1] % 8 == 0
    if not (is_usual and is_whole and source.dim() and Call.has_kernels_for(source.device)):
        return False
    chunks = _chunks(source, weight)
    return chunks is not None and chunks.rows * source.shape[-1] == source.numel()


class PostponedLoss(
    SummedLoss,
    schema=f"_postponed_loss({HEAD}, bool of_input, bool of_bias, *, bool mean=False,"
    f" float z_loss=0.0, {LOGITS})"
    f" -> (Tensor loss, Tensor? grad_input, Tensor? grad_bias, {_FACTORS})",
):
    """The last outputs are `WeightFactors`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        *tensors, of_input, of_bias = args
        super().__init__(*tensors, of_input, False, of_bias, **options)

    def allocate(self) -> tuple:
        (loss, of_input, _, of_bias), rows = super().allocate(), as_matrix(self.source)
        factors = WeightFactors(
            rows.new_empty(len(rows), round_up(self.width, 64)),
            rows.new_empty(rows.shape),
            rows.new_empty(len(rows), dtype=torch.float32),
            rows.new_empty(1, dtype=torch.int32),
        )
        return loss, of_input, of_bias, *factors

    def reference(self) -> tuple:
        loss, backward = self.loss_and_backward(lambda call: call.reference())
        (of_input, _, of_bias), saved = backward.reference(), map(as_matrix, backward.saved)
        grad_logits, rows, scales, count = self.allocate()[3:]
        for chunk, gradient in reference.logit_gradients(self.head, *saved):
            grad_logits[chunk.rows, : self.width], rows[chunk.rows] = gradient, chunk.source
        return loss, of_input, of_bias, grad_logits, rows, scales.fill_(1), count.fill_(len(rows))

    def launch(self) -> tuple:
        losses = self.source.new_empty(self.target.numel(), dtype=self.dtype)
        chunks, options = _chunks(self.source, self.weight), (self.is_mean, self.z_loss)
        assert chunks
        gradients, factors = loss_launch.one_chunk(self.head, chunks, self.needs, losses, *options)
        of_input, _, of_bias = self.shaped(gradients)
        return losses.sum(), of_input, of_bias, *factors


class HeadGradient(
    Call,
    schema=f"_head_gradient({_FACTORS}, Tensor factor, int vocabulary, ScalarType dtype) -> Tensor",
):
    """`factor` times the product of `WeightFactors`, rounded once."""

    def __init__(self, *args: Any) -> None:
        *factors, self.factor, vocabulary, self.dtype = args
        self.factors, self.device = WeightFactors(*factors), self.factor.device
        self.shape = vocabulary, self.factors.rows.shape[1]

    def flops(self) -> int:
        return 2 * self.shape[0] * self.factors.rows.numel()

    def product(self) -> Tensor:
        grad_logits, rows, scales, count = self.factors
        counts = torch.arange(len(rows), device=self.device)[:, None] < count
        scaled = (rows * (scales * self.factor)[:, None]).to(rows.dtype).where(counts, 0)
        return product(grad_logits[:, : self.shape[0]].where(counts, 0).T, scaled)

    def allocate(self) -> Any:
        return self.factor.new_empty(self.shape, dtype=self.dtype)

    def reference(self) -> Any:
        return self.allocate().copy_(self.product())

    def launch(self) -> Any:
        multiply(out := self.allocate(), self.factors, self.factor, adds=False)
        return out


class AddHeadGradient(
    HeadGradient, schema=f"_add_head_gradient_(Tensor(a!) total, {_FACTORS}, Tensor factor) -> ()"
):
    def __init__(self, total: Tensor, *args: Tensor) -> None:
        super().__init__(*args, len(total), total.dtype)
        self.total = total

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        self.total.add_(self.product())

    def launch(self) -> None:
        total = aligned(self.total, self.shape[1])
        multiply(total, self.factors, self.factor, adds=True)
        if total is not self.total:
            self.total.copy_(total)
