"""The gated delta rule on dense sequences: token by token, and in chunks with their gradients.

`kernels/mixers/delta_rule` opens with the chunks' mathematics.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..specs.mixers.delta_rule import NORM_EPS

_CHUNK = 32


class Settings(NamedTuple):
    scale: float
    qk_l2norm: bool


def _inverse_norm(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def _by_head(settings: Settings, *inputs: Tensor) -> list[Tensor]:
    """q, k, v, g and beta as [B, Hv, S, width], with the norms and the scale applied."""
    q, k, v, g, beta = (x.transpose(1, 2) for x in inputs)
    if settings.qk_l2norm:
        q, k = q * _inverse_norm(q), k * _inverse_norm(k)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * settings.scale, k))
    return [q, k, v, g if g.dim() == 4 else g[..., None], beta[..., None]]


def recurrence(settings: Settings, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The definition. It takes q, k, v, g, beta and the state, all in one dtype."""
    *inputs, state = tensors
    outputs = []
    for q, k, v, g, beta in zip(*(x.unbind(2) for x in _by_head(settings, *inputs)), strict=True):
        state = g.exp()[..., None] * state
        update = beta * (v - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * update[..., None, :]
        outputs.append((q[..., None] * state).sum(-2))
    return (torch.stack(outputs, 1) if outputs else inputs[2]), state


def _sum_after(x: Tensor) -> Tensor:
    """Over the tokens from each one on."""
    return x.flip(-2).cumsum(-2).flip(-2)


class _Chunk:
    """No sum of gates is subtracted from another, so they may be -inf."""

    def __init__(self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor):
        self.state, self.q, self.k, self.beta = state, q, k, beta
        is_later = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril(-1)[..., None]
        self._between = torch.where(is_later, g[..., None, :], 0).cumsum(2).exp()
        self.from_start, self.to_end = g.cumsum(2).exp(), self._between[:, :, -1]
        self.decay = self.from_start[:, :, -1, :, None]
        self.scores, self.overlaps = self._pairs(q).tril(), self._pairs(k).tril(-1)
        self.errors = self._solved(self.overlaps * beta.mT, v - (k * self.from_start) @ state)
        self.updates = beta * self.errors
        self.next_state = self.decay * state + (k * self.to_end).mT @ self.updates

    def _pairs(self, x: Tensor) -> Tensor:
        """The decayed x_i . k_j."""
        if self._between.shape[-1] == 1:
            return x @ self.k.mT * self._between[..., 0]
        return (x[..., None, :] * self._between * self.k[:, :, None]).sum(-1)

    def _weighted(self, weights: Tensor, x: Tensor, of_later: bool = False) -> Tensor:
        """Each token's sum of the decayed x of earlier tokens, or else of later ones."""
        decayed = weights[..., None] * self._between
        decayed = decayed.transpose(2, 3) if of_later else decayed
        return decayed[..., 0] @ x if decayed.shape[-1] == 1 else (decayed * x[:, :, None]).sum(3)

    @staticmethod
    def _solved(matrix: Tensor, x: Tensor, upper: bool = False) -> Tensor:
        return torch.linalg.solve_triangular(matrix, x, upper=upper, unitriangular=True)

    def output(self) -> Tensor:
        return (self.q * self.from_start) @ self.state + self.scores @ self.updates

    def gradients(self, grad_out: Tensor, grad_next: Tensor) -> list[Tensor]:
        """Of q, k, v, g, beta and the state."""
        q, k, state, updates, from_start = self.q, self.k, self.state, self.updates, self.from_start
        direct = self.scores.mT @ grad_out + (k * self.to_end) @ grad_next
        grad_updates = self._solved((self.beta * self.overlaps).mT, direct, upper=True)
        grad_v, of_scores = self.beta * grad_updates, grad_out @ updates.mT
        diagonal = of_scores.diagonal(0, -2, -1)[..., None]
        of_scores, of_overlaps = of_scores.tril(-1), (-grad_v @ updates.mT).tril(-1)

        as_query = grad_out @ state.mT * from_start + self._weighted(of_scores, k)
        as_later = self._weighted(of_overlaps, k) - grad_v @ state.mT * from_start
        as_earlier = self._weighted(of_scores, q, True) + self._weighted(of_overlaps, k, True)
        to_end = updates @ grad_next.mT * self.to_end
        grad_g = _sum_after(q * as_query + k * (as_later - as_earlier))
        grad_g += (self.decay * state * grad_next).sum(-1)[:, :, None]
        grad_g[:, :, 1:] += (k * to_end).cumsum(2)[:, :, :-1]
        return [
            as_query + diagonal * k,
            as_later + as_earlier + to_end + diagonal * q,
            grad_v,
            grad_g.sum_to_size(from_start.shape),
            (grad_updates * self.errors).sum(-1, keepdim=True),
            self.decay * grad_next + (q * from_start).mT @ grad_out - (k * from_start).mT @ grad_v,
        ]


def _chunks(settings: Settings, *tensors: Tensor) -> Iterator[tuple[slice, _Chunk]]:
    *inputs, state = tensors
    inputs = _by_head(settings, *inputs)
    for start in range(0, inputs[0].shape[2], _CHUNK):
        rows = slice(start, start + _CHUNK)
        chunk = _Chunk(state, *(x[:, :, rows] for x in inputs))
        yield rows, chunk
        state = chunk.next_state


def forward(settings: Settings, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """As `recurrence`."""
    out, state = torch.empty_like(tensors[2]), tensors[-1]
    for rows, chunk in _chunks(settings, *tensors):
        out[:, rows], state = chunk.output().transpose(1, 2), chunk.next_state
    return out, state


def backward(settings: Settings, *tensors: Tensor) -> tuple[list[Tensor], Tensor]:
    """Takes what `forward` takes, and its results' gradients. Gives the inputs' and the state's."""
    *inputs, state, grad_out, grad_state = tensors
    grads = list(map(torch.empty_like, inputs))
    for rows, chunk in reversed(list(_chunks(settings, *inputs, state))):
        *of_chunk, grad_state = chunk.gradients(grad_out[:, rows].transpose(1, 2), grad_state)
        for grad, by_head in zip(grads, of_chunk, strict=True):
            summed = by_head.unflatten(1, (grad.shape[2], by_head.shape[1] // grad.shape[2])).sum(2)
            grad[:, rows] = summed.transpose(1, 2).reshape_as(grad[:, rows])
    grads[0] *= settings.scale
    if settings.qk_l2norm:
        for grad, x in zip(grads[:2], inputs, strict=False):
            norm = _inverse_norm(x)
            grad.copy_(norm * (grad - x * norm.square() * (x * grad).sum(-1, keepdim=True)))
    return grads, grad_state
