"""Norms, RoPE and joined streams between the projections and attention."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.accuracy import assert_follows, randn, run_with_gradients
from torch_hopper.blocks.heads import Angles, Stream, attend_joined, latent_heads, split_heads
from torch_hopper.blocks.norm import Norm
from torch_hopper.functional.described_attention import AttentionCall, attend


def rotated(x, angles):
    if angles is None:
        return x

    def halves(part):
        return (part[..., ::2], part[..., 1::2]) if angles.interleaved else part.chunk(2, -1)

    tables = (table.unsqueeze(-2) for table in angles[:2])
    cos, sin = (halves(table) if angles.is_full else (table, table) for table in tables)
    start, stop = angles.start, angles.start + 2 * cos[0].shape[-1]
    a, b = halves(x[..., start:stop])
    pair = a * cos[0] - b * sin[0], b * cos[1] + a * sin[1]
    part = torch.stack(pair, -1).flatten(-2) if angles.interleaved else torch.cat(pair, -1)
    return torch.cat([x[..., :start], part.to(x.dtype), x[..., stop:]], -1)


def plain_heads(streams, counts, angles):
    def heads_of(stream):
        heads = stream.projected.unflatten(-1, (sum(counts), -1)).split(counts, 2)
        for x, norm in zip(heads, stream.norms, strict=True):
            rows = x.flatten(2) if stream.is_flat else x
            yield F.rms_norm(rows, rows.shape[-1:], norm.weight, 1e-6).view(x.shape) if norm else x

    q, k, v = (torch.cat(parts, 1) for parts in zip(*map(heads_of, streams), strict=True))
    heads = rotated(q, angles), rotated(k, angles), v
    return [x if count else None for x, count in zip(heads, counts, strict=True)]


def tables(device, length, pairs):
    """The two parts of a complex one."""
    turns = torch.polar(torch.ones(length, pairs), torch.randn(length, pairs)).to(device)
    return turns.real, turns.imag


@pytest.mark.parametrize(
    ("lengths", "counts", "width", "norms", "rope", "is_flat"),
    [
        ((3, 10), (2, 2, 2), 32, "ww-", (16, True, 0), False),
        ((3, 10), (2, 2, 2), 32, "ww-", (32, True, 0, True), False),
        ((9,), (2, 1, 1), 512, "ww1", (128, False, 16, True), False),
        ((9,), (2, 2, 2), 20, "---", (12, False, 0, True), False),
        ((9,), (2, 2, 2), 20, "---", (12, True, 0, True), False),
        ((0, 10), (2, 2, 2), 32, "ww-", None, False),
        ((9,), (4, 1, 1), 32, "ww1", (8, False, 0), False),
        ((9,), (2, 2, 2), 20, "1w-", (6, False, 0), False),
        ((9,), (3, 0, 0), 64, "---", (16, False, 16), False),
        ((9,), (3, 0, 0), 24, "w--", (8, True, 8), False),
        ((9,), (0, 2, 2), 32, "-w-", None, False),
        ((9,), (3, 3, 3), 32, "ww-", (16, True, 0), True),
        ((9,), (5, 1, 1), 128, "w1-", (32, False, 0), True),
        ((9,), (0, 3, 3), 24, "-w-", None, True),
    ],
)
def test_split_heads(kernel_device, lengths, counts, width, norms, rope, is_flat):
    """A norm has a weight (w), or none (1)."""
    lengths = [length * (101 if kernel_device == "cuda" else 1) for length in lengths]

    def new(*shape):
        return randn(*shape, device=kernel_device, grad=True)

    def on(function):
        def run(projected, weights, table):
            streams = [
                Stream(x, tuple(map(norm_of, norms, own)), is_flat)
                for x, own in zip(projected, weights, strict=True)
            ]
            return function(streams, counts, rope and Angles(*table, *rope[1:]))

        return run

    def norm_of(kind, weight):
        return None if kind == "-" else Norm(weight, None, False, 1e-6)

    projected = [new(2, length, sum(counts) * width) for length in lengths]
    sizes = [width * (count if is_flat else 1) for count in counts]
    weights = [
        [new(size) if kind == "w" else None for kind, size in zip(norms, sizes, strict=True)]
        for _ in lengths
    ]
    table = rope and tables(kernel_device, sum(lengths), rope[0])
    assert_follows(on(split_heads), on(plain_heads), projected, weights, table)


def test_learned_tables_get_their_gradient():
    def on(function):
        norms = Norm(None, None, False, 1e-6), None, None
        return lambda x, *table: function([Stream(x, norms)], (1, 1, 1), Angles(*table))

    inputs = (randn(*shape, device="cpu", grad=True) for shape in ((2, 5, 48), (5, 8), (5, 8)))
    assert_follows(on(split_heads), on(plain_heads), *inputs)


def test_latent_heads(kernel_device):
    def plain(q, kv, shared_key, angles):
        k = torch.cat([kv[..., :32], shared_key[:, :, None].expand(-1, -1, 3, -1)], -1)
        return rotated(q, angles), rotated(k, angles), kv[..., 32:]

    def on(function):
        return lambda q, kv, key, *table: function(q, kv, key, Angles(*table, True, 32))

    shapes = (2, 7, 3, 48), (2, 7, 3, 56), (2, 7, 16)
    inputs = (randn(*shape, device=kernel_device, grad=True) for shape in shapes)
    args = *inputs, *tables(kernel_device, 7, 8)
    assert_follows(on(latent_heads), on(plain), *args)
    compiled = torch.compile(on(latent_heads), backend="aot_eager", fullgraph=True)
    assert_follows(compiled, on(plain), *args)


@pytest.mark.parametrize(
    ("counts", "width", "length"),
    [((2, 2, 2), 64, 20), ((0, 1, 1), 64, 900), ((4, 1, 1), 64, 20), ((1, 1, 1), 20, 9)],
)
def test_joined_gradients_are_those_of_attention(kernel_device, counts, width, length):
    call = AttentionCall(length, causal=bool(counts[0]))
    projected = randn(1, length, sum(counts) * width, device=kernel_device, grad=True)
    q = None if counts[0] else randn(1, 20, 1, width, device=kernel_device, grad=True)

    def apart(projected, q):
        own, k, v = split_heads([Stream(projected)], counts)
        return attend(call, own if q is None else q, k, v)

    *expected, grads = run_with_gradients(apart, (projected, q))
    found = run_with_gradients(
        lambda x, q: attend_joined(call, x, counts, q), (projected, q), grads
    )
    torch.testing.assert_close(found[:2], expected)
