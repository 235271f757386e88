"""The gated delta rule against its recurrence in fp64."""

import math
from functools import partial
from itertools import accumulate

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import torch_hopper
from tests.emulator import emulating
from tests.integrations.test_pytorch_features import counted
from tests.support.accuracy import large, run_with_gradients, widened
from torch_hopper.aot import loader
from torch_hopper.ops.mixers.delta_rule import GatedDeltaRule, GatedDeltaRuleBackward
from torch_hopper.reference import delta_rule as reference
from torch_hopper.reference.sequences import over_sequences
from torch_hopper.specs.mixers import delta_rule as specs

NAMES = "out", "final_state", "dq", "dk", "dv", "dg", "dbeta", "dstate"
both_gates = pytest.mark.parametrize("channels", [False, True], ids=["head", "channel"])
delta_rule = partial(torch_hopper.gated_delta_rule, qk_l2norm=True, return_state=True)


def inputs(device, tokens, heads=(1, 1), dims=(72, 24), channels=False, dtype=torch.bfloat16):
    """q, k, v, g, beta and a state. `tokens` is (B, S), or a list of packed lengths."""
    count, tokens = (len(tokens), [sum(tokens)]) if type(tokens) is list else (tokens[0], tokens)
    randn, rand = (partial(make, device=device) for make in (torch.randn, torch.rand))
    q, k = (randn(*tokens, heads[0], dims[0], dtype=dtype) for _ in "qk")
    v = randn(*tokens, heads[1], dims[1], dtype=dtype)
    g = -0.05 * rand(*tokens, heads[1], *dims[:channels])
    return [q, k, v, g, 2 * rand(*tokens, heads[1], dtype=dtype), randn(count, heads[1], *dims)]


def boundaries(device, lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def results(function, args, grads=None):
    args = [x if x is None else x.detach().requires_grad_() for x in args]
    outputs, gradients, grads = run_with_gradients(function, args, grads)
    return [*outputs, *gradients], grads


def assert_near(actual, exact, limit=0.02):
    errors = {
        name: ((ours.double() - right).norm() / right.norm().clamp(min=1e-200)).item()
        for name, ours, right in zip(NAMES, actual, exact, strict=False)
    }
    assert len(actual) == len(exact) and all(error <= limit for error in errors.values()), errors


def assert_follows_recurrence(args, cu_seqlens=None, limit=0.02, scale=None, qk_l2norm=True):
    options = {"scale": scale, "qk_l2norm": qk_l2norm}
    actual, grads = results(partial(delta_rule, cu_seqlens=cu_seqlens, **options), args)
    settings = reference.Settings(scale or args[0].shape[-1] ** -0.5, qk_l2norm)

    def recurrence(*tensors):
        state = torch.zeros_like(actual[1]).double() if tensors[5] is None else tensors[5]
        dense = partial(reference.recurrence, settings)
        return over_sequences(dense, tensors[:5], state, cu_seqlens)

    assert_near(actual, results(recurrence, widened(args), grads)[0], limit)
    return actual, grads


@pytest.fixture
def launched(monkeypatch):
    """Ask for it after `kernel_device`."""
    found, load = [], loader.load
    monkeypatch.setattr(loader, "load", lambda spec: found.append(spec) or load(spec))
    return found


@both_gates
def test_the_reference_is_the_recurrence(channels):
    args = widened(inputs("cpu", [40, 0, 37], (2, 4), (6, 5), channels))
    args[3][17] = -math.inf
    assert_follows_recurrence(args, boundaries("cpu", [40, 0, 33]), 1e-12)
    dense = [*(x[None] for x in args[:5]), None]
    dense[1] = dense[1] / 4
    assert_follows_recurrence(dense, limit=1e-12, scale=0.7, qk_l2norm=False)


@both_gates
def test_grouped_heads(kernel_device, channels):
    args = inputs(kernel_device, (1, 50 if channels else 70), (1, 2), (128, 72), channels)
    assert_follows_recurrence(args, limit=0.007)


@pytest.mark.parametrize(
    ("dims", "channels", "dtype"),
    [
        ((5, 3), False, torch.float16),
        ((132, 136), False, torch.bfloat16),
        pytest.param((64, 64), True, torch.bfloat16, marks=pytest.mark.large),
        pytest.param((256, 256), True, torch.float16, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_other_head_sizes(kernel_device, dims, channels, dtype):
    args = inputs(
        kernel_device,
        [66 if kernel_device == "cuda" else 20],
        dims=dims,
        channels=channels,
        dtype=dtype,
    )
    args[0][-1] = math.nan  # outside the sequence
    args[3] = args[3].to(dtype)
    assert_follows_recurrence(args, boundaries(kernel_device, [len(args[0]) - 1]))


@pytest.mark.large
@pytest.mark.parametrize(
    ("heads", "dims", "channels", "dtype"),
    [
        ((1, 6), (128, 128), False, torch.bfloat16),
        ((1, 9), (128, 24), False, torch.bfloat16),
        ((1, 2), (96, 192), False, torch.bfloat16),
        ((1, 2), (132, 136), False, torch.bfloat16),
        ((1, 2), (64, 64), False, torch.float16),
        ((1, 2), (256, 72), True, torch.float16),
    ],
    ids=str,
)
def test_precise_chunks_among_others(kernel_device, heads, dims, channels, dtype):
    """The first head's last chunk has beta 2, and all heads' second one repeats a key."""
    args = inputs(kernel_device, (1, 250), heads, dims, channels, dtype)
    args[1][:, 64:128], args[3][:, 192:, 0], args[4][:, 192:, 0] = args[1][:, :1], 0, 2
    assert_follows_recurrence(args, limit=0.007)


@pytest.mark.parametrize(
    ("tokens", "heads", "dims"),
    [
        ((1, 20), (1, 2), (72, 8)),
        pytest.param((1, 3), (1, 1), (72, 8), marks=pytest.mark.large),
        pytest.param((2, 500), (1, 3), (200, 24), marks=pytest.mark.large),
        pytest.param([3000, 9, 2000], (32, 64), (64, 64), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_what_the_forward_keeps_changes_no_bit(kernel_device, monkeypatch, tokens, heads, dims):
    """The op itself keeps nothing. Some chunks are precise, so their remainders come later."""
    monkeypatch.setattr(specs, "cta_works", lambda *_: 3)
    args = inputs(kernel_device, tokens, heads, dims)
    args[4] = args[4] / 2
    args[4].view(-1, heads[1])[2:60, ::3] = args[4].view(-1, heads[1])[-2:] = 2
    cu_seqlens = boundaries(kernel_device, tokens) if type(tokens) is list else None
    actual, grads = results(partial(delta_rule, cu_seqlens=cu_seqlens), args)
    op = partial(torch.ops.hopper.gated_delta_rule, cu_seqlens=cu_seqlens, qk_l2norm=True)
    torch.testing.assert_close(actual, results(op, args, grads)[0], rtol=0, atol=0)


def test_what_the_forward_keeps_survives_the_compiler_and_a_second_backward(device):
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph)
    )
    compiled = torch.compile(lambda *args: delta_rule(*args), backend=backend, dynamic=True)
    for length in (20, 150):
        args = inputs(device, (2, length), (2, 4))[:5]
        expected, grads = results(delta_rule, args)
        torch.testing.assert_close(results(compiled, args, grads)[0], expected, rtol=0, atol=0)
    assert len(graphs) == 2 and "keeping" in graphs[0].code
    outputs = delta_rule(*(x.requires_grad_() for x in args))
    for _ in range(2):
        actual = torch.autograd.grad(outputs, args, grads, retain_graph=True)
        torch.testing.assert_close(list(actual), expected[2:], rtol=0, atol=0)


def test_what_the_forward_keeps_survives_transforms(device):
    *args, _ = inputs(device, (3, 20))

    def loss(*args):
        return torch_hopper.gated_delta_rule(*args, qk_l2norm=True).float().square().sum()

    expected = results(loss, args, [torch.ones((), device=device)])[0][3]
    actual = torch.vmap(torch.func.grad(loss, 2))(*(x[:, None] for x in args))
    torch.testing.assert_close(actual[:, 0], expected)


@pytest.mark.gpu
def test_what_the_forward_keeps_survives_cuda_graphs():
    args = inputs("cuda", (2, 150), (2, 4))
    expected, grads = results(delta_rule, args)
    compiled = torch.compile(lambda *x: delta_rule(*x), mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(results(compiled, args, grads)[0], expected, rtol=0, atol=0)


@both_gates
def test_keys_and_queries_of_any_length_without_a_norm(kernel_device, channels):
    q, k, v, g, beta, _ = inputs(kernel_device, (1, 40), channels=channels)
    args = [q * 2.0**-30, k * 2.0**8, v * 2.0**20, g, beta.float() * 2.0**-23, None]
    assert_follows_recurrence(args, limit=0.007, scale=-3.0, qk_l2norm=False)


@both_gates
@pytest.mark.parametrize("distinct", [1, large(4)])
def test_repeated_keys(kernel_device, channels, distinct):
    """A 16-bit inverse gives NaN here, and plain bf16 operands put the gate's gradient 15% off."""
    args = inputs(kernel_device, (1, 100), channels=channels)
    args[1] = args[1][:, torch.randint(distinct, (100,))]
    args[4][:, ::5], args[4][:, 1::7], args[5] = 2, 0, None
    assert_follows_recurrence(args)


@both_gates
@pytest.mark.large
@pytest.mark.parametrize("decay", [0, 0.02, 1, 30])
@pytest.mark.parametrize(("keys", "least_beta"), [(1, 2), (1, 1.9), (1, 0.8), (600, 1.9)])
def test_a_barely_stable_recurrence(kernel_device, channels, keys, least_beta, decay):
    """Near 2, beta reflects the state and forgets no rounding."""
    args = inputs(kernel_device, (1, 600), (1, 2), (128, 128), channels)
    args[1], args[3] = args[1][:, torch.arange(600) % keys], args[3] * decay
    args[4] = least_beta + (2 - least_beta) * torch.rand_like(args[4], dtype=torch.float32)
    assert_follows_recurrence(args, limit=0.01)


@pytest.mark.parametrize("channels", [False, large(True)])
def test_tokens_that_erase_each_other_under_a_strong_decay(kernel_device, channels):
    q, k, v, g, beta, _ = inputs(kernel_device, (1, 40), channels=channels)
    assert_follows_recurrence([q, k[:, :1].expand_as(k), v, g - 3, 1 - beta.float() / 50, None])


@pytest.mark.parametrize("channels", [False, large(True)])
def test_a_state_beyond_the_range_of_fp16(kernel_device, channels):
    """The state's gradient is then below that range."""
    args = inputs(kernel_device, (1, 70), dims=(64, 8), channels=channels, dtype=torch.float16)
    args[2], args[4], args[5] = args[2] * 1e3, args[4].float() / 100, args[5] * 1e5
    assert_follows_recurrence(args, limit=0.007, scale=1e-3)


@pytest.mark.large
def test_nearly_repeated_keys(kernel_device):
    """Unlike equal ones, fp16 keys would each round to bf16 in their own way."""
    args = inputs(kernel_device, (1, 192), dims=(64, 64), dtype=torch.float16)
    args[1], args[5] = args[1][:, :1] + args[1] / 50, None
    assert_follows_recurrence(args)


@both_gates
def test_strong_decay(kernel_device, channels):
    """The gate's gradient is then a billionth of the other ones."""
    args = inputs(kernel_device, (1, 40), channels=channels)
    args[3] = 400 * args[3] - 20
    assert_follows_recurrence(args)


@pytest.mark.large
@pytest.mark.parametrize("rate", [1, 2, 4, 8, 16])
def test_channel_gates_at_every_level(kernel_device, rate):
    """Half of the channels decay strongly, and the others hardly."""
    args = inputs(kernel_device, (1, 100), channels=True)
    args[3][..., ::2] = 20 * rate * args[3][..., ::2] - rate
    assert_follows_recurrence(args, limit=0.007)


@both_gates
def test_hard_resets(kernel_device, channels):
    args = inputs(kernel_device, (1, 60), channels=channels)
    for token, gate in ((3, -math.inf), (20, -1e30), (21, -1e4), (48, -math.inf)):
        args[3][:, token, ..., ::2] = gate
    assert_follows_recurrence(args, limit=0.007)


@pytest.mark.parametrize("channels", [False, large(True)])
def test_documents_stay_apart(kernel_device, channels):
    """Boundaries are clamped, and rows outside all sequences give zeros."""
    args = inputs(kernel_device, [2, 0, 9, 6], channels=channels)
    cu_seqlens = torch.tensor([2, 2, 5, 11, 999], dtype=torch.int32, device=kernel_device)
    clean, grads = assert_follows_recurrence(args, cu_seqlens)
    function = partial(delta_rule, cu_seqlens=cu_seqlens)
    for tensor in (*args[:5], grads[0]):
        tensor[:2] = tensor[5:11] = math.nan
    for name, ours, right in zip(NAMES, results(function, args, grads)[0], clean, strict=True):
        spoilt = slice(2, 3) if "state" in name else slice(5, 11)
        assert ours[spoilt].isnan().all(), name
        ours[spoilt] = right[spoilt]
        assert torch.equal(ours, right), name


def test_more_documents_than_a_warp_has_lanes(kernel_device):
    lengths = [0] * 31 + [3, 0, 70] + [0] * 2
    args = inputs(kernel_device, lengths, dims=(72, 8))
    cu_seqlens = boundaries(kernel_device, lengths)
    recurrence = partial(reference.recurrence, reference.Settings(72**-0.5, True))
    exact = over_sequences(recurrence, widened(args[:5]), args[5].double(), cu_seqlens)
    assert_near(delta_rule(*args, cu_seqlens), exact)


def test_falling_boundaries_touch_nothing_outside(kernel_device):
    cu_seqlens = torch.tensor([60, -5, 2**31 - 1, 9], dtype=torch.int32, device=kernel_device)
    out, _ = delta_rule(*inputs(kernel_device, [20, 20, 30]), cu_seqlens)
    assert out.cpu().shape == (70, 1, 24)


@pytest.mark.parametrize(
    ("tokens", "channels"),
    [([30, 260], False), pytest.param((2, 300), True, marks=pytest.mark.large)],
    ids=str,
)
def test_a_split_cuts_no_history_off(kernel_device, launched, monkeypatch, tokens, channels):
    monkeypatch.setattr(specs, "segments_for", lambda *_: specs.Segments(1, 3))
    monkeypatch.setattr(specs, "pieces_for", lambda *_: specs.Segments(2, 3))
    args = inputs(kernel_device, tokens, channels=channels)
    args[3], args[4] = args[3] / 100, args[4] / 10
    cu_seqlens = boundaries(kernel_device, tokens) if type(tokens) is list else None
    assert_follows_recurrence(args, cu_seqlens, limit=0.007)
    assert [spec.kind for spec in launched].count("delta_rule_combine") == 2


@pytest.mark.parametrize("ctas", [1, 2, 8, 32, 64, 200])
def test_one_long_sequence_fills_the_gpu(ctas):
    chunks = 2**15
    segments = -(-chunks // specs.segments_for(chunks, chunks, ctas, 132).chunks)
    assert 132 / 3 <= segments * ctas <= max(132, ctas)
    assert specs.segments_for(chunks, 132 * chunks, ctas, 132).chunks == chunks


@both_gates
@pytest.mark.parametrize("tokens", [(3, 1), (1, 5), [1, 0, 2, 1]], ids=str)
def test_decoding(kernel_device, launched, channels, tokens):
    args = inputs(kernel_device, tokens, (2, 4), (120, 40), channels)
    cu_seqlens = boundaries(kernel_device, tokens) if type(tokens) is list else None
    out, state = delta_rule(*args, cu_seqlens)
    assert launched[0].kind == "delta_rule_decode"
    recurrence = partial(reference.recurrence, reference.Settings(120**-0.5, True))
    exact = over_sequences(recurrence, widened(args[:5]), args[5].double(), cu_seqlens)
    assert_near([out], exact[:1], 0.003)
    assert_near([state], exact[1:], 1e-5)


def test_slices_of_one_projection_need_no_copy(kernel_device, launched):
    fused = torch.randn(1, 20, 3 * 72 + 8, device=kernel_device).bfloat16()
    q, k, v = fused[..., :-8].unflatten(-1, (3, 1, 72)).unbind(2)
    args = q, k, v, -fused[..., -2:-1].float().abs(), fused[..., -1:].sigmoid_()
    expected = delta_rule(*(x.contiguous() for x in args))
    torch.testing.assert_close(delta_rule(*args), expected, rtol=0, atol=0)
    given = launched[-1].inputs
    for rows, tensor in zip(given, args, strict=True):
        assert rows.address == tensor.data_ptr()


@pytest.mark.emulated
def test_the_order_of_warps_changes_no_bit():
    args = inputs("cpu", (1, 20), (1, 2))
    with emulating(seed=1):
        expected, grads = results(delta_rule, args)
    with emulating(seed=2, held=3, starts_late=True):
        torch.testing.assert_close(results(delta_rule, args, grads)[0], expected, rtol=0, atol=0)


def test_a_gradient_of_the_final_state_alone(device):
    args = inputs(device, (1, 20))
    actual, grads = results(lambda *args: delta_rule(*args)[1], args)
    expected, _ = results(delta_rule, args, [torch.zeros_like(args[2]), *grads])
    torch.testing.assert_close(actual, expected[1:], rtol=0, atol=0)


def test_autocast_leaves_the_gates_and_the_state(device):
    args = inputs(device, (1, 20))
    with torch.autocast(device, torch.bfloat16):
        actual = delta_rule(args[0].float(), args[1].float(), *args[2:])
    torch.testing.assert_close(actual, delta_rule(*args), rtol=0, atol=0)


def test_flops():
    assert counted(results, delta_rule, inputs("cpu", (2, 5), (1, 3), (4, 7))) == 18 * 10 * 3 * 28


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q[0], r"shape of q .* \[B, S, Hk, Dk\] without cu_seqlens"),
        (0, lambda q: q.repeat(1, 1, 1, 4), "Dk from 1 to 256"),
        (1, lambda k: k.half(), "the dtype of k is torch.float16"),
        (2, lambda v: v[:, :, :3], "Hv a multiple of Hk, 2"),
        (2, lambda v: v[..., :0], "Dv from 1 to 256"),
        (3, lambda g: g[..., None], r"shape of g .* \[1, 3, 4\] or \[1, 3, 4, 72\]"),
        (4, lambda beta: beta[:, :2], "the shape of beta"),
        (5, lambda state: state.mT, r"shape of state .* \[1, 4, 72, 24\]"),
    ],
)
def test_a_wrong_argument_is_named(device, index, change, message):
    args = inputs(device, (1, 3), (2, 4))
    args[index] = change(args[index])
    with pytest.raises(ValueError, match=message):
        delta_rule(*args)


@pytest.mark.gpu
@both_gates
@pytest.mark.parametrize(
    ("tokens", "heads"),
    [((3, 1000), (16, 32)), ((1, 4100), (1, 2)), ([2900, 1, 0, 388, 64, 132], (2, 2))],
    ids=str,
)
def test_model_sizes_are_right_and_repeat(channels, tokens, heads):
    args = inputs("cuda", tokens, heads, (128, 128), channels)
    rates = torch.logspace(-3, 2, heads[1], device="cuda")
    args[3] *= rates[:, None] if channels else rates
    cu_seqlens = boundaries("cuda", tokens) if type(tokens) is list else None
    function = partial(delta_rule, cu_seqlens=cu_seqlens)
    actual, grads = results(function, args)
    for _ in range(20):
        torch.testing.assert_close(results(function, args, grads)[0], actual, rtol=0, atol=0)
    calls = [
        GatedDeltaRule(*args, cu_seqlens, qk_l2norm=True),
        GatedDeltaRuleBackward(*grads, *args, cu_seqlens, qk_l2norm=True),
    ]
    assert_near(actual, [x.double() for call in calls for x in call.reference()], 0.01)


@pytest.mark.gpu
@pytest.mark.huge
def test_the_last_of_over_two_billion_elements():
    """The batch is over 65,535 too."""
    *args, _ = inputs("cuda", (1, 9), (1, 2), (128, 128))
    batch = [x.expand(66_000, *x.shape[1:]).contiguous() for x in args]
    alone, grads = results(delta_rule, args)
    actual, _ = results(delta_rule, batch, [x.expand(66_000, *x.shape[1:]) for x in grads])
    assert actual[1].numel() > 2**31
    torch.testing.assert_close([x[-1:] for x in actual], alone, rtol=0, atol=0)
