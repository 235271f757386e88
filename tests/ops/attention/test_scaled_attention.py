"""8-bit attention, element by element against fp64 on the dequantised values."""

import pytest
import torch

from tests.support.accuracy import assert_accurate, large
from tests.support.attention_cases import hopper, qkv
from tests.support.plain_attention import attention

E4M3 = torch.float8_e4m3fn


def check(device, sizes, dim, out_dtype=torch.bfloat16, **options):
    q, k, v = narrow = qkv(device, *sizes, (6, 2), (dim, dim), dtype=E4M3, grad=False)
    scales = [
        torch.rand(2, 2, device=device) + 0.5,
        torch.tensor(0.7, device=device),
        torch.rand(2, 2, device=device).T + 1,
    ]
    scale_out = torch.tensor([0.05], device=device) if out_dtype == E4M3 else None
    out, lse = hopper.scaled_fmha(*narrow, *scales, scale_out, out_dtype=out_dtype, **options)
    q = q.double() * scales[0].repeat_interleave(3, 1)[:, None, :, None]
    k, v = k.double() * scales[1], v.double() * scales[2][:, None, :, None]
    exact, exact_lse = attention(q, k, v, **options)
    # Each weight is rounded to e4m3, which moves it by up to a sixteenth.
    limit = (
        attention(q, k, v.abs(), **options)[0] / 16
        + torch.finfo(out_dtype).eps * exact.abs()
        + 2e-4
    )
    error = out.double() * (1 if scale_out is None else scale_out) - exact
    assert (error.abs() <= limit).all()
    assert error.norm() < (0.03 + torch.finfo(out_dtype).eps / 4) * exact.norm()
    torch.testing.assert_close(lse, exact_lse.float(), atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (100, 30)}], ids=str)
@pytest.mark.parametrize("sizes", [(197, 333), large((1500, 1300))], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_masks(device, dim, sizes, mask):
    check(device, sizes, dim, **mask)


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.25])
@pytest.mark.parametrize("dim", [64, 128])
def test_flat_negative_and_sharp_scores(device, dim, scale):
    check(device, (197, 900), dim, softmax_scale=scale)


@pytest.mark.parametrize("out_dtype", [torch.float16, E4M3], ids=str)
def test_options_on_an_odd_width(device, out_dtype):
    check(device, (150, 300), 72, out_dtype, softcap=6.0, softmax_scale=-0.15)


@pytest.mark.parametrize(
    ("dim", "options"), [(40, {"softcap": 5.0}), (128, {"causal": True}), (256, {})]
)
def test_int8_is_as_exact_as_16_bits(kernel_device, dim, options):
    wide = qkv(kernel_device, 40, 150, (2, 2), (dim, dim), (1,), grad=False)
    narrow = [(rows * 40).clamp(-128, 127).to(torch.int8) for rows in wide]
    scales = torch.tensor([[[1.0, -2]], [[1, 0.5]], [[3, 1]]], device=kernel_device) / 40
    outputs = hopper.scaled_fmha(*narrow, *scales, **options)
    exact = [rows.double() * s[:, None, :, None] for rows, s in zip(narrow, scales, strict=True)]
    plain = attention(*(rows.bfloat16() for rows in exact), **options)
    for triple in zip(outputs, attention(*exact, **options), plain, strict=True):
        assert_accurate(*triple)


def test_int8_keeps_the_range_of_bf16_behind_a_sink(kernel_device):
    """The first key is 24 above the others, and its value is 0."""
    q, k, v = torch.randint(-40, 41, (3, 1, 100, 1, 64), dtype=torch.int8, device=kernel_device)
    q[..., 0], k[..., 0], k[:, 0], v[:, 0] = 120, 0, 0, 0
    k[:, 0, :, 0] = 127
    scale = torch.tensor(1 / 9, device=kernel_device)
    out, _ = hopper.scaled_fmha(q, k, v, scale, scale, scale)
    expected, _ = attention(*(rows.double() * scale for rows in (q, k, v)))
    assert (out - expected).norm() < 0.01 * expected.norm()
