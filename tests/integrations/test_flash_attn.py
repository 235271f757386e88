"""The functions with flash-attn's arguments."""

import contextlib
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.support.accuracy import assert_accurate, assert_follows, randn, widened
from tests.support.plain_attention import attention, packed_attention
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


def test_the_returned_probabilities_hold_the_dropout_mask(device):
    """Values that are the identity make the output the dropped probabilities."""
    q, k = randn(2, 2, 70, 2, 128, device=device)
    v = torch.eye(128).to(q)[:70, None].expand_as(q)
    options = {"causal": True, "alibi_slopes": torch.rand(2, device=device) / 8, "softcap": 5.0}
    out, lse, signed = flash_attn.flash_attn_func(q, k, v, 0.3, return_attn_probs=True, **options)
    assert signed.shape == (2, 2, 128, 128) and not signed.triu(1).any()
    assert torch.equal(signed[:, :, :70] > 0, out.transpose(1, 2) > 0)
    # The first block of keys comes last, and so has lost the row's max.
    expected = attention(q, k, v, None, None, options["alibi_slopes"], causal=True, softcap=5.0)[0]
    first = signed[:, :, :70, :32].abs().float()
    expected = expected.transpose(1, 2).float()
    assert_close(first, expected[..., :32] / expected.amax(3, keepdim=True), atol=0.04, rtol=0.04)

    ends, q, k = int32(0, 50, 140, device=device), q.flatten(0, 1), k.flatten(0, 1)
    v = torch.eye(128).to(q)[[*range(50), *range(90)], None].expand_as(q)
    out, lse, signed = flash_attn.flash_attn_varlen_func(
        q, k, v, ends, ends, 90, 90, 0.3, return_attn_probs=True, **options
    )
    assert lse.shape == (2, 140) and not signed[0, :, 50:].any()
    assert torch.equal(
        torch.cat([signed[0, :, :50], signed[1, :, :90]], 1) > 0, out.transpose(0, 1) > 0
    )


@pytest.mark.parametrize(("longest", "page"), [(5, 16), (100, 16), (5, 12)])
def test_packed_queries_on_pages(device, longest, page):
    q, pools = randn(7, 4, 32, device=device), randn(2, 9, page, 2, 32, device=device)
    table, slopes = torch.randperm(9).to(device).int().view(3, 3), torch.rand(3, 4, device=device)
    bounds = int32(0, 5, 5, 7, device=device), int32(0, 20, 23, 56, device=device)
    k, v = (
        torch.cat([own[0, :20], own[1, :3], own[2, :33]]) for own in pools[:, table].flatten(2, 3)
    )
    attend = partial(flash_attn.flash_attn_varlen_func, causal=True, alibi_slopes=slopes)
    with no_host_sync(device):
        actual = attend(q, *pools, *bounds, longest, 40, block_table=table)
    assert_close(actual, attend(q, k, v, *bounds, longest, 40), atol=0.02, rtol=0.02)


def test_a_cache_with_left_padding_and_alibi():
    (q, k, v), caches, slopes = exact(3, 2, 3, 2, 8), exact(2, 3, 16, 2, 8), exact(2, 2).abs()
    caches[:, 2, :4] = math.nan
    sequences = int32(7, 13), int32(2, 0), int32(4, 0)
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, None, None, *sequences, alibi_slopes=slopes
    )
    for index, own in enumerate((caches[:, 2:, 4:10], caches[:, :1])):
        assert_close(out[index, None], attention(q[index, None], *own, slopes=slopes[index])[0])


def test_refusals():
    q, ends = exact(2, 4, 2, 8), int32(0, 4)
    with pytest.raises(ValueError, match="block_table"):
        flash_attn.flash_attn_varlen_func(q[0], q, q, ends, ends, 4, 4, block_table=ends)
    with pytest.raises(ValueError, match="shape of qkv"):
        flash_attn.flash_attn_qkvpacked_func(q)
    for name in ("cache_leftpad", "alibi_slopes", "k", "v", "rotary_cos", "rotary_sin"):
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            flash_attn.flash_attn_with_kvcache(q, q, q, **{name: q})


def test_the_order_of_flash_attention_3_is_refused():
    qkv, ends = exact(1, 4, 3, 2, 8), int32(0, 4)
    (q, k, v), kv, sequences = qkv.unbind(2), qkv[:, :, 1:], (ends, ends, 4, 4)
    for function, *tensors in (
        (flash_attn.flash_attn_func, q, k, v),
        (flash_attn.flash_attn_qkvpacked_func, qkv),
        (flash_attn.flash_attn_kvpacked_func, q, kv),
        (flash_attn.flash_attn_varlen_func, q[0], k[0], v[0], *sequences),
        (flash_attn.flash_attn_varlen_qkvpacked_func, qkv[0], ends, 4),
        (flash_attn.flash_attn_varlen_kvpacked_func, q[0], kv[0], *sequences),
    ):
        for name, rest in (
            ("softmax_scale", (0.125, True)),
            ("softmax_scale", (0.125, False)),
            ("dropout_p", (None,)),
            ("dropout_p", (True,)),
            ("dropout_p", (ends[1:], ends[1:])),
            ("causal", (0.0, None, 0.125)),
            ("window_size", (0.0, None, True, True)),
            ("softcap", (0.0, None, True, (-1, -1), True)),
        ):
            with pytest.raises(ValueError, match=f"{name} is .*FlashAttention-3"):
                function(*tensors, *rest)
        assert torch.equal(function(*tensors, 0, 1, 1), function(*tensors, 0.0, 1.0, True))
    for name in ("softmax_scale", "softcap", "cache_seqlens", "num_splits"):
        with pytest.raises(ValueError, match=f"{name} is True"):
            flash_attn.flash_attn_with_kvcache(q, k, v, **{name: True})


@contextlib.contextmanager
def no_host_sync(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("starts", [(32, 32, 32), (30, 4, 31), (2**31 - 1, 29, -2), (-1, 40, 0)])
@pytest.mark.parametrize("layout", ["rows", "pages"])
def test_rows_past_the_end_of_a_cache_are_dropped(device, layout, starts, count):
    q, new = randn(3, count, 4, 64, device=device), randn(2, 3, count, 2, 64, device=device)
    caches = randn(2, 3, 32, 2, 64, device=device)
    filled, fitting = caches.clone(), [min(count, 32 - s) if 0 <= s < 32 else 0 for s in starts]
    for row, (start, fit) in enumerate(zip(starts, fitting, strict=True)):
        if fit:
            filled[:, row, start : start + fit] = new[:, row, :fit]
    stored, where = caches, {"cache_seqlens": int32(*starts, device=device)}
    if layout == "pages":
        stored = caches.view(2, 6, 16, 2, 64)
        where["block_table"] = int32([0, 1], [2, 3], [4, 5], device=device)
    with no_host_sync(device):
        out, lse = flash_attn.flash_attn_with_kvcache(
            q, *stored, *new, causal=True, return_softmax_lse=True, **where
        )
    assert torch.equal(caches, filled) and out.isfinite().all()
    for row, (start, fit) in enumerate(zip(starts, fitting, strict=True)):
        if fit:
            rows = q[[row], :fit], *filled[:, [row], : start + fit]
            wide, narrow = attention(*widened(rows), causal=True), attention(*rows, causal=True)
            assert_accurate(out[[row], :fit], wide[0], narrow[0])
            assert_close(lse[[row], :, :fit].double(), wide[1], rtol=0, atol=1e-2)


def test_more_new_rows_than_the_cache_has_slots():
    (q, k, v), caches = exact(3, 1, 9, 2, 8), exact(2, 1, 4, 2, 8)
    filled = torch.cat([caches[:, :, :1], torch.stack([k, v])[:, :, :3]], 2)
    out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=int32(1), causal=True)
    assert torch.equal(caches, filled)
    assert_close(out[:, :3], attention(q[:, :3], *filled, causal=True)[0])


@pytest.mark.parametrize("slots", [16, 17])
@pytest.mark.parametrize("chosen", [(-1, 0), (1, 2), (7, -7)])
def test_rows_for_a_page_that_does_not_exist_are_dropped(device, chosen, slots):
    q, new = randn(2, 1, 4, 64, device=device), randn(2, 2, 1, 2, 64, device=device)
    before, pages = randn(2, 2, slots, 2, 64, device=device), int32(*chosen, device=device)
    filled, lengths = before.clone(), int32(5, 5, device=device)
    for row, page in enumerate(chosen):
        if page in (0, 1):
            filled[:, page, 5] = new[:, row, 0]
    ways = [{"cache_batch_idx": pages}, {"block_table": pages.unsqueeze(1)}]
    for where in ways[: 1 if slots == 17 else 2]:
        caches = before.clone()
        with no_host_sync(device):
            out = flash_attn.flash_attn_with_kvcache(
                q, *caches, *new, cache_seqlens=lengths, **where
            )
        assert torch.equal(caches, filled)
        rows = q, *filled[:, pages.clamp(0, 1), :6]
        assert_accurate(out, attention(*widened(rows))[0], attention(*rows)[0])


def test_rotary_positions_past_the_table_take_its_last_row(device):
    (q, k, v), caches = randn(3, 2, 1, 2, 64, device=device), randn(2, 2, 32, 2, 64, device=device)
    k, tables = k[:1].expand_as(k), randn(2, 8, 32, device=device)
    lengths = int32(7, 20, device=device)
    with no_host_sync(device):
        flash_attn.flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths)
    assert torch.equal(caches[0, 0, 7], caches[0, 1, 20])
    assert not torch.equal(caches[0, 0, 7], k[0, 0])


def test_a_known_length_without_room_is_refused_before_any_write():
    (q, k, v), caches, tables = exact(3, 2, 3, 2, 8), exact(2, 2, 16, 2, 8), exact(2, 8, 4)
    before = caches.clone()
    for message, rest in (
        ("14.*16 slots", (None, None, 14)),
        ("-1.*at least 0", (None, None, -1)),
        ("6.*8 rows of rotary_cos", (*tables, 6)),
        ("shape of cache_seqlens", (None, None, int32(0))),
        ("shape of cache_batch_idx", (None, None, 0, int32(0))),
        ("shape of block_table", (None, None, 0, None, None, int32(0, 1))),
    ):
        with pytest.raises(ValueError, match=message):
            flash_attn.flash_attn_with_kvcache(q, *caches, k, v, *rest)
    with pytest.raises(ValueError, match="shape of k_cache"):
        flash_attn.flash_attn_with_kvcache(q, *caches[:, :1], k, v, cache_seqlens=0)
    assert torch.equal(caches, before)
    flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=13)
    assert torch.equal(caches[0, :, 13:], k)


def test_appending_compiles_to_one_graph():
    (q, k, v), caches = exact(3, 2, 3, 2, 8), exact(2, 2, 2, 16, 2, 8)
    caches[1] = caches[0]
    function = partial(flash_attn.flash_attn_with_kvcache, cache_seqlens=int32(15, 2), causal=True)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    own = [cache.clone() for cache in caches[0]]
    assert torch.equal(compiled(q, *own, k, v), function(q, *caches[1], k, v))
    assert torch.equal(torch.stack(own), caches[1])
