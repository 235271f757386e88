"""The ops that `linear_cross_entropy` and `linear_log_probs` are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference import loss as reference
from ...runtime.checks import HALVES, check_finite, check_tensor, floats_on, refuse
from ...runtime.launching import as_matrix
from ...runtime.op import Call
from ...specs.gemm.parts import STATISTICS
from ...specs.loss.kernels import METRICS
from ..gemm.linear import Layer
from . import launch as loss_launch

HEAD = "Tensor input, Tensor weight, Tensor target, Tensor? bias"
LOGITS = "int ignore_index=-100, float logit_scale=1.0, float softcap=0.0"
_GRADIENTS = "Tensor? grad_input, Tensor? grad_weight, Tensor? grad_bias"


class HeadCall(Layer):
    needs = False, False, False
    """Whether it computes the gradients of the input, the weight and the bias."""

    def __init__(
        self, source: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **options: Any
    ) -> None:
        super().__init__(source, weight, bias)
        check_tensor("target", target, self.device, (torch.int64, torch.int32), source.shape[:-1])
        if self.width == 0:
            refuse("the vocabulary", 0, "at least 1")
        check_finite("logit_scale", options.get("logit_scale", 1.0))
        check_finite("softcap", options.get("softcap", 0.0), at_least=0)
        self.target, self.options = target, options
        self.dtype = torch.float64 if source.dtype == torch.float64 else torch.float32

    def flops(self) -> int:
        of_input, of_weight, _of_bias = self.needs
        return super().flops() * (1 + of_input + of_weight)

    def check_dtypes(self) -> None:
        """The weight may be fp32, so that its gradient needs no cast under autocast."""
        check_tensor("input", self.source, self.device, floats_on(self.device, HALVES))
        check_tensor("weight", self.weight, self.device, {self.source.dtype, torch.float32})

    @property
    def head(self) -> reference.Head:
        tensors = as_matrix(self.source), self.weight, self.target.flatten(), self.bias
        return reference.Head(*tensors, **self.options)

    def new_gradients(self, needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        likes = self.source, self.weight, self.source.new_empty(self.width, dtype=self.dtype)
        pairs = zip(likes, needs, strict=True)
        return tuple(like.new_empty(like.shape) if needed else None for like, needed in pairs)

    def shaped(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        first, *others = gradients
        return None if first is None else first.view(self.source.shape), *others


class LogitStatistics(HeadCall, schema=f"_logit_statistics({HEAD}, *, {LOGITS}) -> Tensor"):
    """Gives each token's `STATISTICS`; zeros if it is ignored, and 0 for a target out of range.

    The gradient treats the shift as a constant, so it is right for any function of the statistics
    that does not depend on the shift.
    """

    def allocate(self) -> Tensor:
        return self.source.new_empty((*self.sizes, len(STATISTICS)), dtype=self.dtype)

    def _computed(self, compute: Callable[[reference.Head, Tensor], Tensor]) -> Tensor:
        out = self.allocate()
        if out.numel():
            compute(self.head, out.view(-1, len(STATISTICS)))
        return out

    def reference(self) -> Tensor:
        return self._computed(reference.statistics)

    def launch(self) -> Tensor:
        return self._computed(loss_launch.statistics)


class LogitStatisticsBackward(
    HeadCall,
    schema=f"_logit_statistics_backward({HEAD}, Tensor statistics, Tensor grad, bool of_input,"
    f" bool of_weight, bool of_bias, *, {LOGITS}) -> ({_GRADIENTS})",
):
    def __init__(self, *args: Any, **options: Any) -> None:
        *head, statistics, grad, of_input, of_weight, of_bias = args
        super().__init__(*head, **options)
        self.saved, self.needs = (statistics, grad), (of_input, of_weight, of_bias)
        for name, tensor in zip(("statistics", "grad"), self.saved, strict=True):
            check_tensor(name, tensor, self.device, (self.dtype,), (*self.sizes, len(STATISTICS)))

    def allocate(self) -> tuple[Tensor | None, ...]:
        return self.new_gradients(self.needs)

    def reference(self) -> tuple[Tensor | None, ...]:
        pairs = zip(
            self.allocate(),
            reference.gradients(self.head, *map(as_matrix, self.saved)),
            strict=True,
        )
        return tuple(None if out is None else out.copy_(x.view(out.shape)) for out, x in pairs)

    def launch(self) -> tuple[Tensor | None, ...]:
        if self.target.numel() == 0:
            return tuple(None if out is None else out.zero_() for out in self.allocate())
        return self.shaped(loss_launch.backward(self.head, *self.saved, self.needs))  # type: ignore[call-arg]


def log_probs_of(statistics: Tensor, target: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    _, log_sum, picked, *_ = statistics.unbind(-1)
    is_wrong = ((target < 0) | (target >= vocabulary)) & (target != ignore_index)
    return picked - log_sum + torch.where(is_wrong, torch.nan, 0.0)


def statistics_gradient(
    statistics: Tensor, of_log_probs: Tensor | None, of_entropy: Tensor | None
) -> Tensor:
    grad = statistics.new_zeros(statistics.shape)
    if of_log_probs is not None:
        grad[..., 1], grad[..., 2] = -of_log_probs, of_log_probs
    if of_entropy is not None:
        grad[..., 3] = of_entropy
    return grad


def counted(target: Tensor, ignore_index: int) -> Tensor:
    """What a mean divides by."""
    return (target != ignore_index).sum().clamp(min=1)


class SummedLoss(
    HeadCall,
    schema=f"_summed_loss({HEAD}, bool of_input, bool of_weight, bool of_bias,"
    f" *, bool mean=False, float z_loss=0.0, {LOGITS}, bool per_token=False)"
    f" -> (Tensor loss, {_GRADIENTS})",
):
    """A scalar loss with its gradients, which spares the backward a GEMM. Its input is not fp16.

    With `per_token` it gives the sum's terms. Each row of the input's gradient is that of one term.
    """

    def __init__(
        self,
        *args: Any,
        mean: bool = False,
        z_loss: float = 0.0,
        per_token: bool = False,
        **options: Any,
    ) -> None:
        *self.tensors, of_input, of_weight, of_bias = args
        super().__init__(*self.tensors, **options)
        self.needs, self.is_mean, self.z_loss = (of_input, of_weight, of_bias), mean, z_loss
        self.is_per_token = per_token

    def allocate(self) -> tuple[Tensor | None, ...]:
        loss = self.source.new_empty(self.sizes if self.is_per_token else (), dtype=self.dtype)
        return loss, *self.new_gradients(self.needs)

    def loss_and_backward(
        self, run: Callable[[Call], Any]
    ) -> tuple[Tensor, LogitStatisticsBackward]:
        """The first of two passes, and the step of the second."""
        saved, ignored = run(LogitStatistics(*self.tensors, **self.options)), self.head.ignore_index
        lse, grad = saved[..., 0] + saved[..., 1], torch.zeros_like(saved)
        losses = self.z_loss * lse * lse - log_probs_of(saved, self.target, self.width, ignored)
        grad[..., 1], grad[..., 2] = 1 + 2 * self.z_loss * lse, -1
        count = counted(self.target, ignored) if self.is_mean else 1
        backward = LogitStatisticsBackward(
            *self.tensors, saved, grad / count, *self.needs, **self.options
        )
        return losses if self.is_per_token else losses.sum() / count, backward

    def _in_two_passes(self, run: Callable[[Call], Any]) -> tuple[Tensor | None, ...]:
        loss, backward = self.loss_and_backward(run)
        return loss, *run(backward)

    def reference(self) -> tuple[Tensor | None, ...]:
        return self._in_two_passes(lambda call: call.reference())

    def launch(self) -> tuple[Tensor | None, ...]:
        losses = self.source.new_empty(self.target.numel(), dtype=self.dtype)
        arguments = self.needs, losses, self.is_mean, self.z_loss
        if len(losses) and (gradients := loss_launch.one_pass(self.head, *arguments)):
            loss = losses.view(self.sizes) if self.is_per_token else losses.sum()
            return loss, *self.shaped(gradients)
        return self._in_two_passes(lambda call: call.launch())


class TokenMetrics(
    HeadCall,
    schema=f"_token_metrics({HEAD}, bool of_input, bool of_weight, bool of_bias, *, {LOGITS})"
    f" -> (Tensor metrics, {_GRADIENTS})",
):
    """Each token's `METRICS`, with the summed loss's gradients. An fp16 input can have none."""

    def __init__(self, *args: Any, **options: Any) -> None:
        *self.tensors, of_input, of_weight, of_bias = args
        super().__init__(*self.tensors, **options)
        self.needs = of_input, of_weight, of_bias

    def _new_metrics(self) -> Tensor:
        return self.source.new_empty((*self.sizes, len(METRICS)), dtype=self.dtype)

    def allocate(self) -> tuple[Tensor | None, ...]:
        return self._new_metrics(), *self.new_gradients(self.needs)

    def _in_two_passes(self, compute: Callable, run: Callable[[Call], Any]) -> tuple:
        out = self._new_metrics()
        if out.numel():
            compute(self.head, as_matrix(out))
        if not any(self.needs):
            return out, None, None, None
        saved = out[..., : len(STATISTICS)]
        grad = statistics_gradient(saved, saved.new_full((), -1), None)
        backward = LogitStatisticsBackward(*self.tensors, saved, grad, *self.needs, **self.options)
        return out, *run(backward)

    def reference(self) -> tuple[Tensor | None, ...]:
        return self._in_two_passes(reference.statistics, lambda call: call.reference())

    def launch(self) -> tuple[Tensor | None, ...]:
        out, has_work = self._new_metrics(), any(self.needs) and self.target.numel()
        if has_work and (gradients := loss_launch.one_pass(self.head, self.needs, as_matrix(out))):
            return out, *self.shaped(gradients)
        return self._in_two_passes(loss_launch.statistics, lambda call: call.launch())
