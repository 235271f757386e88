"""Combines the splits of attention over a cache, and adds the sinks.

A warp takes one output row.
"""

import math
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ...specs.attention import AttentionMerge
from ..common import ptx
from ..common.control import Value, Var, loop, select, when
from ..common.launch import Strided, await_earlier_kernels, device, host, tensor_argument
from ..common.wgmma import Registers

_WARPS, _LOADS = 4, 8


class Merge:
    def __init__(self, spec: AttentionMerge) -> None:
        self.dtype = spec.dtype

    def arguments(self) -> tuple:
        """The splits' out and lse, the merged ones, and the address of the sinks."""
        pairs = (
            (tensor_argument(self.dtype, 4), tensor_argument("float32", 3, alignment=4))
            for _ in range(2)
        )
        return *(tensor for pair in pairs for tensor in pair), Int64(0)

    @host
    def __call__(
        self,
        parts: cute.Tensor,
        part_lses: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        sinks: Int64,
        stream: Any,
    ) -> None:
        batches, queries, heads, _ = out.shape
        splits, group = parts.shape[0] // batches, heads // parts.shape[2]
        tensors = tuple(map(Strided.of, (parts, part_lses, out, lse)))
        self.fmha_merge(tensors, sinks, tuple(out.shape), splits, group).launch(
            grid=ptx.ceil_div(batches * queries * heads, _WARPS),
            block=32 * _WARPS,
            stream=stream,
            use_pdl=True,
        )

    @device
    def fmha_merge(
        self, tensors: tuple, sinks: Int64, shape: tuple, splits: Int32, group: Int32
    ) -> None:
        (parts, part_lses, out, lse), (batches, queries, heads, width) = tensors, shape
        rest, head = ptx.unsigned_divmod(
            cute.arch.block_idx()[0] * _WARPS + ptx.warp_index(), heads
        )
        batch, query = ptx.unsigned_divmod(rest, queries)
        kv_head, member = ptx.unsigned_divmod(head, group)
        row, lane = query * group + member, ptx.lane_index()
        await_earlier_kernels()

        def lse_of(split: Value) -> Value:
            address = part_lses.at(batch * splits + split, kv_head) + Int64(row) * 4
            return ptx.load_over("global", address, [Float32(-math.inf)], split < splits)[0]

        def values_of(split: Value) -> list[Value]:
            address = parts.at(batch * splits + split, row, kv_head) + Int64(16 * lane)
            return ptx.load("global", address, Int32, 4, (split < splits) & (8 * lane < width))

        with when(batch < batches):
            sink = ptx.load_over(
                "global", sinks + Int64(head) * 4, [Float32(-math.inf)], sinks != 0
            )[0]
            peak = Var(ptx.fmax(sink, -ptx.FLOAT_MAX))
            for split in loop(lane, splits, 32):
                peak.set(ptx.fmax(peak.get(), lse_of(split)))
            reference = ptx.lanes_reduce(ptx.fmax, peak.get(), 32)
            total, sums = Var(ptx.exp2((sink - reference) * ptx.LOG2_E)), Registers(8, Float32(0))
            for first in loop(0, splits, _LOADS):
                for own, words in [
                    (lse_of(first + i), values_of(first + i)) for i in range(_LOADS)
                ]:
                    weight = ptx.exp2((own - reference) * ptx.LOG2_E)
                    total.add(weight)
                    sums.set(
                        list(map(ptx.fma, ptx.unpack(words, self.dtype), [weight] * 8, sums.get()))
                    )
            factor = select(total.get() == 0, 0.0, ptx.reciprocal(total.get()))
            words = ptx.pack([value * factor for value in sums.get()], self.dtype)
            ptx.store(
                "global", out.at(batch, query, head) + Int64(16 * lane), words, 8 * lane < width
            )
            merged = ptx.fma(ptx.log2(total.get()), math.log(2), reference)
            ptx.store("global", lse.at(batch, head) + Int64(query) * 4, [merged], lane == 0)
