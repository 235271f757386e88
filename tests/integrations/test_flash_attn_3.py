"""The functions with FlashAttention-3's arguments."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.integrations.test_flash_attn import OPTIONS, exact, int32, no_host_sync
from tests.support.accuracy import randn, run_with_gradients
from tests.support.plain_attention import attention
from torch_hopper.integrations import flash_attn, flash_attn_3

E4M3 = torch.float8_e4m3fn


def test_dense_forms_take_their_arguments_by_position():
    q, (k, v), qv = exact(2, 9, 4, 8), exact(2, 2, 9, 2, 8), exact(2, 9, 4, 8)
    rest, expected = (None, None, None, (3, 0), 0, 2.0), attention(q, k, v, **OPTIONS)
    tuning = 1, None, False, 0
    assert_close(
        flash_attn_3.flash_attn_func(q, k, v, 0.3, True, None, *rest, *tuning, True), expected
    )
    packed = torch.cat([q, k, v], 2)
    assert_close(
        flash_attn_3.flash_attn_qkvpacked_func(packed, 0.3, True, *rest, False, 4), expected[0]
    )
    assert_close(
        flash_attn_3.flash_attn_qkvpacked_func(torch.stack([k, k, v], 2)), attention(k, k, v)[0]
    )
    of_values = torch.einsum("bihd,bjhd->bhij", qv, v.repeat_interleave(2, 2)) / 4
    assert_close(
        flash_attn_3.flash_attn_func(q, k, v, qv=qv),
        attention(q, k, v, bias=of_values, softmax_scale=1 / 4)[0],
    )


def test_unused_rows_have_no_effect_and_get_zeros():
    q, (k, v) = exact(11, 4, 8), exact(2, 13, 2, 8)
    q[2:5] = k[11:] = v[11:] = math.nan
    bounds, used = (int32(0, 5, 11), int32(0, 4, 13)), (int32(2, 9), int32(4, 7))

    def plain(q, k, v):
        first = attention(q[None, :2], k[None, :4], v[None, :4], causal=True)[0][0]
        second = attention(q[None, 5:], k[None, 4:11], v[None, 4:11], causal=True)[0][0]
        return torch.cat([first, first.new_zeros(3, 4, 8), second])

    def ours(q, k, v):
        return flash_attn_3.flash_attn_varlen_func(q, k, v, *bounds, 6, 9, *used, None, True)

    inputs = [t.requires_grad_() for t in (q, k, v)]
    *expected, grads = run_with_gradients(plain, inputs)
    assert_close(run_with_gradients(ours, inputs, grads)[:2], expected)


def test_packed_e4m3_is_dense_e4m3_for_each_sequence(kernel_device):
    q, k, v = (randn(90, h, 64, device=kernel_device, dtype=E4M3) for h in (4, 2, 2))
    scales = torch.rand(3, 2, 2, device=kernel_device) + 0.5
    ends, used = (int32(*x, device=kernel_device) for x in ((0, 30, 90), (30, 50)))
    arguments = ends, ends, 60, 60, None, used, None, True, None
    out = flash_attn_3.flash_attn_varlen_func(q, k, v, *arguments, *scales)
    for index, (queries, keys) in enumerate(
        [(slice(30), slice(30)), (slice(30, 90), slice(30, 80))]
    ):
        rows = q[None, queries], k[None, keys], v[None, keys]
        dense = flash_attn_3.flash_attn_func(*rows, None, True, None, *scales[:, index, None])
        assert torch.equal(out[queries], dense[0])


@pytest.mark.parametrize("page", [4, 16])
def test_packed_queries_and_new_rows_on_pages(page):
    """Each sequence does what it would do alone, on a contiguous cache."""
    q, (k, v), angles = exact(7, 4, 8), exact(2, 7, 2, 8), exact(40, 4)
    caches, ends, lengths = exact(2, 3, 32, 2, 8), int32(0, 5, 5, 7), int32(9, 3, 17)
    table, leftpad = torch.randperm(96 // page).int().view(3, -1), int32(2, 0, 5)
    pools = caches.view(2, -1, page, 2, 8)[:, table.flatten().argsort()]
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "causal": True}
    out, lse = flash_attn_3.flash_attn_with_kvcache(
        *(q, *pools, k, v),
        cache_seqlens=lengths,
        cache_leftpad=leftpad,
        page_table=table,
        cu_seqlens_q=ends,
        cu_seqlens_k_new=ends,
        max_seqlen_q=6,
        rotary_seqlens=lengths - leftpad,
        scheduler_metadata=flash_attn_3.get_scheduler_metadata(3, 6, 32, 4, 2, 8, lengths),
        return_softmax_lse=True,
        **options,
    )
    for index, rows in ((0, slice(5)), (2, slice(5, 7))):
        own = caches[:, index, None, leftpad[index] :]
        expected = flash_attn.flash_attn_with_kvcache(
            *(q[None, rows], *own, k[None, rows], v[None, rows]),
            cache_seqlens=int(lengths[index] - leftpad[index]),
            return_softmax_lse=True,
            **options,
        )
        assert_close((out[None, rows], lse[None, :, rows]), expected)
    assert_close(pools[:, table].flatten(2, 3), caches)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_appending_to_an_e4m3_cache(device, dtype):
    narrow = partial(randn, device=device, dtype=E4M3)
    q, (k, v), caches = (
        narrow(2, 1, 4, 64).to(dtype),
        narrow(2, 2, 1, 2, 64),
        narrow(2, 2, 48, 2, 64),
    )
    scales, lengths = torch.rand(3, 2, 2, device=device) + 0.5, int32(47, 47, device=device)
    named = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    with no_host_sync(device):
        out = flash_attn_3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, **named)
    assert torch.equal(caches[0, :, 47:].float(), k.float())
    wide = (
        rows.float() * scale.repeat_interleave(rows.shape[2] // 2, 1)[:, None, :, None]
        for rows, scale in zip((q, *caches), scales, strict=True)
    )
    assert_close(out, attention(*wide)[0].bfloat16(), atol=0.01, rtol=0.01)


def test_combining_parts_gives_the_whole():
    q, (k, v) = exact(2, 5, 2, 8), exact(2, 2, 9, 2, 8)
    parts = [attention(q, k[:, own], v[:, own]) for own in (slice(4), slice(0), slice(4, 9))]
    outs, lses = (torch.stack(own) for own in zip(*parts, strict=True))
    outs[1], target = math.nan, torch.empty(q.shape)
    out, lse = flash_attn_3.flash_attn_combine(outs, lses.mT, target, torch.float32)
    expected = attention(q, k, v)
    assert out is target
    assert_close((out, lse.mT), (expected[0].float(), expected[1]))
    out, lse = flash_attn_3.flash_attn_combine(outs[1:2], lses[1:2].mT)
    assert not out.any() and (lse == -math.inf).all()


def test_refusals():
    q, ends = exact(1, 4, 2, 8), int32(0, 4)
    for message, function, *arguments in (
        ("FlashAttention-3's order", flash_attn_3.flash_attn_func, q, q, q, 0.0, 0.125),
        ("seqused_q", flash_attn_3.flash_attn_varlen_func, *q, *q, *q, ends, ends, 4, 4, 0.0),
        ("attention_chunk", partial(flash_attn_3.flash_attn_func, attention_chunk=2), q, q, q),
        ("beside q_descale", partial(flash_attn_3.flash_attn_func, k_descale=q), q, q, q),
        ("shape of qkv", flash_attn_3.flash_attn_qkvpacked_func, q),
        ("max_seqlen_q", partial(flash_attn_3.flash_attn_with_kvcache, cu_seqlens_q=ends), q, q, q),
        ("lse_partial", flash_attn_3.flash_attn_combine, q[None], q[..., :1, :]),
    ):
        with pytest.raises(ValueError, match=message):
            function(*arguments)
