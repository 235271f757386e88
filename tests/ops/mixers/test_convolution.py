"""`causal_conv1d`, against its formula."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.integrations.test_pytorch_features import counted
from tests.support.accuracy import assert_follows, randn, run_with_gradients
from tests.support.packing import bounds_of, one_by_one

conv = partial(torch_hopper.causal_conv1d, return_state=True)


def plain(x, weight, bias=None, state=None, cu_seqlens=None, activation="none"):
    channels, taps = weight.shape

    def dense(x, state):
        state = x.new_zeros(len(x), channels, taps - 1) if state is None else state
        rows = torch.cat([state, x.mT], 2)
        windows = F.pad(rows, (0, 1)).unfold(2, taps, 1)[:, :, :-1]
        out = (windows * weight.to(x.dtype)[:, None]).sum(-1).mT + (
            0 if bias is None else bias.to(x.dtype)
        )
        return F.silu(out) if activation == "silu" else out, rows[..., x.shape[1] :]

    return one_by_one(dense, [x], state, cu_seqlens)


def inputs(device, lengths, channels, taps=4, dtype=torch.bfloat16, weight_dtype=None, bare=False):
    """A tuple is [B, S]. A list is packed, between two rows that belong to no sequence."""
    is_packed, new = isinstance(lengths, list), partial(randn, device=device, grad=True)
    rows, count = ([sum(lengths) + 2], len(lengths)) if is_packed else (lengths, lengths[0])
    x = new(*rows, channels + 8, dtype=dtype)[..., 8:]
    weight, bias = (
        new(*shape, dtype=weight_dtype or dtype) for shape in ([channels, taps], [channels])
    )
    optional = (None, None) if bare else (bias, new(count, channels, taps - 1, dtype=dtype))
    return x, weight, *optional, bounds_of(lengths, device, 1) if is_packed else None


def check(device, lengths, channels, activation="silu", **options):
    functions = (partial(f, activation=activation) for f in (conv, plain))
    assert_follows(*functions, *inputs(device, lengths, channels, **options))


@pytest.mark.parametrize(
    ("lengths", "gate", "activation"), [((2, 70), 1, "none"), ([3, 0, 40], 0, "silu")]
)
def test_between_two_gates(kernel_device, lengths, gate, activation):
    x, weight, bias, _, bounds = inputs(kernel_device, lengths, 48, taps=3)

    def expected(x, weight, bias):
        thirds = [*x.chunk(3, -1)]
        return (
            thirds.pop(gate)
            * plain(thirds[0] * thirds[1], weight, bias, None, bounds, activation)[0]
        )

    ours = partial(
        torch.ops.hopper._gated_conv1d, cu_seqlens=bounds, gate=gate, activation=activation
    )
    assert_follows(ours, expected, x, weight[:16], bias[:16])


@pytest.mark.parametrize(
    ("lengths", "widths"), [((2, 9), [8, 24, 8, 16, 8]), ([3, 6], [8, 16, 8, 8, 3])]
)
def test_gradients_in_parts_give_that_of_a_whole_projection(kernel_device, lengths, widths):
    x, weight, bias, _, bounds = inputs(kernel_device, lengths, sum(widths[1:4]))
    grads = [randn(*x.shape[:-1], width, device=kernel_device) for width in widths]
    op, options = torch.ops.hopper._causal_conv1d_parts_backward, {"activation": "silu"}
    actual = op(x, weight, bias, bounds, grads, first=1, **options)
    out = torch_hopper.causal_conv1d(x, weight, bias, cu_seqlens=bounds, **options)
    of_x, *others = torch.autograd.grad(out, (x, weight, bias), torch.cat(grads[1:4], -1))
    expected = torch.cat([grads[0], of_x, grads[4]], -1), *others
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


CASES = {
    "dense": ((2, 66), 24, {}),
    "packed": ([33, 0, 1, 2, 3, 35], 16, {"weight_dtype": torch.float32}),
    "bare": ([5, 34], 13, {"bare": True, "taps": 3, "activation": "none"}),
    "decoding": ((3, 1), 1032, {}),
    "eight taps": ([38, 4], 8, {"taps": 8}),
    "one tap": ((1, 5), 8, {"taps": 1}),
    "fp16": ((1, 20), 8, {"dtype": torch.float16, "taps": 2}),
    "fp32": ([20, 2], 8, {"dtype": torch.float32}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernels(kernel_device, case):
    check(kernel_device, *CASES[case][:2], **CASES[case][2])


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    check("cpu", *CASES[case][:2], **CASES[case][2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "channels"),
    [((2, 2051), 8200), ([4097, 3, 0, 258, 1000], 4096), ([7] * 300, 64), ((70_000, 1), 8)],
)
def test_large_sizes(lengths, channels):
    check("cuda", lengths, channels)


@pytest.mark.gpu
@pytest.mark.huge
def test_the_last_rows_of_a_huge_input():
    x = torch.zeros(1, 2**18 + 64, 8192, device="cuda", dtype=torch.bfloat16).normal_()
    weight, out = (
        randn(8192, 4, device="cuda"),
        partial(torch_hopper.causal_conv1d, activation="silu"),
    )
    (whole,), (grad,), _ = run_with_gradients(out, [x.requires_grad_(), weight], [x.detach()])
    (last,), (of_last,), _ = run_with_gradients(out, [x[:, -40:], weight], [x.detach()[:, -40:]])
    assert torch.equal(whole[:, -32:], last[:, -32:])
    assert torch.equal(grad[:, -32:], of_last[:, -32:])


def test_a_neighbour_of_nan_has_no_effect(kernel_device):
    x, *rest = inputs(kernel_device, [5, 6, 4], 8)
    function = partial(conv, activation="silu")
    (out, final), (of_x, *_, of_state), grads = run_with_gradients(function, [x, *rest])
    with torch.no_grad():
        for tensor in (x, grads[0]):
            tensor[:6] = tensor[12:] = torch.nan
    outputs, gradients, _ = run_with_gradients(function, [x, *rest], grads)
    for ours, clean in ((outputs[0], out), (gradients[0], of_x)):
        assert torch.equal(ours[6:12], clean[6:12]) and ours[1:6].isnan().all()
    assert torch.equal(outputs[1][1], final[1]) and torch.equal(gradients[-1][1], of_state[1])


def test_boundaries_are_clamped(kernel_device):
    x, weight, *_ = inputs(kernel_device, [7], 8)
    wild, tame = (torch.tensor(b).int().to(x.device) for b in ([-9, 4, 2**31 - 1], [0, 4, 9]))
    function = partial(conv, activation="silu")
    *expected, grads = run_with_gradients(function, [x, weight, None, None, tame])
    actual = run_with_gradients(function, [x, weight, None, None, wild], grads)[:2]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_autocast_and_flops(device):
    x, weight, bias, state, _ = inputs(device, (2, 5), 8, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out, final = conv(x, weight, bias, state, activation="silu")
    assert out.dtype == final.dtype == torch.bfloat16
    assert counted(final.sum().backward) == 2 * 2 * 4 * x.numel()
    assert state.grad.dtype == weight.grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(8, 9)}, "W from 1 to 8"),
        ({"weight": torch.ones(8, 1, 4)}, "the shape of weight"),
        ({"bias": torch.ones(4)}, "the shape of bias"),
        ({"state": torch.ones(2, 8, 4)}, r"must be \[2, 8, 3\]"),
        ({"cu_seqlens": torch.ones(2).int()}, r"\[total, C\] with cu_seqlens"),
        ({"activation": "relu"}, "activation is 'relu'"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        conv(**{"x": torch.ones(2, 5, 8), "weight": torch.ones(8, 4)} | change)
