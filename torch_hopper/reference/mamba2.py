"""Mamba-2's scan on dense sequences, in chunks. All tensors have one dtype.

`kernels/mixers/mamba2` opens with the mathematics.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 64


def _sum_from(x: Tensor) -> Tensor:
    """Over the tokens from each one on."""
    return x.flip(-2).cumsum(-2).flip(-2)


class _Chunk:
    """Tensors are [B, H, tokens, width]. No sum of log decays is subtracted from another."""

    def __init__(self, state: Tensor, a: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor):
        self.state, self.a, self.x, self.dt, self.b, self.c = state, a[:, None, None], x, dt, b, c
        logs = dt * self.a
        self.between = logs.expand(-1, -1, -1, x.shape[2]).tril(-1).cumsum(2).exp().tril()
        self.from_start, self.to_end = logs.cumsum(2).exp(), self.between[:, :, -1, :, None]
        self.decay, self.scores, self.stepped = self.from_start[:, :, -1:], c @ b.mT, x * dt
        self.next_state = self.decay * state + (self.stepped * self.to_end).mT @ b

    def output(self) -> Tensor:
        return self.scores * self.between @ self.stepped + self.c @ self.state.mT * self.from_start

    def gradients(self, grad: Tensor, grad_next: Tensor) -> list[Tensor]:
        """Of x, dt, b, c, the log decays and the state."""
        pairs = grad @ self.stepped.mT * self.between
        read, written = grad @ self.state * self.from_start, self.stepped @ grad_next * self.to_end
        of_stepped = (self.scores * self.between).mT @ grad + self.b @ grad_next.mT * self.to_end
        of_logs = _sum_from(pairs * self.scores).tril(-1).sum(-1, keepdim=True)
        of_logs += _sum_from((read * self.c).sum(-1, keepdim=True))
        of_logs[:, :, 1:] += (written * self.b).sum(-1, keepdim=True).cumsum(2)[:, :, :-1]
        of_logs += self.decay * (self.state * grad_next).sum((2, 3), keepdim=True)
        return [
            of_stepped * self.dt,
            (of_stepped * self.x).sum(-1, keepdim=True) + of_logs * self.a,
            pairs.mT @ self.c + written,
            pairs @ self.b + read,
            of_logs,
            self.decay * grad_next + (grad * self.from_start).mT @ self.c,
        ]


def _chunks(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor
) -> Iterator[tuple[slice, _Chunk]]:
    for start in range(0, x.shape[1], _CHUNK):
        rows = slice(start, start + _CHUNK)
        inputs = (t[:, rows].transpose(1, 2) for t in (x, dt[..., None], b, c))
        chunk = _Chunk(state, a, *(t.repeat_interleave(len(a) // t.shape[1], 1) for t in inputs))
        yield rows, chunk
        state = chunk.next_state


def forward(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    out = x * d[:, None]
    for rows, chunk in _chunks(x, dt, a, b, c, state):
        out[:, rows] += chunk.output().transpose(1, 2)
        state = chunk.next_state
    return out, state


def backward(grad: Tensor, grad_state: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the inputs, which are those of `forward`."""
    x, dt, a, b, c, d, state = inputs
    of_x, of_dt, of_b, of_c, of_logs = grads = [
        torch.empty_like(t) for t in (x, dt[..., None], b, c, dt[..., None])
    ]
    for rows, chunk in reversed(list(_chunks(x, dt, a, b, c, state))):
        *by_head, grad_state = chunk.gradients(grad[:, rows].transpose(1, 2), grad_state)
        for total, part in zip(grads, by_head, strict=True):
            groups = total.shape[2]
            total[:, rows] = part.unflatten(1, (groups, len(a) // groups)).sum(2).transpose(1, 2)
    of_a, of_d = (of_logs[..., 0] * dt).sum((0, 1)), (grad * x).sum((0, 1, 3))
    return of_x + grad * d[:, None], of_dt[..., 0], of_a, of_b, of_c, of_d, grad_state
