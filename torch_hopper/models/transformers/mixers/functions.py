"""The functions that transformers' mixers call, on our kernels, with its names for the arguments.

Each gives `NotImplemented` for a call that no kernel takes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ....blocks.linear import gemm_dtype, is_plain
from ....functional.delta_rule import gated_delta_rule
from ....runtime.checks import FLOATS, floats_on
from ....specs.mixers.convolution import MAX_TAPS
from ....specs.mixers.delta_rule import MAX_HEAD_DIM
from ....specs.mixers.mamba2 import MAX_WIDTH
from .packing import cu_seqlens_of, refuse_cache

_ops = torch.ops.hopper
ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu"}


def _can_convolve(x: Tensor, weight: Tensor) -> bool:
    is_usual = weight.shape[-1] <= MAX_TAPS and x.dtype in floats_on(x.device, FLOATS)
    return is_usual and is_plain(x) and is_plain(weight)


def _convolved(tensors: tuple, activation: str | None) -> Tensor:
    out = _ops.causal_conv1d.default(*tensors, activation=ACTIVATIONS.get(activation, "none"))[0]
    return out if activation in ACTIVATIONS else ACT2FN[activation](out)


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Any:
    """On [batch, channels, length]."""
    if dilation != 1 or not _can_convolve(hidden_states, weight):
        return NotImplemented
    x = hidden_states.mT
    bounds = cu_seqlens_of(keywords, x.shape[0], x.shape[1])
    tensors = x if bounds is None else x.flatten(0, 1), weight, bias, None, bounds
    return _convolved(tensors, activation).view(x.shape).mT.to(x.dtype)


def convolve_on_state(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Any:
    """It moves the new tokens into the state."""
    kept, needed = conv_state.shape[-1], weight.shape[-1] - 1
    if kept < needed or not _can_convolve(hidden_states, weight):
        return NotImplemented
    window = torch.cat([conv_state, hidden_states], -1)
    conv_state.copy_(window[..., hidden_states.shape[-1] :])
    tensors = hidden_states.mT, weight, bias, window[..., kept - needed : kept]
    return _convolved(tensors, activation).mT.to(hidden_states.dtype)


def _scan(
    op: Callable, inputs: tuple, state: Tensor | None, keywords: dict, wants_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Each input of three or more dimensions has a batch and a length. A row has one state."""
    batch, length = inputs[0].shape[:2]
    bounds = cu_seqlens_of(keywords, batch, length)
    if bounds is None:
        out, last = op(*inputs, None if state is None else state.float(), None)
        return out, last if wants_state else None
    if state is not None:
        refuse_cache()
    flat = [x if x is None or x.dim() < 3 else x.flatten(0, 1) for x in inputs]
    out, last = op(*flat, None, bounds)
    if not wants_state:
        return out.unflatten(0, (batch, length)), None
    row_ends = torch.arange(1, batch + 1, device=bounds.device, dtype=bounds.dtype) * length
    documents = (torch.searchsorted(bounds, row_ends) - 1).clamp(0, last.shape[0] - 1)
    return out.unflatten(0, (batch, length)), last[documents]


def _can_scan(limit: int, first: Tensor, *others: Tensor) -> bool:
    """The op's autocast evens the dtypes out."""
    dtype, tensors = gemm_dtype(first), (first, *others)
    return dtype is not None and all(
        gemm_dtype(x) == dtype and x.shape[-1] <= limit for x in tensors
    )


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> Any:
    if not _can_scan(MAX_HEAD_DIM, query, key, value):
        return NotImplemented

    def op(*tensors: Any) -> Any:
        return gated_delta_rule(*tensors, qk_l2norm=use_qk_l2norm_in_kernel, return_state=True)

    inputs = query, key, value, g, beta
    out, last = _scan(op, inputs, initial_state, keywords, output_final_state)
    return out.to(query.dtype), last


def step_of(dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool, dt_limit: Any = None) -> Tensor:
    step = dt.float() if dt_bias is None else dt.float() + dt_bias
    step = F.softplus(step) if dt_softplus else step
    is_free = dt_limit is None or (dt_softplus and dt_limit[0] <= 0 and dt_limit[1] == math.inf)
    return step if is_free else step.clamp(*dt_limit)


def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **keywords: Any,
) -> Any:
    is_usual = z is None and (D is None or D.dim() == 1) and is_plain(A) and is_plain(D)
    if not (is_usual and _can_scan(MAX_WIDTH, hidden_states, B, C)):
        return NotImplemented
    inputs = hidden_states, step_of(dt, dt_bias, dt_softplus, dt_limit), A, B, C, D
    op = _ops.mamba2_scan.default
    out, last = _scan(op, inputs, initial_states, keywords, return_final_states)
    return (out, last) if return_final_states else out


def _is_expanded(tensor: Tensor | None, rank: int, first_expanded: int) -> bool:
    if tensor is None:
        return True
    dims = range(first_expanded, rank)
    return tensor.dim() == rank and all(tensor.shape[d] == 1 or not tensor.stride(d) for d in dims)


def mamba2_on_state(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """One token, which updates the state. What a head has once comes expanded to its channels."""
    is_usual = z is None and is_plain(A) and _is_expanded(dt, 3, 2) and _is_expanded(A, 3, 1)
    is_usual = is_usual and _is_expanded(D, 2, 1) and _is_expanded(dt_bias, 2, 1)
    if not (is_usual and _can_scan(MAX_WIDTH, hidden_states, B, C)):
        return NotImplemented
    skip, bias = [None if x is None else x[:, 0] for x in (D, dt_bias)]
    step = step_of(dt[:, None, :, 0], bias, dt_softplus)
    tensors = hidden_states[:, None], step, A[:, 0, 0], B[:, None], C[:, None], skip, state.float()
    out, last = _ops.mamba2_scan.default(*tensors)
    state.copy_(last)
    return out[:, 0].to(hidden_states.dtype)
