"""8-bit products, element by element against fp64 on the dequantised values."""

from functools import partial

import pytest
import torch

import torch_hopper
from tests.ops.gemm.test_gemm import ACTIVATIONS, every_plan
from tests.support.accuracy import randn
from torch_hopper.ops.quantize.recipes import RECIPES
from torch_hopper.reference.gemm import dequantised

hopper = torch.ops.hopper
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PLANNED_SIZES = {
    "cuda": [(520, 392, 1200), (2600, 2100, 272)],
    "cpu": [(20, 72, 1040), (264, 136, 144)],
}
BLOCKS = {"tensor": (2**20, 2**20), "row": (1, 2**20), "1x128": (1, 128), "128x128": (128, 128)}


def operand(size, depth, dtype, recipe, device):
    """The data and scales of a [size, depth] matrix, and its values."""
    data = (torch.randn(size, depth) * 20).clamp(-127, 127).to(device, dtype)
    rows, columns = (
        torch.arange(n) // step for n, step in zip((size, depth), BLOCKS[recipe], strict=True)
    )
    scale = (torch.rand(rows[-1] + 1, columns[-1] + 1, device=device) + 0.25) / 50
    return data, scale, data.double() * scale[rows][:, columns]


def assert_close(out, a, b, bias=0.0, activation=lambda x: x, fast=False):
    """Tensor cores keep about 14 bits while they sum 8-bit floats."""
    exact, spread = activation(a @ b.T + bias), (a.square() @ b.T.square()).sqrt()
    limit = torch.finfo(out.dtype).eps * exact.abs() + spread * (2e-2 if fast else 2e-3)
    assert ((out - exact).abs() <= limit).all()


@pytest.mark.parametrize("form", [0, 1], ids=["long", "wide"])
@pytest.mark.parametrize(
    ("recipe_a", "recipe_b", "fast"),
    [
        ("tensor", "tensor", True),
        ("row", "row", False),
        ("1x128", "128x128", False),
        ("1x128", "1x128", False),
    ],
)
def test_every_plan(kernel_device, monkeypatch, recipe_a, recipe_b, fast, form):
    device, sizes = kernel_device, PLANNED_SIZES[kernel_device][form]
    a, scale_a, exact_a = operand(sizes[0], sizes[2], E4M3, recipe_a, device)
    b, scale_b, exact_b = operand(sizes[1], sizes[2], E4M3, recipe_b, device)
    bias = randn(sizes[1], device=device)
    options = {"recipe_a": recipe_a, "recipe_b": recipe_b, "use_fast_accum": fast}
    for out in every_plan(
        monkeypatch, partial(hopper.scaled_gemm, a, b.T, scale_a, scale_b.T, bias, **options)
    ):
        assert_close(out, exact_a, exact_b, bias, fast=fast)


@pytest.mark.parametrize("recipe_a", ["tensor", "row", "1x128"])
@pytest.mark.parametrize("recipe_b", BLOCKS)
def test_recipes_on_odd_sizes(device, recipe_a, recipe_b):
    a, scale_a, exact_a = operand(197, 301, E4M3, recipe_a, device)
    b, scale_b, exact_b = operand(133, 301, E4M3, recipe_b, device)
    scales = scale_a.T.contiguous().T, scale_b.T.contiguous()
    out = hopper.scaled_gemm(a, b.T.contiguous(), *scales, recipe_a=recipe_a, recipe_b=recipe_b)
    assert_close(out, exact_a, exact_b)


@pytest.mark.parametrize(
    ("dtypes", "recipe"),
    [
        ((E4M3, E5M2), "row"),
        ((E5M2, E4M3), "row"),
        ((E5M2, E5M2), "row"),
        *(((torch.int8,) * 2, r) for r in ("row", "1x128")),
    ],
    ids=str,
)
def test_dtypes(device, dtypes, recipe):
    (a, scale_a, exact_a), (b, scale_b, exact_b) = (
        operand(200, 400, dtype, recipe, device) for dtype in dtypes
    )
    out = hopper.scaled_gemm(
        a, b.T, scale_a, scale_b.T, recipe_a=recipe, recipe_b=recipe, out_dtype=torch.float32
    )
    assert_close(out, exact_a, exact_b)


@pytest.mark.parametrize("recipe_b", ["1x128", "128x128"])
def test_scales_are_not_read_past_their_rows(device, recipe_b):
    """Column-major scales take no copy, and NaN lies behind each of their columns."""

    def framed(scale):
        frame = scale.new_full((scale.shape[1], len(scale) + 4), torch.nan)
        return frame[:, :-4].T.copy_(scale)

    a, scale_a, exact_a = operand(300, 400, E4M3, "1x128", device)
    b, scale_b, exact_b = operand(132, 400, E4M3, recipe_b, device)
    scales = framed(scale_a), framed(scale_b).T
    out = hopper.scaled_gemm(a, b.T, *scales, recipe_a="1x128", recipe_b=recipe_b)
    assert_close(out, exact_a, exact_b)


def test_activation(device):
    (a, scale_a, exact_a), (b, scale_b, exact_b) = (
        operand(200, 64, E4M3, "tensor", device) for _ in "ab"
    )
    bias = randn(200, device=device)
    out = hopper.scaled_gemm(
        a, b.T, scale_a, scale_b, bias, activation="gelu", out_dtype=torch.float16
    )
    assert_close(out, exact_a, exact_b, bias, ACTIVATIONS["gelu"])


def test_a_scale_of_the_wrong_shape_is_refused(device):
    a, scale, _ = operand(200, 400, E4M3, "row", device)
    with pytest.raises(ValueError, match=r"shape of scale_a is \[200, 1\], but must be \[200, 4\]"):
        hopper.scaled_gemm(a, a.T, scale, scale[:1], recipe_a="1x128")
    with pytest.raises(ValueError, match="scale_b"):
        hopper.scaled_gemm(a, a.T, scale[:1], scale)


@pytest.mark.parametrize(
    ("recipes", "is_fast"),
    [
        (("tensor", "tensor"), True),
        (("row", "row"), False),
        (("1x128", "128x128"), False),
        (("1x128", "1x128"), False),
        (("1x128", "tensor"), False),
    ],
    ids=str,
)
def test_groups_of_rows_equal_separate_gemms(kernel_device, recipes, is_fast):
    """Groups start anywhere, and what belongs to the rows past the last is never used."""
    dtype, ends = torch.float8_e4m3fn, [37, 37, 170, 175]
    x = torch.randn(190, 272) * torch.rand(190, 1)
    x[175:] = torch.nan if recipes[0] != "tensor" else 1
    a, scale_a = torch_hopper.quantize(x, dtype=dtype, recipe=recipes[0])
    weights = [
        torch_hopper.quantize(torch.randn(139, 272) * (1 + i), dtype=dtype, recipe=recipes[1])
        for i in range(4)
    ]
    b, scale_b = (torch.stack([t.t() for t in own]) for own in zip(*weights, strict=True))
    args = a, b, scale_a, scale_b, torch.tensor(ends, dtype=torch.int32), torch.randn(4, 139)
    options = {"recipe_a": recipes[0], "recipe_b": recipes[1], "use_fast_accum": is_fast}
    out = torch_hopper.scaled_grouped_gemm(*(t.to(kernel_device) for t in args), **options).cpu()
    blocks = RECIPES[recipes[0]], RECIPES[recipes[1]][::-1]
    left, expected = dequantised(a, scale_a, blocks[0]), torch.zeros(190, 139)
    for i, rows in enumerate(map(slice, [0, *ends], ends)):
        expected[rows] = left[rows] @ dequantised(b[i], scale_b[i], blocks[1]) + args[-1][i]
    assert not out[175:].any()
    assert ((out - expected).norm(dim=1) <= 0.005 * expected.norm(dim=1)).all()
