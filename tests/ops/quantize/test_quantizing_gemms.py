"""The GEMMs that quantise an activation, or its input's gradient, in their epilogue."""

from copy import copy
from functools import partial

import pytest
import torch

import torch_hopper
from tests.emulator import emulating
from tests.ops.gemm.test_gemm import every_plan
from tests.ops.gemm.test_scaled_gemm import BLOCKS, E4M3
from tests.support.accuracy import randn, run_with_gradients
from torch_hopper.ops.gemm import quantizing
from torch_hopper.ops.gemm.fp8_linear import operands_of
from torch_hopper.ops.gemm.scaled import ScaledGemm
from torch_hopper.reference import gemm as reference
from torch_hopper.runtime.plan_cache import forget_calls


@pytest.fixture
def sizes(kernel_device, monkeypatch):
    """Rows that end inside a piece, and an odd number of tiles each way."""
    monkeypatch.setattr(quantizing._ThroughActivation, "composed", None)
    return (2309, 4480, 640) if kernel_device == "cuda" else (133, 128, 144)


def product_of(device, rows, width, depth, dtype, bias=None):
    """Each row and each scale block has a size of its own."""
    a, b = (randn(n, depth, device=device, dtype=torch.float32) for n in (rows, width))
    a *= torch.rand(rows, 1, device=device) + 0.1
    b *= (1 + torch.arange(width, device=device)[:, None] // 128 % 5) / depth**0.5
    pair = (
        torch_hopper.quantize(x, dtype=E4M3, recipe=recipe)
        for x, recipe in ((a, "1x128"), (b, "128x128"))
    )
    return ScaledGemm(
        *operands_of(*pair), bias, recipe_a="1x128", recipe_b="128x128", out_dtype=dtype
    )


def launched(step):
    if step.product.a.is_cuda:
        return step.launch()
    with emulating() as machine, machine.memory.watching():
        return step.launch()


def exact(product):
    wide = copy(product)
    wide.dtype = torch.float32
    return wide.reference()


def assert_quantizes(data, scale, matrix, recipe):
    """To e4m3's rounding, with scales that use its whole range."""
    block = BLOCKS[recipe]
    padded = torch.nn.functional.pad(
        matrix, (0, -matrix.shape[1] % 128, 0, -len(matrix) % block[0])
    )
    amax = padded.abs().unflatten(1, (-1, 128)).unflatten(0, (-1, block[0])).amax((1, 3))
    torch.testing.assert_close(scale, amax / 448, rtol=0.01, atol=2e-3 * amax.mean().item() / 448)
    factors = scale.repeat_interleave(block[0], 0).repeat_interleave(128, 1)
    factors = factors[: len(matrix), : matrix.shape[1]]
    assert ((data.float() * factors - matrix).abs() <= matrix.abs() / 15 + factors).all()


def test_every_plan_of_the_forward(kernel_device, sizes, monkeypatch):
    (rows, hidden, depth), activation, dtype = sizes, "swiglu", torch.bfloat16
    bias = randn(2 * hidden, device=kernel_device, dtype=dtype)
    product = product_of(kernel_device, rows, 2 * hidden, depth, dtype, bias)
    step = quantizing.ActivatedProduct(product, activation, E4M3, "1x128", True, "128x128")
    expected = exact(product)
    activated = reference.activate(activation, expected)
    for preact, *sides in every_plan(monkeypatch, lambda: launched(step)):
        torch.testing.assert_close(preact.float(), expected, atol=0.02, rtol=0.01)
        assert_quantizes(*sides[:2], activated, "1x128")
        assert_quantizes(*sides[2:], activated.T, "128x128")


def test_every_plan_of_the_backward(kernel_device, sizes, monkeypatch):
    (rows, hidden, depth), activation, dtype = sizes, "swiglu", torch.bfloat16
    preact = randn(rows, 2 * hidden, device=kernel_device, dtype=dtype)
    product = product_of(kernel_device, rows, hidden, depth, dtype)
    options = E4M3, "1x128", True, "1x128"
    step = quantizing.DifferentiatedProduct(preact, product, activation, *options)
    expected = reference.activation_backward(activation, exact(product), preact.float())
    for sides in every_plan(monkeypatch, lambda: launched(step)):
        assert_quantizes(*sides[:2], expected, "1x128")
        assert_quantizes(*sides[2:], expected.T, "1x128")


def test_an_mlp_gives_what_it_gives_with_separate_quantisers(kernel_device, monkeypatch):
    """In fp16, and with frozen weights, for which no transpose is made."""
    x = randn(5, 16, device=kernel_device, dtype=torch.float16, grad=True)
    weights = [
        randn(*shape, device=kernel_device, dtype=x.dtype) / 4 for shape in ((256, 16), (16, 128))
    ]
    run = partial(torch_hopper.mlp, activation="geglu", fp8_recipe="tile")
    *fused, grads = run_with_gradients(run, [x, *weights])
    monkeypatch.setattr(quantizing._ThroughActivation, "_suits", lambda _: False)
    forget_calls()
    apart = run_with_gradients(run, [x, *weights], grads)[:2]
    for (ours, *_), (expected, *_) in zip(fused, apart, strict=True):
        assert (ours - expected).norm() <= 0.03 * expected.norm()
