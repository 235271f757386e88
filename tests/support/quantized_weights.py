"""Random weights in each quantised format."""

from unittest.mock import patch

import torch

from torch_hopper.ops.quantized.weights import Quantized
from torch_hopper.specs.quantized import rules

KINDS = "nf4", "nested", "mxfp4", "e4m3"


def random_weight(kind, *shape, device, group=64):
    """Of about the size that keeps a layer's output as large as its input."""
    *batches, n, k = shape
    size, data = max(k, 1) ** -0.5, torch.randint(256, (*batches, n, k // 2), dtype=torch.uint8)
    if kind == "nf4":
        tensors = data, (1 + torch.rand(*batches, n, k // group)) * size
    elif kind == "nested":
        codes = torch.randint(256, (*batches, n, k // group), dtype=torch.uint8)
        scales = torch.rand(-(-codes.numel() // 256)) * size
        tensors = data, codes, torch.linspace(-1, 1, 256) ** 3, scales, torch.tensor(1.5 * size)
    elif kind == "mxfp4":
        largest = 127 - k.bit_length() // 2
        shape = *batches, n, -(-k // 32)
        tensors = data, torch.randint(largest - 3, largest, shape, dtype=torch.uint8)
    else:
        scale = (1 + torch.rand(*batches, -(-n // 128), -(-k // 128))) * size / 64
        tensors = (64 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn), scale
    return Quantized("nf4" if kind == "nested" else kind, *(x.to(device) for x in tensors))


def forcing(tokens, splits=1, is_uneven=False):
    """The GEMM that widens in registers, with this tile. Without one, widening first."""

    def choose(format, problem, sms):
        found = [plan for plan in rules.plans(format, problem, sms) if plan.tokens == tokens]
        found = [plan for plan in found if bool(plan.leaders) == is_uneven]
        assert found or tokens is None
        return min(found, key=lambda plan: abs(plan.splits - splits), default=None)

    return patch.object(rules, "choose", choose)
