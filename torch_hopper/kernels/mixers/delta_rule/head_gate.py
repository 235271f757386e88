"""One gate for each head: decays scale tokens and pairs of tokens, so MMAs take q and k as given.

The gradient of a gate is the sum over all pairs that its decay lies between. It leaves P's
diagonal out, which has no decay and would swamp the rest under a strong one. Each other pair is
added at one token and subtracted at another, from the same rounded operands.
"""

import operator

from ....specs.mixers.delta_rule import CHUNK, Factor
from ...common import ptx, wgmma
from ...common.dsl import Float32, Value, select, when
from ...common.mma import Accumulator, SharedMatrix
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.shared import Arena, Tile
from ..staging import sync_consumers
from .gate import GateBackward, Item, StateTerms, Totals
from .precision import in_parts, rounded, widened
from .sums import column_sums, running

_RESET = -150.0
"""In powers of two. A gate this strong already gives 0, and does not swamp a sum of gates."""
_WARPS, _VECTOR_BYTES = 8, 4 * CHUNK


def log_decays(item: Item) -> list[Value]:
    """By one warp, in powers of two: from the chunk's start through each lane's two tokens."""
    gates = []
    for token in (2 * ptx.lane_index(), 2 * ptx.lane_index() + 1):
        address = item.chunk.address(item.g, token, item.head)
        (gate,) = ptx.load("global", address, Float32, guard=token < item.chunk.tokens)
        gates.append(ptx.fmax_nan(gate * ptx.LOG2_E, _RESET))
    return list(map(operator.add, running(operator.add, gates, CHUNK, 32)[0], gates))


def _between(item: Item) -> RegisterTile:
    """The decay between each two tokens."""
    factors = item.factors
    distances = factors.rows(Factor.LOG_DECAY, item.warp & 3) - factors.columns(Factor.LOG_DECAY)
    return elementwise(lambda distance: ptx.exp2(-ptx.fabs(distance)), distances)


def decayed_pairs(item: Item) -> RegisterTile:
    """q_i . k_j up to the diagonal, and k_i . k_j above it."""
    scores, overlaps = Accumulator(CHUNK), Accumulator(CHUNK)
    scores.start(item.q, item.k.T, accumulate=False)
    overlaps.start(item.k, item.k.T, accumulate=False)
    wgmma.finish(scores, overlaps)
    is_lower = PerRow.indices(item.warp) >= PerColumn.indices(CHUNK)
    return where(is_lower, scores.tile, overlaps.tile) * _between(item)


class HeadGateBackward(GateBackward):
    """Its MMAs are in bf16, whose range a strong decay needs. fp16 keys come in two parts."""

    def __init__(self, arena: Arena) -> None:
        self._parts: list[Tile] = [arena.tiles(CHUNK, CHUNK, 2) for _ in range(2)]
        self._sums = arena.take(2 * _WARPS * _VECTOR_BYTES)

    def _pairs(self, warpgroup: Value) -> list[SharedMatrix]:
        return [SharedMatrix(tiles.stage(warpgroup), "bfloat16") for tiles in self._parts]

    def share(self, item: Item, pairs: RegisterTile) -> None:
        parts = in_parts((pairs * _between(item)).tril(item.warp & 3, -1), "bfloat16")
        for part, matrix in zip(parts, self._pairs(item.warp >> 2), strict=True):
            matrix.store(part, item.warp & 3)

    def finish(self, item: Item, terms: StateTerms, totals: Totals) -> None:
        q, keys = rounded(item.q.T.load(item.warp), "bfloat16"), item.k.T.load(item.warp)
        k, *rest = in_parts(keys, "bfloat16")[: 1 if item.k.dtype == "bfloat16" else 2]
        scores, overlaps = self._pairs(0), self._pairs(1)
        to_end = column_sums(terms.end_k * keys)
        totals.k.set(totals.k.tile + terms.end_k)

        def add_keys(total: Accumulator, parts: list[SharedMatrix]) -> None:
            for left, right in [*((k, part) for part in parts), *((x, parts[0]) for x in rest)]:
                total.start(left, right, accumulate=True)

        as_query, as_later, as_earlier = (Accumulator(CHUNK) for _ in range(3))
        as_query.set(terms.q)
        as_later.set(terms.k)
        for total in (as_query, as_later, as_earlier):
            total.pin()
        add_keys(as_query, [part.T for part in scores])
        add_keys(as_later, [part.T for part in overlaps])
        add_keys(as_earlier, overlaps)
        for part in scores:
            as_earlier.start(q, part, accumulate=True)
        wgmma.finish(as_query, as_later, as_earlier)
        totals.q.set(totals.q.tile + as_query.tile)
        totals.k.set(totals.k.tile + as_later.tile + as_earlier.tile)
        net = as_query.tile * widened(q)
        net += (as_later.tile - as_earlier.tile) * item.k.T.load(item.warp)
        from_start = column_sums(net)

        whole = ptx.lanes_reduce(operator.add, sum(terms.decay), 32, 4)
        whole *= item.factors.scalars().decay
        from_start[1] += select(ptx.lane_index() == 31, whole, 0.0)
        address = self._sums + 16 * ptx.lane_index()
        ptx.store("shared", address + item.warp * (2 * _VECTOR_BYTES), [*from_start, *to_end])
        sync_consumers()
        with when(item.warp == 0):
            self._write_gates(item, totals, address)

    def _write_gates(self, item: Item, totals: Totals, address: Value) -> None:
        offsets = range(0, _WARPS * 2 * _VECTOR_BYTES, 2 * _VECTOR_BYTES)
        of_warps = [ptx.load("shared", address, Float32, 4, offset=offset) for offset in offsets]
        sums = [sum(parts) for parts in zip(*of_warps, strict=True)]
        later = running(operator.add, sums[:2], CHUNK, 32)[1]
        earlier = running(operator.add, sums[2:], CHUNK, 32)[0]
        for odd in range(2):
            token = 2 * ptx.lane_index() + odd
            target = ptx.advanced(item.chunk.address(totals.g, token, item.head), (totals.part, 4))
            gradient = sums[odd] + later[odd] + earlier[odd]
            ptx.store("global", target, [gradient], token < item.chunk.tokens)
