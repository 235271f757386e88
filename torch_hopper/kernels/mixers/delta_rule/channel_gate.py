"""A gate for each key channel: decays go into the operands.

The decay between two tokens of a block is a product of one factor for each, measured from the
block's middle. Under mild gates, the whole chunk is such a block. Under stronger ones, half of
those factors would overflow. Then that *level* gives only the pairs that lie on both sides of the
middle, whose factors are at most 1, and the next level takes the halves as its blocks.

Tiles have 64 key channels as their rows, so all sums of gates stay within four lanes.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, GRADIENT_CHANNELS, Factor
from ...common import ptx, wgmma
from ...common.dsl import (
    Float32,
    Int32,
    Uint32,
    Value,
    Var,
    instruction,
    loop,
    minimum,
    repeat_while,
    select,
)
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.register_tiles import (
    PerRow,
    RegisterTile,
    column_offsets,
    elementwise,
    first_column,
    where,
)
from ...common.shared import Arena, Tile
from ...common.wgmma import row_values
from .. import staging
from ..staging import columns_of, sync_consumers
from .gate import GateBackward, Item, StateTerms, Totals, log2_of, pinned
from .precision import in_parts, operand, packed, start_product, transposed, widened
from .sums import along_rows

_ALL, _STRIPS = range(CHUNK), [range(first, first + 16) for first in range(0, CHUNK, 16)]
"""Of the tokens. Beside three gradients, the registers hold only a strip of anything else."""
_MOST_LEVELS = 6
_RANGE = 56.0
"""Of a factor, in powers of two. It leaves the rest of bf16's to q, k and their gradients."""


class Level(NamedTuple):
    index: Value
    count: Value  # type: ignore[assignment]

    @property
    def half(self) -> Value:
        """Of a block."""
        return Int32(CHUNK // 2) >> self.index

    def masked(self, pairs: RegisterTile, warp: Value) -> RegisterTile:
        """Two tokens first differ in the bit of the half of the smallest block that holds both."""
        lowest = select(self.index + 1 == self.count, 1, self.half)
        rows = elementwise(lambda row: pinned(row ^ first_column()), PerRow.indices(warp))

        def keep(pair: Value, row: Value, offset: int) -> Value:
            return select(
                Uint32((row ^ offset) - lowest) < Uint32(2 * self.half - lowest), pair, 0.0
            )

        return elementwise(keep, pairs, rows, column_offsets(CHUNK))


@dataclass(frozen=True)
class Gates:
    """A warp's 16 channels of fp32 [token, channel] in shared memory, as TMA has swizzled them.

    `accumulate` replaces them with the base-2 logarithms of the decays from the chunk's start.
    """

    tile: Tile
    warp: Value

    def _address(self, token: Value, row: int) -> Value:
        channel = 16 * (self.warp & 1) + 8 * row + (ptx.lane_index() >> 2)
        return self.tile.from_panel(self.warp >> 1).lane_address(token, 0, 4 * channel)

    def _places(self, tokens: range) -> list[tuple[Value, int]]:
        firsts = [self._address(first_column() + odd, row) for row in (0, 1) for odd in (0, 1)]
        return [(at, token * self.tile.pitch) for token in tokens[::8] for at in firsts]

    def load(self, tokens: range = _ALL) -> RegisterTile:
        places = self._places(tokens)
        return RegisterTile(ptx.load("shared", at, Float32, offset=x)[0] for at, x in places)

    def store(self, values: RegisterTile) -> None:
        for (address, offset), value in zip(self._places(_ALL), values, strict=True):
            ptx.store("shared", address, [value], offset=offset)

    def at(self, token: Value) -> PerRow:
        return PerRow(ptx.load("shared", self._address(token, row), Float32)[0] for row in (0, 1))

    def middles(self, half: Value, tokens: range = _ALL) -> RegisterTile:
        """For each token, the value at the last one of its block's first half."""
        firsts = (first_column() + offset & -2 * half for offset in tokens[::8])
        return RegisterTile(
            x for first in firsts for y in self.at(first + half - 1) for x in (y, y)
        )

    def accumulate(self) -> RegisterTile:
        gates = elementwise(log2_of, self.load())
        logs = along_rows(gates)[0] + gates
        self.store(logs)
        ptx.sync_warp()
        return logs

    def levels_needed(self, logs: RegisterTile) -> Value:
        count = Var(Int32(1))

        def overflows() -> Value:
            distances = elementwise(ptx.fabs, logs - self.middles(Level(count.get() - 1, 0).half))
            largest = ptx.tree_reduce(ptx.fmax, distances.values)
            return ptx.any_lane((largest > _RANGE) & (count.get() < _MOST_LEVELS))

        with repeat_while(overflows):
            count.add(1)
        return count.get()

    def factors(self, level: Level, as_later: bool, tokens: range = _ALL) -> RegisterTile:
        """Those that would overflow meet no pair of this level."""
        logs = self.load(tokens) - self.middles(level.half, tokens)
        return elementwise(lambda x: ptx.exp2(ptx.fmin(x if as_later else -x, _RANGE)), logs)

    def whole_chunk(self) -> tuple[RegisterTile, RegisterTile, PerRow]:
        """The decays from the start, to the end, and over all."""
        logs, last = self.load(), self.at(CHUNK - 1)
        return tuple(elementwise(ptx.exp2, x) for x in (logs, last - logs, last))


def decayed_pairs(
    item: Item, gates: Tile, levels: Value, scratch: Tile, is_precise: bool
) -> RegisterTile:
    """q_i . k_j below the diagonal, and k_i . k_j above it."""
    warp, pairs, matrices = (
        item.warp,
        Accumulator(CHUNK),
        [operand(scratch.stage(i)) for i in range(5)],
    )
    queries, later, earlier = (
        matrices[:1],
        matrices[1:3][: 1 + is_precise],
        matrices[3:][: 1 + is_precise],
    )
    for index in loop(0, levels):
        level, scores, overlaps = Level(index, levels), Accumulator(CHUNK), Accumulator(CHUNK)
        for panel in loop(0, item.q.columns // 64):
            logs = Gates(gates, 4 * panel + warp)
            as_later, as_earlier = (logs.factors(level, x) for x in (True, False))
            q, k = (columns_of(matrix, panel).T.load(warp) for matrix in (item.q, item.k))
            with staging.filling(warp):
                tiles = q * as_later, k * as_later, k * as_earlier
                for tile, parts in zip(tiles, (queries, later, earlier), strict=True):
                    for part, matrix in zip(in_parts(tile, len(parts) == 2), parts, strict=True):
                        matrix.store(part, warp)
            start_product(scores, transposed(queries), earlier)
            start_product(overlaps, transposed(earlier), later)
            wgmma.finish(scores, overlaps)
        is_lower = PerRow.indices(warp) - first_column() > column_offsets(CHUNK)
        pairs.set(pairs.tile + level.masked(where(is_lower, scores.tile, overlaps.tile), warp))
    return pairs.tile


class ChannelGateBackward(GateBackward):
    """As under a head's gate, each pair is added at one token and subtracted at another.

    The gradient of the gates takes their place in `tile`.
    """

    def __init__(self, arena: Arena) -> None:
        self.tile = arena.tiles(CHUNK, 2 * GRADIENT_CHANNELS)
        self._pairs, self._of_level = (arena.tiles(CHUNK, CHUNK, 2) for _ in range(2))

    def add(
        self, item: Item, pairs: RegisterTile, terms: StateTerms, totals: Totals, is_precise: bool
    ) -> None:
        warp, gates, net = item.warp, Gates(self.tile, item.warp), Accumulator(CHUNK)
        kept, levels = operand(self._pairs.stage(warp >> 2)), item.factors.count(Factor.LEVELS)
        rounded, *remainder = in_parts(pairs.tril(warp & 3, -1), is_precise)
        kept.store(rounded, warp & 3)
        net.fill(-0.0)
        gates.accumulate()
        whole = self._add_state_terms(item, gates, terms, totals, net)
        for _ in loop(0, 2) if is_precise else range(1):
            for index in loop(0, levels):
                level = Level(index, levels)
                sync_consumers()
                masked = level.masked(kept.load(warp & 3), warp & 3)
                operand(self._of_level.stage(warp >> 2)).store(masked, warp & 3)
                ptx.fence_async_proxy()
                self._add_level(item, gates, level, totals, net, is_precise)
            for part in remainder:
                kept.store(part, warp & 3)
        ptx.sync_warp()
        gates.store(along_rows(net.tile)[1] + net.tile + whole)

    def _add_state_terms(
        self, item: Item, gates: Gates, terms: StateTerms, totals: Totals, net: Accumulator
    ) -> PerRow:
        """Returns what all gates of a channel get. The last token's key meets none of them."""
        last, to_end = gates.at(CHUNK - 1), PerRow([0.0, 0.0])
        decayed_tokens = minimum(item.chunk.tokens, CHUNK) - 1 - first_column()
        for tokens in _STRIPS:
            logs, (q, k) = gates.load(tokens), _keys_of(item, tokens)
            of_q, of_k = (_strip(x, tokens) * elementwise(ptx.exp2, logs) for x in terms[:2])
            of_end = _strip(terms.end_k, tokens) * elementwise(ptx.exp2, last - logs)
            ends = where(column_offsets(16) + tokens.start < decayed_tokens, of_end * k, 0.0)
            to_end += PerRow(sum(row_values(ends.values, row)) for row in (0, 1))
            _add(totals.q, tokens, of_q)
            _add(totals.k, tokens, of_k + of_end)
            _add(net, tokens, of_q * q + of_k * k - ends)
        to_end = PerRow(ptx.lanes_reduce(operator.add, part, 4) for part in to_end)
        return terms.decay * elementwise(ptx.exp2, last) + to_end

    def _add_level(
        self,
        item: Item,
        gates: Gates,
        level: Level,
        totals: Totals,
        net: Accumulator,
        is_precise: bool,
    ) -> None:
        scores, overlaps = (operand(self._of_level.stage(index)) for index in range(2))
        as_query, as_later, as_earlier = (Accumulator(CHUNK) for _ in range(3))
        queries, later, earlier = (list[list[PackedTile]]() for _ in range(3))
        for tokens in _STRIPS:
            factors = gates.factors(level, True, tokens)
            for strips, given in zip((queries, later), _keys_of(item, tokens), strict=True):
                strips.append(_pinned_parts(given * factors, is_precise))
        sync_consumers()
        start_product(as_earlier, _joined(queries), [scores], accumulate=False)
        start_product(as_earlier, _joined(later), [overlaps])
        wgmma.finish(as_earlier)
        for tokens in _STRIPS:
            factors, product = gates.factors(level, False, tokens), _strip(as_earlier.tile, tokens)
            earlier.append(_pinned_parts(_load(item.k, item.warp, tokens) * factors, is_precise))
            _add(totals.k, tokens, product * factors)
            _add(net, tokens, -product * widened(earlier[-1]))
        keys = _joined(earlier)
        start_product(as_query, keys, [scores.T], accumulate=False)
        start_product(as_later, keys, [overlaps.T], accumulate=False)
        wgmma.finish(as_query, as_later)
        for tokens in _STRIPS:
            factors = gates.factors(level, True, tokens)
            sides = zip(totals[:2], (as_query, as_later), _keys_of(item, tokens), strict=True)
            for total, whole, given in sides:
                product = _strip(whole.tile, tokens)
                _add(total, tokens, product * factors)
                _add(net, tokens, product * widened(in_parts(given * factors, is_precise)))


def _load(matrix: SharedMatrix, warp: Value, tokens: range) -> RegisterTile:
    first = columns_of(matrix, warp >> 2).tile.from_row(tokens.start)
    return SharedMatrix(Tile(first.address, len(tokens), 64), matrix.dtype).T.load(warp & 3)


def _keys_of(item: Item, tokens: range) -> list[RegisterTile]:
    """And the queries before them."""
    return [_load(matrix, item.warp, tokens) for matrix in (item.q, item.k)]


def _strip(tile: RegisterTile, tokens: range) -> RegisterTile:
    return RegisterTile(tile.values[tokens.start // 2 : tokens.stop // 2])


def _add(total: Accumulator, tokens: range, more: RegisterTile) -> None:
    values, sums = total.get(), _strip(total.tile, tokens) + more
    values[tokens.start // 2 : tokens.stop // 2] = instruction("", updated=sums.values)
    total.set(values)


def _pinned_parts(strip: RegisterTile, is_precise: bool) -> list[PackedTile]:
    parts = in_parts(strip, is_precise)
    for part in parts:
        part.pin()
    return parts


def _joined(strips: list[list[PackedTile]]) -> list[PackedTile]:
    return [
        packed([x for strip in part for x in strip.get()]) for part in zip(*strips, strict=True)
    ]
