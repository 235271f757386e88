"""Without a gradient, a narrow `mlp` is one kernel."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.emulator import emulating
from tests.ops.gemm.test_gemm import ACTIVATIONS, every_plan
from tests.support.accuracy import assert_accurate, randn
from torch_hopper.specs.gemm.parts import GATED


def layers(device, activation, rows, k, hidden, n, dtype=torch.bfloat16):
    first = hidden * (2 if activation in GATED else 1)
    shapes = (rows, k), (first, k), (n, hidden), (first,), (n,)
    x, *rest = (randn(*shape, device=device, dtype=dtype) for shape in shapes)
    return [x, *(tensor / 8 for tensor in rest)]


def check(out, activation, args):
    def plain(x, weight_in, weight_out, bias_in, bias_out):
        return F.linear(
            ACTIVATIONS[activation](F.linear(x, weight_in, bias_in)), weight_out, bias_out
        )

    assert_accurate(out, plain(*(tensor.double() for tensor in args)), plain(*args))


@pytest.mark.parametrize(
    ("activation", "widths"),
    [("relu", (72, 50, 77)), ("gelu", (8, 136, 264)), ("swiglu", (24, 72, 8))],
    ids=str,
)
def test_every_plan(kernel_device, monkeypatch, activation, widths):
    args = layers(kernel_device, activation, 70_001 if kernel_device == "cuda" else 130, *widths)
    for out in every_plan(monkeypatch, partial(torch_hopper.mlp, *args, activation=activation)):
        check(out, activation, args)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hidden", [64, 128, 256])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_outputs_that_are_wider_than_the_tile(activation, hidden, dtype):
    """The hidden tile must stay in its registers, which the compiler has got wrong elsewhere."""
    args = layers("cuda", activation, 40_000, 136, hidden, 600, dtype)
    check(torch_hopper.mlp(*args, activation=activation), activation, args)


@pytest.mark.emulated
@pytest.mark.parametrize(("is_trained", "kernels"), [(False, 1), (True, 2)])
def test_it_is_one_kernel_without_a_gradient(is_trained, kernels):
    args = layers("cpu", "silu", 20, 16, 16, 16)
    args[2].requires_grad_()
    with emulating() as machine, torch.set_grad_enabled(is_trained):
        torch_hopper.mlp(*args, activation="silu")
    assert len(machine.launched) == kernels
