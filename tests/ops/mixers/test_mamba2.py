"""`mamba2_scan`, against the recurrence in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.integrations.test_pytorch_features import counted
from tests.support.accuracy import randn, run_with_gradients, widened
from tests.support.packing import bounds_of, one_by_one
from torch_hopper.reference import mamba2 as reference
from torch_hopper.specs.mixers import mamba2 as specs

scan = partial(torch_hopper.mamba2_scan, return_state=True)
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def recurrence(x, dt, a, b, c, d=None, state=None, cu_seqlens=None):
    def dense(x, dt, b, c, state):
        b, c = (t.repeat_interleave(len(a) // t.shape[2], 2) for t in (b, c))
        state = x.new_zeros(len(x), *x.shape[2:], b.shape[3]) if state is None else state
        outputs = [x[:, :0]]
        for value, step, key, query in zip(*(t.unbind(1) for t in (x, dt, b, c)), strict=True):
            update = (step[..., None] * value)[..., None] * key[:, :, None]
            state = (step * a).exp()[..., None, None] * state + update
            outputs.append((state * query[:, :, None]).sum(-1)[:, None])
        return torch.cat(outputs, 1) + (0 if d is None else d[:, None] * x), state

    return one_by_one(dense, [x, dt, b, c], state, cu_seqlens)


def inputs(device, lengths, heads=2, groups=1, widths=(16, 72), dtype=torch.bfloat16, bare=False):
    """A tuple is [B, S]. A list is packed, between two rows that belong to no sequence.

    x, b and c are slices of one projection. The first head forgets next to nothing.
    """
    is_packed, new = isinstance(lengths, list), partial(randn, device=device, dtype=torch.float32)
    rows, count = ([sum(lengths) + 2], len(lengths)) if is_packed else (lengths, lengths[0])
    sizes = [heads * widths[0], groups * widths[1], groups * widths[1]]
    parts = new(*rows, sum(sizes), dtype=dtype).split(sizes, -1)
    x, b, c = (
        t.unflatten(-1, (n, -1)) for t, n in zip(parts, (heads, groups, groups), strict=True)
    )
    dt, a = F.softplus(new(*rows, heads) - 1), -torch.logspace(-3, 0.5, heads, device=device)
    tensors = [x, dt.to(dtype), a, b, c, None, None]
    if not bare:
        tensors[1], tensors[5:] = dt, (4 * new(heads, dtype=dtype), new(count, heads, *widths))
    tensors = [None if t is None else t.detach().requires_grad_() for t in tensors]
    return [*tensors, bounds_of(lengths, device, 1) if is_packed else None]


def check(args, exact=recurrence, limit=0.01, grads=None):
    """Each head by itself too, where there are enough elements for an average."""
    *ours, grads = run_with_gradients(scan, args, grads)
    *expected, _ = run_with_gradients(exact, widened(args), grads)
    names = "out", "final state", "x", "dt", "a", "b", "c", "d", "state"
    for name, actual, wanted in zip(
        names, *([*x[0], *x[1]] for x in (ours, expected)), strict=False
    ):
        error = actual - wanted
        assert error.norm() <= (2 * limit if name == "a" else limit) * wanted.norm(), name
        if name in ("out", "x", "dt"):
            errors, sizes = (t.flatten(0, args[0].dim() - 3).movedim(1, 0) for t in (error, wanted))
            assert all(
                e.norm() <= 2 * limit * s.norm() for e, s in zip(errors, sizes, strict=True)
            ), name


CASES = {
    "split in three": ((1, 530), {}),
    "packed": ([70, 0, 1, 258], {"bare": True}),
    "odd heads and widths": ((2, 40), {"heads": 2, "groups": 2, "widths": (13, 70)}),
    "divided among CTAs": ((1, 20), {"heads": 6, "widths": (72, 72)}),
    "three strips": ((3, 70), {"heads": 3, "widths": (8, 8), "bare": True}),
    "the widest state": ((1, 140), {"heads": 1, "widths": (8, 200)}),
    "fp16": ((1, 70), {"dtype": torch.float16, "widths": (8, 16), "bare": True}),
    "decoding": ((2, 2), {"heads": 2, "groups": 2, "widths": (40, 72)}),
    "packed decoding": ([1, 0, 0, 0, 2], {"heads": 4}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernels(kernel_device, case):
    check(inputs(kernel_device, CASES[case][0], **CASES[case][1]))


@pytest.mark.parametrize("case", CASES)
def test_the_reference(case):
    check(widened(inputs("cpu", CASES[case][0], **CASES[case][1])), limit=1e-10)


def with_strong_decay(args):
    """The gradient of `a` is then 1e-9 of that of `d`, and must still be right."""
    args[1], args[2] = args[1].detach() / 10 + 1, torch.full_like(args[2], -20)
    args[1].requires_grad_(), args[2].requires_grad_()
    return args


def with_resets(args):
    """Huge steps of tokens that write nothing, so that they only forget."""
    with torch.no_grad():
        args[1][:, 5::61], args[0][:, 5::61] = 1e9, 0
    return args


@pytest.mark.parametrize("change", [with_strong_decay, with_resets])
def test_extreme_decays(kernel_device, change):
    check(change(inputs(kernel_device, (1, 140))))


@pytest.mark.parametrize("change", [with_strong_decay, with_resets])
def test_extreme_decays_in_the_reference(change):
    check(change(inputs("cpu", (1, 140))))


@pytest.mark.parametrize("lengths", [(1, 70), [30, 0, 9]])
def test_a_gradient_of_a_that_cancels(kernel_device, lengths):
    """Two incoming gradients are mixed so that a hundredth of it is left."""
    args = inputs(kernel_device, lengths, heads=1, widths=(8, 16))
    first, second = ([torch.randn_like(args[i]) for i in (0, 6)] for _ in range(2))

    def of_a(function, args, grads):
        return run_with_gradients(function, args, grads)[1][2].item()

    exact = partial(of_a, recurrence, widened(args))
    ratio = 0.99 * exact(first) / exact(second)
    grads = [x - ratio * y for x, y in zip(first, second, strict=True)]
    assert of_a(scan, args, grads) == pytest.approx(exact(grads), rel=2e-3)


@pytest.mark.parametrize(("x", "dt", "c", "grad"), [(2e3, 200, 1e-3, 5e-4), (1e-3, 1e-4, 3e3, 100)])
def test_states_outside_the_range_of_fp16(kernel_device, x, dt, c, grad):
    """All inputs, results and gradients in fp16 lie inside it."""
    args = inputs(kernel_device, (1, 140), 1, widths=(8, 16), dtype=torch.float16)
    factors = x, dt, 1 / dt, 1, c, dt * c, x * dt
    args[:7] = [(t.detach() * k).requires_grad_() for t, k in zip(args, factors, strict=False)]
    check(args, grads=[grad * torch.randn_like(args[0]), grad * c * torch.randn_like(args[6])])


def test_a_neighbour_of_nan_has_no_effect(kernel_device):
    args, mine = inputs(kernel_device, [5, 9, 4]), slice(6, 15)
    *clean, grads = run_with_gradients(scan, args)
    with torch.no_grad():
        for tensor in (args[0], args[1], args[3], args[4], grads[0]):
            tensor[: mine.start] = tensor[mine.stop :] = torch.nan
    *spoilt, _ = run_with_gradients(scan, args, grads)

    def of_the_middle(outputs, gradients):
        (out, final), (x, dt, _, b, c, _, state) = outputs, gradients
        return [t[mine] for t in (out, x, dt, b, c)], final[1], state[1]

    assert_same(of_the_middle(*spoilt), of_the_middle(*clean))
    assert spoilt[0][0][1:6].isnan().all()


def test_boundaries_in_disorder_cause_no_stray_access(kernel_device):
    *args, _ = inputs(kernel_device, [3, 2, 4])
    wild, tame = (
        torch.tensor(b).int().to(args[0].device) for b in ([-9, 7, 2, 2**31 - 1], [0, 7, 7, 7])
    )
    assert_same(*(scan(*args, bounds)[1][0] for bounds in (wild, tame)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "heads", "groups", "widths"),
    [
        ((3, 1000), 128, 8, (64, 128)),
        ((1, 20_000), 8, 1, (64, 128)),
        ([3000, 17, 0, 129, 5000, 64], 24, 8, (64, 128)),
        ([9] * 200, 4, 2, (64, 128)),
        ((5, 700), 45, 3, (64, 64)),
        ((2, 700), 4, 1, (256, 256)),
        ((64, 1), 32, 4, (64, 128)),
    ],
)
def test_large_sizes(lengths, heads, groups, widths):
    """Against the reference in fp64, which the tests above hold to the recurrence."""

    def exact(*args):
        def dense(x, dt, b, c, state):
            return reference.forward(x, dt, args[2], b, c, args[5], state)

        return one_by_one(dense, [*args[:2], *args[3:5]], *args[6:])

    args = inputs("cuda", lengths, heads, groups, widths)
    check(args, exact)
    *first, grads = run_with_gradients(scan, args)
    for _ in range(20):
        assert_same(run_with_gradients(scan, args, grads)[:2], first)


@pytest.mark.gpu
@pytest.mark.huge
def test_the_last_sequence_of_a_huge_batch():
    one = inputs("cuda", (1, 1024), 128, 8, (64, 128), bare=True)
    many = [t.expand(257, *t.shape[1:]).contiguous() if t.dim() > 1 else t for t in one[:5]]
    (out,), of_one, (grad,) = run_with_gradients(torch_hopper.mamba2_scan, one[:5])
    (outs,), of_many, _ = run_with_gradients(
        torch_hopper.mamba2_scan, many, [grad.expand_as(many[0])]
    )
    for ours, alone in ((outs, out), *((of_many[i], of_one[i]) for i in (0, 1, 3, 4))):
        assert (ours[-1:] - alone).float().norm() <= 0.01 * alone.float().norm()


@pytest.mark.parametrize(("length", "strips"), [(16_384, 128), (131_072, 8), (32_768, 80)])
def test_one_long_sequence_fills_the_gpu(length, strips):
    width = specs.Width(1, strips, 2)
    segments = -(-length // specs.segment_rows(width, 1, length, 132, is_packed=False))
    busy = segments * width.ctas(width.cta_strips(segments, 132))
    assert busy / (132 * -(-busy // 132)) > 0.7


def test_autocast_and_flops(device):
    args = inputs(device, (1, 9), dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out, final = scan(*args)
    assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert counted(final.sum().backward) == 2 * 4 * 72 * out.numel()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(1, 5, 4, 264)}, "P from 1 to 256"),
        ({"dt": torch.ones(1, 5, 2)}, "the shape of dt"),
        ({"a": torch.ones(4, 8)}, "the shape of a"),
        ({"b": torch.ones(1, 5, 3, 8)}, "G a divisor of H, 4"),
        ({"b": torch.ones(1, 5, 2, 264)}, "N from 1 to 256"),
        ({"c": torch.ones(1, 5, 2, 8).half()}, "the dtype of c"),
        ({"state": torch.ones(1, 4, 8, 16)}, r"must be \[1, 4, 16, 8\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    b = torch.ones(1, 5, 2, 8)
    arguments = {"x": torch.ones(1, 5, 4, 16), "dt": torch.ones(1, 5, 4), "a": -torch.ones(4)}
    with pytest.raises(ValueError, match=message):
        scan(**arguments | {"b": b, "c": b} | change)
