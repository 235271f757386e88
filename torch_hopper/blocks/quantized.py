"""A linear layer's quantised weight, as its module stores it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..specs.quantized.formats import FORMATS


class QuantizedWeight(NamedTuple):
    """It is frozen, and its layer gives a result in the input's dtype even under autocast."""

    format: str
    shape: tuple[int, int]
    dtype: torch.dtype | None
    """That in which the layer multiplies. None leaves it to the input and to autocast."""
    data: Tensor
    scale: Tensor
    scale_values: Tensor | None = None
    """This and the next two undo double quantisation."""
    scale_scales: Tensor | None = None
    scale_offset: Tensor | None = None

    def matrices(self) -> tuple[Any, ...]:
        """The data and the scales as the ops take them. bitsandbytes stores both flat."""
        if FORMATS[self.format].group is None:
            return self.data.view(self.shape[0], -1), self.scale.view(self.shape[0], -1), *self[5:]
        return (
            self.data,
            self.scale if self.scale.dtype == torch.uint8 else self.scale.float(),
            *self[5:],
        )
