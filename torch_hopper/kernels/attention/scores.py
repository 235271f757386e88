"""What happens to a score between the product and the softmax: softcap, ALiBi and bias."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64

from ...specs.attention import Attention, Problem
from ...specs.base import HALVES
from ..common import ptx
from ..common.control import Value, select
from ..common.wgmma import column_of, row_of
from .work import Work


@dataclass(frozen=True)
class Block:
    """One warp's part of a block of scores."""

    work: Work
    warp: Value
    start: Value
    width: int
    query_head: Value
    transposed: bool
    """Rows are keys and columns queries."""

    @property
    def thread_column(self) -> Value:
        return self.start + 2 * (ptx.lane_index() & 3)


class Units:
    """The softmax weight of score x is `2 ** ((x * inner - reference) * outer)`.

    With `outer` 1, that is one FMA. An additive bias may be near the largest float, which must not
    overflow, so there `inner` is 1.
    """

    def __init__(self, spec: Attention, problem: Problem) -> None:
        self._natural = spec.bias not in ("none", "bool")
        self.scaled_early = self._natural or spec.alibi
        """Whether `ScoreChange` must apply the scale, as it adds to the scaled score."""
        self.scale = problem.softcap if spec.softcap else problem.scale
        self.outer = ptx.LOG2_E if self._natural else 1.0
        self.inner = (1.0 if self.scaled_early else self.scale) * (ptx.LOG2_E / self.outer)
        self.to_natural = self.outer / ptx.LOG2_E
        """Turns a reference into a natural logarithm."""
        # In e4m3, the largest weight starts at 2 ** lift, to use that type's short range.
        self._lift = 0.0 if spec.dtype in HALVES else 6.0
        self.terms, self.limit = (32, 2.0**15) if spec.dtype in HALVES else (6, 448.0)
        """A reference stays while no sum of so many weights passes the limit. Equal ones do not."""

    def reference(self, score: Value) -> Value:
        return score if self._natural else ptx.rounded_mul(score, self.inner) - self._lift

    def from_lse(self, lse: Value) -> Value:
        """The reference with which a row's weights sum to 1. It is finite, as in the forward."""
        return ptx.fmax(lse * (ptx.LOG2_E / self.outer), -ptx.FLOAT_MAX)

    def weight(self, score: Value, reference: Value) -> Value:
        if self._natural:
            return ptx.exp2((score - reference) * self.outer)
        return ptx.exp2(ptx.fma(score, self.inner, -reference))


class ScoreChange:
    """Create it before waiting for the product: it starts the loads that `apply` needs."""

    def __init__(self, spec: Attention, problem: Problem, block: Block) -> None:
        self._spec, self._problem, self._block = spec, problem, block
        if spec.alibi:
            index = ptx.maximum(block.work.sequence, 0) * problem.slopes_stride + block.query_head
            self._slope = ptx.load("global", problem.slopes + Int64(index) * 4, Float32)[0]
        if spec.bias != "none":
            self._bias = self._load_bias()

    def cap(self, products: Sequence[Value]) -> list[Value]:
        """The tanh of a softcap, whose factor is left to `Units`."""
        if not self._spec.softcap:
            return list(products)
        factor = self._problem.scale / self._problem.softcap
        return [ptx.tanh(product * factor) for product in products]

    def apply(self, capped: Sequence[Value]) -> list[Value]:
        units, block = Units(self._spec, self._problem), self._block
        scores = [score * units.scale if units.scaled_early else score for score in capped]
        if self._spec.bias != "none":
            scores = [s + bias for s, bias in zip(scores, self._spread_bias(), strict=True)]
        if self._spec.alibi:
            rows = block.work.thread_rows(block.warp)
            distances = [Float32(row + block.work.shift - block.thread_column) for row in rows]
            scores = [
                ptx.fma(ptx.fabs(distances[row_of(i)] - column_of(i)), -self._slope, score)
                for i, score in enumerate(scores)
            ]
        return scores

    def _load_bias(self) -> list[Value]:
        problem, block, work = self._problem, self._block, self._block.work
        base = problem.bias + Int64(work.batch) * problem.bias_batch_stride
        base += Int64(block.query_head) * problem.bias_head_stride
        strides = problem.bias_query_stride, problem.bias_key_stride
        row_stride, column_stride = strides[:: -1 if block.transposed else 1]

        def step(address: Value, index: Value, count: Value, stride: Value) -> Value:
            # Past the end, any value will do: the band hides it.
            return ptx.compute(
                "mad.wide.u32", Int64, ptx.minimum(index, count - 1), stride, address
            )

        rows = [step(base, row, work.rows, row_stride) for row in work.thread_rows(block.warp)]
        if self._spec.bias_per_query:
            columns = [block.thread_column + column_of(i) for i in range(block.width // 2)]
            addresses = [
                step(rows[row_of(i)], column, work.columns, column_stride)
                for i, column in enumerate(columns)
            ]
        elif block.transposed:
            addresses = rows
        else:
            columns = [block.start + ptx.lane_index() + i for i in range(0, block.width, 32)]
            addresses = [step(base, column, work.columns, column_stride) for column in columns]
        opcode = "ld.global.nc." + {"bool": "u8", "float32": "u32"}.get(self._spec.bias, "u16")
        return [ptx.instruction(f"{opcode} $0, [$1];", a, outputs=[Int32])[0] for a in addresses]

    def _spread_bias(self) -> list[Value]:
        """The bias of each of this thread's scores."""
        values = [self._to_float(bits) for bits in self._bias]
        count = self._block.width // 2
        if self._spec.bias_per_query:
            return values
        if self._block.transposed:
            return [values[row_of(i)] for i in range(count)]
        first_lane = 2 * (ptx.lane_index() & 3)
        by_column = {
            column: ptx.shuffle(values[column // 32], first_lane + column % 32)
            for column in sorted(set(map(column_of, range(count))))
        }
        return [by_column[column_of(i)] for i in range(count)]

    def _to_float(self, bits: Value) -> Value:
        if self._spec.bias == "bool":
            return select(bits != 0, Float32(0), float("-inf"))
        if self._spec.bias == "float32":
            return ptx.as_float(bits)
        return ptx.unpack([bits], self._spec.bias)[0]
