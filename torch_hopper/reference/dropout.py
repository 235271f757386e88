"""The dropout masks, bit for bit as the kernels draw them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..specs.dropout import PHILOX_MULTIPLIER, PHILOX_ROUNDS, PHILOX_WEYL, drop_threshold

_WORD = 2**32 - 1


def philox(first: Tensor, second: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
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
    key, salt = philox(streams.view(sequences, heads, 1, 1), seed >> 32, seed)
    query = torch.arange(queries, device=seed.device).unsqueeze(1)
    position = torch.arange(keys, device=seed.device)
    first, second = philox(query & ~8, (position & ~8) + salt, key)
    word = torch.where(query & 8 == 0, first, second)
    return (word >> 2 * (position & 8)) & 0xFFFF >= drop_threshold(probability)


def kept_of_matrices(
    seed: Tensor, probability: float, shape: Sequence[int], first_stream: int
) -> Tensor:
    """Which of [matrices, rows, columns] elements survive."""
    matrix, row, column = (torch.arange(size, device=seed.device) for size in shape)
    key, salt = philox((matrix + first_stream).view(-1, 1, 1), seed >> 32, seed)
    first, second = philox(row.unsqueeze(1), (column >> 2) + salt, key)
    word = torch.where(column & 2 == 0, first, second)
    return (word >> 16 * (column & 1)) & 0xFFFF >= drop_threshold(probability)
