"""A gate for each key channel: decays go into the operands, as products that never exceed 1.

Each two tokens of a chunk lie in the two halves of exactly one aligned block, of 2, 4, ... or 64
tokens. For each of these six *levels*, earlier tokens are decayed to their block's middle, and
later ones from it. One MMA then gives the level's pairs of both P and A^T, as its left operand has
q for the later tokens and k for the earlier ones.

Tiles have 64 key channels as their rows, so all products of gates stay within four lanes.
"""

import operator
from itertools import accumulate
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, GRADIENT_CHANNELS
from ....specs.mixers.tensors import Rows
from ...common import ptx, wgmma
from ...common.dsl import Float32, TensorMap, Value, when
from ...common.mma import Accumulator, SharedMatrix
from ...common.register_tiles import (
    PerColumn,
    PerRow,
    RegisterTile,
    column_offsets,
    elementwise,
    first_column,
    where,
)
from ...common.shared import Arena, Tile
from .. import staging
from ..staging import Target, columns_of, sync_consumers
from .gate import GateBackward, Item, StateTerms, Totals, pinned
from .precision import has_two_parts, in_parts
from .sums import along_rows

_LEVELS = 6


class Decayed(NamedTuple):
    """What the scan gets, and what that takes."""

    dtype: str
    operands: TensorMap
    decays: Value
    """The address of each channel's, over the whole chunk."""
    lengths: Value
    """Those that q and then k have had, in shared memory."""


def _places(item: Item, tensor: Rows, channels: PerRow) -> tuple[RegisterTile, RegisterTile]:
    """The address of each of the thread's gates, and whether it exists.

    Addresses go step by step, as the compiler would keep each multiple of the stride.
    """
    first = ptx.advanced(
        item.chunk.address(tensor, first_column(), item.head), (channels.values[0], 4)
    )
    steps = [tensor.row_stride, 7 * tensor.row_stride] * (CHUNK // 8)
    addresses = PerColumn(accumulate(steps[:-1], initial=first)) + PerRow([0, 32])
    tokens = where(channels < item.problem.key_width, item.chunk.tokens - first_column(), 0)
    return addresses, elementwise(pinned, tokens) > column_offsets(CHUNK)


def _gates(item: Item, channels: PerRow) -> RegisterTile:
    def load(address: Value, exists: Value) -> Value:
        return ptx.load("global", address, Float32, guard=exists)[0]

    return elementwise(ptx.exp2, elementwise(load, *_places(item, item.g, channels)) * ptx.LOG2_E)


def _is_later(level: int) -> PerColumn:
    return (PerColumn.indices(CHUNK) & 1 << level) != 0


def _decays(gates: RegisterTile, level: int) -> RegisterTile:
    before, after = along_rows(operator.mul, gates, 1 << level)
    return where(_is_later(level), before * gates, after)


def _of_level(pairs: RegisterTile, level: int, warp: Value) -> RegisterTile:
    first = first_column() >> level
    partners = elementwise(lambda row: pinned((row >> level ^ 1) - first), PerRow.indices(warp))
    offsets = elementwise(lambda offset: offset >> level, column_offsets(CHUNK))
    return where(partners == offsets, pairs, 0.0)


def _whole_chunk(gates: RegisterTile) -> tuple[RegisterTile, RegisterTile, PerRow]:
    """The decays from the start, to the end, and over all."""
    before, to_end = along_rows(operator.mul, gates, CHUNK)
    from_start = before * gates
    return from_start, to_end, PerRow((from_start * to_end).values[0:4:2])


def add_decayed_pairs(
    item: Item, panel: Value, pairs: Accumulator, scratch: Tile, results: Decayed
) -> None:
    """Of 64 channels: q_i . k_j below the diagonal, and k_i . k_j above it.

    Here q and k have been scaled to length 1, so that fp16 holds them.
    """
    warp, channels = item.warp, PerRow.indices(item.warp) + 64 * panel
    gates, dtype = _gates(item, channels), results.dtype
    left, right = (SharedMatrix(scratch.stage(index), "float16") for index in range(2))

    def load(matrix: SharedMatrix) -> RegisterTile:
        return columns_of(matrix, panel).T.load(warp)

    for level in range(_LEVELS):
        gates = elementwise(pinned, gates)
        decays = _decays(gates, level)
        with staging.filling(warp):
            k = load(item.k)
            left.store(where(_is_later(level), load(item.q), k) * decays, warp)
            right.store(k * decays, warp)
        pairs.set(pairs.tile + _of_level(left.T @ right, level, warp))
        pairs.pin()

    from_start, to_end, over_all = _whole_chunk(gates)
    for channel, decay in zip(channels, over_all, strict=True):
        address = ptx.advanced(results.decays, (channel, 4))
        ptx.store("global", address, [decay], ptx.lane_index() & 3 == 0)
    staged = [
        SharedMatrix(scratch.stage(index), dtype).T for index in range(3 + has_two_parts(dtype))
    ]
    with staging.filling(warp):
        staged[0].store(load(item.q) * PerColumn.load(results.lengths, CHUNK) * from_start, warp)
        k = load(item.k) * PerColumn.load(results.lengths + 4 * CHUNK, CHUNK)
        staged[1].store(k * from_start, warp)
        for matrix, part in zip(staged[2:], in_parts(k * to_end, dtype), strict=True):
            matrix.store(part, warp)
    targets = (Target(results.operands, [0, 4 * item.index + i], 64 * panel) for i in range(4))
    staging.send(warp, *zip((matrix.tile for matrix in staged), targets, strict=False))


class ChannelGateBackward(GateBackward):
    """Its MMAs are in bf16, whose range a strong decay needs.

    A gate's gradient is summed from the decays that hold that gate, so nothing has to cancel.
    """

    def __init__(self, arena: Arena) -> None:
        self._pairs, self._levels = arena.tiles(CHUNK, CHUNK, 2), arena.tiles(CHUNK, CHUNK, _LEVELS)

    def share(self, item: Item, pairs: RegisterTile) -> None:
        matrix = SharedMatrix(self._pairs.stage(item.warp >> 2), "bfloat16")
        matrix.store(pairs.tril(item.warp & 3, -1), item.warp & 3)

    def _level(self, level: int) -> SharedMatrix:
        return SharedMatrix(self._levels.stage(level), "bfloat16")

    def _sort_into_levels(self, warp: Value) -> None:
        scores, overlaps = (SharedMatrix(self._pairs.stage(i), "bfloat16") for i in range(2))
        pairs = scores.load(warp & 3) + overlaps.T.load(warp & 3)
        for group in range(2):
            with when(warp >> 2 == group):
                for level in range(group, _LEVELS, 2):
                    self._level(level).store(_of_level(pairs, level, warp & 3), warp & 3)
        ptx.fence_async_proxy()
        sync_consumers()

    def finish(self, item: Item, terms: StateTerms, totals: Totals) -> None:
        warp = item.warp
        channels = PerRow.indices(warp) + GRADIENT_CHANNELS * totals.part

        def load(matrix: SharedMatrix) -> RegisterTile:
            return matrix.T.load(warp)

        def add(total: Accumulator, more: RegisterTile) -> None:
            total.set(total.tile + more)
            total.pin()

        def add_through(decays: RegisterTile, level: int) -> None:
            """Given each decay times its gradient."""
            before, after = along_rows(operator.add, decays, 1 << level)
            add(grad_gates, where(_is_later(level), after + decays, before))

        gates, grad_gates = _gates(item, channels), Accumulator(CHUNK)
        from_start, to_end, over_all = _whole_chunk(gates)
        of_q, of_k, of_end = terms.q * from_start, terms.k * from_start, terms.end_k * to_end
        add(totals.q, of_q)
        add(totals.k, of_k + of_end)
        k = load(item.k)
        starts = of_q * load(item.q) + of_k * k
        add(grad_gates, along_rows(operator.add, of_end * k, CHUNK)[0] + terms.decay * over_all)
        add(grad_gates, along_rows(operator.add, starts, CHUNK)[1] + starts)

        self._sort_into_levels(warp)
        for level in range(_LEVELS):
            gates = elementwise(pinned, gates)
            is_later, decays, pairs = _is_later(level), _decays(gates, level), self._level(level)
            product = Accumulator(CHUNK)
            for index, part in enumerate(in_parts(load(item.k) * decays, "bfloat16")):
                product.start(part, pairs.T, accumulate=index > 0)
            wgmma.finish(product)
            of_left = product.tile * decays
            add(totals.q, where(is_later, of_left, -0.0))
            add(totals.k, where(is_later, -0.0, of_left))
            add_through(of_left * where(is_later, load(item.q), load(item.k)), level)
            of_right = (where(is_later, load(item.q), load(item.k)) * decays) @ pairs * decays
            add(totals.k, of_right)
            add_through(of_right * load(item.k), level)

        def store(value: Value, address: Value, exists: Value) -> None:
            ptx.store("global", address, [value], exists)

        elementwise(store, grad_gates.tile, *_places(item, totals.g, channels))
