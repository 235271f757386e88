"""Attention."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._torch_internals import activation_memory_budget


def _seed(q: Tensor, dropout_p: float, given: Tensor | None) -> Tensor | None:
    """Drawn on the device, so that checkpointing repeats it and a CUDA graph's replay does not."""
    if given is not None or dropout_p <= 0:
        return given
    if torch.compiler.is_dynamo_compiling() and activation_memory_budget() < 1:
        # Only inside a checkpoint does the compiler restore the generator before it draws again,
        # and only for an op that Inductor does not replace.
        return checkpoint(_random_like, q.new_empty((), dtype=torch.int64), use_reentrant=False)
    return torch.randint(2**63 - 1, (), device=q.device)


def _random_like(tensor: Tensor) -> Tensor:
    return torch.ops.aten.random.default(tensor)


def mask_options(
    scale: float | None, causal: bool, window_size: tuple[int, int], align: str, softcap: float
) -> dict[str, Any]:
    """The keywords of an attention op, without those that are seldom given."""
    if window_size == (-1, -1) and align == "bottom_right" and softcap == 0:
        return {"softmax_scale": scale, "causal": causal}
    options = {"window_size": window_size, "align": align, "softcap": softcap}
    return {"softmax_scale": scale, "causal": causal, **options}


def fmha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_seed: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    align: str = "bottom_right",
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention: `softmax(softmax_scale * q @ k^T + bias) @ v`, for each head.

    Args:
        q: [B, Sq, Hq, D], fp16 or bf16. D is at most 256, or 512 without a gradient.
        k: [B, Sk, Hkv, D]. Hq is a multiple of Hkv.
        v: [B, Sk, Hkv, Dv].
        sinks: [Hq], one more logit in each denominator.
        bias: broadcasts to [B, Hq, Sq, Sk]. Bool (True is visible) or additive.
        alibi_slopes: [Hq] or [B, Hq], fp32; no gradient.
        dropout_seed: one int64 on the device. By default, torch's generator draws it.
        softmax_scale: `D ** -0.5` by default.
        causal: no query sees a key after its position.
        window_size: how many keys a query sees before and after its position; -1 is all.
        align: "bottom_right" aligns the last query and key, and "top_left" the first ones.
        softcap: if above 0, a logit becomes `softcap * tanh(logit / softcap)`, before the bias.
        dropout_p: the share of the probabilities to drop.
        deterministic: whether the gradient of `q` must repeat bitwise.
        return_lse: whether to return the log-sum-exp too.

    Returns:
        The output, [B, Sq, Hq, Dv], and with `return_lse` the fp32 log-sum-exp, [B, Hq, Sq].

    Example:
        >>> q, k, v = torch.randn(3, 2, 128, 8, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.fmha(q, k, v, causal=True).shape
        torch.Size([2, 128, 8, 64])
    """
    options = mask_options(softmax_scale, causal, window_size, align, softcap)
    if dropout_p != 0 or deterministic:
        options.update(dropout_p=dropout_p, deterministic=deterministic)
    seed = _seed(q, dropout_p, dropout_seed) if dropout_p else dropout_seed
    outputs = torch.ops.hopper.fmha.default(q, k, v, sinks, bias, alibi_slopes, seed, **options)
    return outputs if return_lse else outputs[0]


def fmha_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_seed: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    align: str = "bottom_right",
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`fmha` within each of several packed sequences.

    Args:
        q: [total queries, Hq, D].
        k: [total keys, Hkv, D].
        v: [total keys, Hkv, Dv].
        cu_seqlens_q: [sequences + 1], int32: where each sequence starts, and the last one ends.
        cu_seqlens_k: the same for the keys.
        max_seqlen_q: any upper bound of a sequence's queries, and `max_seqlen_k` of its keys.

    The others are those of `fmha`.

    Returns:
        The output, [total, Hq, Dv], and with `return_lse` the log-sum-exp, [Hq, total].

    Example:
        >>> q, k, v = torch.randn(3, 300, 8, 64, dtype=torch.bfloat16, device=device)
        >>> ends = torch.tensor([0, 120, 300], dtype=torch.int32, device=device)
        >>> torch_hopper.fmha_varlen(q, k, v, ends, ends, 180, 180, causal=True).shape
        torch.Size([300, 8, 64])
    """
    options = mask_options(softmax_scale, causal, window_size, align, softcap)
    if dropout_p != 0 or deterministic:
        options.update(dropout_p=dropout_p, deterministic=deterministic)
    outputs = torch.ops.hopper.fmha_varlen.default(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        *(sinks, alibi_slopes, _seed(q, dropout_p, dropout_seed)),
        **options,
    )
    return outputs if return_lse else outputs[0]


def fmha_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    align: str = "bottom_right",
    softcap: float = 0.0,
    num_splits: int = 0,
    return_lse: bool = False,
) -> Any:
    """`fmha` over a contiguous or paged cache, which it only reads. It has no gradient.

    Args:
        q: [B, Sq, Hq, D].
        k_cache: [B, slots, Hkv, D], or [pages, page size, Hkv, D] with a `block_table`.
        v_cache: the same, with Dv.
        cache_seqlens: [B], int32: the filled slots of each sequence.
        block_table: [B, pages of a sequence], int32. The page size is a multiple of 16.
        num_splits: into how many parts the keys are divided among the SMs. 0 chooses.

    The others, and the results, are those of `fmha`.

    Example:
        >>> q = torch.randn(2, 1, 8, 64, dtype=torch.bfloat16, device=device)
        >>> k, v = torch.randn(2, 2, 256, 2, 64, dtype=torch.bfloat16, device=device)
        >>> lengths = torch.tensor([100, 256], dtype=torch.int32, device=device)
        >>> torch_hopper.fmha_kvcache(q, k, v, lengths).shape
        torch.Size([2, 1, 8, 64])
    """
    options = mask_options(softmax_scale, causal, window_size, align, softcap)
    if num_splits != 0:
        options["num_splits"] = num_splits
    arguments = q, k_cache, v_cache, cache_seqlens, sinks, block_table
    outputs = torch.ops.hopper.fmha_kvcache.default(*arguments, **options)
    return outputs if return_lse else outputs[0]
