"""Quantisation, and the linear layer that is built on it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.ops.gemm.test_gemm import every_plan
from tests.ops.gemm.test_scaled_gemm import BLOCKS, E4M3, E5M2
from tests.support.accuracy import randn, run_with_gradients, widened
from torch_hopper.ops.gemm.fp8_linear import joined_fp8_linear
from torch_hopper.ops.gemm.fp8_mlp import fp8_mlp


def check(data, scale, matrix, recipe):
    rows, columns = (
        torch.arange(n) // step for n, step in zip(matrix.shape, BLOCKS[recipe], strict=True)
    )
    shape = rows[-1] + 1, columns[-1] + 1
    assert scale.shape == (() if recipe == "tensor" else shape)
    assert data.is_contiguous() and (scale > 0).all()
    factors, info = (
        scale.view(shape)[rows][:, columns],
        (torch.finfo if data.is_floating_point() else torch.iinfo)(data.dtype),
    )
    limit = (
        matrix.abs() * info.eps / 2 + factors * info.tiny * info.eps
        if data.is_floating_point()
        else factors / 2
    )
    assert ((data.float() * factors - matrix).abs() <= 1.01 * limit).all()
    block = (rows[:, None] * shape[1] + columns).to(data.device).flatten()
    peaks = (
        torch.zeros_like(scale)
        .flatten()
        .scatter_reduce(0, block, data.float().abs().flatten(), "amax")
    )
    assert ((peaks == info.max) | (peaks == 0)).all()


@pytest.mark.parametrize("recipe", BLOCKS)
@pytest.mark.parametrize("shape", [(1, 1), (197, 301), (640, 1024)], ids=str)
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, E4M3), (torch.float16, E5M2), (torch.float32, torch.int8)], ids=str
)
def test_both_sides_use_their_whole_range(device, dtypes, shape, recipe):
    matrix = (torch.randn(shape) * torch.rand(shape[0], 1) * 9).to(device, dtypes[0])
    matrix[128:256, :128] = 0
    data, scale, *transposed = torch.ops.hopper._quantize_both(matrix, dtypes[1], recipe, True)
    check(data, scale, matrix.float(), recipe)
    check(*transposed, matrix.T.float(), recipe)
    alone = torch_hopper.quantize(matrix, dtype=dtypes[1], recipe=recipe)
    assert torch.equal(alone[0].float(), data.float()) and torch.equal(alone[1], scale)


def test_a_nan_is_not_hidden(device):
    matrix = randn(3, 5, 200, device=device)
    matrix[1, 2, 150] = torch.nan
    _, scale = torch_hopper.quantize(matrix, dtype=E4M3, recipe="1x128")
    assert scale.isnan().nonzero().tolist() == [[1, 2, 1]]


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "tile"])
@pytest.mark.parametrize("sizes", [(2, 256, 512, 384), (1, 197, 133, 301)], ids=str)
def test_fp8_linear(device, recipe, sizes):
    batch, m, n, k = sizes
    args = [randn(*shape, device=device, grad=True) for shape in ((batch, m, k), (n, k), (n,))]
    outputs, gradients, grads = run_with_gradients(
        partial(torch_hopper.fp8_linear, recipe=recipe), args
    )
    exact, exact_gradients, _ = run_with_gradients(F.linear, widened(args), grads)
    for actual, expected in zip((*outputs, *gradients), (*exact, *exact_gradients), strict=True):
        assert (actual - expected).norm() < 0.07 * expected.norm()


def test_fp8_linear_under_autocast_with_a_frozen_weight(device):
    x, weight = (
        randn(64, 32, device=device, dtype=torch.float32, grad=True),
        torch.eye(32, device=device),
    )
    with torch.autocast(device, torch.bfloat16):
        out = torch_hopper.fp8_linear(x, weight)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "tile"])
def test_fp8_linear_keeps_an_fp32_weight_in_fp32(device, recipe):
    x, grad = (randn(200, n, device=device) for n in (264, 136))
    weight = randn(136, 264, device=device, dtype=torch.float32, grad=True)
    with torch.autocast(device, torch.bfloat16):
        out = torch_hopper.fp8_linear(x, weight, recipe=recipe)
    out.backward(grad)
    for actual, exact in ((out, x.float() @ weight.T), (weight.grad, grad.T.float() @ x.float())):
        assert (actual - exact).norm() < 0.07 * exact.norm()
    assert not torch.equal(weight.grad, weight.grad.bfloat16().float())


@pytest.mark.parametrize("recipe", ["row", "tile"])
@pytest.mark.parametrize("widths", [(160, 32, 96), (64, 64), (20, 8, 12)], ids=str)
def test_joined_weights_give_what_their_concatenation_gives(kernel_device, recipe, widths):
    shapes = (2, 35, 144), (sum(widths),), *((width, 144) for width in widths)
    args = [randn(*shape, device=kernel_device, grad=True) for shape in shapes]
    args[2].requires_grad_(False)
    *actual, grads = run_with_gradients(
        lambda x, bias, *weights: joined_fp8_linear(x, weights, bias, recipe, False), args
    )
    expected = run_with_gradients(
        lambda x, bias, *weights: torch_hopper.fp8_linear(
            x, torch.cat(weights), bias, recipe=recipe
        ),
        args,
        grads,
    )
    torch.testing.assert_close(actual, expected[:2], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_fp8_plan_adds_a_residual(kernel_device, monkeypatch, dtype):
    rows, width, depth = (2100, 4104, 1280) if kernel_device == "cuda" else (20, 24, 32)
    x, weight = (randn(size, depth, device=kernel_device) for size in (rows, width))
    residual = 10 * randn(rows, width, device=kernel_device, dtype=dtype)
    expected = joined_fp8_linear(x, [weight], None, "tile", False).float() + residual
    run = partial(joined_fp8_linear, x, [weight], None, "tile", False, residual)
    for out in every_plan(monkeypatch, run):
        assert out.dtype == dtype
        torch.testing.assert_close(out.float(), expected, atol=depth**0.5 / 32, rtol=1e-2)


@pytest.mark.parametrize("recipe", ["tile", "row"])
def test_an_fp8_mlp_passes_the_gradient_to_its_residual(device, recipe):
    shapes = (2, 9, 32), (48, 32), (32, 24)
    x, *weights = (randn(*shape, device=device, grad=True) for shape in shapes)
    residual = randn(2, 9, 32, device=device, dtype=torch.float32, grad=True)

    def fused(x, residual, *weights):
        return fp8_mlp(x, *weights, None, None, "swiglu", recipe, None, residual)

    def apart(x, residual, *weights):
        return residual + fp8_mlp(x, *weights, None, None, "swiglu", recipe)

    args, grads = (x, residual, *weights), [randn(2, 9, 32, device=device)]
    ours, expected = (run_with_gradients(run, args, grads) for run in (fused, apart))
    torch.testing.assert_close(ours[0], expected[0], atol=0.5, rtol=1e-2)
    torch.testing.assert_close(ours[1], expected[1], atol=0, rtol=0)
