"""Divides the work of a loss, so that its memory is bounded and its gradients stay accurate."""

from typing import NamedTuple

from ..base import ceil_div
from ..gemm.parts import LOGIT_TILE, SUMMARY_BYTES

WORKSPACE_BYTES = 1450 * 2**20
_LEAST_BYTES = 384 * 2**20
"""Where a copy of the weight has taken the rest."""
_ROW_MULTIPLE, _COLUMN_MULTIPLE = 256, 4 * LOGIT_TILE
_MOST_ROUNDINGS = 8
"""How often a 16-bit gradient of the weight may be added to."""


class Chunks(NamedTuple):
    rows: int
    columns: int
    splits: int = 1
    """Of the sum over the columns, which gives the input's gradient."""
    sums_in_float32: bool = False
    """Whether the weight's gradient needs an fp32 copy until the last chunk."""


def _even_part(size: int, most: int, multiple: int) -> int:
    parts = ceil_div(size, max(most // multiple, 1) * multiple)
    return min(ceil_div(size, parts * multiple) * multiple, size)


def _room(taken: int) -> int:
    return max(WORKSPACE_BYTES - taken, min(_LEAST_BYTES, WORKSPACE_BYTES))


def _summary_bytes(vocabulary: int) -> int:
    return SUMMARY_BYTES * (ceil_div(vocabulary, LOGIT_TILE) + 4)


def _splits(rows: int, width: int, columns: int, sms: int) -> int:
    """Enough to fill the GPU. A long sum takes more, in case few of the tokens count."""
    filling = sms // (ceil_div(rows, 128) * ceil_div(width, 256))
    return max(min(filling, columns // 1024, 32), min(columns // 30_000, 4), 1)


def _gains_by_another_split(rows: int, width: int, splits: int, sms: int) -> bool:
    """Whether its tiles then fill their waves better, by a twentieth."""
    tiles = ceil_div(rows, 128) * ceil_div(width, 256)
    now, then = (ceil_div(tiles * count, sms) / count for count in (splits, splits + 1))
    return splits > 1 and then < 0.95 * now


def for_statistics(tokens: int, width: int, vocabulary: int) -> Chunks:
    """Little, as a backward of the same op may run while this memory is held."""
    most = WORKSPACE_BYTES // 24 // (_summary_bytes(vocabulary) + 2 * width)
    return Chunks(_even_part(tokens, most, _ROW_MULTIPLE), vocabulary)


def for_one_pass(
    tokens: int, width: int, vocabulary: int, taken: int, rounds: bool, sms: int
) -> Chunks | None:
    """Whole rows of logits. None if the weight's gradient `rounds` too often that way."""
    splits = _splits(tokens, width, vocabulary, sms)
    per_token = 2 * (vocabulary + 64) + _summary_bytes(vocabulary) + 4 * width * (1 + splits)
    rows = _even_part(tokens, _room(taken) // per_token, _ROW_MULTIPLE)
    if not rounds or ceil_div(tokens, rows) <= _MOST_ROUNDINGS:
        may_split = rows < tokens and rows * (per_token + 4 * width) <= _room(taken)
        splits += may_split and _gains_by_another_split(rows, width, splits, sms)
        return Chunks(rows, vocabulary, splits)
    room = WORKSPACE_BYTES - taken - 4 * vocabulary * width
    if room < WORKSPACE_BYTES // 4:
        return None
    return Chunks(_even_part(tokens, room // per_token, _ROW_MULTIPLE), vocabulary, splits, True)


def for_backward(tokens: int, width: int, vocabulary: int, taken: int, sms: int) -> Chunks:
    """The statistics are known, so slices of the vocabulary can take many tokens at once."""
    half = _room(taken) // 2
    rows = _even_part(
        tokens, min(half // (6 * width), half // (2 * _COLUMN_MULTIPLE)), _ROW_MULTIPLE
    )
    splits = _splits(rows, width, min(half // (2 * rows), vocabulary), sms)
    splits = max(min(splits, (half // (rows * width) - 2) // 4), 1)
    most = (2 * half - rows * width * (2 + 4 * splits)) // (2 * rows)
    return Chunks(rows, _even_part(vocabulary, most, _COLUMN_MULTIPLE), splits)
