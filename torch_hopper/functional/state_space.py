"""The short convolution, and Mamba-2's scan."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.hopper


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    activation: str = "none",
    return_state: bool = False,
) -> Any:
    """`out[t] = act(bias + sum over i of weight[:, i] * x[t - W + 1 + i])`, computed in fp32.

    Args:
        x: [B, S, C], or [total, C] with `cu_seqlens`; fp16, bf16 or fp32.
        weight: [C, W]. W is at most 8.
        bias: [C].
        state: [sequences, C, W - 1], the tokens before each sequence, oldest first; zero by
            default. It is rounded to the dtype of `x`.
        cu_seqlens: int32 [sequences + 1], the rising boundaries of packed sequences.
        activation: "none" or "silu".
        return_state: whether to return each sequence's final state too.

    Returns:
        A contiguous tensor like `x`; with `return_state`, that and the final states.

    Example:
        >>> x = torch.randn(2, 100, 64, dtype=torch.bfloat16, device=device)
        >>> weight = torch.randn(64, 4, device=device)
        >>> out, state = torch_hopper.causal_conv1d(x, weight, activation="silu", return_state=True)
        >>> torch.equal(state, x[:, -3:].mT)
        True
    """
    outputs = _ops.causal_conv1d.default(x, weight, bias, state, cu_seqlens, activation=activation)
    return outputs if return_state else outputs[0]


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    return_state: bool = False,
) -> Any:
    """The token mixer of Mamba-2.

    For each token in order: `S = exp(dt * a) S + dt * x b^T`; `out = S c + d * x`.

    Args:
        x: [B, S, H, P], or [total, H, P] with `cu_seqlens`; fp16 or bf16. P is at most 256.
        dt: [..., H], after its bias and softplus. It may be fp32, as may `a` and `d`.
        a: [H], at most 0.
        b, c: [..., G, N]. Consecutive heads share a group. N is at most 256.
        d: [H].
        state: fp32 [sequences, H, P, N]; zero by default.
        cu_seqlens: int32 [sequences + 1], the rising boundaries of packed sequences.
        return_state: whether to return each sequence's final state too.

    Returns:
        A contiguous tensor like `x`; with `return_state`, that and the final states.

    Example:
        >>> x = torch.randn(1, 100, 4, 64, dtype=torch.bfloat16, device=device)
        >>> b, c = torch.randn(2, 1, 100, 1, 128, dtype=torch.bfloat16, device=device)
        >>> dt, a = torch.rand(1, 100, 4, device=device), -torch.rand(4, device=device)
        >>> out, state = torch_hopper.mamba2_scan(x, dt, a, b, c, return_state=True)
        >>> torch_hopper.mamba2_scan(x[:, :1], dt[:, :1], a, b[:, :1], c[:, :1], state=state).shape
        torch.Size([1, 1, 4, 64])
    """
    outputs = _ops.mamba2_scan.default(x, dt, a, b, c, d, state, cu_seqlens)
    return outputs if return_state else outputs[0]
