"""`conv` against PyTorch's convolutions."""

import random
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.integrations.test_pytorch_features import counted
from tests.support.accuracy import assert_follows, randn, run_with_gradients
from torch_hopper.reference.gemm import activate
from torch_hopper.specs.conv import family, rules
from torch_hopper.specs.conv.geometry import divisor
from torch_hopper.specs.sets import with_variants

CORE = with_variants(family.FAMILY.core())


class Case(NamedTuple):
    input: tuple
    weight: tuple
    options: dict = {}  # noqa: RUF012
    addends: int = 1
    """A bias, and then a residual."""


def plain(x, weight, bias=None, residual=None, *, activation="none", **options):
    function = F.conv1d, F.conv2d, F.conv3d
    out = activate(activation, function[weight.dim() - 3](x, weight, bias, **options))
    return out if residual is None else out + residual


def tensors_of(case, device, dtype=torch.bfloat16):
    x, weight = (randn(*shape, device=device, dtype=dtype) for shape in case[:2])
    weight /= weight[0].numel() ** 0.5
    out = plain(x.to("meta"), weight.to("meta"), **case.options)
    addends = [randn(*shape, device=device, dtype=dtype) for shape in (weight.shape[:1], out.shape)]
    return [tensor.requires_grad_() for tensor in (x, weight, *addends[: case.addends])]


def by_pixel(function, **options):
    """The accuracy rule's rows are then a pixel's channels."""
    return lambda *tensors: function(*tensors, **options).movedim(1, -1)


def check(case, device, dtype=torch.bfloat16):
    functions = (by_pixel(function, **case.options) for function in (torch_hopper.conv, plain))
    assert_follows(*functions, *tensors_of(case, device, dtype))


CASES = {
    "3x3": Case((2, 72, 5, 7), (40, 72, 3, 3), {"padding": 1}, 2),
    "strided": Case((3, 24, 7, 6), (16, 24, 3, 2), {"stride": (2, 3), "padding": (1, 2)}),
    "dilated": Case((1, 64, 40), (8, 64, 3), {"stride": 2, "dilation": 4, "padding": 3}, 0),
    "video": Case(
        (2, 20, 3, 4, 5), (5, 20, 2, 1, 2), {"padding": (1, 0, 1), "stride": (1, 2, 1)}, 2
    ),
    "stem": Case((2, 3, 9, 11), (16, 3, 3, 5), {"stride": 2, "padding": 2}),
    "long_stride": Case((2, 1, 30, 3), (8, 1, 2, 1), {"stride": (13, 1)}),
    "same": Case((1, 8, 6, 6), (8, 8, 2, 4), {"padding": "same"}),
    "activated": Case((2, 32, 19), (12, 32, 3), {"activation": "gelu"}, 2),
    "patches": Case((2, 3, 9, 15), (24, 3, 4, 7), {"stride": (4, 7)}, 2),
    "pointwise": Case((2, 16, 5, 3), (7, 16, 1, 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(kernel_device, name):
    check(CASES[name], kernel_device)


@pytest.mark.parametrize("name", CASES)
def test_the_reference(name):
    check(CASES[name], "cpu")


def upsampled(x, *parameters, scale, padding):
    x = F.interpolate(x, scale_factor=scale)
    rank = len(scale)
    sides = [padding[dim + after] for dim in reversed(range(rank)) for after in (0, rank)]
    return plain(F.pad(x, sides), *parameters)


UPSAMPLED = {
    "decoder": ((1, 72, 3, 5), (24, 72, 3, 3), [2, 2], [1, 1, 1, 1]),
    "video": ((2, 12, 2, 3, 1), (5, 12, 3, 1, 2), [1, 2, 4], [2, 0, 1, 0, 0, 0]),
}


@pytest.mark.parametrize("name", UPSAMPLED)
def test_an_image_that_is_scaled_up_first(kernel_device, name):
    shape, filters, scale, padding = UPSAMPLED[name]
    x, weight, bias = (randn(*s, device=kernel_device) for s in (shape, filters, filters[:1]))
    tensors = x + 1, weight / weight[0].numel() ** 0.5, bias
    functions = (
        by_pixel(function, scale=scale, padding=padding)
        for function in (torch.ops.hopper._upsampled_conv, upsampled)
    )
    assert_follows(*functions, *(tensor.requires_grad_() for tensor in tensors))


def random_case(draw):
    rank, pick = draw.randint(1, 3), draw.choice
    taps, stride, dilation, padding = (
        [pick(values) for _ in range(rank)]
        for values in (
            [1, 2, 3, 3, 5],
            [1, 1, 1, 2, 2, 3, 8, 9],
            [1, 1, 1, 2, 7],
            [0, 1, 1, 2, 20 // rank],
        )
    )
    room = (700, 40, 9)[rank - 1]
    windows = zip(taps, dilation, padding, strict=True)
    sizes = [max((n - 1) * d + 1 - 2 * p, 1) + draw.randrange(room) for n, d, p in windows]
    channels, filters = pick([1, 3, 8, 20, 64, 96, 136]), pick([1, 3, 16, 64, 100, 192, 264])
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    return Case(
        (pick([1, 2, 5]), channels, *sizes), (filters, channels, *taps), options, pick([0, 1, 2])
    )


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes(seed):
    check(random_case(random.Random(seed)), "cuda")


def forcing(tile, cluster):
    """Where a GEMM has no such tile, it takes its best."""

    def choose(*arguments):
        def rank(entry):
            cycles, (spec, raster, _) = entry
            return spec.tile != tile, raster[1:3] != cluster, raster.splits == 1, cycles

        return min(rules.plans(*arguments), key=rank)[1]

    return patch.object(rules, "choose", choose)


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_a_pair_of_ctas_shares_either_operand(kernel_device, cluster):
    with forcing("128x128p", cluster):
        check(Case((9, 64, 58), (8, 64, 2), addends=2), kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("tile", sorted({getattr(x, "tile", "") for x in CORE} - {""}))
@pytest.mark.parametrize("addends", [1, 2])
def test_every_tile(tile, cluster, addends):
    with forcing(tile, cluster):
        check(Case((3, 136, 45, 70), (328, 136, 3, 3), {"padding": 1}, addends), "cuda")


@pytest.mark.gpu
def test_a_batch_of_over_65535():
    check(Case((70_000, 64, 3), (8, 64, 2), addends=2), "cuda")


@pytest.mark.gpu
def test_sums_of_one_sign_do_not_drift():
    """Over half a million pixels, and over 70,000 channels under their taps."""
    for shape, taps in (((1, 64, 2**19), 3), ((1, 1024, 132), 69)):
        x, weight = (torch.rand(s, device="cuda").half() for s in (shape, (64, shape[1], taps)))
        grads = [torch.rand(shape[0], 64, shape[2] - taps + 1, device="cuda").half() / 64]
        tensors = [x, (weight / 64).requires_grad_()]
        *ours, _ = run_with_gradients(torch_hopper.conv, tensors, grads)
        exact = run_with_gradients(plain, [t.double() for t in tensors], grads)[:2]
        torch.testing.assert_close(ours, exact, check_dtype=False, rtol=2e-3, atol=0)


@pytest.mark.gpu
def test_float16():
    check(CASES["3x3"], "cuda", torch.float16)


def test_a_nan_that_no_window_covers_has_no_effect(kernel_device):
    x, weight, _ = tensors_of(
        Case((1, 64, 7), (8, 64, 2), {"stride": 2, "dilation": 2}), kernel_device
    )
    x = F.pad(x, (0, 1), value=torch.nan)
    function = partial(torch_hopper.conv, stride=2, dilation=2)
    outputs, gradients, _ = run_with_gradients(function, [x, weight])
    assert all(tensor.isfinite().all() for tensor in (*outputs, *gradients))


@pytest.mark.parametrize("name", ["3x3", "patches", "pointwise"])
def test_the_result_has_its_channels_last_and_can_be_changed_in_place(device, name):
    tensors = tensors_of(CASES[name], device)
    for _ in range(3):  # the last call runs from a plan
        out = torch_hopper.conv(*tensors, **CASES[name].options).relu_()
        assert out.is_contiguous(memory_format=torch.channels_last)
        out.sum().backward()


def test_an_image_without_a_batch(device):
    x, weight, bias, residual = tensors_of(CASES["3x3"], device)
    out = torch.ops.hopper.conv(x[1], weight, bias, residual[1], padding=1)
    torch.testing.assert_close(out, torch_hopper.conv(x, weight, bias, residual, padding=1)[1])


def test_autocast_gives_master_weights_their_gradient_unrounded(device):
    x, weight, bias = tensors_of(CASES["strided"], device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = torch_hopper.conv(x, weight, bias, **CASES["strided"].options)
    out.sum().backward()
    rounded = [t.detach().bfloat16().double().requires_grad_() for t in (x, weight)]
    plain(*rounded, **CASES["strided"].options).sum().backward()
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(weight.grad, rounded[1].grad.float())


def test_flops():
    tensors, macs = tensors_of(CASES["3x3"], "cpu"), 2 * 5 * 7 * 40 * 72 * 9
    loss = torch_hopper.conv(*tensors, padding=1).sum()
    assert counted(torch_hopper.conv, *tensors, padding=1) == 2 * macs
    assert counted(loss.backward) == 4 * macs


def test_division_by_a_multiplication_is_exact():
    for value in (1, 2, 3, 7, 9, 641, 2**16, 2**24 - 1):
        _, multiplier, shift = divisor(value)
        last = (2**31 - 1) // value * value
        assert -(2**31) <= multiplier < 0
        for n in (0, value - 1, value, last - 1, last, 2**31 - 1):
            assert n * (multiplier + 2**32) >> shift == n // value


@pytest.mark.gpu
@pytest.mark.huge
def test_over_two_billion_elements():
    """Its frames are alike, and no window spans two."""
    tensors = tensors_of(Case((1, 128, 1, 512, 512), (128, 128, 1, 3, 3)), "cuda")
    function = partial(torch_hopper.conv, padding=(0, 1, 1))
    (out,), (of_x, *of_parameters), grads = run_with_gradients(function, tensors)
    video, grad = (
        t.expand(-1, -1, 65, -1, -1).contiguous(memory_format=torch.channels_last_3d)
        for t in (tensors[0], *grads)
    )
    (whole,), gradients, _ = run_with_gradients(function, [video, *tensors[1:]], [grad])
    assert torch.equal(whole[:, :, -1:], out) and torch.equal(gradients[0][:, :, -1:], of_x)
    for total, part in zip(gradients[1:], of_parameters, strict=True):
        assert (total.float() / 65 - part).norm() < 0.01 * part.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": 0}, "stride is 0, but must be an integer from 1 to 2.24, or 2 of them"),
        ({"dilation": 2**32}, "dilation is 4294967296"),
        ({"padding": (1, 1, 1)}, r"padding is \(1, 1, 1\)"),
        ({"padding": "same", "stride": 2}, "1 where padding is 'same'"),
        ({"dilation": 3}, "as large as the window"),
        ({"activation": "swiglu"}, "activation is 'swiglu'"),
        ({"weight": torch.ones(4, 2, 3, 3)}, r"the shape of input is \[1, 4, 5, 5\]"),
        ({"weight": torch.ones(4, 4)}, r"the shape of weight is \[4, 4\]"),
        ({"bias": torch.ones(3)}, r"the shape of bias is \[3\]"),
        ({"residual": torch.ones(1, 4, 5, 5)}, r"must be \[1, 4, 3, 3\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = {"input": torch.ones(1, 4, 5, 5), "weight": torch.ones(4, 4, 3, 3)}
    with pytest.raises(ValueError, match=message):
        torch_hopper.conv(**given | changes)
