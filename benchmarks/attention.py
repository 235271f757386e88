"""Attention contests. `peers` is the folder that `record_peers.py` wrote, or None."""

import importlib.util
import itertools
from functools import partial

import cases
import torch
import torch.nn.functional as F
from contest import Contest, backward_of, both_ways, randn
from replay import Peer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_hopper

fa3 = importlib.util.find_spec("fa3_fwd_interface") and importlib.import_module("fa3_fwd_interface")


def sdpa(backend, q, k, v, **options):
    with sdpa_kernel(backend):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape != k.shape, **options)
    return out.transpose(1, 2)


def inputs_of(case):
    """q, k, v and the output's gradient."""
    rows = (case.seq,) if case.packed else (case.batch, case.seq)
    heads = case.heads, case.kv_heads, case.kv_heads, case.heads
    dims = case.dim, case.dim, case.dim_v, case.dim_v
    return [randn(*rows, *sizes) for sizes in zip(heads, dims, strict=True)]


def fmha(case, offsets, q, k, v):
    options = {
        "causal": case.causal,
        "window_size": (case.window or -1, -1),
        "deterministic": case.deterministic,
    }
    if not case.packed:
        return torch_hopper.fmha(q, k, v, **options)
    longest = max(cases.DOCUMENTS)
    return torch_hopper.fmha_varlen(q, k, v, offsets, offsets, longest, longest, **options)


def _scoreboard(peers, selection):
    offsets = torch.tensor(
        [0, *itertools.accumulate(cases.DOCUMENTS)], dtype=torch.int32, device="cuda"
    )
    for case in selection:
        *qkv, dout = inputs_of(case)
        forwards, backwards = {}, {}
        if peers:
            named = dict(
                zip("qkv", qkv, strict=True), **({"offsets": offsets} if case.packed else {})
            )
            forwards["fa4"] = [Peer(peers, f"fa4-fwd-{case.name}", "out", **named)]
            named |= {name: forwards["fa4"][0].tensors[name] for name in ("out", "lse")}
            backwards["fa4"] = [Peer(peers, f"fa4-bwd-{case.name}", "dq", **named, dout=dout)]
        if not (case.packed or case.window or case.deterministic):
            cudnn = partial(sdpa, SDPBackend.CUDNN_ATTENTION, is_causal=case.causal)
            forwards["cudnn"] = [partial(cudnn, *qkv)]
            backwards["cudnn"] = [backward_of(cudnn, qkv, dout)]
            if fa3 and case.dim == case.dim_v:
                forwards["fa3"] = [partial(fa3.flash_attn_func, *qkv, causal=case.causal)]
        if forwards:
            ours = partial(fmha, case, offsets)
            yield Contest("fwd", case.name, case.flops, forwards, [partial(ours, *qkv)])
            yield Contest(
                "bwd", case.name, 2.5 * case.flops, backwards, [backward_of(ours, qkv, dout)]
            )


def paper(peers):
    return _scoreboard(peers, cases.PAPER)


def models(peers):
    return _scoreboard(peers, cases.MODELS)


def ragged(_peers):
    return _scoreboard(None, cases.RAGGED)


def options(_peers):
    """Forward plus backward."""
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    for case in (
        cases.Attention(16, 1024, 16, 16, 64, 64, False),
        cases.Attention(4, 4096, 16, 16, 128, 128, True),
    ):
        *qkv, dout = inputs_of(case)

        def contest(group, functions, ours, tolerance=2e-2, case=case, qkv=qkv, dout=dout):
            calls = {name: [both_ways(function, qkv, dout)] for name, function in functions.items()}
            return Contest(
                group, case.name, 3.5 * case.flops, calls, [both_ways(ours, qkv, dout)], tolerance
            )

        dropping = {
            name: partial(sdpa, backend, is_causal=case.causal, dropout_p=0.1)
            for name, backend in {**backends, "flash": SDPBackend.FLASH_ATTENTION}.items()
        }
        yield contest(
            "dropout", dropping, partial(torch_hopper.fmha, causal=case.causal, dropout_p=0.1), None
        )

        full = case._replace(causal=False)
        lengths = torch.linspace(case.seq / 2, case.seq, case.batch, device="cuda")
        mask = torch.arange(case.seq, device="cuda") < lengths.view(-1, 1, 1, 1)
        masking = {
            name: partial(sdpa, backend, attn_mask=mask) for name, backend in backends.items()
        }
        yield contest("padding", masking, partial(torch_hopper.fmha, bias=mask), case=full)

        ours = partial(torch_hopper.fmha, causal=case.causal, softcap=30.0)
        yield contest("softcap", {"flex": _flex_with_softcap(case)}, ours)


def _flex_with_softcap(case):
    blocks = (
        create_block_mask(lambda b, h, i, j: i >= j, None, None, case.seq, case.seq)
        if case.causal
        else None
    )

    def attend(*qkv):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        return flex_attention(
            *heads_first, lambda s, *_: 30 * torch.tanh(s / 30), blocks
        ).transpose(1, 2)

    return torch.compile(attend, dynamic=False)


def fp8_attention(_peers):
    """Against our own bf16 forward."""
    one = torch.ones((), device="cuda")
    for case in (case for case in cases.PAPER if case.seq == 16384):
        narrow = [tensor.to(torch.float8_e4m3fn) for tensor in inputs_of(case)[:3]]
        bf16 = partial(fmha, case, None, *(tensor.bfloat16() for tensor in narrow))
        ours = partial(torch_hopper.scaled_fmha, *narrow, one, one, one, causal=case.causal)
        yield Contest("fwd", case.name, case.flops, {"bf16": [bf16]}, [ours], 5e-2)


def _unfused(q, k, v, is_causal):
    """As transformers' eager attention, which keeps every probability."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    scores = q * q.shape[3] ** -0.5 @ k.mT
    if is_causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    return (scores.softmax(3) @ v).transpose(1, 2)


def wide_heads(_peers):
    """The backward at D=512, which only two of SDPA's backends take."""
    backends = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
    groups = {
        "sdpa": {backend.name.lower(): partial(sdpa, backend) for backend in backends},
        "unfused": {"unfused": _unfused},
    }
    *qkv, dout = randn(4, 1, 4096, 8, 512)
    for (group, peers), causal in itertools.product(groups.items(), (False, True)):
        calls = {
            name: [backward_of(partial(peer, is_causal=causal), qkv, dout)]
            for name, peer in peers.items()
        }
        ours = backward_of(partial(torch_hopper.fmha, causal=causal), qkv, dout)
        flops = 10 * dout.numel() * dout.shape[1] / (1 + causal)
        yield Contest(group, "causal" if causal else "full", flops, calls, [ours])


def decode(_peers):
    """Bytes of bf16 cache read, against a copy that moves as many. And e4m3 against bf16."""
    for batch, length in ((64, 8192), (1, 131_072), (8, 2048)):
        q, k, v = (
            randn(batch, 1, 32, 128),
            randn(batch, length, 8, 128),
            randn(batch, length, 8, 128),
        )
        lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
        call = partial(torch_hopper.fmha_kvcache, q, k, v, lengths)
        yield Contest(
            "contiguous", f"b{batch}-s{length}", 2 * k.nbytes, {"copy": [k.clone]}, [call]
        )
        narrow = (cache.to(torch.float8_e4m3fn) for cache in (k, v))
        from_narrow = partial(torch_hopper.fmha_kvcache, q, *narrow, lengths)
        yield Contest(
            "e4m3", f"b{batch}-s{length}", 2 * k.nbytes, {"bf16": [call]}, [from_narrow], 8e-2
        )
        for page in (16, 256):
            table = torch.randperm(batch * length // page, device="cuda").int().view(batch, -1)
            pools = (cache.view(-1, page, 8, 128) for cache in (k, v))
            call = partial(torch_hopper.fmha_kvcache, q, *pools, lengths, block_table=table)
            yield Contest(
                "paged", f"b{batch}-s{length}-page{page}", 2 * k.nbytes, {"copy": [k.clone]}, [call]
            )
