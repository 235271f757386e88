"""The kernel of every matrix product.

    warp 0         plans tiles                   --work queue-->  every other warp
    warp 1         loads A and B, and then C     --ring of stages-->  consumers
    warp 2         loads the scales of each block of K, where there are any
    warpgroups 1+  sum over K, then run the epilogue, and store through their own slots

Consumers either share each tile, or take whole tiles in turns. The two blocks of a cluster have
one operand in common: each loads half of it, and multicasts that to both.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ...specs.base import FLOAT8, SHARED_BYTES
from ...specs.gemm import LIST_CAPACITY, Fusion, Gemm, Matrix, Problem, Raster, Scales
from ..common import ptx, tma
from ..common.control import Value, Var, either, select, when
from ..common.epilogue import PanelWriter
from ..common.launch import (
    await_earlier_kernels,
    device,
    host,
    release_later_kernels,
    run_roles,
    scalar_arguments,
    stream_anchor,
)
from ..common.queue import WorkQueue
from ..common.shared import Arena
from ..common.sync import Cursor, Ring, Turns
from ..common.tma import MapArgument
from ..common.wgmma import Registers
from .differentiation import Differentiation
from .epilogue import Epilogue, HeldBack, by_dtype
from .listed import ENTRY_WORDS, ProductList
from .main_loop import MainLoop
from .maps import Maps, describe_all
from .promotion import PromotingLoop
from .schedule import Planner, Work
from .stages import Loader, Stages


class _Scalars(NamedTuple):
    extra: Matrix
    bias: Matrix
    problem: Problem
    raster: Raster
    fusion: Fusion
    row_scales: Scales
    column_scales: Scales


_KINDS = Matrix, Matrix, Matrix, *_Scalars.__annotations__.values()


class Product:
    def __init__(self, spec: Gemm) -> None:
        self.spec = spec

    def arguments(self) -> tuple:
        """A, B, the output and the fields of `_Scalars`; and a list's table."""
        words = ENTRY_WORDS * LIST_CAPACITY if self.spec.grouping == "list" else 1
        return stream_anchor(), tuple(map(scalar_arguments, _KINDS)), tuple(map(Int64, [0] * words))

    @host
    def __call__(self, anchor: cute.Tensor, values: tuple, table: tuple, stream: Any) -> None:
        named: list[Any] = [kind(*fields) for kind, fields in zip(_KINDS, values, strict=True)]
        scalars = _Scalars(*named[3:])
        maps = describe_all(self.spec, named[:4], scalars.problem, scalars.raster, scalars.fusion)
        blocks = scalars.raster.cluster_rows * scalars.raster.cluster_columns
        self.gemm(*maps, scalars, table).launch(
            grid=scalars.raster.clusters * blocks,
            block=128 * (self.spec.tiling.groups + 1),
            cluster=(blocks, 1, 1),
            smem=SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @device
    def gemm(
        self,
        a: MapArgument,
        b: MapArgument,
        out: MapArgument,
        extra: MapArgument,
        scalars: _Scalars,
        table: tuple,
    ) -> None:
        maps = Maps(*map(tma.map_address, (a, b, out, extra)))
        with when(ptx.thread_index() == 32):
            for address in maps[:3]:
                ptx.instruction("prefetch.tensormap [$0];", address)
        block = _Block(self.spec, scalars, maps)
        producers = [
            lambda: block.plan(table),
            block.load,
            *[block.load_scales] * self.spec.scales_blocks,
        ]
        run_roles(
            producers,
            block.consume,
            self.spec.tiling.groups,
            clustered=True,
            awaits=False,
            busy_producers=self.spec.grouping == "depth" and not self.spec.tiling.ping_pong,
        )


class _Block:
    def __init__(self, spec: Gemm, scalars: _Scalars, maps: Maps) -> None:
        self.spec, self.scalars, self.maps = spec, scalars, maps
        arena, warps = Arena(clustered=True), 4 * spec.tiling.groups
        self.stages = Stages(arena, spec, scalars.raster)
        self.queue = WorkQueue(arena, Work, readers=warps + 1 + spec.scales_blocks, slots=4)
        self.listed = None
        if spec.grouping == "list":
            self.listed = ProductList(arena, spec, scalars.fusion.offsets, scalars.problem.batches)
        self.arrivals = [Ring(arena, 1, 1, 1) for _ in range(warps) if spec.gradient_of != "none"]
        writer = PanelWriter.if_room(arena, warps)
        assert writer
        self.writer = writer
        self.takes_addend = (
            spec.grouping == spec.scaling == "none"
            and spec.out_dtype != "int32"
            and not spec.is_fused
        )

    def plan(self, table: tuple) -> None:
        outbox, listed, scalars = Cursor(self.queue.ring), self.listed, self.scalars
        # Only with groups does planning touch global memory. Otherwise it starts early.
        if self.spec.grouping == "none":
            release_later_kernels()
        else:
            await_earlier_kernels()
        if listed:
            listed.fill(table, self.maps)

        def start(work: Work) -> None:
            if listed:
                listed.describe(work.batch, outbox.wait_empty())
            self.queue.publish(outbox, work)

        planner = Planner(self.spec, scalars.problem, scalars.raster, scalars.fusion.offsets)
        planner.run(start, listed.sizes if listed else None)
        self.queue.publish(outbox, Work())

    def uniform_work(self, slot: Value) -> Work:
        return Work(*map(ptx.uniform, self.queue.read(slot)))

    def has_addend(self, work: Work) -> Value:
        return (self.scalars.extra.address != 0) & (work.split == 0)

    def load(self) -> None:
        loader = Loader(self.stages)
        if self.spec.grouping == "none":
            with when(self.scalars.raster.prefetches_b != 0):
                first = self.uniform_work(Cursor(self.queue.ring).wait_full())
                loader.prefetch_b(self.maps.b, first)
        await_earlier_kernels()
        with self.queue.each() as slot:
            work, maps = self.uniform_work(slot), self.maps
            if self.listed:
                maps = self.listed.maps(slot)
                self.listed.acquire(maps.a, maps.b)
            loader.load_operands(maps, work)
            if self.takes_addend:
                with when(self.has_addend(work)):
                    is_float32 = self.scalars.fusion.addend_is_float32
                    by_dtype(
                        self.spec, is_float32, lambda x: loader.load_addend(maps.extra, work, x)
                    )
        loader.drain()

    def load_scales(self) -> None:
        loader, scalars = Loader(self.stages), self.scalars
        await_earlier_kernels()
        with self.queue.each() as slot:
            work = self.uniform_work(slot)
            loader.load_scales(work, scalars.problem, scalars.row_scales, scalars.column_scales)
        ptx.instruction("cp.async.wait_all;")

    def consume(self, warp: Value) -> None:
        tiling = self.spec.tiling
        summation = PromotingLoop if self.spec.promotes else MainLoop
        main_loop = summation(self.stages, warp & 3 if tiling.ping_pong else warp)
        turns, owner = Turns(warp >> 2, tiling.groups, tiling.ping_pong), Var(Int32(0))
        self.held = HeldBack(self.spec, self.writer, warp, self.maps.out)
        compute = partial(self.compute_tile, main_loop, turns, warp)
        if self.arrivals:
            own = Ring.one_of(self.arrivals, warp)
            ending = Differentiation(self.spec, self.writer, own, self.maps, warp, main_loop.rows)
            compute = partial(self.differentiate_tile, main_loop, turns, ending)
        await_earlier_kernels()
        with self.queue.each() as slot:
            if tiling.ping_pong:
                either(
                    owner.get() == warp >> 2,
                    lambda: compute(slot),
                    lambda: self.skip_tile(main_loop, self.queue.read(slot)),
                )
                owner.set(owner.get() ^ 1)
            else:
                compute(slot)
        self.held.flush()
        tma.wait_sources_read()

    def skip_tile(self, main_loop: MainLoop, work: Work) -> None:
        stages = work.blocks
        if self.takes_addend:
            wide, narrow = (
                len(self.stages.addend_layout(x)) for x in ("float32", self.spec.a_dtype)
            )
            for_addend = select(self.scalars.fusion.addend_is_float32 != 0, Int32(wide), narrow)
            stages += select(self.has_addend(work), for_addend, 0)
        for cursor in (main_loop.read, main_loop.released):
            cursor.advance(ptx.uniform(stages))

    def differentiate_tile(
        self, main_loop: MainLoop, turns: Turns, ending: Differentiation, slot: Value
    ) -> None:
        work = self.queue.read(slot)
        ending.request(work)
        turns.wait()
        sums = main_loop.start(ptx.uniform(work.blocks))
        turns.hand_over()
        main_loop.finish(sums)
        ending.store(sums, self.uniform_work(slot))

    def compute_tile(self, main_loop: MainLoop, turns: Turns, warp: Value, slot: Value) -> None:
        spec, scalars, work = self.spec, self.scalars, self.queue.read(slot)
        epilogue = Epilogue(self.stages, main_loop, scalars.problem, scalars.fusion, scalars.bias)
        takes_bias = spec.out_dtype != "int32" and spec.grouping in ("none", "rows")
        scales_sums = spec.scaling in ("fast", "promoted")
        if takes_bias:
            epilogue.prefetch_bias(work)
        if scales_sums:
            row_scales = epilogue.load_row_scales(work, scalars.row_scales, scalars.column_scales)
        has_addend = self.takes_addend and ptx.uniform(Int32(self.has_addend(work))) != 0

        turns.wait()
        sums = main_loop.start(
            ptx.uniform(work.blocks), self.held.flush if self.held.count else None
        )
        # C's stages come first in the ring, so the other warpgroup must wait for them.
        with when(has_addend == False):  # noqa: E712
            turns.hand_over()
        if scales_sums:
            pairs: Iterable = epilogue.column_scales(self.queue.read(slot), scalars.column_scales)
            if spec.a_dtype in FLOAT8 and not (spec.tiling.ping_pong or spec.promotes):
                pairs = list(pairs)  # during the last product, as only these have the registers
        main_loop.finish(sums)

        work, maps = self.queue.read(slot), self.maps
        if spec.out_dtype != "int32":
            sums = list(map(_as_floats, sums))
        if self.takes_addend:
            epilogue.scale(sums)
            with when(has_addend):
                by_dtype(
                    spec, scalars.fusion.addend_is_float32, lambda x: epilogue.add_addend(sums, x)
                )
                turns.hand_over()
        if scales_sums:
            epilogue.apply_scales(sums, row_scales, pairs, scalars.column_scales.stride != 0)
        if takes_bias:
            epilogue.add_bias(sums, work)
        if self.listed:
            maps = self.listed.maps(slot)
            self.listed.acquire(maps.out)
        epilogue.store(self.writer, warp, sums, work, maps, scalars.extra.address != 0, self.held)
        if self.listed:
            tma.wait_sources_read()  # before the slot's descriptors are written again


def _as_floats(sums: Registers) -> Registers:
    floats = Registers(len(sums), Float32(0))
    floats.set(list(map(Float32, sums.get())))
    return floats
