"""The attention forward kernel for 8-bit inputs, which arrive as tensors of 16-bit pairs.

    warp 0         schedules tiles; loads Q
    warp 1         streams K and V
    warps 2, 3     transpose V
    warpgroups 1+  as in `forward.py`, with P rounded to e4m3

Shared memory also holds the transposed V, and what `promotion.py` has moved out of O.

That is for e4m3. With int8, only S is an 8-bit MMA, and the rest is `forward.py` in 16 bits:
integer probabilities would lose the many small ones of a long row.
"""

from ...specs.attention.kernels import ScaledAttentionForward
from ..common import ptx, wgmma
from ..common.dsl import Float32, Int32, Int64, Value, instruction, select, when
from ..common.roles import Role
from ..common.shared import Arena
from ..common.wgmma import Operand, Registers, by_rows, column_of, row_of
from .forward import ForwardKernel
from .head_scales import HeadScaledSteps, head_scale
from .loading import Buffers, Stream, producer_roles
from .promotion import Promotion
from .softmax import Normaliser
from .transposing import transposer_roles
from .work import Work

_E4M3 = "float8_e4m3fn"


class _SignedSteps(HeadScaledSteps):
    spec: ScaledAttentionForward

    def signed_scale(self, work: Work) -> Value:
        spec = self.spec
        return spec.scale * head_scale(spec.scale_q, work) * head_scale(spec.scale_k, work)

    def open_tile(self) -> None:
        super().open_tile()
        first, last = self.unmasked.get()
        self.unmasked.set([first, ptx.uniform(select(self.tile_scale.get() < 0, -1, last))])

    def edge_scores(self) -> list[Value]:
        """A negative scale makes every block an edge, where its sign goes into the scores."""
        with when(self.tile_scale.get() < 0):
            self.scores.set([-score for score in self.scores.get()])
        return self.scores.get()


class _Int8Steps(_SignedSteps):
    def run(self) -> None:
        self.products = Registers(len(self.scores), Int32(0))
        super().run()

    def finish_scores(self, pending: int) -> None:
        wgmma.finish(self.products, pending=pending)
        self.scores.set(list(map(Float32, self.products.get())))


class _E4m3Steps(_SignedSteps):
    def run(self) -> None:
        self._promotion = Promotion(self.kernel.arena, self.output, self.tiling, self.warp)
        super().run()

    def values(self, stage: Value) -> Operand:
        return by_rows(self.v.tile.stage(stage))

    def packed(self, probabilities: list[Value]) -> list[Value]:
        ordered = [
            probabilities[first + row + i]
            for first in range(0, len(probabilities), 8)
            for row in (0, 2)
            for i in (0, 1, 4, 5)
        ]
        return ptx.pack(ordered, _E4M3)

    def rescale(self, factors: list[Value]) -> None:
        super().rescale(factors)
        self._promotion.rescale(factors)

    def end_block(self) -> None:
        self._promotion.end_block()

    def close_tile(self, rows: list[tuple[Value, Value]]) -> None:
        self._promotion.end_tile()
        super().close_tile(rows)


class Scaled(ForwardKernel[ScaledAttentionForward]):
    def __init__(self, spec: ScaledAttentionForward) -> None:
        super().__init__(spec)
        self.has_busy_producers = spec.dtype == _E4M3
        self.steps = _E4m3Steps if spec.dtype == _E4M3 else _Int8Steps

    def producers(
        self, arena: Arena, q: Stream, k: Stream, v: Stream
    ) -> tuple[list[Role], Buffers, Buffers]:
        if self.spec.dtype != _E4M3:
            return super().producers(arena, q, k, v)
        stages = self.tiling.stages
        tile = arena.last_tiles(self.spec.head_dim, self.tiling.block // 2, stages)
        transposed, roles = (
            Buffers(arena, tile, stages),
            producer_roles(self.scheduler, self.queue, [q], [[k, v]]),
        )
        return roles + transposer_roles(self.queue, v, transposed), k, transposed

    def write(self, work: Work, warp: Value, output: list[Value], rows: list[Normaliser]) -> None:
        of_values, of_out = (head_scale(s, work) for s in (self.spec.scale_v, self.spec.scale_out))
        scale = of_values * ptx.reciprocal(of_out)
        write = self._write_e4m3 if self.spec.out_dtype == _E4M3 else self.write_output
        write(work, warp, output, [row.factor * scale for row in rows])
        self.write_lse(work, warp, [[row.base + row.rest] for row in rows])

    def _write_e4m3(
        self, work: Work, warp: Value, output: list[Value], factors: list[Value]
    ) -> None:
        targets, quarter = self.output.thread_rows(work, warp), ptx.lane_index() & 3
        for index in range(0, len(output), 2):
            (address, exists), column = targets[row_of(index)], column_of(index)
            pair = [value * factors[row_of(index)] for value in output[index : index + 2]]
            guard, word = exists & (column < 2 * self.spec.out.width), ptx.pack(pair * 2, _E4M3)[0]
            text = f"@$2 st.global.b16 [$0+{column}], $1;"
            instruction(text, address + Int64(2 * quarter), word, guard)
