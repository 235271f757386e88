"""How the tiles of a persistent kernel reach its CTAs."""

from typing import NamedTuple

from .base import Address

COUNTER_BYTES = 8
"""The next tile index, and how many clusters have finished. Both are 0 between launches."""
_SHORT_KERNEL_CYCLES, _RUN_CYCLES = 30_000, 6000


class TileCounter(NamedTuple):
    """Of the dynamic tile scheduler. Without a counter, clusters take the tiles round-robin."""

    counter: Address = 0
    run: int = 1
    """How many tiles one fetch takes: enough to hide the next fetch."""


def run_length(waves: float, tile_cycles: float) -> int:
    """`TileCounter.run` for so many tiles a cluster, or 0 where a static schedule is better.

    A counter cannot help one wave, and costs a short kernel more than a held SM does.
    """
    if waves <= 1 or waves * tile_cycles < _SHORT_KERNEL_CYCLES:
        return 0
    return max(int(min(_RUN_CYCLES / tile_cycles, waves / 16)), 1)
