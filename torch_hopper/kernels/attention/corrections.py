"""The probabilities of a query whose log-sum-exp is *coarse*: so far from zero that it is rounded
by more than the logits differ. A mask of -1e9 over a whole row makes one.

The first kernel of a backward finds such a row's max and sum again, by a slow walk of one warp over
the keys. Its corrections are that max, which its scores lose first, and the base-2 logarithm of the
sum. All other queries have zeros there, and their log-sum-exp is subtracted as usual.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from ...specs.attention.kernels import COARSE_LSE, LSE_ROUNDING, AttentionGradient, Heads
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, Var, loop, select
from ..common.wgmma import Registers, row_values, warp_mma
from .masks.mask import Mask
from .score_changes.score_change import ScoreChanges
from .tensors import query_index, row_address
from .work import Block, Work

_KEYS = 16


def is_coarse(lse: Value) -> Value:
    return (ptx.fabs(lse) >= COARSE_LSE) & (lse != -math.inf)


def write_corrections(spec: AttentionGradient, mask: Mask, work: Work, stop: Value) -> None:
    """For the 16 queries from `work.row` on, as far as they lie before `stop`."""
    ptx.sync_warp()  # other lanes have written delta, and cleared the corrections
    changes = ScoreChanges(spec.score_changes, spec.scale)
    factor = changes.scale * ptx.LOG2_E
    maxima, sums = Registers(2, Float32(-ptx.FLOAT_MAX)), Registers(2, Float32(0))

    def total_from(row_max: Value, terms: Sequence[Value], old_max: Value, old_sum: Value) -> Value:
        past = old_sum * ptx.exp2((old_max - row_max) * factor)
        return sum((ptx.exp2((term - row_max) * factor) for term in terms), past)

    first, blocks = mask.block_range(work, 16, _KEYS)
    is_needed = ptx.any_lane(
        reduce(operator.or_, (_matters(spec, work, row) for row in work.thread_rows(0)))
    )
    for index in loop(0, ptx.uniform(select(is_needed, blocks, 0))):
        block = Block(work, 0, first + index * _KEYS, _KEYS, work.head)
        changes.open(block)
        mask.look_up(block)
        scores = mask.hide(changes.apply(_scores(spec, block)), block, -math.inf)
        rows, old = [row_values(scores, row) for row in range(2)], maxima.get()
        maxima.set([ptx.tree_reduce(ptx.fmax, [m, *row]) for m, row in zip(old, rows, strict=True)])
        sums.set(list(map(total_from, maxima.get(), rows, old, sums.get())))

    for row, lane_max, lane_sum in zip(work.thread_rows(0), maxima.get(), sums.get(), strict=True):
        row_max = ptx.lanes_reduce(ptx.fmax, lane_max, 4)
        log_sum = ptx.log2(
            ptx.lanes_reduce(operator.add, total_from(row_max, [], lane_max, lane_sum), 4)
        )
        index = query_index(spec.problem, work.batch, work.head, work.row_origin + row)
        exists = (row < work.rows) & (row < stop) & (ptx.lane_index() & 3 == 0)
        lse = ptx.load("global", spec.lse + 4 * index, Float32, guard=exists)[0]
        # A larger log-sum-exp also counts other keys, as in ring attention, so it stands.
        given = ptx.fma(row_max, -changes.scale, lse)
        counts_no_others = given - log_sum * math.log(2) <= ptx.fabs(lse) * LSE_ROUNDING
        log_sum = select(
            counts_no_others & (log_sum > -1.0), log_sum, ptx.fmax(given * ptx.LOG2_E, 0.0)
        )
        ptx.store(
            "global",
            spec.corrections + 8 * index,
            [select(is_needed, row_max, math.inf), log_sum],
            exists & is_coarse(lse),
        )
    ptx.sync_warp()


def _matters(spec: AttentionGradient, work: Work, row: Value) -> Value:
    """Whether a row is coarse and gets a gradient. Padding gets none, and so needs no walk."""
    query, exists = work.row_origin + row, row < work.rows
    index, bits = query_index(spec.problem, work.batch, work.head, query), Var(Int32(0))
    exists &= is_coarse(ptx.load("global", spec.lse + 4 * index, Float32, guard=exists)[0])
    bits.set(ptx.load("global", spec.delta + 4 * index, Int32, guard=exists)[0] << 1)
    address = row_address(spec.grad_out, work.batch, query, work.head)
    for first in loop(0, spec.grad_out.width, 32):
        column = first + 8 * (ptx.lane_index() & 3)
        in_width = exists & (column < spec.grad_out.width)
        words = ptx.load("global", address + Int64(2 * column), Int32, 4, in_width)
        bits.set(reduce(operator.or_, words) & 0x7FFF7FFF | bits.get())
    return bits.get() != 0


def _scores(spec: AttentionGradient, block: Block) -> list[Value]:
    """Straight from global memory. Each 16 of K are summed as by WGMMA, to the same bits."""
    work, lane, scores = block.work, ptx.lane_index(), Registers(_KEYS // 2, Float32(0))

    def read(tensor: Heads, head: Value, row: Value, exists: Value, k: Value) -> list[Value]:
        address = row_address(tensor, work.batch, row, head) + Int64(2 * k)
        return ptx.load("global", address, Int32, 2, exists & (k < tensor.width))

    keys = [block.start + (lane >> 2) + first for first in range(0, _KEYS, 8)]
    for first in loop(0, spec.q.width, 32):
        slices = [
            (
                [
                    read(spec.q, work.head, work.row_origin + i, i < work.rows, k)
                    for i in block.thread_rows
                ],
                [
                    read(spec.k, work.kv_head, work.column_origin + j, j < work.columns, k)
                    for j in keys
                ],
            )
            for k in (first + 4 * (lane & 3), first + 16 + 4 * (lane & 3))
        ]
        for (upper, lower), columns in slices:
            left, values = (upper[0], lower[0], upper[1], lower[1]), scores.get()
            for i, right in zip(range(0, _KEYS // 2, 4), columns, strict=True):
                values[i : i + 4] = warp_mma(values[i : i + 4], left, right, spec.dtype, spec.dtype)
            scores.set(values)
    return scores.get()


def load_corrections(
    spec: AttentionGradient, batch: Value, head: Value, query: Value, exists: Value, ahead: int = 0
) -> list[Value]:
    """Of the query `ahead` of `query`. The load is volatile, or all would wait in registers."""
    address = spec.corrections + 8 * query_index(spec.problem, batch, head, query)
    return ptx.load("volatile.global", address, Float32, 2, exists, 8 * ahead)
