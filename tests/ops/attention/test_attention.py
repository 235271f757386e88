"""Dense attention against fp64."""

import math
from functools import partial

import pytest
import torch

import torch_hopper
from tests.support.accuracy import (
    assert_accurate,
    assert_follows,
    large,
    randn,
    run_with_gradients,
    widened,
)
from tests.support.attention_cases import check, hopper, qkv
from tests.support.plain_attention import attention

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "past": {"causal": True, "window_size": (100, -1)},
    "around": {"window_size": (37, 150), "align": "top_left"},
}
SHAPES = {
    "partial": (197, 333, (2, 2)),
    "more_queries": (400, 130, (8, 2)),
    "one_query": (1, 300, (4, 1)),
    "long": (1100, 1100, (2, 1)),
}


@pytest.mark.parametrize("shape", [large(name) if name == "long" else name for name in SHAPES])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_masks(device, dim, mask, shape):
    check(*qkv(device, *SHAPES[shape], (dim, dim)), **MASKS[mask])


def test_the_rule_catches_a_causal_backward_that_drops_its_last_keys():
    def faulty(q, k, v):
        k, v = (torch.cat([t[:, :-64], t[:, -64:].detach()], 1) for t in (k, v))
        return hopper.fmha(q, k, v, causal=True)[0]

    inputs = qkv("cpu", 2048, 2048, (1, 1), batch=(1,))
    with pytest.raises(AssertionError, match="gradient 1: a row's error"):
        assert_follows(faulty, lambda *args: attention(*args, causal=True)[0], *inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "dims",
    [(1, 1), (20, 36), (64, 64), (72, 72), (96, 96), (128, 128), (192, 128), (64, 200)],
    ids=str,
)
def test_head_dimensions(device, dims, deterministic, dtype):
    check(*qkv(device, 197, 260, dims=dims, dtype=dtype), causal=True, deterministic=deterministic)


@pytest.mark.parametrize("dims", [(260, 260), (384, 64), (512, 512), (64, 300)], ids=str)
def test_wide_heads(device, dims):
    check(*qkv(device, 150, 197, dims=dims), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("batch", "length", "heads", "dim"),
    [(9, 650, (15, 15), 64), (3, 2500, (8, 4), 128), (40, 300, (8, 8), 256), (1, 5000, (6, 3), 64)],
)
def test_many_tiles_for_each_processor(batch, length, heads, dim, deterministic, mask):
    inputs = qkv("cuda", length, length + 77, heads, (dim, dim), (batch,))
    check(*inputs, **MASKS[mask], deterministic=deterministic)


@pytest.mark.parametrize("scale", [0.0, -0.2, 0.5])
def test_any_scale(device, scale):
    check(*qkv(device, 150, 150), softmax_scale=scale, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_softcap(device, dim):
    check(*qkv(device, 200, 300, dims=(dim, dim)), softcap=5.0, softmax_scale=0.5, causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sinks(device, dtype):
    check(*qkv(device, 300, 200), randn(4, device=device, dtype=dtype, grad=True), causal=True)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_alibi(device, shape):
    check(*qkv(device, 200, 300), None, None, torch.rand(shape, device=device) / 4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 4, 150, 197), (150, 197), (2, 1, 1, 197), (4, 150, 1), ()], ids=str
)
def test_bias(device, shape, dtype):
    bias = randn(*shape, device=device, dtype=torch.float32)
    bias = bias > -1 if dtype == torch.bool else bias.masked_fill(bias < -1, -math.inf).to(dtype)
    check(*qkv(device, 150, 197), None, bias)


def test_transposed_bias_with_the_lowest_float(device):
    hidden = torch.rand(197, 150, device=device) < 0.5
    bias = (hidden * torch.finfo(torch.bfloat16).min).bfloat16().T
    check(*qkv(device, 150, 197), None, bias)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((2, 2, 21, 75), torch.bfloat16, {"causal": True}),
        ((2, 21, 75), torch.float32, {"softcap": 3.0}),
        ((2, 1, 1, 75), torch.bfloat16, {"window_size": (30, 3)}),
        ((1, 2, 21, 75), torch.float16, {"deterministic": True, "dropout_p": 0.25}),
    ],
)
def test_the_gradient_of_a_bias(kernel_device, shape, dtype, options):
    bias = randn(*shape, device=kernel_device, dtype=dtype, grad=True)
    sinks = randn(2, device=kernel_device, dtype=torch.float32, grad=True)
    inputs, seed = qkv(kernel_device, 21, 75, (2, 1), (32, 32)), sinks.new_ones((), dtype=int)
    check(*inputs, sinks, bias, None, seed, **options)


@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (2, 1, 5, 7)])
@pytest.mark.parametrize("expands", [False, True])
def test_the_gradient_of_a_bias_sums_what_it_broadcasts(device, shape, expands):
    inputs, bias = qkv(device, 5, 7), randn(*shape, device=device, dtype=torch.float32, grad=True)
    given = bias.expand(2, 4, 5, 7) if expands else bias
    (actual,), (expected,) = (
        torch.autograd.grad(attend(*inputs, None, given)[1].sum(), bias)
        for attend in (hopper.fmha, attention)
    )
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.01)


def test_alibi_slopes_refuse_a_gradient(device):
    tensor = torch.zeros(4, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"alibi_slopes\.requires_grad"):
        hopper.fmha(*qkv(device, 4, 4), alibi_slopes=tensor)


@pytest.mark.parametrize("dim", [64, 128])
def test_dropout(device, dim):
    seed = torch.tensor(-(2**40) - 5, device=device)
    check(
        *qkv(device, 200, 300, dims=(dim, dim)), None, None, None, seed, dropout_p=0.3, causal=True
    )


def test_dropout_drops_its_share_independently(device):
    q = torch.zeros(2, 512, 4, 64, device=device, dtype=torch.bfloat16)
    v = torch.eye(64).to(q)[None, :, None].expand(2, 64, 4, 64)
    first, second = (torch_hopper.fmha(q, q[:, :64], v, dropout_p=0.25) == 0 for _ in range(2))
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.005)
    neighbours = [first.roll(shift, axis) for axis in range(4) for shift in (1, 9)]
    for other in (second, first.roll(8, 1), first.roll(8, 3), *neighbours):
        assert (first & other).float().mean().item() == pytest.approx(0.0625, abs=0.004)
    assert not torch_hopper.fmha(q, q[:, :64], v, dropout_p=1.0).any()


def test_dropout_under_checkpointing(device):
    function = partial(torch_hopper.fmha, dropout_p=0.5, deterministic=True)
    inputs, results = qkv(device, 100, 100), []
    for run in (
        function,
        partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=False),
    ):
        torch.manual_seed(1)
        results.append(run_with_gradients(run, inputs)[:2])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_dropout_changes_with_each_replay_of_a_graph():
    inputs, graph = qkv("cuda", 100, 100, grad=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch_hopper.fmha(*inputs, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.parametrize("offset", [-3000.0, 3000.0])
@pytest.mark.parametrize("dim", [64, 128])
def test_logits_far_from_zero(device, dim, offset):
    q, k, v = qkv(device, 150, 197, dims=(dim, dim), grad=False)
    q[..., 0], k[..., 0] = offset / 8, 8 * dim**0.5
    check(*(t.requires_grad_() for t in (q, k, v)), causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_logits_that_keep_rising(device, dtype):
    q, k, v = qkv(device, 130, 900, grad=False, dtype=dtype)
    q[..., 0], k[..., 0] = 8, torch.linspace(-40, 40, 900)[:, None]
    check(*(t.requires_grad_() for t in (q, k, v)))


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_late_keys_that_outweigh_all_before(device, dim, dropout_p):
    """By a little, and by more than a float's range, for only some of a warp's queries."""
    q, k, v = qkv(device, 130, 900, dims=(dim, dim), grad=False)
    q[..., 0], k[..., 0] = 0, 0
    q[:, ::3, :, 0], k[:, 300:303, :, 0], k[:, 600:603, :, 0] = dim**0.5, 12, 128
    inputs, seed = (t.requires_grad_() for t in (q, k, v)), torch.tensor(7, device=device)
    check(*inputs, None, None, None, seed, dropout_p=dropout_p)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_zero_sizes(device, batch, queries, keys):
    inputs = qkv(device, queries, keys, batch=(batch,))
    check(*inputs)
    check(*inputs, randn(4, device=device, dtype=torch.float32, grad=True))


def test_the_backward_takes_a_merged_output(device):
    """As ring attention calls it: once for each part of the keys."""
    q, k, v = inputs = qkv(device, 150, 400)
    out, lse = (t.detach() for t in hopper.fmha(*inputs))
    grad = torch.randn_like(out)
    parts = [
        hopper.fmha_backward(grad, q, k[:, keys], v[:, keys], out, lse)
        for keys in (slice(170), slice(170, None))
    ]
    grad_q, grad_k, grad_v = zip(*parts, strict=True)
    exact, plain = (
        run_with_gradients(lambda *args: attention(*args)[0], args, [grad])[1]
        for args in (widened(inputs), inputs)
    )
    ours = sum(grad_q), torch.cat(grad_k, 1), torch.cat(grad_v, 1)
    for triple in zip(ours, exact, plain, strict=True):
        assert_accurate(*triple, factor=3)


@pytest.mark.counts_calls
@pytest.mark.parametrize("layout", ["fused", "heads_first", "shared_batch"])
def test_views(device, layout):
    q, k, v = qkv(device, 197, 197, (4, 4), grad=False)
    if layout == "fused":
        q, k, v = torch.stack([q, k, v], 2).unbind(2)
    elif layout == "heads_first":
        q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v))
    else:
        k, v = (t[:1, :, :1].expand_as(t) for t in (k, v))
    check(*(t.requires_grad_() for t in (q, k, v)), causal=True)
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        hopper.fmha(q, k, v)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2


def test_autocast_casts_only_q_k_and_v(device):
    q, k, v = qkv(device, 50, 50, dtype=torch.float32)
    sinks = torch.full((4,), 1.001, device=device)
    with torch.autocast(device, torch.float16):
        actual = hopper.fmha(q, k, v.half(), sinks)
    torch.testing.assert_close(
        actual, hopper.fmha(q.half(), k.half(), v.half(), sinks), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(8, 4, 64)}, "shape of q"),
        ({"k": torch.zeros(2, 8, 2, 32)}, "shape of k"),
        ({"v": torch.zeros(2, 9, 2, 64)}, "shape of v"),
        ({"q": torch.zeros(2, 8, 3, 64)}, "heads of q is 3"),
        ({"v": torch.zeros(2, 8, 2, 513)}, "head dimension of v is 513"),
        ({"v": torch.zeros(2, 8, 2, 64, dtype=torch.int8)}, "dtype of v"),
        ({"sinks": torch.zeros(2)}, "shape of sinks"),
        ({"bias": torch.zeros(3, 8, 8)}, "shape of bias"),
        ({"alibi_slopes": torch.zeros(4)}, "dtype of alibi_slopes"),
        ({"window_size": (-2, 0)}, "window_size"),
        ({"align": "left"}, "align is 'left'"),
        ({"softcap": -1.0}, "softcap"),
        ({"softmax_scale": math.nan}, "softmax_scale"),
        ({"dropout_p": 1.5}, "dropout_p"),
        ({"dropout_p": 0.5}, "dropout_seed"),
    ],
)
def test_refusals(device, change, message):
    for place in (device, "meta"):
        arguments = dict(zip("qkv", qkv(place, 8, 8), strict=True))
        for name, value in change.items():
            if isinstance(value, torch.Tensor):
                value = value.to(
                    place, torch.bfloat16 if value.is_floating_point() else value.dtype
                )
            arguments[name] = value
        with pytest.raises(ValueError, match=message):
            hopper.fmha(**arguments)
