"""The dropout mask, bit for bit as `kernels/attention/dropout.py` draws it."""

import torch
from torch import Tensor

from ..specs.attention.parts import PHILOX_MULTIPLIER, PHILOX_ROUNDS, PHILOX_WEYL, drop_threshold

_WORD = 2**32 - 1


def _philox(first: Tensor, second: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Words are held in int64, where the product wraps round without losing a bit."""
    for _ in range(PHILOX_ROUNDS):
        product = first * PHILOX_MULTIPLIER
        first, second = (product >> 32 ^ key ^ second) & _WORD, product & _WORD
        key = key + PHILOX_WEYL
    return first, second


def kept(seed: Tensor, probability: float, shape: torch.Size, first_sequence: int) -> Tensor:
    """Which of [sequences, heads, queries, keys] probabilities survive."""
    sequences, heads, queries, keys = shape
    seed = seed.reshape(())
    streams = torch.arange(sequences * heads, device=seed.device) + first_sequence * heads
    key, salt = _philox(streams.view(sequences, heads, 1, 1), seed >> 32, seed)
    query = torch.arange(queries, device=seed.device).unsqueeze(1)
    position = torch.arange(keys, device=seed.device)
    first, second = _philox(query & ~8, (position & ~8) + salt, key)
    word = torch.where(query & 8 == 0, first, second)
    return (word >> 2 * (position & 8)) & 0xFFFF >= drop_threshold(probability)
