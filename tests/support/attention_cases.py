"""Inputs for the attention tests, and their comparison with plain PyTorch."""

import itertools
from functools import partial

import torch

import torch_hopper  # noqa: F401
from tests.support.accuracy import assert_follows, randn
from tests.support.plain_attention import attention, packed_attention

hopper = torch.ops.hopper
MASKS = {"full": {}, "causal": {"causal": True}, "window": {"window_size": (70, 20)}}


def floor(result, has_dropout=False):
    """Delta comes from the rounded output, where plain PyTorch's errors may happen to cancel: for a
    query that sees one key, in rows of one number, and in the few of the sinks' gradient."""
    return 0.02 if result.dim() == 1 else 2e-3 if has_dropout or result.shape[-1] == 1 else 1e-4


def qkv(device, queries, keys, heads=(4, 2), dims=(64, 64), batch=(2,), **options):
    make = partial(randn, device=device, **{"grad": True, **options})
    return [
        make(*batch, queries, heads[0], dims[0]),
        make(*batch, keys, heads[1], dims[0]),
        make(*batch, keys, heads[1], dims[1]),
    ]


def boundaries(lengths, device, first=0):
    ends = list(itertools.accumulate(lengths, initial=first))
    return torch.tensor(ends, dtype=torch.int32, device=device)


def packed(device, queries, keys, spare=0, **options):
    tensors = qkv(device, sum(queries) + spare, sum(keys) + spare, batch=(), **options)
    return [*tensors, boundaries(queries, device), boundaries(keys, device), 2**20, 2**20]


def check(*args, **options):
    op, plain = (
        (hopper.fmha, attention) if args[0].dim() == 4 else (hopper.fmha_varlen, packed_attention)
    )
    least = partial(floor, has_dropout=bool(options.get("dropout_p")))
    assert_follows(partial(op, **options), partial(plain, **options), *args, floor=least)
