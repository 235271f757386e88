"""fp32 products are as accurate as PyTorch's own, over the whole range of fp32."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.ops.gemm.test_gemm import LAYOUTS, every_plan, operands, plain_gemm
from tests.support.accuracy import assert_accurate, assert_follows, randn
from torch_hopper.blocks.float32_rule import gains_in_float32

FLOAT = torch.float32


def check(a, b):
    assert_accurate(torch_hopper.gemm(a, b), a.double() @ b.double(), a @ b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kernel_device, layout):
    m, n, k = (1000, 777, 3001) if kernel_device == "cuda" else (20, 27, 70)
    check(*operands(m, n, k, layout, device=kernel_device, dtype=FLOAT))


def test_a_layer_and_its_gradients(kernel_device):
    shapes = (2, 9, 33), (12, 33), (12,), (2, 9, 12)
    args = [randn(*shape, device=kernel_device, dtype=FLOAT, grad=True) for shape in shapes]
    assert_follows(torch_hopper.linear, lambda x, w, bias, rest: F.linear(x, w, bias) + rest, *args)


def test_every_plan(kernel_device, monkeypatch):
    """One row is too large for the tensor cores, and so is summed again in each part of K."""
    m, n, k = (300, 260, 2200) if kernel_device == "cuda" else (3, 8, 200)
    a, b = operands(m, n, k, "nn", device=kernel_device, dtype=FLOAT)
    bias, c = (randn(*shape, device=kernel_device, dtype=FLOAT) for shape in ((n,), (m, n)))
    a[1, -1] = 1e33
    scales = a.abs().amax(1, keepdim=True)
    exact = plain_gemm(a.double(), b.double(), bias, c, alpha=0.5) / scales
    plain = plain_gemm(a, b, bias, c, alpha=0.5) / scales
    for out in every_plan(monkeypatch, lambda: torch_hopper.gemm(a, b, bias, c, alpha=0.5)):
        assert_accurate(out / scales, exact, plain)


@pytest.mark.parametrize(
    "exponents", [(-145, 120), (-126, 100), (-70, -70), (125, -20), (60, 60)], ids=str
)
def test_the_smallest_and_largest_numbers(kernel_device, exponents):
    a, b = (
        (torch.rand(shape, dtype=torch.double) * 2.0**exponent).to(kernel_device, FLOAT)
        for shape, exponent in zip([(8, 40), (40, 8)], exponents, strict=True)
    )
    out, exact = torch_hopper.gemm(a, b), a.double() @ b.double()
    assert_accurate(out, exact, a @ b, floor=2.0**-149)


def test_the_identity_changes_no_number(kernel_device):
    bits = torch.randint(-(2**31), 2**31, (16, 24), dtype=torch.int32)
    a = bits.view(FLOAT).nan_to_num(0, 0, 0).to(kernel_device)
    a[0, :3] = a.new_tensor([torch.finfo(FLOAT).max, 2.0**-149, -(2.0**-127)])
    assert torch.equal(torch_hopper.gemm(a, torch.eye(24, device=kernel_device)), a)


def test_infinities_and_nan(kernel_device):
    a, b = operands(9, 10, 12, "nt", device=kernel_device, dtype=FLOAT)
    a[0, 0], a[1, 1], a[2, 2], a[3, :2], a[4] = math.inf, -math.inf, math.nan, math.inf, 3e38
    b[0, 0], b[0, 1], b[0, 2], b[:, 3] = 0, math.inf, 2.0**-149, 1
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(torch_hopper.gemm(a, b), expected, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2048, 2048, 16), (2048, 2048, 65536), (8, 8, 2**22)], ids=str)
@pytest.mark.parametrize("spread", [1, 2**-9])
def test_long_sums_of_one_sign_do_not_drift(sizes, spread):
    m, n, k = sizes
    check(*(1 + spread * torch.rand(shape, device="cuda") for shape in ((m, k), (k, n))))


@pytest.mark.parametrize(
    ("rows", "precision", "gains"),
    [(2048, "ieee", True), (2048, "tf32", False), (100, "ieee", False)],
)
def test_optimize_takes_large_layers_unless_tf32_is_allowed(rows, precision, gains):
    x, weight = (torch.empty(size, 4096, device="meta") for size in (rows, 4096))
    matmul = torch.backends.cuda.matmul
    earlier, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        assert gains_in_float32(x, weight) == gains
    finally:
        matmul.fp32_precision = earlier


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_optimised_layer_needs_no_autocast(is_compiled):
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024, device="cuda"))
    x = torch.randn(2, 1024, 1024, device="cuda")
    torch_hopper.optimize(model)
    out = (torch.compile(model, fullgraph=True) if is_compiled else model)(x)
    assert torch.equal(out, torch_hopper.linear(x, *model.parameters()))
    out.sum().backward()
    torch.testing.assert_close(model[0].weight.grad[0], x.sum((0, 1)), atol=1e-3, rtol=1e-5)
