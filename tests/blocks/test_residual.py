"""Modulated norms, gated sums, and norms beside a residual add."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.ops.gemm.test_gemm import every_plan
from tests.support.accuracy import assert_accurate, assert_follows, randn, run_with_gradients
from torch_hopper.blocks import heads, residual
from torch_hopper.blocks.linear import Linear, project
from torch_hopper.blocks.mlp import Mlp
from torch_hopper.blocks.norm import Norm
from torch_hopper.blocks.one_call import OneCall, Place
from torch_hopper.functional.described_attention import AttentionCall, attend

BF16, FP32 = torch.bfloat16, torch.float32


def plain_norm(x, weight, bias, centred):
    weight, bias = (t if t is None else t.to(x.dtype) for t in (weight, bias))
    if centred:
        return F.layer_norm(x, x.shape[-1:], weight, bias, 1e-6)
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def sizes_on(device):
    return (3, 1100, 3072) if device == "cuda" else (3, 21, 40)


@pytest.mark.parametrize(
    ("stream", "factors", "centred", "is_affine"),
    [(BF16, BF16, True, False), (BF16, FP32, True, True), (FP32, BF16, False, False)],
)
def test_a_modulated_fork(kernel_device, stream, factors, centred, is_affine):
    batch, length, width = sizes_on(kernel_device)
    x = randn(batch, length + 5, width, device=kernel_device, dtype=stream, grad=True)
    table = randn(batch, 1, 3 * width, device=kernel_device, dtype=factors, grad=True)
    own = [randn(width, device=kernel_device, grad=True) if is_affine else None for _ in range(2)]

    def ours(x, table, *own):
        norm, (scale, _, shift) = Norm(*own, centred, 1e-6), table.chunk(3, -1)
        return residual.fork_modulated(norm, x[:, 5:], scale, shift, BF16)

    def plain(x, table, *own):
        scale, _, shift = table.chunk(3, -1)
        out = plain_norm(x[:, 5:], *own, centred) * (1 + scale) + shift
        return out if x.dtype == torch.float64 else out.to(BF16), x[:, 5:]

    assert_follows(ours, plain, x, table, *own)


@pytest.mark.parametrize(
    ("scale", "shift"),
    [((3, 1, 40), None), (None, (3, 1, 40)), ((40,), (3, 1, 1)), ((3, 9, 40), (9, 40))],
    ids=str,
)
def test_a_scale_and_a_shift_broadcast(kernel_device, scale, shift):
    factors = [shape and randn(*shape, device=kernel_device, grad=True) for shape in (scale, shift)]

    def plain(x, scale, shift):
        out = plain_norm(x, None, None, True) * (1 if scale is None else 1 + scale)
        return out if shift is None else out + shift

    def ours(*args):
        return residual.modulate(Norm(None, None, True, 1e-6), *args)

    assert_follows(ours, plain, randn(3, 9, 40, device=kernel_device, grad=True), *factors)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70, 256, 1152), (300, 16, 8), (2, 600, 8192)], ids=str)
def test_many_samples_and_wide_rows(shape):
    def ours(x, scale, shift):
        out, stream = residual.fork_modulated(Norm(None, None, True, 1e-6), x, scale, shift)
        return residual.gated_sum(stream, out, shift)

    def plain(x, scale, shift):
        return x + shift * (plain_norm(x, None, None, True) * (1 + scale) + shift)

    factors = (randn(shape[0], 1, shape[2], device="cuda", grad=True) for _ in range(2))
    assert_follows(ours, plain, randn(*shape, device="cuda", grad=True), *factors)


@pytest.mark.parametrize(
    ("stream", "gate_dtype", "varies", "trains"),
    [
        (BF16, BF16, (1, 0, 1), True),
        (BF16, FP32, (1, 0, 1), True),
        (FP32, FP32, (0, 0, 1), True),
        (FP32, BF16, (1, 0, 0), False),
        (BF16, BF16, (1, 1, 1), True),
    ],
)
def test_a_gated_sum(kernel_device, stream, gate_dtype, varies, trains):
    batch, length, width = shape = (3, 1100, 3080) if kernel_device == "cuda" else (2, 37, 264)
    x = randn(batch, length + 5, width, device=kernel_device, dtype=stream, grad=True)
    sizes = (size if flag else 1 for size, flag in zip(shape, varies, strict=True))
    gate = randn(*sizes, device=kernel_device, dtype=gate_dtype, grad=trains)
    assert_follows(
        lambda x, update, gate: residual.gated_sum(x[:, 5:], update, gate),
        lambda x, update, gate: (x[:, 5:] + gate * update).to(x.dtype),
        *(x, randn(*shape, device=kernel_device, grad=True), gate),
    )


@pytest.mark.parametrize(
    ("stream", "gate_dtype", "trains", "has_activation"),
    [
        (BF16, BF16, True, False),
        (BF16, FP32, True, True),
        (FP32, FP32, False, True),
        (FP32, BF16, True, False),
    ],
)
def test_a_gated_branch(kernel_device, monkeypatch, stream, gate_dtype, trains, has_activation):
    monkeypatch.setattr(residual, "_fills_tiles", lambda *_: True)
    batch, length, width = sizes_on(kernel_device)

    def new(*shape, dtype=BF16, grad=True):
        return randn(*shape, device=kernel_device, dtype=dtype, grad=grad)

    def ours(x, stream, gate, weight, bias):
        layer = Linear(weight * width**-0.5, bias)
        block = Mlp((layer,), layer, "gelu") if has_activation else layer
        return residual.add_gated(block, x, stream, gate)

    def plain(x, stream, gate, weight, bias):
        weight = weight * width**-0.5
        x = F.gelu(F.linear(x, weight, bias)) if has_activation else x
        return (stream + gate * F.linear(x, weight, bias)).to(stream.dtype)

    rows = new(batch, length, width), new(batch, length, width, dtype=stream)
    gate = new(batch, 1, width, dtype=gate_dtype, grad=trains)
    assert_follows(ours, plain, *rows, gate, new(width, width), new(width))


@pytest.mark.parametrize("offset", [0, 1])
def test_a_gated_sum_in_place(kernel_device, offset):
    total = randn(37 * 264 + 1, device=kernel_device)[offset:][: 37 * 264].view(37, 264)
    update, factor = randn(37, 264, device=kernel_device), torch.tensor(1 / 3, device=kernel_device)
    expected = (total.float() + factor * update.float()).to(BF16)
    torch.ops.hopper._gated_sum_(total, update, factor.expand(1, 264))
    torch.testing.assert_close(total, expected)


def test_every_plan_applies_the_gate(kernel_device, monkeypatch):
    batch, length, width = (5, 333, 1160) if kernel_device == "cuda" else (3, 47, 24)
    x, stream, gate, weight = (
        randn(*sizes, width, device=kernel_device)
        for sizes in ((batch, length), (batch, length), (batch,), (width,))
    )

    def plain(x, stream, gate, weight):
        return stream + gate[:, None] * F.linear(x, weight), F.linear(x, weight)

    tensors, rest = (x, stream, gate, weight), (None, None, weight, None, "none", True, False)
    expected = plain(*(tensor.double() for tensor in tensors)), plain(*tensors)
    run = partial(torch.ops.hopper._gated_branch, x, stream, gate, *rest)
    for outputs in every_plan(monkeypatch, run):
        for triple in zip(outputs[:2], *expected, strict=True):
            assert_accurate(*triple)


@pytest.mark.parametrize(("stream", "centred", "width"), [(BF16, False, 40), (FP32, True, 21)])
def test_a_norm_beside_a_sum(kernel_device, stream, centred, width):
    def ours(update, x, weight, bias):
        norm = Norm(weight, bias, centred, 1e-6)
        return residual.add_normalised(norm, update, x), *residual.fork_sum(norm, update, x)

    def plain(update, x, *own):
        total = x + update
        return x + plain_norm(update, *own, centred), plain_norm(total, *own, centred), total

    update, weight, bias = (
        randn(*sizes, width, device=kernel_device, grad=True) for sizes in ((2, 19), (), ())
    )
    x = randn(2, 19, width, device=kernel_device, dtype=stream, grad=True)
    assert_follows(ours, plain, update, x, weight, bias if centred else None)


@pytest.mark.parametrize("shape", [(0, 9, 16), (2, 0, 16)], ids=str)
def test_no_rows(kernel_device, shape):
    x = randn(*shape, device=kernel_device, grad=True)
    gate = randn(1, 1, 16, device=kernel_device, grad=True)
    out, stream = residual.fork_modulated(Norm(None, None, True, 1e-6), x, gate, gate)
    residual.gated_sum(stream, out, gate).sum().backward()
    assert x.grad.shape == shape and not gate.grad.any()


def diffusion_layer(weights, x, table, cos, sin):
    qkv, out, bias, head_weight = weights
    (scale, shift, gate), norm = table.chunk(3, -1), Norm(None, None, True, 1e-6)
    source, x = residual.fork_modulated(norm, x, scale, shift)
    norms = Norm(head_weight, None, False, 1e-6), Norm(None, None, False, 1e-6), None
    stream, call = heads.Stream(project([Linear(qkv)], source), norms), AttentionCall(x.shape[1])
    attended = attend(call, *heads.split_heads([stream], (1, 1, 1), heads.Angles(cos, sin)))
    x = residual.add_gated(Linear(out, bias), attended.flatten(2), x, gate)
    attended = heads.attend_joined(call, project([Linear(qkv)], x), (1, 1, 1))
    return (residual.add_normalised(norm, attended.flatten(2), x),)


def test_a_layer_of_them_is_one_call_and_one_graph(device, monkeypatch):
    monkeypatch.setattr(residual, "_fills_tiles", lambda *_: True)
    shapes = (96, 32), (32, 32), (32,), (32,), (2, 9, 32), (2, 1, 96)
    leaves = [(randn(*shape, device=device) / 4).requires_grad_() for shape in shapes]
    args = leaves[:4], *leaves[4:], *torch.rand(2, 9, 16, device=device)

    def as_one_call(weights, *rest):
        return call.run(weights, *rest)

    call = OneCall(diffusion_layer, tuple(Place({}, "") for _ in range(4)))
    compiled = torch.compile(diffusion_layer, backend="aot_eager", fullgraph=True)
    *expected, grads = run_with_gradients(diffusion_layer, args)
    for function in (as_one_call, as_one_call, compiled):
        torch.testing.assert_close(run_with_gradients(function, args, grads)[:2], expected)
