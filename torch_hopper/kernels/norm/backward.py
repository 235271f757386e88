"""The norm backward kernel: persistent CTAs, at most one for each SM.

    every warp      copies rows ahead (`slots.py`) -> sums (`row_sums.py`) -> stores their gradient
    shared memory   the stages of the inputs, perhaps the weight, and the warps' partial sums

A thread reads its vectors from shared memory in each pass, which leaves its registers to its
columns of the weight and bias gradients. The row's moments are computed again, which costs no
traffic. A CTA ends by writing its sums, for `ParameterGradients` to add up. Those sums repeat
bitwise only because each CTA's rows are fixed, so the schedule is static.
"""

from typing import Any

from ...specs.norm.kernels import MAX_THREADS, SUMS_BYTES, Geometry, NormBackward
from ..common import ptx
from ..common.dsl import (
    Boolean,
    Float32,
    Int32,
    Value,
    Var,
    instruction,
    loop,
    repeat_while,
    select,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers
from .moments import Moments
from .row_sums import RowSums
from .rows import RowPart
from .slots import Elements, Slots
from .weights import Weights


class Row:
    def __init__(self, part: RowPart, slots: Slots, sums: RowSums, weights: Weights) -> None:
        self._part, self._slots, self._sums, self._weighted = part, slots, sums, weights.times
        elements = part.spec.tiling.elements
        self.totals = [Registers(elements, Float32(0)) for _ in range(1 + part.spec.has_bias)]

    def _any_row(self, condition: Value) -> Value:
        """Of the CTA. Racecheck objects where rows pass different numbers of barriers."""
        result = Var(condition)
        with when(self._part.has_neighbours):
            result.set(ptx.compute("bar.red.or.pred", Boolean, 0, condition, pure=False))
        return ptx.any_lane(result.get())  # shows the compiler that the warp stays together

    def differentiate(self, stage: Value, row: Value) -> None:
        part, spec, read = self._part, self._part.spec, self._slots.read
        assert isinstance(spec, NormBackward)
        remaining = part.remaining(row)
        moments = Moments(
            part,
            self._sums,
            remaining,
            lambda i: read(stage, 0, i),
            lambda i: self._weighted(i, read(stage, 1, i)),
            self._any_row,
        )
        # With eps 0, a row past the end would add 0 * inf to the sums.
        moments.scale = select(row < part.problem.rows, moments.scale, 0.0)
        targets = {spec.source_dtype: spec.grad_source}
        targets.setdefault(spec.dtype, spec.grad_input)  # stored first, it makes wide rows spill
        totals = [registers.get() for registers in self.totals]
        for index in range(len(part.offsets)):
            normalised, incoming = moments.normalised(index), read(stage, 1, index)
            results = self._weighted(index, incoming)
            if spec.centred:
                results = [result - moments.mean_gradient for result in results]
            pairs = zip(normalised, results, strict=True)
            results = [
                ptx.fma(x, -moments.projection, result) * moments.scale for x, result in pairs
            ]
            if spec.residual != "none":
                results = [a + b for a, b in zip(results, read(stage, 2, index), strict=True)]
            for dtype, base in targets.items():
                part.store(
                    part.output_address(base, row, dtype),
                    remaining,
                    index,
                    part.pack(results, dtype),
                    dtype,
                )
            for i, (x, grad) in enumerate(
                zip(normalised, incoming, strict=True), index * part.vector
            ):
                totals[0][i] = ptx.fma(x, grad, totals[0][i])
                if spec.has_bias:
                    totals[1][i] += grad
        for registers, values in zip(self.totals, totals, strict=True):
            registers.set(values)


class Backward(Kernel[NormBackward]):
    part_type: type[Any] = RowPart
    row_type = Row

    def __init__(self, spec: NormBackward) -> None:
        super().__init__(spec)
        elements = MAX_THREADS * spec.tiling.elements
        self.stage_bytes = elements * spec.staged_bytes
        self.weight_bytes = elements * 4 * (spec.weight_home == "shared")
        self.shared_bytes = spec.max_stages * self.stage_bytes + self.weight_bytes + SUMS_BYTES

    def launch(self) -> Launch:
        spec, geometry = self.spec, self.spec.geometry
        return Launch(
            grid=spec.clusters * geometry.cluster,
            threads=(geometry.row_threads, geometry.cta_rows),
            shared_bytes=self.shared_bytes,
            cluster=geometry.cluster if spec.wide else None,
            ctas_per_sm=1,
            max_threads=MAX_THREADS,
        )

    def run(self, maps: Maps) -> None:
        spec, part = self.spec, self.part_type(self.spec)
        problem, geometry, stages = spec.problem, spec.geometry, spec.stages
        arena = Arena(clustered=spec.wide, size=self.shared_bytes)
        memory = arena.take(spec.max_stages * self.stage_bytes)
        slots = (Elements if spec.by_element else Slots)(spec, part, memory, self.stage_bytes)
        row_sums = RowSums(arena, part)
        cta, ctas = part.cta(), part.ctas()
        first, step = cta * geometry.cta_rows, ctas * geometry.cta_rows
        await_earlier_kernels()
        for ahead in loop(0, stages):
            slots.fetch(ahead, first + part.row_in_cta + ahead * step)
        weights = Weights(part, spec.weight, spec.weight_home, arena.take(self.weight_bytes))
        work, current = self.row_type(part, slots, row_sums, weights), Var(Int32(0))
        for cta_row in loop(first, problem.rows, step):
            row, stage = cta_row + part.row_in_cta, current.get()
            slots.open(row)
            # Memory serves neighbouring rows faster together. LayerNorm's meet when they vote.
            with when(not spec.centred and part.has_neighbours):
                ptx.sync_threads()
            work.differentiate(stage, row)
            slots.fetch(stage, row + stages * step)
            current.set(select(stage + 1 == stages, 0, stage + 1))
        instruction("cp.async.wait_all;")
        with when(spec.sums != 0):
            for index, totals in enumerate(work.totals):
                target = part.output_address(
                    spec.sums, cta * len(work.totals) + index, "float32", is_padded=True
                )
                _write_cta_sum(part, geometry, memory, totals.get(), target)


def _write_cta_sum(
    part: RowPart, geometry: Geometry, memory: Value, values: list[Value], target: Value
) -> None:
    """Add up the CTA's rows through shared memory, halving their number each time."""
    sums, rows = Registers(len(values), Float32(0)), Var(geometry.cta_rows)
    sums.set(values)
    slot, offsets = (
        memory + 16 * part.thread,
        range(0, len(values) * 4 * MAX_THREADS, 16 * MAX_THREADS),
    )
    with repeat_while(lambda: rows.get() > 1):
        half = (rows.get() + 1) >> 1
        ptx.sync_threads()
        for first, offset in zip(range(0, len(values), 4), offsets, strict=True):
            ptx.store("shared", slot, sums.get()[first : first + 4], offset=offset)
        ptx.sync_threads()
        other, exists = (
            slot + 16 * half * geometry.row_threads,
            part.row_in_cta + half < rows.get(),
        )
        terms = [
            x for offset in offsets for x in ptx.load("shared", other, Float32, 4, exists, offset)
        ]
        sums.set([a + b for a, b in zip(sums.get(), terms, strict=True)])
        rows.set(half)
    run = min(part.vector, 4)
    for first in range(0, len(values), run):
        column = part.offsets[first // part.vector] + first % part.vector
        exists = (part.row_in_cta == 0) & (column < part.remaining(0))
        ptx.store("global", target, sums.get()[first : first + run], exists, 4 * column)
