"""The norm backward kernel: persistent blocks, at most one for each SM.

Each thread copies its own vectors of the next rows into its own slots of shared memory, so the
pipeline needs no barrier, and reads them there in each pass. That leaves its registers to its
columns of the weight and bias gradients. The row's moments are computed again, which costs no
traffic. A block ends by writing its sums, for `ParameterGradients` to add up.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...specs.base import ITEM_BYTES
from ...specs.norm import MAX_THREADS, SUMS_BYTES, Geometry, NormBackward, Problem, Strides
from ..common import cluster, ptx
from ..common.control import Value, Var, loop, repeat_while, select, when
from ..common.launch import await_earlier_kernels, device, host, scalar_arguments, tensor_argument
from ..common.shared import Arena
from ..common.wgmma import Registers
from .moments import Moments
from .row_sums import RowSums
from .rows import RowPart, Rows
from .weights import Weights

_LAYOUT = Strides, Strides, Strides, Problem, Geometry


class Backward:
    def __init__(self, spec: NormBackward) -> None:
        self.spec, elements = spec, MAX_THREADS * spec.tiling.elements
        self.stage_bytes = elements * spec.staged_bytes
        self.weight_bytes = elements * 4 * (spec.weight_home == "shared")
        self.shared_bytes = spec.max_stages * self.stage_bytes + self.weight_bytes + SUMS_BYTES

    def arguments(self) -> tuple:
        gradient = tensor_argument(self.spec.source_dtype, 2)
        layout: tuple = tuple(map(scalar_arguments, _LAYOUT))
        return gradient, *map(Int64, [0] * 6), Int32(0), Int32(0), layout

    @host
    def __call__(
        self,
        gradient: cute.Tensor,
        copy: Int64,
        sums: Int64,
        source: Int64,
        grad_out: Int64,
        grad_residual_out: Int64,
        weight: Int64,
        clusters: Int32,
        stages: Int32,
        layout: tuple,
        stream: Any,
    ) -> None:
        """`copy` is the gradient in the input's dtype. `sums` is [clusters, 1 or 2, width]."""
        named: list[Any] = [kind(*values) for kind, values in zip(_LAYOUT, layout, strict=True)]
        *strides, problem, geometry = named
        self.norm_backward(
            (Int64(gradient.iterator.toint()), copy, sums),
            tuple(map(Rows, (source, grad_out, grad_residual_out), strides)),
            weight,
            problem,
            geometry,
            stages,
        ).launch(
            grid=clusters * geometry.cluster,
            block=(geometry.row_threads, geometry.block_rows),
            cluster=(geometry.cluster, 1, 1) if self.spec.wide else None,
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=1,
            smem=self.shared_bytes,
            stream=stream,
            use_pdl=True,
        )

    @device
    def norm_backward(
        self,
        outputs: tuple,
        staged: tuple,
        weight: Int64,
        problem: Problem,
        geometry: Geometry,
        stages: Int32,
    ) -> None:
        spec, part = self.spec, RowPart(self.spec, problem, geometry)
        arena = Arena(clustered=spec.wide, size=self.shared_bytes)
        memory = arena.take(spec.max_stages * self.stage_bytes)
        slots = _Slots(part, memory, self.stage_bytes, staged)
        row_sums = RowSums(arena, part, geometry)
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        if spec.wide:
            block, blocks = cluster.index(), cluster.count()
        first, step = block * geometry.block_rows, blocks * geometry.block_rows
        await_earlier_kernels()
        for ahead in loop(0, stages):
            slots.fetch(ahead, first + part.row_in_block + ahead * step)
        weights = Weights(part, weight, spec.weight_home, arena.take(self.weight_bytes))
        work, current = _Row(part, slots, row_sums, weights), Var(Int32(0))
        for block_row in loop(first, problem.rows, step):
            row, stage = block_row + part.row_in_block, current.get()
            for pending in range(spec.max_stages):
                ptx.instruction(f"@$0 cp.async.wait_group {pending};", stages == pending + 1)
            # Memory serves neighbouring rows faster together. LayerNorm's meet when they vote.
            with when(not spec.centred and part.has_neighbours):
                ptx.instruction("bar.sync 0;")
            work.differentiate(stage, row, *outputs[:2])
            slots.fetch(stage, row + stages * step)
            current.set(select(stage + 1 == stages, 0, stage + 1))
        ptx.instruction("cp.async.wait_all;")
        with when(outputs[2] != 0):
            for index, totals in enumerate(work.totals):
                target = part.output_address(
                    outputs[2], block * len(work.totals) + index, "float32"
                )
                _write_block_sum(part, geometry, memory, totals.get(), target)


class _Slots:
    def __init__(
        self, part: RowPart, memory: Value, stage_bytes: int, tensors: Sequence[Rows]
    ) -> None:
        self._part, self._memory, self._stage_bytes = part, memory, stage_bytes
        self._dtypes = NormBackward(**vars(part.spec)).staged_dtypes
        self._tensors = tensors[: len(self._dtypes)]

    def _place(self, stage: Value, tensor: int, vector: int) -> tuple[Value, int]:
        sizes = [4 * self._part.words(dtype) for dtype in self._dtypes]
        offset = MAX_THREADS * (
            sum(sizes[:tensor]) * len(self._part.offsets) + sizes[tensor] * vector
        )
        return self._memory + stage * self._stage_bytes + self._part.thread * sizes[tensor], offset

    def fetch(self, stage: Value, row: Value) -> None:
        """What lies outside a tensor, or in an absent one, arrives as zeros."""
        part = self._part
        addresses = part.addresses(row, self._tensors, self._dtypes)
        prefetch = "" if part.spec.wide else ".L2::256B"
        for tensor, (address, dtype) in enumerate(zip(addresses, self._dtypes, strict=True)):
            size, remaining = 4 * part.words(dtype), part.remaining(row)
            if tensor == 2:
                remaining = select(self._tensors[tensor].address != 0, remaining, 0)
            for vector, column in enumerate(part.offsets):
                slot, offset = self._place(stage, tensor, vector)
                ptx.instruction(
                    f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{prefetch}"
                    f" [$0+{offset}], [$1+{column * ITEM_BYTES[dtype]}], {size}, $2;",
                    slot,
                    address,
                    remaining <= column,
                )
        ptx.instruction("cp.async.commit_group;")

    def read(self, stage: Value, tensor: int, vector: int) -> list[Value]:
        (slot, offset), dtype = self._place(stage, tensor, vector), self._dtypes[tensor]
        words = ptx.load("volatile.shared", slot, Int32, self._part.words(dtype), offset=offset)
        return ptx.unpack(words, dtype)


class _Row:
    def __init__(self, part: RowPart, slots: _Slots, sums: RowSums, weights: Weights) -> None:
        self._part, self._slots, self._sums, self._weighted = part, slots, sums, weights.times
        elements = part.spec.tiling.elements
        self.totals = [Registers(elements, Float32(0)) for _ in range(1 + part.spec.centred)]

    def _any_row(self, condition: Value) -> Value:
        """Of the block. Racecheck objects where rows pass different numbers of barriers."""
        result = Var(condition)
        with when(self._part.has_neighbours):
            result.set(ptx.compute("bar.red.or.pred", Boolean, 0, condition, pure=False))
        return ptx.any_lane(result.get())  # shows the compiler that the warp stays together

    def differentiate(self, stage: Value, row: Value, gradient: Value, copy: Value) -> None:
        part, spec, read = self._part, self._part.spec, self._slots.read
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
        targets = {spec.source_dtype: gradient}
        targets.setdefault(spec.dtype, copy)  # stored first, it makes wide rows spill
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
                    ptx.pack(results, dtype),
                    dtype,
                )
            for i, (x, grad) in enumerate(
                zip(normalised, incoming, strict=True), index * part.vector
            ):
                totals[0][i] = ptx.fma(x, grad, totals[0][i])
                if spec.centred:
                    totals[1][i] += grad
        for registers, values in zip(self.totals, totals, strict=True):
            registers.set(values)


def _write_block_sum(
    part: RowPart, geometry: Geometry, memory: Value, values: list[Value], target: Value
) -> None:
    """Add up the block's rows through shared memory, halving their number each time."""
    sums, rows = Registers(len(values), Float32(0)), Var(geometry.block_rows)
    sums.set(values)
    own, offsets = (
        memory + 16 * part.thread,
        range(0, len(values) * 4 * MAX_THREADS, 16 * MAX_THREADS),
    )
    with repeat_while(lambda: rows.get() > 1):
        half = (rows.get() + 1) >> 1
        ptx.instruction("bar.sync 0;")
        for first, offset in zip(range(0, len(values), 4), offsets, strict=True):
            ptx.store("shared", own, sums.get()[first : first + 4], offset=offset)
        ptx.instruction("bar.sync 0;")
        other, exists = (
            own + 16 * half * geometry.row_threads,
            part.row_in_block + half < rows.get(),
        )
        terms = [
            x for offset in offsets for x in ptx.load("shared", other, Float32, 4, exists, offset)
        ]
        sums.set([a + b for a, b in zip(sums.get(), terms, strict=True)])
        rows.set(half)
    for first in range(0, len(values), 4):
        column = part.offsets[first // part.vector] + first % part.vector
        exists = (part.row_in_block == 0) & (column < part.remaining(0))
        ptx.store("global", target, sums.get()[first : first + 4], exists, 4 * column)
