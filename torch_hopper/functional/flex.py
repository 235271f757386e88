"""Attention with the signature of PyTorch's FlexAttention."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import constant_result
from ..runtime.checks import refuse, refuse_shape
from ..specs.attention.bytecode import can_run
from ..specs.attention.programs import scaled
from ._tracing import Tape, Untraceable
from ._tracing_compiled import call_on
from .attention import fmha

_ops = torch.ops.hopper
_SHARPNESS = 2.0**40


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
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
        kernel_options: has no effect. PyTorch's options tune its kernels, and change no result.
        return_aux: PyTorch's `AuxRequest`. Its `max_scores` costs a second forward pass.

    Returns:
        The output, [B, Hq, Sq, Dv], and with `return_lse` the fp32 log-sum-exp, [B, Hq, Sq].
        With `return_aux`, the output and an `AuxOutput`.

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
    if not (kernel_options is None or isinstance(kernel_options, Mapping)):
        refuse("kernel_options", f"a {type(kernel_options).__name__}", "a dict or None")
    if return_aux is not None and not hasattr(return_aux, "max_scores"):
        refuse("return_aux", f"a {type(return_aux).__name__}", "an AuxRequest or None")
    if return_aux is not None and return_lse:
        refuse("return_lse", True, "False beside return_aux, which can ask for the lse")
    if key.shape[0] != query.shape[0] and key.shape[0] == value.shape[0] == 1:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    lists, mask_tensors, options = _mask_arguments(block_mask, query, key)
    score_tensors: list[Tensor] = []
    if score_mod is not None:
        dtype = torch.float64 if query.dtype == torch.float64 else torch.float32
        options["score_program"], score_tensors = _traced(score_mod, dtype, query)
    inputs = query, key, value, lists, mask_tensors, *score_tensors
    out, lse = _attend(inputs, scale, options)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    max_scores = _max_scores(inputs, scale, options, lse) if return_aux.max_scores else None
    return out, AuxOutput(lse if return_aux.lse else None, max_scores)


def _attend(inputs: tuple, scale: float | None, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if options:
        return _ops._flex_attention.default(*inputs, softmax_scale=scale, **options)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs[:3])
    out, lse = fmha(q, k, v, softmax_scale=scale, return_lse=True)
    return out.transpose(1, 2), lse


def _max_scores(inputs: tuple, scale: float | None, options: dict[str, Any], lse: Tensor) -> Tensor:
    """The kernels never find a row's true max. It is the limit of `lse(c * logits) / c`.

    Where `c * logits` may overflow, the log-sum-exp itself rounds to the max.
    """
    if "score_program" in options:
        options = {**options, "score_program": _sharpened(options["score_program"])}
    else:
        scale = (inputs[0].shape[3] ** -0.5 if scale is None else scale) * _SHARPNESS
    with torch.no_grad():
        sharp = _attend(inputs, scale, options)[1] / _SHARPNESS
        return torch.where(lse.abs() < _SHARPNESS, sharp, lse)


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


def _traced(
    function: Callable[..., Any], dtype: torch.dtype, query: Tensor
) -> tuple[str, list[Tensor]]:
    tape = Tape(query)
    return tape.program(call_on(function, tape.arguments(dtype)), dtype)


def _mask_program(
    function: Callable[..., Any], query: Tensor, key: Tensor
) -> tuple[str, list[Tensor]]:
    """PyTorch runs what our kernel cannot, on all positions. The program then looks that up."""
    try:
        text, tensors = _traced(function, torch.bool, query)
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
        torch.bool,
        query,
    )


@constant_result
def _sharpened(text: str) -> str:
    return scaled(text, _SHARPNESS)


@constant_result
def _can_run(text: str) -> bool:
    return can_run(text)
