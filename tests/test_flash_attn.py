"""The functions with flash-attn's arguments."""

from functools import partial

import pytest
import torch
from accuracy import assert_accurate, assert_follows, randn, widened
from plain_attention import attention, packed_attention
from torch.testing import assert_close

from torch_hopper.integrations import flash_attn

exact = partial(randn, device="cpu", dtype=torch.float64)
OPTIONS = {"softmax_scale": 0.3, "causal": True, "window_size": (3, 0), "softcap": 2.0}


def int32(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_accuracy(device):
    assert_follows(
        partial(flash_attn.flash_attn_qkvpacked_func, causal=True),
        lambda qkv: attention(*qkv.unbind(2), causal=True)[0],
        randn(2, 50, 3, 4, 64, device=device, grad=True),
    )


def test_dense_forms_take_their_arguments_by_position():
    qkv, slopes = exact(2, 9, 3, 4, 8), torch.rand(4)
    q, k, v = qkv.unbind(2)
    expected, rest = (
        attention(q, k, v, slopes=slopes, **OPTIONS),
        (0.0, *OPTIONS.values(), slopes, True),
    )
    assert_close(flash_attn.flash_attn_func(q, k, v, *rest, True)[:2], expected)
    assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, *rest), expected[0])
    assert_close(flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *rest), expected[0])


def test_varlen_forms_take_their_arguments_by_position():
    qkv, slopes, ends = exact(12, 3, 4, 8), torch.rand(2, 4), int32(0, 5, 12)
    (q, k, v), sequences = qkv.unbind(1), (ends, ends, 7, 7)
    expected = packed_attention(q, k, v, *sequences, slopes=slopes, **OPTIONS)
    rest = 0.0, *OPTIONS.values(), slopes, True
    assert_close(flash_attn.flash_attn_varlen_func(q, k, v, *sequences, *rest, True)[:2], expected)
    assert_close(flash_attn.flash_attn_varlen_qkvpacked_func(qkv, ends, 7, *rest), expected[0])
    assert_close(
        flash_attn.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], *sequences, *rest), expected[0]
    )


def over_prefixes(q, k, v, lengths, **options):
    rows = [(q[[i]], k[[i], :n], v[[i], :n]) for i, n in enumerate(lengths)]
    return torch.cat([attention(*row, **options)[0] for row in rows])


@pytest.mark.parametrize("layout", ["rows", "pages", "chosen rows", "chosen rows of odd length"])
def test_kvcache_appends_then_attends(device, layout):
    slots, starts = 33 if "odd" in layout else 32, (15, 4)
    q, caches = randn(2, 3, 4, 64, device=device), randn(2, 2, slots, 2, 64, device=device)
    new, filled = randn(2, 2, 3, 2, 64, device=device), caches.clone()
    for row, start in enumerate(starts):
        filled[:, row, start : start + 3] = new[:, row]

    def stored(rows):
        rows = rows.unflatten(2, (2, 16)).flatten(1, 2) if layout == "pages" else rows
        return rows if layout == "rows" else rows.flip(1)

    where = {"cache_seqlens": int32(*starts, device=device)}
    if layout == "pages":
        where["block_table"] = int32([3, 2], [1, 0], device=device)
    elif layout != "rows":
        where["cache_batch_idx"] = int32(1, 0, device=device)
    caches = stored(caches)
    out = flash_attn.flash_attn_with_kvcache(q, *caches, *new, causal=True, **where)
    assert torch.equal(caches, stored(filled))
    assert tuple(where["cache_seqlens"].tolist()) == starts
    plain = partial(over_prefixes, lengths=(18, 7), causal=True)
    assert_accurate(out, plain(*widened((q, *filled))), plain(q, *filled))


@pytest.mark.parametrize("cache_seqlens", [None, 5])
def test_kvcache_without_new_keys(cache_seqlens):
    q, (k, v) = exact(2, 2, 4, 8), exact(2, 2, 9, 2, 8)
    options = {"cache_seqlens": cache_seqlens, "return_softmax_lse": True, **OPTIONS}
    expected = attention(q, k[:, :cache_seqlens], v[:, :cache_seqlens], **OPTIONS)
    assert_close(tuple(flash_attn.flash_attn_with_kvcache(q, k, v, **options)), expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_kvcache_rotates_queries_and_new_keys(interleaved, causal):
    (q, k, v), caches, angles = exact(3, 1, 2, 2, 8), exact(2, 1, 7, 2, 8), torch.randn(7, 3)
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])

    def rotated(rows, positions):
        turned = (rows[..., real] + 1j * rows[..., imaginary]) * (
            1j * angles[positions, None]
        ).exp()
        rows = rows.clone()
        rows[..., real], rows[..., imaginary] = turned.real, turned.imag
        return rows

    options = {"causal": causal, "rotary_interleaved": interleaved}
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), 5, **options
    )
    expected = attention(rotated(q, [5, 6] if causal else [5, 5]), *caches, causal=causal)[0]
    assert_close([caches[0, :, 5:], out], [rotated(k, [5, 6]), expected], rtol=0, atol=1e-5)


def test_refusals():
    q, ends = exact(2, 4, 2, 8), int32(0, 4)
    with pytest.raises(ValueError, match="return_attn_probs"):
        flash_attn.flash_attn_func(q, q, q, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match="block_table"):
        flash_attn.flash_attn_varlen_func(q[0], q, q, ends, ends, 4, 4, block_table=ends)
    with pytest.raises(ValueError, match="shape of qkv"):
        flash_attn.flash_attn_qkvpacked_func(q)
    for name in ("cache_leftpad", "alibi_slopes", "k", "v", "rotary_cos", "rotary_sin"):
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            flash_attn.flash_attn_with_kvcache(q, q, q, **{name: q})
