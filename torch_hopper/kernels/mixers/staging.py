"""Shared memory that a warpgroup fills, for its own MMAs or for TMA to store."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ..common import ptx, tma
from ..common.dsl import TensorMap, Value, instruction, when
from ..common.mma import SharedMatrix
from ..common.register_tiles import RegisterTile
from ..common.shared import Tile


def columns_of(matrix: SharedMatrix, index: Value, columns: int = 64) -> SharedMatrix:
    """One of its equal parts, each of whole panels."""
    first = matrix.tile.from_panel(index * (columns // 64))
    return replace(matrix, tile=Tile(first.address, first.rows, columns))


def sync_warpgroup(warp: Value) -> None:
    instruction("bar.sync $0, 128;", 1 + (warp >> 2))


def sync_consumers() -> None:
    """Of two warpgroups."""
    instruction("bar.sync 3, 256;")


@contextmanager
def filling(warp: Value, pending: int = 0) -> Iterator[None]:
    """Around stores to what all but the last `pending` calls of `send` may have sent."""
    tma.wait_sources_read(pending)
    sync_warpgroup(warp)
    yield
    ptx.fence_async_proxy()
    sync_warpgroup(warp)


class Target(NamedTuple):
    descriptor: TensorMap
    outer: Sequence[Value]
    """Every coordinate but the innermost."""
    first_column: Value = 0


def send(warp: Value, *tiles: tuple[Tile, Target]) -> None:
    """The CTA must outlive these stores: end with `tma.wait_sources_read`."""
    with when(warp & 3 == 0), when(ptx.elected()):
        for tile, (descriptor, outer, first) in tiles:
            for column in range(0, tile.columns, tile.panel):
                source = tile.address + tile.offset(0, column)
                tma.store_tile(descriptor, source, [first + column, *outer])
        tma.commit_stores()


def write(
    warp: Value, *results: tuple[RegisterTile, SharedMatrix, Target], pending: int = 0
) -> None:
    """Each tile through its matrix."""
    with filling(warp, pending):
        for values, matrix, _ in results:
            matrix.store(values, warp & 3)
    send(warp, *((matrix.tile, target) for _, matrix, target in results))
