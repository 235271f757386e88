"""Attention with the signature of PyTorch's FlexAttention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import constant_result
from ..runtime.checks import refuse, refuse_shape
from ..specs.attention.bytecode import can_run
from ..specs.attention.programs import compacted
from ._tracing import Tape, Untraceable
from ._tracing_compiled import call_on_stand_ins
from .attention import fmha

_ops = torch.ops.hopper


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Any:
    """`torch.nn.attention.flex_attention` on our kernels. It needs no `torch.compile`.

    Args:
        query: [B, Hq, Sq, D], fp16 or bf16.
        key: [B or 1, Hkv, Sk, D].
        value: [B or 1, Hkv, Sk, Dv].
        score_mod: `(score, batch, head, query index, key index) -> score`. Each function compiles
            its own kernels. The tensors that it reads are their arguments, and have gradients.
        block_mask: PyTorch's `BlockMask`, of any block size. No mask compiles a kernel.
        scale: `D ** -0.5` by default.
        enable_gqa: lets Hkv be any divisor of Hq.
        return_lse: whether to return the log-sum-exp too.

    Returns:
        The output, [B, Hq, Sq, Dv], and with `return_lse` the fp32 log-sum-exp, [B, Hq, Sq].

    Example:
        >>> from torch.nn.attention.flex_attention import create_block_mask
        >>> q, k, v = torch.randn(3, 2, 8, 256, 64, dtype=torch.bfloat16, device=device)
        >>> prefix = lambda b, h, i, j: (j <= i) | (j < 100)
        >>> mask = create_block_mask(prefix, None, None, 256, 256, device)
        >>> torch_hopper.flex_attention(q, k, v, block_mask=mask).shape
        torch.Size([2, 8, 256, 64])
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.is_nested:
            refuse(name, "a nested tensor", "dense; fmha_varlen takes packed sequences")
        if tensor.dim() != 4:
            refuse_shape(name, tensor, "[batch, heads, length, head_dim]")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        accepted = f"query's {query.shape[1]}, or with enable_gqa a divisor of that"
        refuse("the number of heads of key", key.shape[1], accepted)
    if not (score_mod is None or callable(score_mod)):
        refuse("score_mod", f"a {type(score_mod).__name__}", "a function or None")
    if key.shape[0] != query.shape[0] and key.shape[0] == value.shape[0] == 1:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    if score_mod is None and block_mask is None:
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        out, lse = fmha(q, k, v, softmax_scale=scale, return_lse=True)
        out = out.transpose(1, 2)
    else:
        lists, mask_tensors, options = _mask_arguments(block_mask, query, key)
        score_tensors: list[Tensor] = []
        if score_mod is not None:
            options["score_program"], score_tensors = _traced(score_mod, "float", query)
        out, lse = _ops._flex_attention.default(
            query, key, value, lists, mask_tensors, *score_tensors, softmax_scale=scale, **options
        )
    return (out, lse) if return_lse else out


def _mask_arguments(
    mask: Any, query: Tensor, key: Tensor
) -> tuple[list[Tensor], list[Tensor], dict[str, Any]]:
    if mask is None:
        return [], [], {}
    if not hasattr(mask, "kv_indices"):
        refuse("block_mask", f"a {type(mask).__name__}", "a BlockMask or None")
    lengths = query.shape[2], key.shape[2]
    if tuple(mask.seq_lengths) != lengths:
        refuse("block_mask.seq_lengths", mask.seq_lengths, f"those of query and key, {lengths}")
    lists = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is not None:
        lists += [mask.full_kv_num_blocks, mask.full_kv_indices]
    if missing := 3 - lists[0].dim():
        lists = [tensor[(None,) * missing] for tensor in lists]
    program, tensors = _mask_program(mask.mask_mod, query, key)
    return lists, tensors, {"block_size": mask.BLOCK_SIZE, "mask_program": program}


def _traced(function: Callable[..., Any], kind: str, query: Tensor) -> tuple[str, list[Tensor]]:
    tape = Tape(query)
    symbols, is_compiling = tape.arguments(kind), torch.compiler.is_dynamo_compiling()
    result = call_on_stand_ins(function, symbols) if is_compiling else function(*symbols)
    text, slots = _compacted(tape.text_of(result, kind))
    return text, [tape.tensors[slot] for slot in slots]


def _mask_program(
    function: Callable[..., Any], query: Tensor, key: Tensor
) -> tuple[str, list[Tensor]]:
    """PyTorch runs what our kernel cannot, on all positions. The program then looks that up."""
    try:
        text, tensors = _traced(function, "bool", query)
        if _can_run(text):
            return text, [t.detach() if t.requires_grad else t for t in tensors]
    except Untraceable:
        pass
    # Importing it takes a while, and whoever has a BlockMask has done so.
    from torch.nn.attention.flex_attention import create_mask

    batches, heads, queries, _ = query.shape
    dense = create_mask(function, batches, heads, queries, key.shape[2], query.device)
    shared = [dense.stride(dim) == 0 for dim in range(4)]
    return _traced(
        lambda *at: dense[tuple(0 if s else i for s, i in zip(shared, at, strict=True))],
        "bool",
        query,
    )


@constant_result
def _compacted(text: str) -> tuple[str, tuple[int, ...]]:
    return compacted(text)


@constant_result
def _can_run(text: str) -> bool:
    return can_run(text)
