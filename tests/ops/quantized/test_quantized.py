"""`dequantize` and `quantized_linear`."""

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.emulator import emulating
from tests.support.accuracy import assert_follows, large, randn
from tests.support.quantized_weights import KINDS, forcing, random_weight
from torch_hopper.ops.quantized import launch

FORMATS = "nf4", "mxfp4", "e4m3"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def linear_of(weight):
    def function(x, bias=None, residual=None):
        return torch_hopper.quantized_linear(x, *weight[1:3], bias, residual, format=weight.format)

    return function


def assert_is_linear(weight, x, bias=None, residual=None):
    widened = weight.reference().to(x.dtype)

    def plain(x, bias, residual):
        out = F.linear(x, widened.to(x.dtype), None if bias is None else bias.to(x.dtype))
        return out if residual is None else (out + residual).to(x.dtype)

    assert_follows(linear_of(weight), plain, x, bias, residual)


@pytest.mark.parametrize(
    ("kind", "shape", "group", "dtype"),
    [
        ("nf4", (3, 1152), 64, BF16),
        ("nf4", (2, 3, 48), 24, FP32),
        ("nf4", (9, 6), 3, FP16),
        ("nf4", (3, 48), 16, FP32),
        ("mxfp4", (2, 5, 96), 32, BF16),
        ("mxfp4", (3, 44), 32, FP32),
        ("e4m3", (2, 130, 136), 128, FP16),
        ("e4m3", (3, 131), 128, BF16),
    ],
)
def test_the_kernel_gives_the_references_bits(kernel_device, kind, shape, group, dtype):
    weight = random_weight(kind, *shape, device=kernel_device, group=group)
    out = torch_hopper.dequantize(*weight[1:3], format=kind, out_dtype=dtype)
    assert torch.equal(out, weight.reference().to(dtype))


def test_the_extreme_exponents_and_what_is_not_finite(kernel_device):
    data = torch.full((4, 16), 0x72, dtype=torch.uint8, device=kernel_device)
    scale = torch.tensor([[0], [1], [252], [255]], dtype=torch.uint8, device=kernel_device)
    out = torch_hopper.dequantize(data, scale, format="mxfp4", out_dtype=FP32)
    expected = [[2.0**e, 6 * 2.0**e] for e in (-127, -126, 125)] + [[torch.inf] * 2]
    assert out[:, :2].tolist() == expected
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).to(kernel_device)[None]
    out = torch_hopper.dequantize(every, torch.ones(1, 2, device=kernel_device), format="e4m3")
    torch.testing.assert_close(out, every.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "tokens", "dtype"),
    [("nf4", 16, BF16), ("nf4", 64, FP16), ("mxfp4", 128, BF16), ("e4m3", 256, BF16)],
)
def test_registers_hold_the_weight_that_dequantize_gives(kernel_device, kind, tokens, dtype):
    weight = random_weight(kind, 24, 64, device=kernel_device)
    with forcing(tokens):
        out = linear_of(weight)(torch.eye(64, dtype=dtype, device=kernel_device))
    assert torch.equal(out.T, weight.reference().to(dtype))


@pytest.mark.parametrize(
    ("kind", "rows", "n", "k", "tokens", "splits"),
    [
        ("nf4", 3, 8, 1088, 16, 1),
        ("nf4", 9, 136, 192, 256, 2),
        ("mxfp4", 17, 8, 352, 16, 2),
        ("e4m3", 5, 136, 208, 16, 1),
        ("e4m3", 5, 7, 12, None, 1),
    ],
)
def test_tiles_runs_and_splits(kernel_device, kind, rows, n, k, tokens, splits):
    weight, options = random_weight(kind, n, k, device=kernel_device), {"device": kernel_device}
    x, bias = randn(rows, k, **options), randn(n, **options, dtype=FP32 if splits > 1 else BF16)
    with forcing(tokens, splits):
        assert_is_linear(weight, x, bias, randn(rows, n, **options, dtype=bias.dtype))


@pytest.mark.emulated
def test_an_idle_sm_takes_the_end_of_k():
    weight = random_weight("nf4", 264, 1024, device="cpu")
    with emulating(sms=3), forcing(16, 2, is_uneven=True):
        assert_is_linear(weight, randn(2, 1024, device="cpu"))


@pytest.mark.gpu
def test_idle_sms_take_the_end_of_k():
    weight = random_weight("nf4", 25000, 4096, device="cuda")
    with forcing(16, 2, is_uneven=True):
        assert_is_linear(weight, randn(13, 4096, device="cuda"), randn(25000, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [16, 64, 128, 256])
@pytest.mark.parametrize("splits", [1, 3])
def test_many_tiles_on_each_sm(kind, tokens, splits):
    weight, x = (
        random_weight(kind, 20008, 2880, device="cuda"),
        randn(tokens + 3, 2880, device="cuda"),
    )
    with forcing(tokens, splits):
        plan = launch.plan_for(len(x), BF16, weight)
    outs = x.new_empty(10, len(x), 20008, dtype=FP32)
    for out in outs:
        launch.multiply(plan, out, x, weight)
    exact = x.double() @ weight.reference().bfloat16().double().T
    assert (outs[0] - exact).abs().max() < 1e-4 * exact.abs().max()
    assert (outs == outs[0]).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 40, large(197), large(600), large(4100)])
def test_both_ways(device, format, rows):
    n, k = (1000, 1152) if device == "cuda" else (24, 128)
    shapes = (2, rows, k), (n,), (2, rows, n)
    tensors = [randn(*shape, device=device, grad=True) for shape in shapes]
    assert_is_linear(random_weight(format, n, k, device=device), *tensors)


def test_nothing_beyond_a_view_is_read(kernel_device):
    """Nor does a NaN in one row reach another."""
    weight = random_weight("e4m3", 16, 160, device=kernel_device)
    weight.data.view(torch.uint8)[:, 144:] = 0x7F
    weight = weight._replace(data=weight.data[:, :144])
    x = randn(3, 160, device=kernel_device)
    x[:, 144:] = x[1, 5] = torch.nan
    with forcing(16):
        assert linear_of(weight)(x[:, :144]).isnan().sum(1).tolist() == [0, 16, 0]


def test_the_backward_keeps_only_the_quantised_weight(device):
    weight, x = (
        random_weight("e4m3", 64, 128, device=device),
        randn(4, 128, device=device, grad=True),
    )
    weight.scale.requires_grad_()
    out = linear_of(weight)(x)
    assert [saved.dtype for saved in out.grad_fn.saved_tensors] == [weight.data.dtype, FP32]
    out.sum().backward()
    assert weight.scale.grad is None
    assert not torch_hopper.dequantize(*weight[1:3], format="e4m3").requires_grad


def test_autocast_leaves_the_scales(device):
    weight, x = random_weight("nf4", 16, 64, device=device), torch.randn(3, 64, device=device)
    with torch.autocast(device, BF16):
        assert torch.equal(linear_of(weight)(x), linear_of(weight)(x.bfloat16()))


@pytest.mark.gpu
@pytest.mark.huge
def test_over_two_billion_elements():
    part = random_weight("nf4", 1024, 8192, device="cuda")
    weight = part._replace(data=part.data.repeat(520, 1), scale=part.scale.repeat(520, 1))
    widened, x = torch_hopper.dequantize(*weight[1:3], format="nf4"), randn(2, 8192, device="cuda")
    assert torch.equal(widened[-1024:], part.reference().bfloat16())
    expected = F.linear(x, widened[-1024:])
    torch.testing.assert_close(linear_of(weight)(x)[:, -1024:], expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "fp4"}, "format is 'fp4', but must be 'nf4' or"),
        ({"format": "e4m3"}, "the dtype of data is torch.uint8"),
        ({"format": "mxfp4"}, "the dtype of scale is torch.float32"),
        ({"data": torch.zeros(512, dtype=torch.uint8)}, r"shape of data is \[512\].* \[N, K/2\]"),
        ({"scale": torch.ones(16, 3)}, r"shape of scale is \[16, 3\].* a divisor of K"),
        ({"scale": torch.ones(16)}, r"the shape of scale is \[16\]"),
        ({"input": torch.ones(2, 32, dtype=BF16)}, r"shape of input is \[2, 32\].* \[..., 64\]"),
        ({"bias": torch.ones(3)}, "the shape of bias"),
        ({"residual": torch.ones(16)}, "the shape of residual"),
    ],
)
def test_bad_arguments_are_named(change, message):
    format, data, scale, *_ = random_weight("nf4", 16, 64, device="cpu")
    arguments = {"input": randn(2, 64, device="cpu"), "data": data, "scale": scale}
    with pytest.raises(ValueError, match=message):
        torch_hopper.quantized_linear(**{**arguments, "format": format, **change})
