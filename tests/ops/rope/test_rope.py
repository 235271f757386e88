"""`rope`, and its form for a fused projection."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import rms_norm

from tests.support.accuracy import assert_follows, randn, run_with_gradients
from torch_hopper import rope
from torch_hopper.ops.rope import launch as rope_launch


def plain(x, cos, sin, weight=None, interleaved=False, eps=1e-3, weight_offset=0.0):
    """As models write it."""
    if weight is not None:
        x = rms_norm(x, x.shape[-1:], (weight + weight_offset).to(x.dtype), eps)
    rotary, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    a, b = (rotary[..., ::2], rotary[..., 1::2]) if interleaved else rotary.tensor_split(2, -1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    halves = a * cos - b * sin, b * cos + a * sin
    turned = torch.stack(halves, -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned.to(x.dtype), rest], -1)


def angles(*shape, device, dtype=torch.bfloat16):
    values = 10 * torch.rand(shape)
    return values.cos().to(device, dtype), values.sin().to(device, dtype)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize(
    ("shape", "table", "interleaved"),
    [
        ((2, 37, 3, 64), (37, 32), False),
        ((2, 9, 2, 128), (2, 9, 32), True),
        ((2, 1, 5, 2, 96), (2, 1, 1, 24), False),
        ((3, 2, 512), (256,), False),
        ((5, 3, 72), (5, 36), False),
        ((5, 3, 21), (5, 5), True),
        ((3, 8), (0,), False),
    ],
)
def test_values_and_gradients(kernel_device, shape, table, interleaved, has_norm):
    x, weight = (randn(*size, device=kernel_device, grad=True) for size in (shape, shape[-1:]))
    options = {"interleaved": interleaved, "eps": 1e-3, "weight_offset": 1.0}
    args = x, *angles(*table, device=kernel_device), weight if has_norm else None
    assert_follows(partial(rope, **options), partial(plain, **options), *args)


@pytest.mark.parametrize(
    ("dtype", "others"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float32),
    ],
)
def test_dtypes(kernel_device, dtype, others):
    x = randn(7, 3, 32, device=kernel_device, dtype=dtype, grad=True)
    weight = randn(32, device=kernel_device, dtype=others, grad=True)
    tables = angles(7, 16, device=kernel_device, dtype=others)
    assert_follows(partial(rope, eps=1e-3), plain, x, *tables, weight)


def test_a_cta_takes_many_steps_and_repeats_its_sums(kernel_device):
    tokens = 150 if kernel_device == "cpu" else 30_001
    x, weight = (
        randn(*size, device=kernel_device, grad=True) for size in ((tokens, 5, 256), (256,))
    )
    args = x, *angles(tokens, 128, device=kernel_device), weight
    assert_follows(partial(rope, eps=0.0), partial(plain, eps=0.0), *args)
    _, first, grads = run_with_gradients(rope, args)
    torch.testing.assert_close(run_with_gradients(rope, args, grads)[1], first, rtol=0, atol=0)


def test_what_does_not_turn_is_kept_exactly(kernel_device):
    x = randn(4, 2, 64, device=kernel_device)
    x[..., 40] = torch.inf
    assert torch.equal(rope(x, *angles(4, 16, device=kernel_device))[..., 32:], x[..., 32:])


@pytest.mark.parametrize("layout", ["slice", "transposed"])
def test_views_are_not_copied(kernel_device, layout):
    fused = randn(2, 6, 6, 32, device=kernel_device)
    x = fused[:, :, 2:4] if layout == "slice" else fused.transpose(1, 2)
    cos, sin = (table[..., :16] for table in angles(1, 6, 32, device=kernel_device))
    with patch.object(rope_launch, "launch", wraps=rope_launch.launch) as launch:
        out = rope(x, cos, sin)
    spec = launch.call_args.args[0]
    assert spec.first.source.address - x.data_ptr() == spec.sin.address - sin.data_ptr() == 0
    assert torch.equal(out, rope(x.contiguous(), cos.contiguous(), sin.contiguous()))


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("width", [32, 20])
def test_a_fused_projection_is_split_and_turned(kernel_device, width, has_norm):
    def separately(qkv, cos, sin, *weights):
        q, k, v = qkv.unflatten(-1, (8, width)).split([4, 2, 2], -2)
        return plain(q, cos, sin, weights[0]), plain(k, cos, sin, weights[1]), v

    qkv = randn(2, 45, 8 * width, device=kernel_device, grad=True)
    weights = [randn(width, device=kernel_device, grad=True) if has_norm else None for _ in "qk"]
    args = qkv, *angles(45, width // 2, device=kernel_device), *weights
    assert_follows(
        lambda *x: torch.ops.hopper._split_heads(*x, [4, 2, 2], eps=1e-3), separately, *args
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(16)}, "shape of x"),
        ({"x": torch.zeros(3, 2, 520)}, "D of 1 to 512"),
        ({"x": torch.zeros(3, 2, 16, dtype=torch.int32)}, "dtype of x"),
        ({"cos": torch.zeros(3, 16)}, "at most 8"),
        ({"cos": torch.zeros(2, 8)}, "broadcast to"),
        ({"sin": torch.zeros(3, 4)}, "shape of sin"),
        ({"sin": torch.zeros(3, 8, requires_grad=True)}, "sin.requires_grad"),
        ({"norm_weight": torch.zeros(8)}, "shape of norm_weight"),
        ({"norm_weight": torch.zeros(16), "eps": -1.0}, "eps"),
    ],
)
def test_refusals(change, message):
    good = {"x": torch.zeros(3, 2, 16), "cos": torch.zeros(3, 8), "sin": torch.zeros(3, 8)}
    with pytest.raises(ValueError, match=message):
        rope(**good | change)


@pytest.mark.gpu
@pytest.mark.huge
def test_over_two_billion_elements():
    x = torch.empty(2**19 + 3, 32, 128, device="cuda", dtype=torch.bfloat16).normal_()
    cos, sin = angles(len(x), 64, device="cuda")
    assert torch.equal(rope(x, cos, sin)[-3:], rope(x[-3:], cos[-3:], sin[-3:]))
