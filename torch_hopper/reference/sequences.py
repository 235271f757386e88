"""Runs a recurrence that takes dense sequences on packed ones too."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

Recurrence = Callable[..., tuple[Tensor, Tensor]]
"""Takes [B, S, ...] tensors and then the [B, ...] state. Gives the output and the last state."""


def over_sequences(
    recurrence: Recurrence, inputs: Sequence[Tensor], state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Boundaries are clamped to the inputs. Rows outside all sequences give zeros."""
    if cu_seqlens is None:
        return recurrence(*inputs, state)
    total = inputs[0].shape[0]
    empty, no_states = recurrence(*(x[None, :0][:0] for x in inputs), state[:0])
    out, states = empty.new_zeros(total, *empty.shape[2:]), [no_states]
    for index, (start, end) in enumerate(pairwise(cu_seqlens.clamp(0, total).tolist())):
        rows, last = recurrence(*(x[None, start:end] for x in inputs), state[index, None])
        out[start:end] = rows[0]
        states.append(last)
    return out, torch.cat(states)
