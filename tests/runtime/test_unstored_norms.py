"""A plan's quantiser applies the norm before it, and gives the bits that the ops give."""

import pytest
import torch

from tests.support.accuracy import randn
from torch_hopper.autograd.one_node import run_as_one_node
from torch_hopper.blocks.norm import Norm, fork
from torch_hopper.ops.gemm.fp8_linear import fp8_linear
from torch_hopper.runtime import unstored_norms


def block(gives_source, x, norm_weight, weight):
    source, _ = fork(Norm(norm_weight, None, False, 1e-6, 1.0), x, None)
    out = fp8_linear(source, weight, recipe="tile")
    return (out, source) if gives_source else (out,)


@pytest.mark.parametrize("gives_source", [False, True])
def test_a_norm_is_stored_only_for_other_readers(kernel_device, monkeypatch, gives_source):
    changed, change = [], unstored_norms.with_arguments
    monkeypatch.setattr(
        unstored_norms, "with_arguments", lambda *x: changed.append(1) or change(*x)
    )
    rows, width = (1040, 2056) if kernel_device == "cuda" else (16, 144)
    for _ in range(2):  # the first call records
        shapes = (rows, width), (width,), (16, width)
        tensors = [randn(*shape, device=kernel_device, grad=True) for shape in shapes]
        actual = run_as_one_node(block, gives_source, tensors)
    expected = block(gives_source, *tensors)
    assert all(map(torch.equal, actual, expected)) and len(changed) == 2 * (not gives_source)
    if not gives_source:
        grads = (torch.autograd.grad(x, tensors[2], expected[0]) for x in (actual, expected))
        assert torch.equal(*(grad for (grad,) in grads))
