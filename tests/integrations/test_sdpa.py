"""Our SDPA, and our entry in PyTorch's flash-attention registry."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torch_hopper
from tests.support.accuracy import assert_accurate, assert_follows, randn, widened
from tests.support.plain_attention import attention, packed_attention
from torch_hopper.integrations import sdpa

aten = torch.ops.aten
ours = torch_hopper.scaled_dot_product_attention


def plain(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


def stepwise(q, k, v, attn_mask=None, is_causal=False, scale=None, **_):
    """PyTorch's math backend computes in fp32, which the accuracy rule does not ask of a kernel."""
    rows = (tensor.transpose(1, 2) for tensor in (q, k, v))
    options = {"causal": is_causal, "softmax_scale": scale, "align": "top_left"}
    return attention(*rows, None, attn_mask, **options)[0].transpose(1, 2)


def qkv(device, queries=40, keys=40, kv_heads=4):
    shapes = (2, 4, queries, 64), *[(2, kv_heads, keys, 64)] * 2
    return [randn(*shape, device=device, grad=True) for shape in shapes]


def test_accuracy(device):
    options = {"is_causal": True, "scale": 0.2, "enable_gqa": True}
    assert_follows(partial(ours, **options), partial(stepwise, **options), *qkv(device, 33, 50, 2))
    assert_follows(ours, stepwise, *qkv(device), torch.rand(2, 1, 1, 40).to(device) < 0.8)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((2, 4), (2, 4), (2, 4), None, {"is_causal": True}),
        ((), (), (), (), {"scale": 0.3}),
        ((3,), (3,), (3,), (3,), {}),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (3, 1), {}),
        ((2, 4), (1, 1), (4,), (2, 1), {}),
        ((1, 1), (2, 4), (2, 4), None, {}),
        ((2, 12), (2, 2), (2, 3), (12,), {"enable_gqa": True}),
    ],
)
def test_shapes_broadcast_as_in_pytorch(q, k, v, mask, options):
    new = partial(randn, device="cpu", dtype=torch.float64)
    args = new(*q, 5, 8, grad=True), new(*k, 7, 8, grad=True), new(*v, 7, 3, grad=True)
    mask = None if mask is None else new(*mask, 5, 7)
    outputs = [function(*args, mask, **options) for function in (ours, plain)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), args) for out in outputs))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias_objects(bias, diagonal):
    args = [tensor.double() for tensor in qkv("cpu", 5, 7)]
    expected = plain(*args, torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(ours(*args, bias(5, 7)), expected)


def test_dropout_follows_the_generator():
    args = qkv("cpu")
    first, second = ours(*args, dropout_p=0.5), ours(*args, dropout_p=0.5)
    torch.manual_seed(0)
    assert torch.equal(ours(*qkv("cpu"), dropout_p=0.5), first) and not torch.equal(first, second)


def test_compiles_to_one_graph_for_all_lengths():
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (9, 17):
            args = qkv("cpu", length, length + 1)
            assert torch.equal(compiled(*args, is_causal=True), ours(*args, is_causal=True))


def test_refusals():
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(*qkv("cpu", kv_heads=2))


@pytest.fixture
def active(device):
    """ATen has these ops only for CUDA, so on the CPU the same overrides go under its key."""
    if device == "cpu":
        overrides = sdpa._Overrides("CPU")
        yield
        overrides.remove()
    else:
        sdpa.register(activate=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            yield
        registry.restore_flash_attention_impl()


def test_registering_activates_nothing():
    sdpa.register()
    assert "hopper" in registry.list_flash_attention_impls()
    assert registry.current_flash_attention_impl() is None
    sdpa.register(activate=True)
    assert registry.current_flash_attention_impl() == "hopper"
    registry.restore_flash_attention_impl()


def flash(q, k, v, dropout_p=0.0):
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, True)[0]


def test_the_flash_op(device, active):
    args = qkv(device, kv_heads=2)
    assert_follows(flash, partial(stepwise, is_causal=True), *args)
    out = flash(*args)
    results = out, *torch.autograd.grad(out.sum(), args)
    assert all(result.is_contiguous() for result in results), "as ATen's fakes promise"


def test_the_backward_of_the_flash_op_repeats_its_dropout(device, active):
    q, k, _ = qkv(device, 64, 64)
    identity = torch.eye(64).to(q).repeat(2, 4, 1, 1).requires_grad_()
    weights = flash(q, k, identity, 0.5)
    (transposed,) = torch.autograd.grad(weights, identity, identity)
    assert torch.equal(weights == 0, transposed.mT == 0)
    assert 0.2 < (weights != 0).float().mean() < 0.3


def packed_inputs(device):
    ends = torch.tensor([0, 30, 70], dtype=torch.int32, device=device)
    return *(randn(70, 4, 64, device=device, grad=True) for _ in range(3)), ends, ends, 40, 40


@pytest.mark.parametrize("window_size", [(-1, 0), (5, 2)])
def test_varlen_attn(device, active, window_size):
    options = {"window_size": window_size}
    assert_follows(
        partial(varlen.varlen_attn, **options),
        lambda *args: packed_attention(*args, **options)[0],
        *packed_inputs(device),
    )


def test_the_flash_op_refuses_what_it_cannot_honour(device, active):
    args = *packed_inputs(device), 0.0, False
    with pytest.raises(ValueError, match="alibi_slopes"):
        aten._flash_attention_forward(*args, False, alibi_slopes=torch.ones(4, device=device))
    with pytest.raises(ValueError, match="return_debug_mask"):
        aten._flash_attention_forward(*args, True)


def flash_forward(*args, causal=False, **keywords):
    """The override itself, since the op of torch 2.11 lacks some of its keywords."""
    return sdpa._forward(*args, 0.0, causal, False, **keywords)[:2]


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="needs a newer torch")
def test_varlen_attn_out(device, active):
    args = [t.detach() if isinstance(t, torch.Tensor) else t for t in packed_inputs(device)]
    out = torch.full_like(args[0], torch.nan)
    options = {"window_size": (-1, 0), "return_aux": varlen.AuxRequest(lse=True)}
    _, lse = varlen.varlen_attn_out(out, *args, **options)
    expected = torch_hopper.fmha_varlen(*args, causal=True, return_lse=True)
    assert torch.equal(out, expected[0]) and torch.equal(lse, expected[1])
    with pytest.raises(ValueError, match="shape of out"):
        varlen.varlen_attn_out(out[1:], *args)


@pytest.mark.parametrize("paged", [False, True])
def test_only_the_used_keys_are_read(device, paged):
    int32 = partial(torch.tensor, dtype=torch.int32, device=device)
    q, (k, v) = randn(9, 4, 64, device=device), randn(2, 3, 32, 2, 64, device=device)
    used, query_ends = [20, 32, 7], int32([0, 5, 6, 9])
    tight = [torch.cat([t[row, :n] for row, n in enumerate(used)]) for t in (k, v)]
    plain = q, *tight, query_ends, int32([0, 20, 52, 59]), 5, 32
    for row, length in enumerate(used):
        k[row, length:] = v[row, length:] = torch.nan
    keywords = {"seqused_k": int32(used)}
    if paged:
        keywords["block_table"] = int32([[5, 4], [3, 2], [1, 0]])
    k, v = (t.view(6, 16, 2, 64).flip(0) if paged else t.flatten(0, 1) for t in (k, v))
    key_ends = None if paged else int32([0, 32, 64, 96])
    out, lse = flash_forward(q, k, v, query_ends, key_ends, 5, 32, causal=True, **keywords)
    exact = packed_attention(*widened(plain), causal=True)
    assert_accurate(out, exact[0], packed_attention(*plain, causal=True)[0])
    torch.testing.assert_close(lse.double(), exact[1], rtol=0, atol=1e-2)


@pytest.mark.parametrize("left", [None, 700])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_one_split_is_batch_invariant(device, head_dim, left):
    """On a GPU, the totals would otherwise choose another tiling, or another order of the keys."""
    rest, heads = (16384, 16) if device == "cuda" else (200, 2)
    q, k, v = randn(3, rest + 600, heads, head_dim, device=device)

    def last(*bounds):
        ends = torch.tensor(bounds, dtype=torch.int32, device=device)
        rows = (tensor[-bounds[-1] :] for tensor in (q, k, v))
        options = {"causal": True, "window_size_left": left, "num_splits": 1}
        out, lse = flash_forward(*rows, ends, ends, bounds[-1], bounds[-1], **options)
        return out[-600:], lse[:, -600:]

    alone, in_batch = last(0, 600), last(0, rest, rest + 600)
    assert all(map(torch.equal, alone, in_batch))
    rows = [tensor[None, -600:] for tensor in (q, k, v)]
    expected = (attention(*args, causal=True)[0][0] for args in (widened(rows), rows))
    assert_accurate(alone[0], *expected)


def test_the_backward_takes_a_gradient_of_the_lse():
    q, k, v, *sequences = widened(packed_inputs("cpu"))
    out, lse = torch_hopper.fmha_varlen(q, k, v, *sequences, return_lse=True)
    grads = torch.randn_like(out), torch.randn_like(lse)
    saved = grads[0], q, k, v, out, lse, *sequences, 0.0, False, None, None
    with torch.no_grad():
        gradients = sdpa._backward(*saved, grad_logsumexp=grads[1])
    expected = torch.autograd.grad(packed_attention(q, k, v, *sequences), (q, k, v), grads)
    torch.testing.assert_close(gradients, expected)


def reaches_us(function, *args, **options):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args, **options).sum().backward()
    names = {event.name for event in profile.events() if event.name.startswith("hopper::")}
    assert len(names) in (0, 2), f"one direction without the other: {names}"
    return bool(names)


@pytest.mark.gpu
def test_when_pytorch_routes_to_us():
    torch_sdpa, args = F.scaled_dot_product_attention, qkv("cuda")
    sdpa.register(activate=True)
    try:
        by_default = SDPBackend(torch._fused_sdp_choice(*args))
        print(f"torch {torch.__version__} picks {by_default.name} by default")
        assert reaches_us(torch_sdpa, *args) == (by_default == SDPBackend.FLASH_ATTENTION)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            assert reaches_us(varlen.varlen_attn, *packed_inputs("cuda"))
            assert reaches_us(torch_sdpa, *args, is_causal=True)
            assert reaches_us(torch_sdpa, *args, dropout_p=0.1)
            assert reaches_us(torch_sdpa, *qkv("cuda", kv_heads=2), enable_gqa=True)
            assert reaches_us(torch_sdpa, *qkv("cuda", keys=50))
            assert not reaches_us(torch_sdpa, *qkv("cuda", keys=50), is_causal=True)
            assert not reaches_us(torch_sdpa, *args, torch.ones(40, 40, device="cuda").bool())
            assert not reaches_us(torch_sdpa, *args[:2], args[2][..., :32])
    finally:
        registry.restore_flash_attention_impl()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert not reaches_us(torch_sdpa, *args)
