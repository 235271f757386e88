"""fp8 sums whose terms share a sign do not drift."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import torch_hopper
from tests.emulator import emulating
from tests.support.accuracy import run_with_gradients

E4M3 = torch.float8_e4m3fn


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    with emulating(sms=2, cuts_float8_sums=True) if request.param == "cpu" else nullcontext():
        yield request.param


def shortfall(actual, exact):
    return 1 - (actual.double() / exact).mean().item()


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "tile"])
@pytest.mark.parametrize("fill", [torch.ones, torch.rand], ids=["ones", "rand"])
@pytest.mark.gpu
def test_each_gemm_of_fp8_linear(recipe, fill):
    x, weight, grad = (fill(14336, 14336, device="cuda").bfloat16() for _ in range(3))
    args = [x.requires_grad_(), weight.requires_grad_()]
    (out,), gradients, _ = run_with_gradients(
        partial(torch_hopper.fp8_linear, recipe=recipe), args, [grad]
    )
    with torch.no_grad():
        for actual, exact in zip(
            (out, *gradients), (x @ weight.T, grad @ weight, grad.T @ x), strict=True
        ):
            assert ((actual - exact).abs() < 0.02 * exact).all()


@pytest.mark.parametrize(
    ("fast", "least", "most"), [(None, -0.01, 0.01), (False, -0.01, 0.01), (True, 0.03, 1)]
)
def test_fast_sums_are_the_users_choice(device, monkeypatch, fast, least, most):
    monkeypatch.setattr("torch_hopper.specs.gemm.rules._FILLS", ())
    torch_hopper.specs.gemm.rules.choose.cache_clear()
    x = torch.rand(8, 4096, device=device).bfloat16()
    out = torch_hopper.fp8_linear(x, x, use_fast_accum=fast)
    torch_hopper.specs.gemm.rules.choose.cache_clear()
    assert least < shortfall(out, x.double() @ x.double().T) < most


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_values_of_scaled_fmha(device, dim):
    """Some queries meet much larger logits on the way, which rescale what has been summed."""
    keys = 131_072 if device == "cuda" else 1700
    q, k = (torch.randn(1, n, 1, dim, device=device) / 2 for n in (8, keys))
    q[..., 0], k[..., 0] = 0, 0
    q[:, ::2, :, 0], k[:, keys * 2 // 3 :, :, 0] = dim**0.5 / 2, 6
    q, k, v = (
        t.to(E4M3)
        for t in (
            q,
            k,
            torch.rand_like(k) + torch.linspace(0, 2, keys, device=device)[:, None, None],
        )
    )
    one = torch.ones((), device=device)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(t.double().transpose(1, 2) for t in (q, k, v))
    )
    out = torch_hopper.scaled_fmha(q, k, v, one, one, one).transpose(1, 2)
    assert ((out - exact).abs() < 0.02 * exact).all()
