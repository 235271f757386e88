"""`symmetric_gemm`: every tile of a triangle is reached once, and mirrored exactly."""

from functools import partial

import pytest
import torch

import torch_hopper
from tests.ops.gemm.test_gemm import LAYOUTS, every_plan
from tests.support.accuracy import assert_follows, randn
from torch_hopper.specs.gemm import rules
from torch_hopper.specs.gemm.kernels import Problem
from torch_hopper.specs.muon.family import symmetric


def laid_out(x, layout):
    return x.contiguous() if layout == "n" else x.mT.contiguous().mT


def check_every_plan(device, monkeypatch, shape, layout, dtype):
    """Small integers make every sum exact."""
    x = randn(*shape, device=device).mul(2).round()
    c = randn(*shape[:-1], shape[-2], device=device, dtype=dtype).round()
    a, b, c = laid_out(x, layout[0]), laid_out(x.mT, layout[1]), c + c.mT
    expected = (0.5 * a.double() @ b.double() + 2 * c).to(dtype)
    run = partial(torch_hopper.symmetric_gemm, a, b, c, alpha=0.5, beta=2.0, out_dtype=dtype)
    assert all(torch.equal(out, expected) for out in every_plan(monkeypatch, run))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [((2, 299, 24), "nt", torch.bfloat16), ((70, 520), "tn", torch.float32)],
    ids=str,
)
def test_every_plan(kernel_device, monkeypatch, shape, layout, dtype):
    check_every_plan(kernel_device, monkeypatch, shape, layout, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(3, 1250, 200), (4500, 136), (390, 4000)], ids=str)
def test_every_plan_of_many_tiles(monkeypatch, shape, dtype):
    check_every_plan("cuda", monkeypatch, shape, "nt", dtype)


@pytest.mark.parametrize("tiles", [6, 9, 11])
def test_pairs_cover_the_triangle_across_bands(kernel_device, monkeypatch, tiles):
    def paired(*arguments):
        plans = rules.plans(*arguments)
        return next(p for p in plans if (p.spec.tile, p.raster.cluster_rows) == ("64x64p", 2))

    monkeypatch.setattr(rules, "choose", paired)
    x = randn(64 * tiles - 8, 8, device=kernel_device).mul(2).round()
    assert torch.equal(torch_hopper.symmetric_gemm(x, x.T), (x.float() @ x.float().T).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_product_that_is_not_symmetric_still_gives_a_symmetric_result(kernel_device, dtype):
    a, b = (randn(*shape, device=kernel_device).mul(2).round() for shape in ((150, 16), (16, 150)))
    out = torch_hopper.symmetric_gemm(a, b, out_dtype=dtype)
    product = (a.float() @ b.float()).to(dtype)
    assert torch.equal(out, out.T)
    assert ((out == product) | (out == product.T)).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (197, 12), (3, 72, 300)], ids=str)
def test_values_and_gradients(device, layout, shape):
    def of_one(product):
        return lambda x, c: product(laid_out(x, layout[0]), laid_out(x.mT, layout[1]), c + c.mT)

    x, c = (randn(*s, device=device, grad=True) for s in (shape, (shape[-2], shape[-2])))
    ours = partial(torch_hopper.symmetric_gemm, alpha=0.5, beta=2.0)
    assert_follows(of_one(ours), of_one(lambda a, b, c: 0.5 * (a @ b) + 2 * c), x, c)


def test_an_addend_is_not_read_at_a_beta_of_zero(kernel_device):
    x = randn(40, 16, device=kernel_device)
    out = torch_hopper.symmetric_gemm(x, x.T, x.new_full((40, 40), torch.nan), beta=0.0)
    assert torch.equal(out, torch_hopper.symmetric_gemm(x, x.T))


def test_an_empty_sum_gives_the_addend(kernel_device):
    x, c = randn(5, 0, device=kernel_device), torch.eye(5, device=kernel_device)
    assert torch.equal(torch_hopper.symmetric_gemm(x, x.T, c, beta=2.0), 2 * c.bfloat16())


def test_autocast(device):
    x = randn(24, 16, device=device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = torch_hopper.symmetric_gemm(x, x.T)
    assert torch.equal(out, torch_hopper.symmetric_gemm(x.bfloat16(), x.T.bfloat16()))


def test_bad_operands_are_refused(device):
    x = randn(24, 16, device=device)
    with pytest.raises(ValueError, match=r"shape of b is \[16, 8\], but must be of 24 columns"):
        torch_hopper.symmetric_gemm(x, x[:8].T)
    with pytest.raises(ValueError, match=r"dtype of a is torch\.int8"):
        torch_hopper.symmetric_gemm(x.to(torch.int8), x.T.to(torch.int8))


def test_pairs_of_ctas_waste_no_tile():
    spec, problem = symmetric("bfloat16", "bfloat16"), Problem(4096, 4096, 64)
    plans = rules.plans(spec, problem, sms=1000)
    plan = next(p for p in plans if (p.spec.tile, p.raster.cluster_rows) == ("128x128p", 2))
    assert 2 * plan.raster.clusters == 32 * 33 // 2
