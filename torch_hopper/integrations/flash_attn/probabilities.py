"""flash-attn's `S_dmask`, from which its tests read the dropout mask. No kernel stores it."""

import math

import torch
from torch import Tensor

from ...functional.gemm import gemm
from ...reference.attention import Options, positioned
from ...reference.dropout import kept
from ...runtime.launching import round_up

_PADDED = 128


@torch.no_grad()
def signed_probabilities(
    q: Tensor,
    k: Tensor,
    lengths: tuple[Tensor, Tensor] | None,
    slopes: Tensor | None,
    seed: Tensor,
    options: Options,
) -> Tensor:
    """Negative where dropped, with both lengths padded. `q` and `k` are dense, or padded too.

    They are not normalised: flash-attn goes through blocks of keys from the last to the first,
    and each block has lost the largest logit so far.
    """
    (batches, queries, heads, dim), keys = q.shape, k.shape[1]
    result = q.new_zeros(batches, heads, round_up(queries, _PADDED), round_up(keys, _PADDED))
    if q.numel() == 0 or keys == 0:
        return result
    k = k.repeat_interleave(heads // k.shape[2], 2)
    wide = torch.promote_types(q.dtype, torch.float32)
    q, k = (rows.transpose(1, 2).flatten(0, 1) for rows in (q, k))
    logits = gemm(q, k.mT, alpha=options.scale(dim), out_dtype=wide).unflatten(0, (batches, heads))
    if options.softcap:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    sizes = [length.view(-1, 1, 1, 1) for length in lengths] if lengths else [queries, keys]
    logits = positioned(logits, sizes[0], sizes[1], slopes, options)
    block = 128 if dim <= 32 else 32 if 96 < dim <= 128 else 64
    blocks = torch.nn.functional.pad(logits, (0, -keys % block), value=-math.inf)
    blocks = blocks.unflatten(3, (-1, block))
    maxima = blocks.amax(4, keepdim=True).flip(3).cummax(3).values.flip(3)
    powers = (blocks - maxima).exp().flatten(3)[..., :keys].clamp(min=torch.finfo(q.dtype).tiny)
    signed = powers.where(kept(seed, options.dropout_p, logits.shape, 0), -powers)
    result[:, :, :queries, :keys] = signed.masked_fill(logits == -math.inf, 0)
    return result
