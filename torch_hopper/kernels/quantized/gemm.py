"""A GEMM that widens its weight in registers, as Marlin (arXiv:2408.11743) does.

It computes the output's transpose, so the weight is the MMA's left operand.

    producer   one warp, whose TMA fills each stage with a block of K of the weight and of x
    3 more     with few tokens and 4 bits: they reorder x, and pass it on through a second pipeline
    consumers  2 or 4 warpgroups. Each has 64 rows of the weight, and all the tile's tokens. It
               widens one step of K while the MMAs of the step before run.

Shared memory holds the stages, and a table of the values of each byte. `by_pairs.py` and
`by_groups.py` have the two ways to widen.
"""

from collections.abc import Sequence
from functools import partial

from ...specs.base import ITEM_BYTES
from ...specs.quantized.formats import FORMATS
from ...specs.quantized.kernels import STEP_K, TILINGS, QuantizedGemm, Rows
from ..common import ptx, tma, wgmma
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    either,
    instruction,
    loop,
    minimum,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps
from ..common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ..common.roles import run_roles, specialised_launch
from ..common.shared import Arena, Tile
from ..common.wgmma import Registers
from .by_groups import ByGroups, reorder
from .by_pairs import ByPairs
from .tiles import Work, each_tile, first_corner

_MOST_STAGES, _REORDERING_WARPS = 8, 3
_TOKENS_IN_FLIGHT = 8
"""Of a thread's loads from the addend."""


class QuantizedGemmKernel(Kernel[QuantizedGemm]):
    def _in_halves(self, elements: Value) -> Value:
        """TMA counts the weight in units of 16 bits."""
        return elements >> FORMATS[self.spec.format].per_byte

    def tensor_maps(self) -> Maps:
        spec, weight, block_k = self.spec, self.spec.weight, self.spec.tiling.block_k
        extents = self._in_halves(weight.columns), weight.rows, weight.batches
        strides, box = (weight.stride, weight.batch_stride), self._in_halves(block_k)
        x = spec.x.address, (weight.columns, spec.rows), [spec.x.stride]
        return {
            "weight": tma.tile_map(weight.data, extents, strides, spec.tile_rows, box),
            "x": tma.tile_map(*x, spec.tokens, block_k),
        }

    def launch(self) -> Launch:
        return specialised_launch(self.spec.ctas, self.spec.tiling.warpgroups)

    def run(self, maps: Maps) -> None:
        spec, arena, (warpgroups, block_k) = self.spec, Arena(), self.spec.tiling
        self._prefetch(maps)
        self._widening = (ByGroups if spec.is_by_groups else ByPairs)(spec, arena)
        shapes = (spec.tokens, block_k), (spec.tile_rows, self._in_halves(block_k))
        self._stage_bytes = sum(2 * rows * columns for rows, columns in shapes)
        stages = min((arena.free - 1536) // self._stage_bytes, _MOST_STAGES)
        self._pipeline = Pipeline(arena, stages).add_producers().add_consumers(4 * warpgroups)
        self._x, self._weight = (arena.tiles(rows, columns, stages) for rows, columns in shapes)
        self._ready, producers = self._pipeline, [partial(self._produce, maps)]
        if spec.is_by_groups:
            self._ready = Pipeline(arena, stages).add_producers(_REORDERING_WARPS)
            producers += [partial(self._reorder, warp) for warp in range(_REORDERING_WARPS)]
        initialise_pipelines(arena)
        run_roles(producers, self._consume, warpgroups, busy_producers=True)

    def _prefetch(self, maps: Maps) -> None:
        """Memory works on the first block while the kernel before ends."""
        with when((thread_index() == 0) & (self.spec.ends == 0)):
            row, k = first_corner(self.spec)
            tma.prefetch_box(maps["weight"], (self._in_halves(k), row, 0))

    def _produce(self, maps: Maps) -> None:
        write = PipelineState(self._pipeline)
        policy = tma.EVICT_FIRST if self.spec.tokens < max(TILINGS) else None  # it is read once
        for work in each_tile(self.spec):
            rows, tokens = (work.first_row, work.tokens.batch), [work.tokens.first]
            for k in loop(work.first_k, work.stop_k, self.spec.tiling.block_k):
                stage, full = write.wait_empty(), write.full
                with when(ptx.elected()):
                    full.arrive_expecting(self._stage_bytes)
                    weight = self._weight.stage(stage)
                    tma.load_tile(
                        maps["weight"], weight, rows, full, self._in_halves(k), policy=policy
                    )
                    tma.load_tile(maps["x"], self._x.stage(stage), tokens, full, k)
                write.advance()

    def _reorder(self, warp: int) -> None:
        spec, read, write = self.spec, PipelineState(self._pipeline), PipelineState(self._ready)
        for work in each_tile(spec):
            tokens = minimum(work.tokens.stop - work.tokens.first, spec.tokens)
            for _ in loop(work.first_k, work.stop_k, spec.tiling.block_k):
                x = self._x.stage(read.wait_full())
                for token in loop(warp, tokens, _REORDERING_WARPS):
                    reorder(x, token)
                ptx.finish_shared_accesses()
                write.full.arrive()
                read.advance()
                write.advance()

    def _consume(self, warp: Value) -> None:
        spec, widening = self.spec, self._widening
        read, released = PipelineState(self._ready), PipelineState(self._pipeline)
        for work in each_tile(spec):
            sums = Registers(spec.tokens // 2, Float32(0))
            for k in widening.blocks(work, warp):
                stage = read.wait_full()
                read.advance()
                descriptor = _descriptor(self._x.stage(stage))
                for step, words in enumerate(widening.operands(self._weight.stage(stage), warp)):
                    self._start_mma(sums, words, descriptor, step * STEP_K)
                    wgmma.finish(pending=1)
                    if step == 0:  # the block before is done, if there is one
                        released.empty.arrive(k > work.first_k)
                        released.advance(Int32(k > work.first_k))
            wgmma.finish(sums)
            released.release()
            widening.put_in_order(sums)
            _Epilogue(spec, work, work.first_row + 16 * warp, sums).run()

    def _start_mma(self, sums: Registers, words: list[Value], descriptor: Value, k: int) -> None:
        """As `wgmma.start_mma`, but one addition makes a descriptor. Instructions are the limit."""
        count, name = len(sums), ptx.PTX_TYPES[self.spec.dtype]
        opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{name}.{name}"
        lines = ["{ .reg .b64 b;", "wgmma.fence.sync.aligned;"]
        for first in range(0, STEP_K, 16):
            left = ptx.operand_list(count + 1 + first // 4, 4)
            lines.append(f"add.s64 b, ${count}, {self._x.offset(0, k + first) >> 4};")
            lines.append(f"{opcode} {{{ptx.operand_list(0, count)}}}, {{{left}}}, b, 1, 1, 1, 0;")
        text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
        sums.set(instruction(text, descriptor, *words, updated=sums.get()))


def _descriptor(x: Tile) -> Value:
    """All 64 bits of it."""
    operand = wgmma.by_rows(x)
    text = f"{{ .reg .b32 low; {operand.describe('$0', '$1', 0)} }}"
    return instruction(text, operand.descriptor, outputs=[Int64])[0]


class _Epilogue:
    """A thread has two neighbouring columns of the output, for every fourth pair of tokens."""

    def __init__(self, spec: QuantizedGemm, work: Work, first_row: Value, sums: Registers) -> None:
        lane = ptx.lane_index()
        self._spec, self._work, self._sums = spec, work, sums
        self._column, self._token = first_row + 2 * (lane >> 2), work.tokens.first + 2 * (lane & 3)
        self._has_columns = self._column < spec.weight.rows
        self._tokens_left = Int32(self._has_columns) * (work.tokens.stop - self._token)
        self._pairs = [i for i in range(len(sums)) if wgmma.row_of(i) == 0]
        """The first of each. The second is two further."""

    def run(self) -> None:
        spec = self._spec
        for rows, add in ((spec.bias, self._add_bias), (spec.addend, self._add_addend)):
            with when((rows.address != 0) & (self._work.split == 0)):
                either(rows.is_float32 != 0, partial(add, "float32"), partial(add, spec.dtype))
        either(
            spec.out.is_float32 != 0, *(partial(self._store, x) for x in ("float32", spec.dtype))
        )

    def _start(self, rows: Rows, row: Value, dtype: str) -> Value:
        return ptx.advanced(rows.address, (row, rows.stride), (self._column, ITEM_BYTES[dtype]))

    def _place(self, start: Value, rows: Rows, index: int) -> tuple[Value, Value]:
        """The address of a pair, and whether it exists."""
        token = wgmma.column_of(index)
        return start + token * rows.stride, token < self._tokens_left

    def _add(self, indices: Sequence[int], pairs: Sequence[Sequence[Value]]) -> None:
        sums = self._sums.get()
        for index, (first, second) in zip(indices, pairs, strict=True):
            sums[index], sums[index + 2] = sums[index] + first, sums[index + 2] + second
        self._sums.set(sums)

    def _add_bias(self, dtype: str) -> None:
        address = self._start(self._spec.bias, self._work.tokens.batch, dtype)
        pair = ptx.unpack(_load_pair(address, self._has_columns, dtype), dtype)
        self._add(self._pairs, [pair] * len(self._pairs))

    def _add_addend(self, dtype: str) -> None:
        addend = self._spec.addend
        start = self._start(addend, self._token, dtype)
        for first in range(0, len(self._pairs), _TOKENS_IN_FLIGHT):
            indices = self._pairs[first : first + _TOKENS_IN_FLIGHT]
            loaded = [_load_pair(*self._place(start, addend, i), dtype) for i in indices]
            self._add(indices, [ptx.unpack(words, dtype) for words in loaded])

    def _store(self, dtype: str) -> None:
        spec, sums = self._spec, self._sums.get()
        start = self._start(spec.out, self._work.split * spec.rows + self._token, dtype)
        for index in self._pairs:
            address, exists = self._place(start, spec.out, index)
            ptx.store("global", address, ptx.pack([sums[index], sums[index + 2]], dtype), exists)


def _load_pair(address: Value, exists: Value, dtype: str) -> list[Value]:
    return ptx.load("global", address, Int32, ITEM_BYTES[dtype] // 2, exists)
