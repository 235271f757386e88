"""GEMMs of few or of short rows, and outputs that are not aligned. Integers keep sums exact."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.ops.gemm.test_gemm import ACTIVATIONS
from tests.support.accuracy import assert_follows, randn
from torch_hopper.specs.gemm import rules

hopper = torch.ops.hopper
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def integers(*shape, device, dtype=torch.bfloat16):
    return randn(*shape, device=device).round().to(dtype)


def width_for(device):
    """Wide enough for the rule, and no multiple of the CTA's columns."""
    width = 1003 if device == "cuda" else 27
    assert rules.prefers_few_rows(rules.Problem(16, width), 132 if device == "cuda" else 4)
    return width


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("m", "k"), [(1, 8), (5, 2120), (16, 2052), (9, 70), (16, 2111)])
def test_every_alignment_with_every_addend(kernel_device, m, k, dtype):
    n = width_for(kernel_device)
    a, b, bias = (integers(*s, device=kernel_device, dtype=dtype) for s in ((m, k), (n, k), (n,)))
    c = integers(n, m, device=kernel_device, dtype=torch.float32).T
    out = hopper.gemm(a, b.T, bias, c, alpha=0.5, beta=2.0)
    assert torch.equal(out, (a.float() @ b.float().T / 2 + 2 * c + bias).to(dtype))


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_a_view_gives_the_same_bits(kernel_device, offset):
    x, weight = (randn(n, 536, device=kernel_device) for n in (7, width_for(kernel_device)))
    views = [tensor[:, offset : offset + 528] for tensor in (x, weight)]
    run = lambda *args: torch_hopper.linear(*args, out_dtype=torch.float32)  # noqa: E731
    assert torch.equal(run(*views), run(*(view.contiguous() for view in views)))


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3)], ids=str)
@pytest.mark.parametrize("k", [4112, 130, 77])
@pytest.mark.parametrize("recipe", ["tensor", "row"])
def test_fp8(kernel_device, dtypes, k, recipe):
    sizes = 11, width_for(kernel_device)
    a, b = (
        integers(n, k, device=kernel_device, dtype=t) for n, t in zip(sizes, dtypes, strict=True)
    )
    shapes = [(sizes[0], 1), (1, sizes[1])] if recipe == "row" else [(), ()]
    scales = [2.0 ** torch.randint(-2, 3, shape, device=kernel_device) for shape in shapes]
    options = {"recipe_a": recipe, "recipe_b": recipe, "out_dtype": torch.float32}
    out = hopper.scaled_gemm(a, b.T, *scales, **options)
    assert torch.equal(out, a.float() @ b.float().T * scales[0] * scales[1])


@pytest.mark.parametrize("shape", [(2, 70, 197), (1, 150, 66), (3, 17, 1), (1, 40, 420)], ids=str)
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_an_output_whose_rows_start_anywhere(kernel_device, shape, layout):
    batches, m, n = shape
    a, b, bias = (
        integers(*s, device=kernel_device) for s in ((batches, m, 40), (batches, n, 40), (n,))
    )
    if layout == "tn":
        a, b = (x.mT.contiguous().mT for x in (a, b))
    assert torch.equal(hopper.gemm(a, b.mT, bias), (a.float() @ b.float().mT + bias).bfloat16())


@pytest.mark.parametrize("width", [1, 21])
def test_copies_pad_and_trim_rows_that_start_anywhere(kernel_device, width):
    a, b, c = (
        integers(2, rows, columns + 3, device=kernel_device)[..., 1:-2]
        for rows, columns in ((19, width), (width, 5), (19, 5))
    )
    out = hopper.gemm(a, b, c[0, 0], c, out_dtype=torch.float32)
    assert torch.equal(out, a.float() @ b.float() + c[0, 0] + c)


@pytest.mark.parametrize(("n", "k", "flips"), [(32, 32, False), (8, 24, True), (24, 8, False)])
def test_many_short_rows(kernel_device, n, k, flips):
    sms = 132 if kernel_device == "cuda" else 4
    m = 1024 * sms + 77
    assert rules.prefers_thin(rules.Problem(m, n, k), sms)
    a, b, bias = (integers(*s, device=kernel_device) for s in ((m, 40), (n, k), (n,)))
    a[:, k:] = torch.nan
    a, b = a[:, :k], b.T.contiguous().T if flips else b
    expected = a.float() @ b.float().T
    assert torch.equal(
        hopper.gemm(a, b.T, bias.float(), alpha=0.5), (expected / 2 + bias).bfloat16()
    )
    assert torch.equal(hopper.linear(a.half(), b.half()), expected.half())


@pytest.mark.parametrize(("activation", "n"), [("gelu", 27), ("swiglu", 54), ("geglu", 128)])
def test_an_activation_after_few_long_tiles(kernel_device, activation, n):
    assert rules.prefers_unfused(
        rules.Problem(40, n, 2600), activation, 132 if kernel_device == "cuda" else 4
    )
    shapes = (2, 20, 2600), (n, 2600), (n,)
    args = [(randn(*shape, device=kernel_device) / 7).requires_grad_() for shape in shapes]
    ours = partial(torch_hopper.linear_act, activation=activation)
    assert_follows(ours, lambda *args: ACTIVATIONS[activation](F.linear(*args)), *args)
