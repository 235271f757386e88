"""Matrix products, summed in at least fp32."""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..specs.gemm.parts import GATED

_UNGATED = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_BACKWARDS = {
    "relu": lambda grad, x: grad.masked_fill(x <= 0, 0),
    "relu2": lambda grad, x: 2 * grad * F.relu(x),
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}


def widened(tensor: Tensor) -> Tensor:
    """Contiguous, so that the result does not depend on the layout. fp64 sums integers exactly."""
    is_exact = tensor.dtype == torch.float64 or not tensor.is_floating_point()
    return tensor.to(torch.float64 if is_exact else torch.float32).contiguous()


def lengthened(a: Tensor, b: Tensor, term: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The factors of `a @ b + low @ up.T`. Each of several ups has its own columns of both."""
    if not term:
        return a, b
    low, *ups = term
    return torch.cat([a, low], 1), torch.cat([b, torch.block_diag(*ups).T])


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    out = widened(a) @ widened(b) * alpha
    if c is not None and beta != 0:
        out += beta * widened(c)
    return out if bias is None else out + bias


def activate(name: str, x: Tensor) -> Tensor:
    if name in GATED:
        gate, up = x.tensor_split(2, -1)
        return activate(GATED[name], gate) * up
    return _UNGATED[name](x)  # type: ignore[operator]


def activation_backward(name: str, grad_out: Tensor, x: Tensor) -> Tensor:
    if name in GATED:
        gate, up = x.tensor_split(2, -1)
        halves = (
            activation_backward(GATED[name], grad_out * up, gate),
            grad_out * activate(GATED[name], gate),
        )
        return torch.cat(halves, -1)
    return _BACKWARDS[name](grad_out, x)  # type: ignore[operator]


def grouped(a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    out.zero_()
    ends = itertools.pairwise([0, *offsets.clamp(min=0).tolist()])
    for group, rows in enumerate(itertools.starmap(slice, ends)):
        if b.dim() == 3:
            out[rows] = product(a[rows], b[group], None if bias is None else bias[group])
        else:
            out[group] = product(a[:, rows], b[rows])
    return out


def dequantised(data: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """`block` is how many rows and columns share a scale, in a dimension where it varies."""
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
    for dim, step in zip((-2, -1), block, strict=True):
        if scale.shape[dim] != 1:
            scale = scale.repeat_interleave(step, dim).narrow(dim, 0, data.shape[dim])
    return data.float() * scale
