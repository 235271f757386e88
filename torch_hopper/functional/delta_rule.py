"""The gated delta rule."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.hopper


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    return_state: bool = False,
) -> Any:
    """The token mixer of Gated DeltaNet, and with a gate for each channel that of Kimi's KDA.

    For each token in order: `S = diag(exp(g)) S`; `S += beta * k (v - S^T k)^T`;
    `out = scale * S^T q`.

    Args:
        q, k: [B, S, Hk, Dk], or [total, Hk, Dk] with `cu_seqlens`; fp16 or bf16. Dk is at most 256.
        v: [..., Hv, Dv]. Consecutive value heads share a key head. Dv is at most 256.
        g: [..., Hv] or [..., Hv, Dk]: the logarithm of the decay, from -inf to 0. It may be fp32.
        beta: [..., Hv], from 0 to 2. It may be fp32.
        state: fp32 [sequences, Hv, Dk, Dv]; zero by default.
        cu_seqlens: int32 [sequences + 1], the rising boundaries of packed sequences.
        scale: `Dk ** -0.5` by default.
        qk_l2norm: whether q and k first become `x * rsqrt(sum(x * x) + 1e-6)`.
        return_state: whether to return each sequence's final state too.

    Returns:
        A contiguous tensor like `v`; with `return_state`, that and the final states.

    Example:
        >>> q, k, v = torch.randn(3, 1, 100, 4, 64, dtype=torch.bfloat16, device=device)
        >>> g, beta = -torch.rand(1, 100, 4, device=device), torch.rand(1, 100, 4, device=device)
        >>> options = {"qk_l2norm": True, "return_state": True}
        >>> out, state = torch_hopper.gated_delta_rule(q, k, v, g, beta, **options)
        >>> token = (x[:, :1] for x in (q, k, v, g, beta))
        >>> out, state = torch_hopper.gated_delta_rule(*token, state, **options)
        >>> out.shape, state.shape
        (torch.Size([1, 1, 4, 64]), torch.Size([1, 4, 64, 64]))
    """
    keeps = torch.is_grad_enabled() and type(v) is Tensor and v.requires_grad  # not of a DTensor
    op = _ops._gated_delta_rule_keeping if keeps else _ops.gated_delta_rule
    outputs = op.default(q, k, v, g, beta, state, cu_seqlens, scale=scale, qk_l2norm=qk_l2norm)
    return outputs[:2] if return_state else outputs[0]
