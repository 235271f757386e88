"""Adds a tensor that broadcasts to the scores. A bool one adds 0 or -inf.

One that varies by query is streamed to the main loops, where shared memory has room. All others
come straight from global memory. A padding mask never comes here, but to `masks/padded_band.py`.
"""

import math
from collections.abc import Sequence

from ....specs.attention import parts
from ....specs.base import ITEM_BYTES
from ...common import ptx
from ...common.dsl import Int32, Int64, Value, instruction, minimum, select
from ...common.wgmma import column_of, row_of
from ..score_stream import read_scores
from ..work import Block
from .learning import add_gradient
from .score_change import ScoreChange


class Bias(ScoreChange[parts.Bias]):
    @property
    def scale_after(self) -> Value:
        return self.scale if self.part.dtype == "bool" else 1.0

    def open(self, block: Block) -> None:
        part, work, self._block = self.part, block.work, block
        if block.streamed:
            return
        steps = (work.batch, part.batch_stride), (block.query_head, part.head_stride)
        base = ptx.advanced(part.address, *steps)
        row_stride, column_stride = (part.query_stride, part.key_stride)[
            :: -1 if block.transposed else 1
        ]

        def step(address: Value, index: Value, count: Value, stride: Value) -> Value:
            # Past the end, any value will do: the mask hides it.
            return ptx.compute("mad.wide.u32", Int64, minimum(index, count - 1), stride, address)

        rows = [step(base, row, work.rows, row_stride) for row in block.thread_rows]
        if part.per_query:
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
        opcode = "ld.global.nc." + {"bool": "u8", "float32": "u32"}.get(part.dtype, "u16")
        self._bits = [instruction(f"{opcode} $0, [$1];", a, outputs=[Int32])[0] for a in addresses]

    def apply(self, scores: Sequence[Value]) -> list[Value]:
        pairs = zip(scores, self._spread(len(scores)), strict=True)
        if self.part.dtype == "bool":
            return [select(bits != 0, score, score - math.inf) for score, bits in pairs]
        return [ptx.fma(score, self.scale, bias) for score, bias in pairs]

    def learn(self, gradients: Sequence[Value]) -> None:
        if not self.part.learns:
            return
        block, target, form = self._block, self.part.target, self.part.gradient
        work, size = block.work, ITEM_BYTES.get(form, 4)
        steps = (work.batch, target.batch_stride), (block.query_head, target.head_stride)
        first = ptx.advanced(target.address, *steps, (block.thread_column, size))
        if form == "added_by_key":
            for i in (i for i in range(len(gradients)) if row_of(i) == 0):
                exists = column_of(i) < work.columns - block.thread_column
                add_gradient(
                    first + 4 * column_of(i), gradients[i : i + 3 : 2], False, True, exists
                )
            return
        rows = [ptx.advanced(first, (row, target.query_stride)) for row in block.thread_rows]
        left = [
            select(row < work.rows, work.columns - block.thread_column, 0)
            for row in block.thread_rows
        ]
        for i in range(0, len(gradients), 2):
            address, pair, offset = rows[row_of(i)], gradients[i : i + 2], size * column_of(i)
            exists = column_of(i) < left[row_of(i)]
            if form == "added":
                text = f"@$3 red.global.add.v2.f32 [$0+{offset}], {{$1, $2}};"
                instruction(text, address, *pair, exists)
            else:
                ptx.store("global", address, ptx.pack(pair, form), exists, offset)

    def _spread(self, count: int) -> list[Value]:
        """The bias of each of this thread's scores."""
        if self._block.streamed:
            return read_scores(self._block, self.part.dtype)
        is_bool = self.part.dtype == "bool"
        values = (
            self._bits if is_bool else [ptx.unpack([x], self.part.dtype)[0] for x in self._bits]
        )
        if self.part.per_query:
            return values
        if self._block.transposed:
            return [values[row_of(i)] for i in range(count)]
        first_lane = 2 * (ptx.lane_index() & 3)
        by_column = {
            column: ptx.shuffle(values[column // 32], first_lane + column % 32)
            for column in sorted(set(map(column_of, range(count))))
        }
        return [by_column[column_of(i)] for i in range(count)]
