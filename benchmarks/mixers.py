"""The token mixers, forward plus backward, beside their peers and their limit.

`limit` is no peer: it copies the bytes that the op must move. fla joins where it is installed, and
tunes for minutes. Each op is first checked against its reference on a short slice.
"""

import importlib.util
from functools import partial
from importlib import import_module
from itertools import accumulate

import torch
import torch.nn.functional as F
from contest import randn
from layers import both_ways, main

import torch_hopper

HAS_FLA = importlib.util.find_spec("fla") is not None
DOCUMENTS = [9564, 388, 4840, 11000, 132, 2560, 1213, 3071]  # 32,768 tokens
# (lengths, key heads, value heads, a gate for each channel): Qwen3.5-35B thrice, then GLM-5.3-Flash
DELTA = [(lengths, 16, 32, False) for lengths in ([8192] * 4, [32768], DOCUMENTS)]
DELTA += [([8192] * 2, 64, 64, True)]
STATE_SPACE = [([4096] * 4, 8), ([16384], 1), (DOCUMENTS, 8)]  # (lengths, groups)
CONVOLUTION = [[8192] * 4, DOCUMENTS]
GATED_NORM = [  # Qwen3.5, Nemotron-H and Granite
    ((32768, 32, 128), {}),
    ((16384, 8192), {"gate_first": True, "groups": 8}),
    ((16384, 8192), {"gate_first": True}),
]
DECODED_SEQUENCES = 256
CHECKED_TOKENS = 200


def layout(lengths):
    """A name, the leading dimensions, and cu_seqlens if the lengths differ."""
    if len(set(lengths)) == 1:
        return f"{len(lengths)}x{lengths[0]}", (len(lengths), lengths[0]), None
    bounds = torch.tensor([0, *accumulate(lengths)], device="cuda", dtype=torch.int32)
    return f"packed{sum(lengths)}", (1, sum(lengths)), bounds


def copying(moved_bytes):
    return {
        "limit": partial(
            torch.Tensor.copy_, *torch.empty(2, moved_bytes // 256 * 32, device="cuda")
        )
    }


def limit(out, *inputs):
    """Inputs are read twice and get gradients. `out` is written, and its gradient read."""
    return copying(3 * sum(tensor.nbytes for tensor in inputs) + 2 * out.nbytes)


def checked(op, bounds, *inputs, **options):
    """Our op both ways, on inputs in fla's layout, where packed sequences are a batch of one."""
    first = [(x[:1, :CHECKED_TOKENS] if x.dim() > 2 else x).detach() for x in inputs]
    ours, reference = (
        both_ways(op, *(x.to(device).detach() for x in first), **options)().float().cpu()
        for device in ("cuda", "cpu")
    )
    error = (ours - reference).norm() / reference.norm()
    assert error < 2e-2, f"{op.__name__} differs from its reference by {error}"

    def packed(*inputs):
        return op(*(x.squeeze(0) for x in inputs), cu_seqlens=bounds, **options)[None]

    return both_ways(partial(op, **options) if bounds is None else packed, *inputs)


def rates_of(heads):
    """Long memories too. All are above -5."""
    return -torch.logspace(-4, 0.69, heads, device="cuda")


def delta_inputs(rows, key_heads, heads, gates_channels, dim=128):
    q, k, v = (randn(*rows, count, dim) for count in (key_heads, key_heads, heads))
    rates = rates_of(heads)[:, None] if gates_channels else rates_of(heads)
    g = randn(*v.shape[: 3 + gates_channels]).float().sigmoid() * rates
    return q, k, v, g, randn(*rows, heads).sigmoid()


def fla_delta_rule(q, k, v, g, beta, cu_seqlens):
    by_channel = partial(import_module("fla.ops.kda").chunk_kda, safe_gate=True)
    by_head = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    kernel = by_channel if g.dim() == 4 else by_head
    return kernel(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)[0]


def delta_rule(with_peers):
    for lengths, key_heads, heads, gates_channels in DELTA:
        name, rows, bounds = layout(lengths)
        inputs, peers = delta_inputs(rows, key_heads, heads, gates_channels), {}
        if with_peers and HAS_FLA:
            peers["fla"] = both_ways(fla_delta_rule, *inputs, cu_seqlens=bounds)
        ours = checked(torch_hopper.gated_delta_rule, bounds, *inputs, qk_l2norm=True)
        name += f"-{key_heads}x{heads}-{'channel' if gates_channels else 'scalar'}"
        yield name, 18 * 128 * inputs[2].numel(), ours, peers, limit(inputs[2], *inputs)


def state_space_inputs(rows, groups, heads=128, dim=64, state=128):
    b, c = (randn(*rows, groups, state) * state**-0.5 for _ in "bc")
    return randn(*rows, heads, dim), randn(*rows, heads).sigmoid(), rates_of(heads), b, c


def fla_state_space(x, dt, a, b, c, cu_seqlens):
    """It has no groups, so b and c are copied to every head."""
    q, k = (tensor.repeat_interleave(x.shape[2] // b.shape[2], 2) for tensor in (c, b))
    kernel = import_module("fla.ops.simple_gla").fused_chunk_simple_gla
    return kernel(q, k, x * dt[..., None], g=dt.float() * a, scale=1.0, cu_seqlens=cu_seqlens)[0]


def state_space(with_peers):
    for lengths, groups in STATE_SPACE:
        name, rows, bounds = layout(lengths)
        inputs, peers = state_space_inputs(rows, groups), {}
        if with_peers and HAS_FLA:
            peers["fla"] = both_ways(fla_state_space, *inputs, cu_seqlens=bounds)
        ours, x = checked(torch_hopper.mamba2_scan, bounds, *inputs), inputs[0]
        yield f"{name}-{groups}groups", 12 * 128 * x.numel(), ours, peers, limit(x, *inputs)


def plain_convolution(x, weight, positions):
    rows, taps = F.pad(x.flatten(0, 1), (0, 0, 3, 0)).float(), weight.float()
    terms = [rows[i : i + len(positions)] * taps[:, i] * (positions >= 3 - i) for i in range(4)]
    return F.silu(sum(terms)).to(x.dtype).view_as(x)


def fla_convolution(x, weight, cu_seqlens):
    kernel = import_module("fla.modules.causal_conv1d").causal_conv1d
    return kernel(x, weight, activation="silu", cu_seqlens=cu_seqlens)[0]


def short_conv(with_peers, width=8192):
    for lengths in CONVOLUTION:
        name, rows, bounds = layout(lengths)
        x, weight, peers = randn(*rows, width), randn(width, 4) / 2, {}
        if with_peers:
            positions = torch.cat([torch.arange(n, device="cuda") for n in lengths])[:, None]
            compiled = torch.compile(plain_convolution, dynamic=False)
            peers["inductor"] = both_ways(compiled, x, weight, positions)
        if with_peers and HAS_FLA:
            peers["fla"] = both_ways(fla_convolution, x, weight, cu_seqlens=bounds)
        ours = checked(torch_hopper.causal_conv1d, bounds, x, weight, activation="silu")
        yield f"{name}x{width}", 24 * x.numel(), ours, peers, limit(x, x, weight)


def plain_gated_norm(x, gate, weight, gate_first=False, groups=1):
    factor = F.silu(gate.float())
    rows = (x * factor if gate_first else x.float()).unflatten(-1, (groups, -1))
    out = F.rms_norm(rows, rows.shape[-1:], eps=1e-6).flatten(-2) * weight
    return (out if gate_first else out * factor).to(x.dtype)


def gated_norm(with_peers):
    """Its rates are bytes, and not FLOPs."""
    for shape, options in GATED_NORM:
        inputs, peers = (randn(1, *shape), randn(1, *shape), randn(shape[-1])), {}
        if with_peers:
            compiled = torch.compile(plain_gated_norm, dynamic=False)
            peers["inductor"] = both_ways(compiled, *inputs, **options)
        ours, x = checked(torch_hopper.gated_rms_norm, None, *inputs, **options), inputs[0]
        name = "x".join(map(str, shape)) + f"-{options.get('groups', 1)}groups"
        yield name, 8 * x.nbytes, ours, peers, limit(x, *inputs)


def decoding(_with_peers):
    """One token on a state, forward only. Its rates are bytes, and not FLOPs."""
    rows, many = (DECODED_SEQUENCES, 1), (16 * DECODED_SEQUENCES, 1)
    cases = {
        torch_hopper.gated_delta_rule: (delta_inputs(rows, 16, 32, False), (32, 128, 128)),
        torch_hopper.mamba2_scan: (state_space_inputs(rows, 8), (128, 64, 128)),
        partial(torch_hopper.causal_conv1d, activation="silu"): (
            (randn(*many, 8192), randn(8192, 4)),
            (8192, 3),
        ),
    }
    for op, (inputs, shape) in cases.items():
        state = randn(len(inputs[0]), *shape)
        state = state if len(shape) == 2 else state.float()
        ours = partial(op, *inputs, state=state)
        moved = 2 * state.nbytes + ours().nbytes + sum(tensor.nbytes for tensor in inputs)
        yield getattr(op, "func", op).__name__, moved, ours, {}, copying(moved)


FAMILIES = {f.__name__: f for f in (delta_rule, state_space, short_conv, gated_norm, decoding)}

if __name__ == "__main__":
    main(FAMILIES, __doc__)
