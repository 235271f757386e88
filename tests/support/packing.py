"""Packed calls of a token mixer, and their plain counterparts."""

from itertools import accumulate, pairwise

import torch


def bounds_of(lengths, device, first=0):
    return torch.tensor(list(accumulate(lengths, initial=first)), dtype=torch.int32, device=device)


def one_by_one(dense, tokens, state, bounds):
    """Runs `dense(*tokens, state)` on each packed sequence. Its output is like `tokens[0]`."""
    if bounds is None:
        return dense(*tokens, state)
    out, states = torch.zeros_like(tokens[0]), []
    for index, (start, end) in enumerate(pairwise(bounds.tolist())):
        first = None if state is None else state[index, None]
        out[None, start:end], last = dense(*(x[None, start:end] for x in tokens), first)
        states.append(last)
    return out, torch.cat(states)
