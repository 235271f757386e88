"""The values of every attention kernel, in every plan that the rules can choose."""

import math

import pytest
import torch

from tests.support.accuracy import assert_follows, randn
from tests.support.attention_cases import MASKS, check, floor, hopper, packed, qkv
from tests.support.plain_attention import attention


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("tall", [False, True])
def test_the_forward_of_narrow_heads(kernel_device, force, tall, mask):
    force(prefers_tall=tall)
    check(*qkv(kernel_device, 300, 270, (3, 1), batch=(1,), grad=False), **MASKS[mask])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("one_pass", [False, True])
def test_the_backward(kernel_device, force, one_pass, dim, mask):
    force(prefers_one_pass=one_pass, kv_head_splits=2 if mask == "causal" else 1)
    check(*qkv(kernel_device, 150, 200, (2, 1), (dim, dim), (1,)), **MASKS[mask])


@pytest.mark.parametrize("one_pass", [False, True])
def test_packed_sequences(kernel_device, force, one_pass):
    force(prefers_one_pass=one_pass)
    inputs = packed(kernel_device, [140, 0, 3, 20], [130, 5, 0, 37], spare=9, heads=(1, 1))
    check(*inputs, causal=True)


def test_split_query_heads_with_parts_and_packed(kernel_device, force):
    force(kv_head_splits=2)
    check(*packed(kernel_device, [70, 0, 20], [130, 5, 37], spare=9, heads=(8, 2)), causal=True)
    inputs, seed = qkv(kernel_device, 40, 70, (4, 1)), torch.tensor(3, device=kernel_device)
    check(*inputs, None, randn(4, 40, 70, device=kernel_device), None, seed, dropout_p=0.25)


def test_long_and_short_tiles_in_pairs(kernel_device, force):
    """Enough heads that an emulated GPU pairs some, and leaves the last ones single."""
    force(prefers_tall=False, prefers_one_pass=False)
    check(*qkv(kernel_device, 140, 140, (11, 11), (32, 32), (1,)), causal=True)


def test_heads_that_start_within_a_sector(kernel_device):
    check(*qkv(kernel_device, 130, 300, (2, 2), (88, 88), (1,), grad=False))


@pytest.mark.parametrize("dims", [(20, 20), (72, 96), (192, 128), (160, 152), (256, 256)], ids=str)
def test_other_head_sizes(kernel_device, dims):
    check(*qkv(kernel_device, 130, 70, (1, 1), dims, (1,), dtype=torch.float16), causal=True)


@pytest.mark.parametrize("dims", [(384, 64), (512, 300)], ids=str)
def test_wide_heads(kernel_device, dims):
    check(*qkv(kernel_device, 70, 100, (1, 1), dims, (1,)), causal=True)


def test_wide_heads_with_parts_and_packed(kernel_device):
    sizes, seed = {"heads": (2, 1), "dims": (264, 8)}, torch.tensor(3, device=kernel_device)
    inputs = qkv(kernel_device, 20, 40, batch=(1,), **sizes)
    visible = torch.rand(20, 40, device=kernel_device) < 0.7
    check(*inputs, None, visible, None, seed, dropout_p=0.25)
    # The lowest float makes a whole row coarse.
    bias = randn(20, 40, device=kernel_device, dtype=torch.float32)
    bias[3] = torch.finfo(torch.float32).min
    ours, plain = (
        lambda *args, attend=attend: attend(*args, softcap=4.0)[0]
        for attend in (hopper.fmha, attention)
    )
    assert_follows(ours, plain, *inputs, None, bias.requires_grad_(), floor=floor)
    check(*packed(kernel_device, [5, 20], [18, 3], **sizes), causal=True)


@pytest.mark.parametrize(
    ("dtype", "keys"), [(torch.bool, 41), (torch.bfloat16, 1), (torch.float32, 41)], ids=str
)
def test_the_widest_heads_leave_no_room_to_stream_a_bias(kernel_device, dtype, keys):
    bias = randn(2, 20, keys, device=kernel_device)
    bias = bias > -0.5 if dtype == torch.bool else bias.to(dtype)
    check(*qkv(kernel_device, 20, 41, (2, 1), (512, 8), (1,)), None, bias)


@pytest.mark.parametrize("part", ["softcap", "padding", "bias", "alibi", "dropout", "sinks"])
def test_each_part(kernel_device, part):
    def make(*shape):
        return randn(*shape, device=kernel_device, dtype=torch.float32)

    tensors, options = {
        "softcap": ([], {"softcap": 3.0}),
        "padding": ([None, make(1, 1, 1, 150) > -0.5], {}),
        "bias": ([None, make(2, 70, 150).masked_fill(make(70, 150) > 1, -math.inf)], {}),
        "alibi": ([None, None, make(2).abs() / 8], {}),
        "dropout": ([None, None, None, make(1).long()], {"dropout_p": 0.3}),
        "sinks": ([make(2).requires_grad_()], {}),
    }[part]
    check(*qkv(kernel_device, 70, 150, (2, 1), batch=(1,)), *tensors, **options)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
def test_a_streamed_bias(kernel_device, dtype, dim):
    bias = randn(2, 140, 208, device=kernel_device)
    bias = bias > -0.5 if dtype == torch.bool else bias.to(dtype)
    check(*qkv(kernel_device, 140, 208, (2, 1), (dim, dim), (1,)), None, bias, causal=dim == 64)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["odd", "column_major", "sliced", "by_query", "expanded"])
def test_a_bias_that_tma_cannot_take_as_it_lies(kernel_device, layout, dtype):
    whole = randn(2, 144, 144, device=kernel_device)
    whole = whole > -1 if dtype == torch.bool else whole
    bias = {
        "odd": whole[:, :20, :131].contiguous(),
        "column_major": whole.mT[:, :20, :131],
        "sliced": whole[:, 1:21, 3:134],
        "by_query": whole[:, :20, :1],
        "expanded": whole[:1, :20, :1].expand(2, 2, 20, 131),
    }[layout]
    check(*qkv(kernel_device, 20, 131, (2, 2)), None, bias)


@pytest.mark.parametrize("part", ["plain", "causal", "window", "padding", "by_head", "sinks"])
@pytest.mark.parametrize("queries", [1, 19])
def test_few_queries_split_their_keys(kernel_device, force, queries, part):
    force(prefers_split_kv=True, cache_splits=3)
    tensors, options = {
        "plain": ([], {"softcap": 5.0}),
        "causal": ([], {"causal": True}),
        "window": ([], {"window_size": (300, 7), "align": "top_left"}),
        "padding": ([None, randn(2, 1, 1, 600, device=kernel_device) > 0], {}),
        "by_head": ([None, randn(4, 1, 600, device=kernel_device)], {}),
        "sinks": ([randn(4, device=kernel_device, dtype=torch.float32)], {}),
    }[part]
    check(*qkv(kernel_device, queries, 600, (4, 1), grad=False), *tensors, **options)


@pytest.mark.parametrize("spread", [4, 50])
@pytest.mark.parametrize("tall", [False, True])
def test_logits_of_a_wide_spread(kernel_device, force, tall, spread):
    force(prefers_tall=tall, prefers_split_kv=False)
    q, k, v = qkv(kernel_device, 40, 700, (1, 1), batch=(1,), grad=False)
    check(q * spread, k, v)


def test_late_keys_that_outweigh_all_before(kernel_device):
    q, k, v = qkv(kernel_device, 20, 400, (1, 1), batch=(1,), grad=False)
    q[..., 0], k[..., 0] = 0, 0
    q[:, ::3, :, 0], k[:, 140:143, :, 0], k[:, 300:303, :, 0] = 8, 12, 128
    check(q, k, v)
