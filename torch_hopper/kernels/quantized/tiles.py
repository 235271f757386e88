"""The tiles of the GEMM on a quantised weight. The schedule is static."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from ...specs.quantized.kernels import QuantizedGemm
from ..common import ptx
from ..common.dsl import Int32, Value, Var, cta_index, loop, minimum, select, when


class Tokens(NamedTuple):
    batch: Value
    """Of the weight."""
    first: Value
    stop: Value


class Work(NamedTuple):
    tokens: Tokens
    first_row: Value
    """Of the weight."""
    split: Value
    first_k: Value
    stop_k: Value


def _bounds(spec: QuantizedGemm, batch: Value) -> list[Value]:
    """Of the tokens of one of several batches, or zeros past the last."""
    exists, address = batch < spec.weight.batches, ptx.advanced(spec.ends, (batch, 4))
    first = ptx.load("global", address - 4, Int32, 1, exists & (batch > 0))
    return [*first, *ptx.load("global", address, Int32, 1, exists)]


def _whole_batches(spec: QuantizedGemm, tiles: Value) -> tuple[Value, Value]:
    """How many batches end within the first `tiles` tiles of tokens, and how many those have."""
    batches, their_tiles, total = (Var(Int32(0)) for _ in range(3))
    for first in loop(0, spec.weight.batches, 32):
        start, stop = _bounds(spec, first + ptx.lane_index())
        count = ptx.ceil_div(stop - start, spec.tokens)
        reached = total.get() + ptx.prefix_sum(count)
        batches.add(ptx.population_count(ptx.ballot(reached <= tiles)))
        their_tiles.add(ptx.lanes_reduce(operator.add, select(reached <= tiles, count, 0), 32))
        total.set(ptx.shuffle(reached, 31))
    return batches.get(), their_tiles.get()


def _tokens(spec: QuantizedGemm, tile: Value) -> Tokens:
    batch, first, stop = Var(Int32(0)), Var(tile * spec.tokens), Var(spec.rows)
    with when(ptx.any_lane(spec.ends != 0)):
        found, earlier_tiles = _whole_batches(spec, tile)
        start, end = _bounds(spec, found)
        batch.set(found)
        first.set(start + (tile - earlier_tiles) * spec.tokens)
        stop.set(end)
    return Tokens(batch.get(), first.get(), stop.get())


def _place(spec: QuantizedGemm, index: Value, token_tiles: Value) -> tuple[Value, Value, Value]:
    """A tile's split, first row and tile of tokens. Neighbours share rows, which the L2 keeps."""
    rest, token_tile = ptx.unsigned_divmod(index, token_tiles)
    split, row_tile = ptx.unsigned_divmod(rest, ptx.ceil_div(spec.weight.rows, spec.tile_rows))
    return split, row_tile * spec.tile_rows, token_tile


def first_corner(spec: QuantizedGemm) -> tuple[Value, Value]:
    """The row and the K at which this CTA starts, if the weight is one matrix."""
    split, row, _ = _place(spec, cta_index(), ptx.ceil_div(spec.rows, spec.tokens))
    return row, split * spec.split_k


def each_tile(spec: QuantizedGemm) -> Iterator[Work]:
    """From a whole warp."""
    counted = Var(ptx.ceil_div(spec.rows, spec.tokens))
    with when(ptx.any_lane(spec.ends != 0)):
        counted.set(_whole_batches(spec, spec.rows)[1])
    token_tiles = ptx.uniform(counted.get())
    tiles = token_tiles * ptx.ceil_div(spec.weight.rows, spec.tile_rows) * spec.splits
    stride = select(cta_index() < spec.leaders, tiles, spec.ctas - spec.leaders)
    for index in loop(cta_index(), tiles, stride):
        split, first_row, token_tile = _place(spec, index, token_tiles)
        first_k = split * spec.split_k
        stop_k = minimum(first_k + spec.split_k, spec.weight.columns)
        yield Work(_tokens(spec, token_tile), first_row, split, first_k, stop_k)
