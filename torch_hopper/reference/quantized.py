"""Quantised weights, as their checkpoints define them."""

import torch
from torch import Tensor

from ..specs.quantized.formats import NESTED_GROUP, Format


def nested_scales(codes: Tensor, values: Tensor, scales: Tensor, offset: Tensor) -> Tensor:
    """Undoes double quantisation, whose groups run on from row to row."""
    factors = scales.repeat_interleave(NESTED_GROUP)[: codes.numel()].view(codes.shape)
    return values[codes.long()] * factors + offset


def dequantize(data: Tensor, scale: Tensor, format: Format, group: int) -> Tensor:
    """In fp32."""
    if format.values:
        codes = torch.stack([(data >> shift) & 15 for shift in format.shifts], -1).flatten(-2)
        values = data.new_tensor(format.values, dtype=torch.float32)[codes.long()]
    else:
        values = data.float()
    if format.has_exponents:
        scale = torch.exp2(scale.double() - 127).float()
    rows, columns = values.shape[-2:]
    scale = scale.repeat_interleave(format.group_rows, -2)[..., :rows, :]
    return values * scale.repeat_interleave(group, -1)[..., :columns]
