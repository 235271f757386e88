"""Attention over a cache."""

import math

import pytest
import torch

import torch_hopper
from tests.support.accuracy import assert_accurate, randn, widened
from tests.support.attention_cases import hopper, qkv
from tests.support.plain_attention import attention

LENGTHS = [700, 0, 1, 129, 768]


def caches(device, queries, heads=(8, 2), dims=(128, 128)):
    """Unused slots hold NaN."""
    q, k, v = qkv(device, queries, 768, heads, dims, (len(LENGTHS),), grad=False)
    for index, length in enumerate(LENGTHS):
        k[index, length:] = v[index, length:] = math.nan
    return q, k, v, torch.tensor(LENGTHS, dtype=torch.int32, device=device)


def check(outputs, q, k, v, lengths, sinks=None, **options):
    def plain(q, k, v, sinks):
        rows = [
            attention(q[i, None], k[i, None, :n], v[i, None, :n], sinks, **options)
            for i, n in enumerate(lengths.tolist())
        ]
        return map(torch.cat, zip(*rows, strict=True))

    for triple in zip(
        outputs, plain(*widened([q, k, v, sinks])), plain(q, k, v, sinks), strict=True
    ):
        assert_accurate(*triple)


@pytest.mark.parametrize("splits", [0, 1, 7])
@pytest.mark.parametrize("mask", [{}, {"causal": True, "window_size": (200, -1)}], ids=str)
@pytest.mark.parametrize(
    ("queries", "heads", "dims"),
    [
        (1, (8, 2), (128, 128)),
        (5, (3, 3), (64, 64)),
        (30, (6, 2), (256, 256)),
        (2, (16, 1), (100, 72)),
    ],
    ids=str,
)
def test_contiguous(device, queries, heads, dims, mask, splits):
    args = caches(device, queries, heads, dims)
    check(hopper.fmha_kvcache(*args, **mask, num_splits=splits), *args, **mask)


@pytest.mark.parametrize("page", [16, 48, 256])
def test_pages_with_options(device, page):
    q, k, v, lengths = args = caches(device, 3)
    order = torch.randperm(len(k) * 768 // page, device=device)
    pools = [cache.view(-1, page, 2, 128)[order.argsort()] for cache in (k, v)]
    table = order.int().view(len(k), -1)
    table[1] = -7  # of an empty sequence
    sinks, options = (
        randn(8, device=device),
        {"causal": True, "softcap": 7.0, "softmax_scale": -0.2},
    )
    check(hopper.fmha_kvcache(q, *pools, lengths, sinks, table, **options), *args, sinks, **options)


def test_heads_first_and_clamped_lengths(device):
    q, k, v, lengths = args = caches(device, 1)
    k, v = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k, v))
    wild = lengths.masked_fill(lengths == 0, -5).masked_fill(lengths == 768, 2**31 - 1)
    check(hopper.fmha_kvcache(q, k, v, wild), *args)


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    *tensors, lengths = caches("cuda", 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = hopper.fmha_kvcache(*tensors, lengths)
    lengths //= 2
    graph.replay()
    check(outputs, *tensors, lengths)


def test_an_odd_page_size_is_refused(device):
    q, k, v, lengths = caches(device, 1)
    with pytest.raises(ValueError, match="page size is 24"):
        hopper.fmha_kvcache(q, k[:, :24], v[:, :24], lengths, block_table=lengths[:, None])


@pytest.mark.parametrize(
    ("dims", "dtype", "is_paged"),
    [((128, 128), torch.bfloat16, True), ((200, 72), torch.float16, False)],
    ids=str,
)
def test_an_e4m3_cache_is_as_exact_as_its_values_in_16_bits(kernel_device, dims, dtype, is_paged):
    """Scales that are powers of 2 give the same values in both. Each may have any sign."""
    q, k, v = qkv(kernel_device, 2, 288, (4, 2), dims, dtype=dtype, grad=False)
    k, v = ((rows * 16).to(torch.float8_e4m3fn).to(dtype) for rows in (k, v))
    k[1, 70:] = v[1, 70:] = math.nan
    lengths = torch.tensor([288, 70], dtype=torch.int32, device=kernel_device)
    scale_k, scale_v = lengths.new_tensor([[2, -1], [4, 2]]) / 32, lengths[0] / -288 / 16
    narrow, table = [rows.to(torch.float8_e4m3fn) for rows in (k, v)], None
    if is_paged:
        narrow = [rows.view(-1, 48, *rows.shape[2:]) for rows in narrow]
        table = torch.arange(12, dtype=torch.int32, device=kernel_device).view(2, 6)
    options = {"causal": True, "softcap": 9.0 * is_paged}
    outputs = torch_hopper.fmha_kvcache(
        *(q, *narrow, lengths, None, table),
        scale_k=scale_k,
        scale_v=scale_v,
        num_splits=1 + is_paged,
        return_lse=True,
        **options,
    )
    check(outputs, q, k * scale_k[:, None, :, None].to(dtype), v * scale_v, lengths, **options)


@pytest.mark.parametrize("gap", [18, 60])
def test_an_e4m3_cache_keeps_the_range_of_bf16_behind_a_sink(kernel_device, gap):
    """The first key takes nearly all the weight, and its value is 0."""
    q, k, v = qkv(kernel_device, 1, 300, (2, 1), (64, 64), (1,), grad=False)
    q[..., 0], k[..., 0], k[:, 0], v[:, 0] = gap, 0, 0, 0
    k[:, 0, :, 0] = 8
    k, v = (rows.to(torch.float8_e4m3fn) for rows in (k, v))
    lengths = torch.tensor([300], dtype=torch.int32, device=kernel_device)
    out, _ = hopper.fmha_kvcache(q, k, v, lengths, num_splits=1)
    expected, _ = attention(q.double(), k.double(), v.double())
    assert (out - expected).norm() < 0.01 * expected.norm()


def test_left_padding_and_alibi(kernel_device):
    q, k, v = qkv(kernel_device, 3, 200, (6, 2), batch=(3,), grad=False)
    lengths, starts = torch.tensor([[200, 90, 5], [37, -4, 9]], dtype=torch.int32).to(kernel_device)
    k[0, :37] = v[0, :37] = math.nan
    slopes = torch.rand(3, 6, device=kernel_device) / 4
    outputs = hopper.fmha_kvcache(q, k, v, lengths, alibi_slopes=slopes, cache_leftpad=starts)
    for index, own in enumerate((slice(37, 200), slice(90), slice(0))):
        rows = q[index, None], k[index, None, own], v[index, None, own]
        actual = [output[index, None] for output in outputs]
        check(actual, *rows, lengths.new_tensor([200]), slopes=slopes[index])


def test_options_that_do_not_go_together_are_refused(device):
    q, k, v, lengths = caches(device, 1)
    with pytest.raises(ValueError, match="beside scale_k"):
        hopper.fmha_kvcache(q, k, v, lengths, scale_v=lengths.float()[0])
    with pytest.raises(ValueError, match="cache_leftpad"):
        hopper.fmha_kvcache(q, k, v, lengths, None, lengths.repeat(5, 1), cache_leftpad=lengths)
