"""What the backward ops share whose forward gives a tensor like its `x`."""

from typing import Any

from torch import Tensor

from .checks import check_tensor
from .op import Call


class BackwardOfX(Call):
    """As the first base, it takes `grad_out`, and leaves the other arguments to the next base."""

    x: Tensor

    def __init__(self, grad_out: Tensor, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.grad_out = grad_out
        check_tensor("grad_out", grad_out, self.device, (self.x.dtype,), self.x.shape)
