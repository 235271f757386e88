"""`gated_rms_norm`, against its formula."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.support.accuracy import assert_follows, randn, run_with_gradients


def plain(x, gate, weight, eps=1e-6, activation="silu", gate_first=False, groups=1):
    gate = gate.to(x.dtype)
    factor = F.silu(gate) if activation == "silu" else gate.sigmoid()
    rows = (x * factor if gate_first else x).unflatten(-1, (groups, -1))
    out = F.rms_norm(rows, rows.shape[-1:], eps=eps).flatten(-2) * weight.to(x.dtype)
    return out if gate_first else out * factor


def check(device, shape, dtype=torch.bfloat16, weight_dtype=None, **options):
    """x and the gate are slices of one projection."""
    both = randn(*shape[:-1], 2 * shape[-1], device=device, dtype=dtype, grad=True)
    weight = randn(shape[-1], device=device, dtype=weight_dtype or dtype, grad=True)

    def sliced(norm, both, weight):
        return norm(*both.chunk(2, -1), weight, **options)

    assert_follows(
        *(partial(sliced, f) for f in (torch_hopper.gated_rms_norm, plain)), both, weight
    )


CASES = {
    "heads": ((5, 3, 128), {}),
    "sigmoid": ((9, 40), {"activation": "sigmoid", "eps": 0.5, "weight_dtype": torch.float32}),
    "groups": ((3, 3 * 576), {"gate_first": True, "groups": 3}),
    "odd groups": ((2, 3, 2, 2, 5 * 13), {"groups": 5}),
    "fp16": ((7, 72), {"dtype": torch.float16, "gate_first": True, "activation": "sigmoid"}),
    "fp32": ((7, 72), {"dtype": torch.float32, "groups": 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernels(kernel_device, case):
    check(kernel_device, CASES[case][0], **CASES[case][1])


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    check("cpu", CASES[case][0], **CASES[case][1])


def test_groups_that_span_a_cluster(kernel_device):
    check(
        kernel_device, (1 if kernel_device == "cpu" else 300, 2 * 8200), gate_first=True, groups=2
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4099, 32, 128), {}),
        ((3001, 8192), {"gate_first": True, "groups": 8}),
        ((3001, 8192), {"gate_first": True}),
        ((50, 200 * 64), {"groups": 200}),
    ],
)
def test_the_sizes_of_models(shape, options):
    check("cuda", shape, **options)


@pytest.mark.gpu
@pytest.mark.huge
def test_the_last_of_over_two_billion_elements():
    x, gate, incoming = torch.randn(3, 2**24 + 5, 128, device="cuda", dtype=torch.bfloat16)
    x, gate = (tensor.detach().requires_grad_() for tensor in (x, gate))
    function = partial(torch_hopper.gated_rms_norm, weight=x.new_ones(128))
    (out,), grads, _ = run_with_gradients(function, [x, gate], [incoming])
    (alone,), expected, _ = run_with_gradients(function, [x[-9:], gate[-9:]], [incoming[-9:]])
    torch.testing.assert_close([t[-9:] for t in (out, *grads)], [alone, *expected])


def test_a_gate_in_another_dtype(kernel_device):
    x, weight = (randn(*shape, device=kernel_device, grad=True) for shape in ((3, 16), (16,)))
    gate = randn(3, 16, device=kernel_device, dtype=torch.float32, grad=True)
    assert torch_hopper.gated_rms_norm(x, gate, weight).dtype == x.dtype
    assert_follows(torch_hopper.gated_rms_norm, plain, x, gate, weight)


def test_saturated_gates(kernel_device):
    x, weight = (randn(*shape, device=kernel_device, grad=True) for shape in ((2, 8), (8,)))
    gate = torch.tensor([-1e4, -100, -20, 0, 1, 20, 100, 1e4]).repeat(2, 1).to(x).requires_grad_()
    assert_follows(torch_hopper.gated_rms_norm, plain, x, gate, weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "groups is 3, but must be a divisor of 8"),
        ({"groups": 0}, "groups is 0"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"gate": torch.ones(2, 4)}, "the shape of gate"),
        ({"gate": torch.ones(2, 8).int()}, "the dtype of gate"),
        ({"weight": torch.ones(4)}, "the shape of weight"),
        ({"eps": -1.0}, "eps is -1"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    arguments = {"x": torch.ones(2, 8), "gate": torch.ones(2, 8), "weight": torch.ones(8)}
    with pytest.raises(ValueError, match=message):
        torch_hopper.gated_rms_norm(**arguments | change)
