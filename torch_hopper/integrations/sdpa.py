"""Our entry in the flash-attention registry of `torch.nn.attention`.

While it is active, ATen's flash-attention ops run our kernels. SDPA, `varlen_attn` and
`varlen_attn_out` reach those ops whenever they pick their flash backend.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl, register_flash_attention_impl

from .._torch_internals import remove_library
from ..runtime.checks import check_choice, check_tensor, refuse
from .flash_attn.varlen import batch_invariant, paged_attention, used_keys_only

_NAME = "hopper"
_ops = torch.ops.hopper


def register(activate: bool = False) -> None:
    """Enters "hopper" in PyTorch's registry of flash-attention implementations.

    PyTorch still chooses the backend of each call, and on Hopper it may prefer cuDNN. Choose flash
    with `sdpa_kernel` to be sure of our kernels.

    Args:
        activate: also makes it the current entry, until `restore_flash_attention_impl()`.

    Example:
        >>> register(activate=True)
        >>> with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        ...     out = F.scaled_dot_product_attention(q, k, v)  # [batch, heads, length, head_dim]
    """
    register_flash_attention_impl(_NAME, register_fn=_Overrides)
    if activate:
        activate_flash_attention_impl(_NAME)


class _Overrides:
    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name, kernel in (
            ("_flash_attention_forward", _forward),
            ("_flash_attention_forward_no_dropout_inplace", _forward_into),
            ("_flash_attention_backward", _backward),
            ("_scaled_dot_product_flash_attention", _heads_first_forward),
            ("_scaled_dot_product_flash_attention_backward", _heads_first_backward),
        ):
            if hasattr(torch.ops.aten, name):  # torch 2.11 lacks the in-place op
                self._library.impl(name, kernel, dispatch_key)

    def remove(self) -> None:
        remove_library(self._library)


def _options(
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> dict[str, Any]:
    for name, value in others.items():
        if value is not None:
            refuse(name, "given", f'None while "{_NAME}" is the flash-attention implementation')
    window = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    # Unlike SDPA itself, these ops align a causal mask to the bottom right, as ours do.
    return {"softmax_scale": scale, "causal": is_causal, "window_size": window}


def _laid_out_as(model: Tensor, result: Tensor) -> Tensor:
    """ATen's fakes promise the strides of `empty_like`, and compiled code relies on them."""
    if model.shape != result.shape:
        return result
    target = torch.empty_like(model)
    return result if target.stride() == result.stride() else target.copy_(result)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    longest_query: int,
    longest_key: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    check_choice("return_debug_mask", return_debug_mask, (False,))
    if query_ends is None or dropout_p > 0:
        keywords.update(seqused_k=seqused_k, block_table=block_table)  # which refuses them
    options = _options(is_causal, **keywords)
    # The seed reaches the backward in place of the state of ATen's generator.
    state = q.new_empty(2, dtype=torch.int64)
    if dropout_p != 0:
        options.update(dropout_p=dropout_p, dropout_seed=state.random_()[0])
    if num_splits == 1 and block_table is None:
        options = batch_invariant(q, k, options)

    if query_ends is None:
        out, lse = _ops.fmha(q, k, v, **options)
    elif block_table is not None:
        cache = k, v, seqused_k, block_table
        out, lse = paged_attention(q, query_ends, longest_query, *cache, num_splits or 0, options)
    else:
        bounds = query_ends, key_ends
        if seqused_k is not None:
            bounds = used_keys_only(*bounds, seqused_k)
        out, lse = _ops.fmha_varlen(q, k, v, *bounds, longest_query, longest_key, **options)
    unused = q.new_empty((), dtype=torch.uint64)
    return _laid_out_as(q, out), lse, state.view(torch.uint64), unused, q.new_empty(0)


def _forward_into(target: Tensor, q: Tensor, *args: Any, **keywords: Any) -> Tensor:
    out, lse, *_ = _forward(q, *args, **keywords)
    check_tensor("out", target, q.device, (out.dtype,), out.shape)
    target.copy_(out)
    return lse


def _backward(
    *args: Any, grad_logsumexp: Tensor | None = None, **keywords: Any
) -> tuple[Tensor, ...]:
    saved, sequences, (dropout_p, is_causal, state, _) = args[:6], args[6:10], args[10:]
    options = _options(is_causal, **keywords)
    if dropout_p != 0:
        options.update(dropout_p=dropout_p, dropout_seed=state.view(torch.int64)[0])
    if saved[1].dim() == 4:
        gradients = _ops.fmha_backward(*saved, grad_logsumexp, **options)
    else:
        gradients = _ops.fmha_varlen_backward(*saved, *sequences, grad_logsumexp, **options)
    return tuple(map(_laid_out_as, saved[1:4], gradients))


def _heads_first_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **keywords: Any,
) -> tuple:
    lengths = q.shape[2], k.shape[2]
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, lse, *rest = _forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, **keywords
    )
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _heads_first_backward(*args: Any, **keywords: Any) -> tuple[Tensor, ...]:
    rows = (tensor.transpose(1, 2) for tensor in args[:5])
    return tuple(gradient.transpose(1, 2) for gradient in _backward(*rows, *args[5:], **keywords))
