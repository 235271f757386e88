"""One gate for each head: decays scale tokens and pairs of tokens, so MMAs take q and k as given.

The gradient of a gate is the sum over all pairs that its decay lies between. It leaves P's
diagonal out, which has no decay and would swamp the rest under a strong one. Each other pair is
added at one token and subtracted at another, from the same rounded operands.
"""

import operator
from collections.abc import Sequence

from ....specs.mixers.delta_rule import CHUNK, Factor
from ....specs.mixers.tensors import Rows
from ...common import ptx, wgmma
from ...common.dsl import Float32, Value, when
from ...common.mma import Accumulator, SharedMatrix
from ...common.register_tiles import (
    PerRow,
    RegisterTile,
    column_offsets,
    elementwise,
    first_column,
    where,
)
from ...common.shared import Arena
from ..staging import sync_consumers
from .chunks import Factors
from .gate import GateBackward, Item, StateTerms, Totals, log2_of
from .precision import in_parts, operand, start_product, transposed, widened
from .sums import column_sums, running, summed

_WARPS, _VECTOR_BYTES = 8, 4 * CHUNK


def log_decays(item: Item, g: Rows) -> list[Value]:
    """By one warp, in powers of two: from the chunk's start through each lane's two tokens."""
    gates: list[Value] = []
    for token in (2 * ptx.lane_index(), 2 * ptx.lane_index() + 1):
        address = item.chunk.address(g, token, item.head)
        gates += map(log2_of, ptx.load("global", address, Float32, guard=token < item.chunk.tokens))
    return list(map(operator.add, running(gates, 32)[0], gates))


def between(factors: Factors, warp: Value) -> RegisterTile:
    """The decay between each two tokens."""
    distances = factors.rows(Factor.LOG_DECAY, warp) - factors.columns(Factor.LOG_DECAY)
    return elementwise(lambda distance: ptx.exp2(-ptx.fabs(distance)), distances)


def diagonal_of(pairs: RegisterTile, warp: Value) -> PerRow:
    is_diagonal = PerRow.indices(warp) - first_column() == column_offsets(CHUNK)
    return where(is_diagonal, pairs, -0.0).reduce_rows()


def undecayed_pairs(item: Item) -> RegisterTile:
    """q_i . k_j up to the diagonal, and k_i . k_j above it."""
    scores, overlaps = Accumulator(CHUNK), Accumulator(CHUNK)
    scores.start(item.q, item.k.T, accumulate=False)
    overlaps.start(item.k, item.k.T, accumulate=False)
    wgmma.finish(scores, overlaps)
    is_lower = PerRow.indices(item.warp) - first_column() >= column_offsets(CHUNK)
    return where(is_lower, scores.tile, overlaps.tile)


def grad_gates(from_start: Sequence[Value], to_end: Sequence[Value], whole: Value) -> list[Value]:
    """Of a lane's two tokens, given those of the logarithms of their decays and of the chunk's."""
    later = running(from_start, 32)[1]
    earlier = running(to_end, 32)[0]
    return [sum(terms, whole) for terms in zip(from_start, later, earlier, strict=True)]


class HeadGateBackward(GateBackward):
    def __init__(self, arena: Arena) -> None:
        self._parts = [arena.tiles(CHUNK, CHUNK, 2) for _ in range(2)]
        self._sums = arena.take(2 * _WARPS * _VECTOR_BYTES)
        self._decays = arena.take(4 * _WARPS)

    def add(
        self, item: Item, pairs: RegisterTile, terms: StateTerms, totals: Totals, is_precise: bool
    ) -> None:
        def shared(warpgroup: Value) -> list[SharedMatrix]:
            return [operand(tiles.stage(warpgroup)) for tiles in self._parts[: 1 + is_precise]]

        warp, scores, overlaps = item.warp, shared(0), shared(1)
        parts = in_parts((pairs * between(item.factors, warp & 3)).tril(warp & 3, -1), is_precise)
        for part, matrix in zip(parts, shared(warp >> 2), strict=True):
            matrix.store(part, warp & 3)
        ptx.fence_async_proxy()
        sync_consumers()

        q, keys = in_parts(item.q.T.load(warp), False), item.k.T.load(warp)
        k = in_parts(keys, is_precise and item.k.dtype != "bfloat16")
        to_end = column_sums(terms.end_k * widened(k))
        totals.k.set(totals.k.tile + terms.end_k)
        as_query, as_later, as_earlier = (Accumulator(CHUNK) for _ in range(3))
        as_query.set(terms.q)
        as_later.set(terms.k)
        for total in (totals.k, as_query, as_later):
            total.pin()
        start_product(as_query, k, transposed(scores))
        start_product(as_later, k, transposed(overlaps))
        start_product(as_earlier, k, overlaps, accumulate=False)
        start_product(as_earlier, q, scores)
        wgmma.finish(as_query, as_later, as_earlier)
        totals.q.set(totals.q.tile + as_query.tile)
        totals.k.set(totals.k.tile + as_later.tile + as_earlier.tile)
        net = as_query.tile * widened(q) + (as_later.tile - as_earlier.tile) * widened(k)

        whole = ptx.lanes_reduce(operator.add, sum(terms.decay), 32, 4)
        ptx.store("shared", self._decays + 4 * warp, [whole], ptx.lane_index() == 0)
        address = self._sums + 16 * ptx.lane_index()
        ptx.store("shared", address + warp * (2 * _VECTOR_BYTES), [*column_sums(net), *to_end])
        sync_consumers()
        with when(warp == 0):
            sums = summed(address, 4, _WARPS, 2 * _VECTOR_BYTES)
            whole = summed(self._decays, 1, _WARPS, 4)[0] * item.factors.decay()
            for odd, gradient in enumerate(grad_gates(sums[:2], sums[2:], whole)):
                token = 2 * ptx.lane_index() + odd
                first = item.chunk.address(totals.g, token, item.head)
                target = ptx.advanced(first, (totals.part, 4))
                ptx.store("global", target, [gradient], token < item.chunk.tokens)
