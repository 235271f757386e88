"""The usual spellings of each part become our ops, and what only looks like them stays right."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.blocks import DIM, HEADS, LENGTH, WIDTH, assert_alike, pair, results, sample
from tests.support.optimized_models import calls
from torch_hopper import optimize
from torch_hopper.graphs import residuals
from torch_hopper.models import any_block

HALF = DIM // 2
sdpa = F.scaled_dot_product_attention


def heads(x):
    return x.view(*x.shape[:2], -1, DIM).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], -1)


def rms(x, weight=None):
    out = (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x)
    return out if weight is None else out * weight


def halves(m, x, width=DIM):
    a, b = x.chunk(2, -1)
    return x * m.cos[:, :width] + torch.cat([-b, a], -1) * m.sin[:, :width]


def pairs(m, x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (m.sin * torch.stack([-b, a], -1).flatten(3) + x.float() * m.cos).to(x.dtype)


def filled(m, x):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), m.cos[:, ::2], m.sin[:, 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def backwards(m, x):
    a, b, cos, sin = x[..., :HALF], x[..., HALF:], m.cos[:, :HALF], m.sin[:, :HALF]
    return torch.cat([a * cos + b * sin, b * cos - a * sin], 3)


def regrouped(m, x):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], m.cos[:, :HALF], m.sin[:, :HALF]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def complex_product(m, x):
    table = torch.complex(m.cos[:, :HALF].float(), m.sin[:, :HALF].float())
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * table).flatten(3).type_as(x)


def partial(m, x):
    return torch.cat([x[..., :HALF], halves(m, x[..., HALF:], HALF)], -1)


def two_axes(m, x):
    return torch.cat([halves(m, part, HALF) for part in x.split(HALF, -1)], -1)


def attending(change, norm=lambda m, x: x):
    def block(m, x):
        q, k, v = (heads(layer(x)) for layer in (m.q, m.k, m.v))
        return m.out(merged(sdpa(change(m, norm(m, q)), change(m, norm(m, k)), v, is_causal=True)))

    return block


def joined(m, x):
    q, k, v = m.qkv(m.norm(x)).view(2, -1, 3, HEADS, DIM).permute(2, 0, 3, 1, 4)
    return x + m.out(merged(sdpa(q * 0.3, k, v)))


def cross(m, x):
    q, memory = heads(m.q(x)).contiguous(), x[:, :9].flip(1)
    return m.out(merged(sdpa(q, heads(m.k(memory)), heads(m.v(memory)))))


def flat_norms(m, x):
    q, k = rms(m.q(x), m.weight), rms(m.k(x), m.weight)
    return m.out(merged(sdpa(pairs(m, heads(q)), pairs(m, heads(k)), heads(m.v(x)))))


def two_streams(m, x):
    first = [heads(part) for part in m.qkv(x[:, :4]).chunk(3, -1)]
    second = [heads(layer(rest)) for rest in [x[:, 4:]] for layer in (m.q, m.k, m.v)]
    q, k, v = (
        torch.cat([rms(a, m.head_weight), rms(b)], 2) for a, b in zip(first, second, strict=True)
    )
    return m.out(merged(sdpa(halves(m, q), halves(m, k), v)))


def grouped(m, x):
    q, k, v = (heads(part) for part in m.qkv(x).split([4 * DIM, DIM, DIM], -1))
    k, v = (t[:, :, None].expand(-1, -1, 4, -1, -1).reshape(2, 4, -1, DIM) for t in (k, v))
    return m.wide(merged(sdpa(q, k, v)))


def spelt(m, x, gives_weights=False):
    q, k, v = (heads(part) for part in m.qkv(x).chunk(3, -1))
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
    scores = (q @ k.transpose(-2, -1) / math.sqrt(DIM)).masked_fill(future, -math.inf)
    weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return m.out(merged(weights @ v)), *[weights] * gives_weights


def with_addend(m, x):
    q, k, v = (heads(part) for part in m.qkv(x).chunk(3, -1))
    scores = q @ k.mT * 0.2 + m.cos[:, :LENGTH].expand(2, HEADS, -1, -1)
    return m.out(merged(scores.softmax(-1).to(v.dtype) @ v))


def finite_fill(m, x):
    """The first query sees no key, and so all alike."""
    q, k, v = (heads(part) for part in m.qkv(x).chunk(3, -1))
    scores = q @ k.mT * 0.2 + m.cos.view(-1, 1, LENGTH)[:HEADS].to(q.dtype)
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu()
    return m.out(merged(scores.masked_fill_(future, -1e9).softmax(-1).to(v.dtype) @ v))


def heads_in_batch(m, x, beta=1):
    padding = m.sin.view(-1, 1, 1, LENGTH)[:2] > 1
    q, k, v = (heads(part).flatten(0, 1) for part in m.qkv(x).chunk(3, -1))
    slopes = m.cos.view(-1, 1, LENGTH)[:4]
    scores = slopes.baddbmm(q, k.mT, beta=beta, alpha=0.2).view(2, HEADS, LENGTH, LENGTH)
    scores = scores.masked_fill(padding, -math.inf)
    out = torch.bmm(scores.view(4, LENGTH, LENGTH).softmax(-1), v)
    return m.out(merged(out.view(2, HEADS, LENGTH, DIM)))


def modulated(m, x):
    scale, shift, gate = m.qkv(x[:, :1]).chunk(3, -1)
    y = (F.layer_norm(x.float(), [WIDTH]) * (1 + scale) + shift).type_as(x)
    return (x.float() + gate * m.out(F.gelu(m.q(y)))).type_as(x)


def modulated_late(m, x):
    scale, shift, _ = m.qkv(x[:, 0]).chunk(3, 1)
    return F.layer_norm(x, [WIDTH]) * (1 + scale)[:, None] + shift[:, None]


def parallel(m, x):
    return m.wide(torch.cat([m.v(x), F.silu(m.q(x))], -1))


def norms_after(m, x):
    centred = (y := x + rms(m.q(x), 1 + m.weight)) - y.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-3) + m.weight


def in_place(m, x):
    out = m.out(F.relu(m.q(m.norm(x)), inplace=True).square())
    out += x
    return out


def adapted(m, x):
    return m.q(x) + F.linear(F.linear(x, m.k.weight[:8]), m.v.weight[:, :8]) * 0.5


ATTENTION = {"_project": 2, "fmha": 1}
ROTATED = ATTENTION | {"_joined_heads": 1}
BLOCKS = {
    **{f.__name__: (attending(f), ROTATED) for f in (halves, pairs, filled, backwards, partial)},
    "complex": (attending(complex_product), {"fmha": 1, "_joined_heads": 2}),
    "regrouped": (attending(regrouped), {"fmha": 1, "_joined_heads": 2}),
    "two_axes": (attending(two_axes), {"fmha": 1, "_joined_heads": 4}),
    "head_norms": (attending(halves, lambda m, x: rms(x, m.head_weight)), ROTATED),
    "joined": (joined, ATTENTION | {"layer_norm": 1}),
    "cross": (cross, ATTENTION | {"_project": 3}),
    "flat_norms": (flat_norms, ROTATED),
    "two_streams": (two_streams, ROTATED | {"_project": 3}),
    "grouped": (grouped, ATTENTION),
    **{f.__name__: (f, ATTENTION) for f in (spelt, with_addend, finite_fill, heads_in_batch)},
    "one_head": (lambda m, x: m.out((m.q(x) @ x.mT / 8).softmax(-1) @ x), ATTENTION),
    "lone_layer": (lambda m, x: (x @ m.q.weight.T).tanh(), {"_project": 1}),
    "modulated": (modulated, {"_modulated_norm": 1, "_gated_mlp": 1}),
    "modulated_late": (modulated_late, {"_modulated_norm": 1}),
    "parallel": (parallel, {"_gated_mlp": 1, "_project": 2}),
    "norms_after": (norms_after, {"_norm_then_add": 1, "layer_norm": 1}),
    "in_place": (in_place, {"layer_norm": 1, "_gated_mlp": 1}),
    "adapted": (adapted, {"_project": 1}),
    "exact_gate": (lambda m, x: m.out(m.k(x) * F.gelu(m.q(x))), {"_gated_mlp": 1}),
}
LEFT = {f"aten::{name}" for name in ("linear", "matmul", "softmax", "rsqrt", "gelu", "silu", "add")}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_part_is_found(name):
    function, expected = BLOCKS[name]
    ours, plain = pair(function)
    assert_alike(ours, plain)
    for has_gradients in (True, False):
        with torch.set_grad_enabled(has_gradients):
            ours(x := sample().requires_grad_())  # new calls are tried on tensors without rows
            made = calls(lambda x=x: ours(x))
        assert made.items() >= expected.items() and not made.keys() & LEFT, made


@pytest.mark.parametrize("autocast", [False, True])
def test_the_parts_in_16_bits(device, autocast):
    for name, (function, _) in BLOCKS.items():
        ours, plain = pair(function, device, torch.float32 if autocast else torch.bfloat16)
        exact = results(copy.deepcopy(plain).float(), sample().bfloat16())
        with torch.autocast(device, torch.bfloat16, autocast):
            found = [results(block, sample().bfloat16()) for block in (ours, plain)]
        for actual, theirs, expected in zip(*found, exact, strict=True):
            limit = 3 * (theirs - expected).norm() + 0.01 * expected.norm() + 0.02
            assert actual.dtype == theirs.dtype and (actual - expected).norm() <= limit, name


@pytest.mark.parametrize("name", ["filled", "two_streams", "modulated", "with_addend"])
def test_a_compiled_block_gets_the_same_ops(name):
    ours, _ = pair(BLOCKS[name][0], dtype=torch.bfloat16)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(ours, sample(), compiled), results(ours, sample()))
    made = calls(lambda: results(ours, sample(), compiled))
    assert made.items() >= BLOCKS[name][1].items()


def test_an_addend_may_be_written_before_the_backward():
    def run(block, x):
        out = block(x)
        block.cos.add_(block.sin)
        return out

    blocks = pair(with_addend)
    for _ in range(3):
        found = [results(m, sample(), lambda x, m=m: run(m, x)) for m in blocks]
        torch.testing.assert_close(*found, rtol=1e-4, atol=2e-4)


@pytest.mark.gpu
def test_a_small_call_without_a_tape_keeps_pytorchs_attention(monkeypatch):
    monkeypatch.setattr(any_block, "LEAST_WORK", 1e8)
    ours, x = pair(joined, "cuda", torch.bfloat16)[0], sample().to("cuda", torch.bfloat16)
    assert not calls(lambda: ours(x))["fmha"]
    ours(x)
    assert calls(lambda: ours(x))["fmha"] == 1
    ours.q.register_forward_hook(lambda *_: None)
    assert not calls(lambda: ours(x))["fmha"]
    assert calls(lambda: ours(x.repeat(1, 32, 1)))["fmha"] == 1


def test_a_stream_is_rescaled_to_pytorchs_bits(device, monkeypatch):
    monkeypatch.setattr(residuals, "_LEAST_RESCALED", 1)
    ours, plain = pair(lambda m, x: (x * 3).mul_(m.cos[0, :1]), device, torch.bfloat16)
    for _ in range(3):
        found = [results(block, sample())[:2] for block in (ours, plain)]
        torch.testing.assert_close(*found, rtol=0, atol=0)
    assert calls(lambda: results(ours, sample()))["_scale_gradient"] == 2


def unrotated(m, x, cos, sin, sign=-1, swap=False):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([sign * a, b] if swap else [b if sign > 0 else -b, a], -1) * sin


LOOKALIKES = {
    "no_minus": attending(lambda m, x: unrotated(m, x, m.cos, m.sin, 1)),
    "no_swap": attending(lambda m, x: unrotated(m, x, m.cos, m.sin, swap=True)),
    "learnt_table": attending(lambda m, x: unrotated(m, x, m.cos * m.head_weight, m.sin)),
    "table_by_head": attending(lambda m, x: unrotated(m, x, m.cos[:HEADS, None], m.sin)),
    "other_x": attending(lambda m, x: x * m.cos + unrotated(m, x * 2, 0, 1) * m.sin),
    "norm_of_tokens": attending(halves, lambda m, x: rms(x.transpose(2, 3)).transpose(2, 3)),
    "other_power": lambda m, x: m.q(x * (x.pow(2).mean(-1, keepdim=True) + 1).pow(-0.25)),
    "other_square": lambda m, x: m.q(x * ((x * 2).pow(2).mean(-1, keepdim=True) + 1).rsqrt()),
    "heads_by_turns": lambda m, x: sdpa(
        *m.qkv(x).view(2, -1, HEADS, 3, DIM).permute(3, 0, 2, 1, 4)
    ),
    "keys_first": lambda m, x: sdpa(*(heads(t) for t in m.qkv(x).chunk(3, -1)[::-1])),
    "no_transpose": lambda m, x: sdpa(*(t(x).view(2, HEADS, -1, DIM) for t in (m.q, m.k, m.v))),
    "keys_as_values": lambda m, x: sdpa(heads(m.q(x)), *[heads(m.k(x))] * 2),
    "scaled_values": lambda m, x: sdpa(heads(m.q(x)), *[heads(m.k(x) * 2)] * 2),
    "weights_given": lambda m, x: spelt(m, x, True),
    "no_addend": lambda m, x: heads_in_batch(m, x, 0),
    "half_an_addend": lambda m, x: heads_in_batch(m, x, 0.5),
    "high_fill": lambda m, x: (m.q(x) @ x.mT).masked_fill(m.cos[:, :12] > 0, -2).softmax(-1) @ x,
    "two_biases": lambda m, x: (m.q(x) @ x.mT / 8 + m.cos[:, :12] + x[..., :1]).softmax(-1) @ x,
    "two_masks": lambda m, x: (m.q(x) @ x.mT / 8 + m.cos[:, :12] + m.sin[0, :12]).softmax(-1) @ x,
    "scaled_bias": lambda m, x: ((m.q(x) @ x.mT + m.cos[:, :12]) / 8).softmax(-1) @ x,
    "detached": lambda m, x: x.detach() + m.out(F.gelu(m.q(x)).detach()),
    "gate_of_two": lambda m, x: m.out(F.silu(m.q(x)) * m.k(x.flip(1))),
    "stream_twice": lambda m, x: (y := m.q(m.norm(x))) + y + x + x,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays_right(name):
    assert_alike(*pair(LOOKALIKES[name]))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_layer(norm_first):
    options = {"dropout": 0.0, "batch_first": True, "norm_first": norm_first}
    plain = nn.TransformerDecoderLayer(WIDTH, HEADS, 96, **options)
    plain.weight = plain.norm1.weight
    optimize(ours := copy.deepcopy(plain))
    padding = torch.arange(9) > torch.tensor([[5], [9]])

    def run(layer):
        return lambda x: layer(x, x[:, :9] * 2, memory_key_padding_mask=padding)

    found = [results(layer, sample(), run(layer)) for layer in (ours, plain)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    made = calls(lambda: run(ours)(sample()))
    assert (made["fmha"], made["_gated_mlp"]) == (2, 1)
