"""`group_norm` against PyTorch's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.support.accuracy import assert_follows, randn, run_with_gradients
from torch_hopper.reference.gemm import activate


def plain(x, weight=None, bias=None, *, groups, activation="none"):
    weight, bias = (None if t is None else t.to(x.dtype) for t in (weight, bias))
    return activate(activation, F.group_norm(x.contiguous(), groups, weight, bias))


def channels_last(images):
    return images.movedim(1, -1).contiguous().movedim(-1, 1)


def check(shape, device, dtype=torch.bfloat16, parameters=2, **options):
    x = channels_last(2 * randn(*shape, device=device, dtype=dtype) + 1).requires_grad_()
    vectors = [randn(shape[1], device=device, dtype=dtype, grad=True) for _ in range(parameters)]
    functions = (partial(function, **options) for function in (torch_hopper.group_norm, plain))
    assert_follows(*functions, x, *vectors, floor=lambda result: 1e-6 * result.abs().max())


CASES = {
    "silu": ((2, 128, 13, 11), {"groups": 32, "activation": "silu"}),
    "two_slabs": ((1, 264, 70), {"groups": 3, "parameters": 1}),
    "no_whole_vectors": ((3, 6, 2, 3, 5), {"groups": 2, "dtype": torch.float16, "parameters": 0}),
    "one_pixel": ((5, 16), {"groups": 1, "dtype": torch.float32}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(kernel_device, name):
    check(CASES[name][0], kernel_device, **CASES[name][1])


@pytest.mark.parametrize("name", CASES)
def test_the_reference(name):
    check(CASES[name][0], "cpu", **CASES[name][1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((1, 128, 300, 301), 32),
        ((3, 320, 64, 64), 32),
        ((2, 2560, 8, 8), 32),
        ((2, 512, 4001), 512),
        ((1, 512, 4001), 1),
        ((70_000, 8, 9), 2),
    ],
)
def test_large_images_and_batches(shape, groups):
    check(shape, "cuda", groups=groups, activation="silu")


def test_a_large_mean_loses_nothing(kernel_device):
    x = (randn(2, 16, 600, device=kernel_device, dtype=torch.float32) + 1e4).requires_grad_()
    *ours, grads = run_with_gradients(partial(torch_hopper.group_norm, groups=2), [x])
    exact = run_with_gradients(partial(plain, groups=2), [x.double()], grads)[:2]
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("value", [1e4 + 0.3, -3e30])
def test_a_constant_group_gives_the_bias(kernel_device, value):
    x, bias = torch.full((1, 8, 77), value), randn(8, device=kernel_device, dtype=torch.float32)
    out = torch_hopper.group_norm(x.to(kernel_device), None, bias, groups=2)
    assert torch.equal(out, bias[:, None].expand_as(out))


def test_a_nan_stays_in_its_group(kernel_device):
    x = randn(2, 8, 9, device=kernel_device)
    x[1, 5, 3] = torch.nan
    assert torch.equal(torch_hopper.group_norm(x, groups=2).isnan(), plain(x, groups=2).isnan())


@pytest.mark.gpu
@pytest.mark.huge
def test_over_two_billion_elements():
    """Its frames are alike, so the whole has the moments of one."""
    frame = randn(1, 128, 1, 512, 512, device="cuda")
    function = partial(torch_hopper.group_norm, groups=32, activation="silu")
    *expected, grads = run_with_gradients(function, [frame.requires_grad_()])
    video, grad = (channels_last(t.expand(-1, -1, 65, -1, -1)) for t in (frame, *grads))
    for (whole,), (part,) in zip(
        run_with_gradients(function, [video], [grad]), expected, strict=False
    ):
        torch.testing.assert_close(whole[:, :, -1:], part, atol=1e-3, rtol=1.6e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 5}, "groups is 5, but must be a divisor of the 8 channels"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"activation": "swiglu"}, "activation is 'swiglu'"),
        ({"weight": torch.ones(7)}, r"the shape of weight is \[7\]"),
        ({"input": torch.ones(8)}, r"the shape of input is \[8\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        torch_hopper.group_norm(**{"input": torch.ones(2, 8, 3), "groups": 2} | changes)
