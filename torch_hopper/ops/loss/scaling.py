"""Multiplies a gradient by an fp32 scalar, which PyTorch would first round to its dtype."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import check_tensor, floats_on
from ...runtime.launching import address, as_matrix, is_aligned
from ...runtime.op import Call
from .logits import move_rows


class _Scaling(Call):
    def __init__(self, gradient: Tensor, factor: Tensor) -> None:
        self.gradient, self.factor, self.device = gradient, factor, gradient.device
        check_tensor("factor", factor, self.device, floats_on(self.device, (torch.float32,)), ())

    def _plainly(self, out: Any) -> Any:
        (self.gradient if out is None else out).copy_(
            self.gradient.to(self.factor.dtype) * self.factor
        )
        return out

    def reference(self) -> Any:
        return self._plainly(self.allocate())

    def launch(self) -> Any:
        source, out = as_matrix(self.gradient), self.allocate()
        is_whole = self.gradient.is_contiguous() and source.numel() and source.shape[1] % 8 == 0
        if not (is_whole and is_aligned(source)):
            return self._plainly(out)
        target = source if out is None else as_matrix(out)
        move_rows(source, target, len(source), scales=address(self.factor), scale_stride=0)
        return out


class ScaleGradient(_Scaling, schema="_scale_gradient(Tensor gradient, Tensor factor) -> Tensor"):
    def allocate(self) -> Tensor:
        return self.gradient.new_empty(self.gradient.shape)


class ScaleGradientInPlace(
    _Scaling, schema="_scale_gradient_(Tensor(a!) gradient, Tensor factor) -> ()"
):
    def allocate(self) -> None:
        return None
