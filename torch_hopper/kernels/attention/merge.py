"""Combines the splits of attention over a cache, and adds the sinks.

A warp takes one output row. There is no shared memory, and no barrier.
"""

import math

from ...specs.attention.kernels import AttentionMerge
from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Value, Var, cta_index, loop, select, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.wgmma import Registers
from .tensors import query_index, row_address

_WARPS, _LOADS = 4, 8


class Merge(Kernel[AttentionMerge]):
    def launch(self) -> Launch:
        problem = self.spec.problem
        rows = problem.batches * problem.queries * problem.heads
        return Launch(ptx.ceil_div(rows, _WARPS), 32 * _WARPS)

    def run(self, maps: Maps) -> None:
        spec, problem, splits, lane = (
            self.spec,
            self.spec.problem,
            self.spec.splits,
            ptx.lane_index(),
        )
        rest, head = ptx.unsigned_divmod(cta_index() * _WARPS + ptx.warp_index(), problem.heads)
        batch, query = ptx.unsigned_divmod(rest, problem.queries)
        group = ptx.unsigned_divmod(problem.heads, problem.kv_heads)[0]
        kv_head, member = ptx.unsigned_divmod(head, group)
        of_parts = problem._replace(queries=problem.queries * group, heads=problem.kv_heads)
        row, in_width = query * group + member, 8 * lane < spec.out.width
        await_earlier_kernels()

        def lse_terms(split: Value) -> list[Value]:
            address = spec.part_lses + 8 * query_index(
                of_parts, batch * splits + split, kv_head, row
            )
            return ptx.load_over(
                "global", address, [Float32(0), Float32(-math.inf)], split < splits
            )

        def values_of(split: Value) -> list[Value]:
            address = row_address(spec.part_outs, batch * splits + split, row, kv_head)
            return ptx.load(
                "global", address + Int64(16 * lane), Int32, 4, (split < splits) & in_width
            )

        with when(batch < problem.batches):
            sink_address = ptx.advanced(spec.sinks, (head, 4))
            sink = ptx.load_over("global", sink_address, [Float32(-math.inf)], spec.sinks != 0)[0]
            lane_max = Var(ptx.fmax(sink, -ptx.FLOAT_MAX))
            for split in loop(lane, splits, 32):
                lane_max.set(ptx.fmax(lane_max.get(), sum(lse_terms(split))))
            row_max = ptx.lanes_reduce(ptx.fmax, lane_max.get(), 32)
            total, sums = Var(ptx.exp2((sink - row_max) * ptx.LOG2_E)), Registers(8, Float32(0))
            for first in loop(0, splits, _LOADS):
                loaded = [(lse_terms(first + i), values_of(first + i)) for i in range(_LOADS)]
                for (base, rest), words in loaded:
                    share = ptx.exp2(((base - row_max) + rest) * ptx.LOG2_E)
                    total.add(share)
                    sums.set(
                        list(map(ptx.fma, ptx.unpack(words, spec.dtype), [share] * 8, sums.get()))
                    )
            factor = select(total.get() == 0, 0.0, ptx.reciprocal(total.get()))
            words = ptx.pack([value * factor for value in sums.get()], spec.dtype)
            ptx.store(
                "global",
                row_address(spec.out, batch, query, head) + Int64(16 * lane),
                words,
                in_width,
            )
            merged = ptx.fma(ptx.log2(total.get()), math.log(2), row_max)
            ptx.store(
                "global",
                spec.lse + 4 * query_index(problem, batch, head, query),
                [merged],
                lane == 0,
            )
