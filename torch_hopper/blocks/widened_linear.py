"""An fp32 linear layer whose input and weight were bf16, as in the routers of many experts.

Products of bf16 numbers are exact in fp32, so the tensor cores need no widened copies.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..functional.gemm import gemm, linear


class _WidenedLinear(torch.autograd.Function):
    """The fp32 gradient enters its GEMMs as two bf16 pieces, side by side."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), of_x, of_weight = ctx.saved_tensors, None, None
        high = grad.to(x.dtype)
        pieces = torch.cat([high, (grad - high).to(x.dtype)], -1)
        if ctx.needs_input_grad[0]:
            of_x = linear(pieces, torch.cat([weight, weight]).T)
        if ctx.needs_input_grad[1]:
            both = gemm(pieces.flatten(0, -2).T, x.flatten(0, -2), out_dtype=torch.float32)
            of_weight = torch.add(*both.tensor_split(2)).to(weight.dtype)
        return of_x, of_weight


def widened_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(x.float(), weight.float())`, for an `x` of at least two dimensions."""
    if are_transforms_active():
        return torch.nn.functional.linear(x.float(), weight.float())
    return _WidenedLinear.apply(x, weight)
