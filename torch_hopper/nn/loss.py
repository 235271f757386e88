"""A head and its loss as one module."""

import torch
from torch import Tensor

from ..functional.loss import linear_cross_entropy

_OPTIONS = "reduction", "label_smoothing", "z_loss", "ignore_index", "logit_scale", "softcap"


class LinearCrossEntropyLoss(torch.nn.Module):
    """`linear_cross_entropy` with fixed options. It has no parameters: the head stays the model's.

    Args:
        reduction, label_smoothing, z_loss, ignore_index, logit_scale, softcap: as in the function.

    Example:
        >>> criterion = LinearCrossEntropyLoss(z_loss=1e-4)
        >>> loss = criterion(hidden, model.lm_head.weight, labels)
    """

    def __init__(
        self,
        *,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        ignore_index: int = -100,
        logit_scale: float = 1.0,
        softcap: float = 0.0,
    ) -> None:
        super().__init__()
        self.reduction, self.label_smoothing, self.z_loss = reduction, label_smoothing, z_loss
        self.ignore_index, self.logit_scale, self.softcap = ignore_index, logit_scale, softcap

    def forward(
        self, input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return linear_cross_entropy(
            input, weight, target, bias, **{name: getattr(self, name) for name in _OPTIONS}
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)
