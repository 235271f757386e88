"""Runs a recurrence that takes dense sequences on packed ones too."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Recurrence = Callable[..., tuple[Tensor, Tensor]]
"""Takes [B, S, ...] tensors and then the [B, ...] state. Gives the output and the last state."""


def dense_parts(tokens: Tensor, cu_seqlens: Tensor | None) -> Iterator[tuple[Any, slice]]:
    """An index that gives [B, S, ...] of the inputs, and one for their states.

    Boundaries are clamped to the inputs.
    """
    if cu_seqlens is None:
        yield ..., slice(None)
    else:
        for index, (start, end) in enumerate(pairwise(cu_seqlens.clamp(0, len(tokens)).tolist())):
            yield (None, slice(start, end)), slice(index, index + 1)


def over_sequences(
    recurrence: Recurrence, inputs: Sequence[Tensor], state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Rows outside all sequences give zeros."""
    if cu_seqlens is None:
        return recurrence(*inputs, state)
    total = inputs[0].shape[0]
    empty, no_states = recurrence(*(x[None, :0][:0] for x in inputs), state[:0])
    out, states = empty.new_zeros(total, *empty.shape[2:]), [no_states]
    for rows, entries in dense_parts(inputs[0], cu_seqlens):
        out[rows], last = recurrence(*(x[rows] for x in inputs), state[entries])
        states.append(last)
    return out, torch.cat(states)
