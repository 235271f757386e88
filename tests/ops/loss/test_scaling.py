"""The pass that multiplies a gradient by that of the loss."""

import pytest
import torch


@pytest.mark.parametrize("factor", [1.0, 0.75])
def test_a_gradient_is_scaled_in_place(kernel_device, factor):
    """On a GPU, it is so large that each CTA takes several pieces."""
    rows = 70_001 if kernel_device == "cuda" else 5
    gradient = torch.randn(rows, 1032, device=kernel_device).bfloat16()
    expected = (gradient.float() * factor).bfloat16()
    torch.ops.hopper._scale_gradient_(gradient, torch.tensor(factor, device=kernel_device))
    assert torch.equal(gradient, expected)
