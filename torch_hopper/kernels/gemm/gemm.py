"""The kernel of every GEMM. It runs the parts that its spec lists.

It is persistent and warp-specialised, as CUTLASS's cooperative and ping-pong GEMMs for Hopper are.

    warp 0         the tile scheduler              --work queue-->  every other warp
    warp 1         the loaders of A and B, and     --stages------>  consumers
                   then what the epilogue needs
    warps 2, 3     roles that parts add
    warpgroups 1+  the main loop, and then the steps of the epilogue

Shared memory holds the stages, the queue, what the parts take, and in all that is left each
consumer warp's slots for its results.

Consumers either share each tile, or take whole tiles in turns (ping-pong). The CTAs in a row
or a column of a cluster have an operand in common: each loads a part, and multicasts that to all.
"""

import operator
from functools import reduce
from typing import Any

from ...specs.gemm import parts
from ...specs.gemm.kernels import Gemm
from ..common import ptx, tma
from ..common.dsl import Int32, Value, Var, either, instruction, loop, thread_index, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels, part_class
from ..common.pipeline import PingPongBarrier, PipelineState, initialise_pipelines
from ..common.roles import run_roles, specialised_launch
from .loaders.loader import Loader, kept, load_stage
from .main_loops.main_loop import MainLoop
from .part import Cta
from .schedulers.scheduler import Scheduler
from .steps.step import Step
from .tile import Consumer, OutputTile
from .work import Work


class GemmKernel(Kernel[Gemm]):
    def __init__(self, spec: Gemm) -> None:
        def build(folder: str, part: parts.GemmPart, *more: str) -> Any:
            return part_class(part, f"{self.package_of(part)}.{folder}")(part, spec, *more)

        super().__init__(spec)
        self.a: Loader = build("loaders", spec.a, "a")
        self.b: Loader = build("loaders", spec.b, "b")
        self.scheduler: Scheduler = build("schedulers", spec.scheduler)
        self.main_loop: MainLoop = build("main_loops", spec.main_loop)
        self.steps: list[Step] = [build("steps", step) for step in spec.epilogue]
        self.parts = self.a, self.b, self.scheduler, self.main_loop, *self.steps

    def package_of(self, part: parts.GemmPart) -> str:
        """Where it is implemented. Another family may bring parts of its own."""
        return __package__

    def tensor_maps(self) -> Maps:
        maps = (part.tensor_maps() for part in self.parts)
        return reduce(operator.or_, maps) | self.a.edge_maps() | self.b.edge_maps()

    def launch(self) -> Launch:
        raster = self.spec.raster
        size = raster.cluster_rows * raster.cluster_columns
        return specialised_launch(raster.clusters * size, self.spec.tiling.warpgroups, size)

    def run(self, maps: Maps) -> None:
        cta = self.cta = Cta(self.spec, maps)
        with when(thread_index() == 32):
            for name in (name for name in ("a", "b", "a_edge", "b_edge", "out") if name in maps):
                instruction("prefetch.tensormap [$0];", cta.maps[name])
        cta.queue.add_readers(1 + cta.warps)
        cta.stages.pipeline.add_producers()
        for part in self.parts:
            part.join(cta)
        initialise_pipelines(cta.arena)
        run_roles(
            [self.scheduler.run, self.load, *cta.producers],
            self.consume,
            self.spec.tiling.warpgroups,
            awaits=False,
            busy_producers=any(part.is_busy for part in self.parts),
        )

    def load(self) -> None:
        stages, queue = self.cta.stages, self.cta.queue
        state, dynamic_scheduler = PipelineState(stages.pipeline), self.cta.dynamic_scheduler
        with queue.each() as slot:
            work, maps = queue.read_uniform(slot), self.scheduler.maps_of(slot, "a", "b")
            self.a.begin(work)
            self.b.begin(work)
            size = kept(self.a.expected_bytes + self.b.expected_bytes)
            await_earlier_kernels()
            for block in loop(0, work.blocks):
                load_stage((self.a, self.b), maps, stages, state, work, block, size)
                with when(dynamic_scheduler.is_dynamic):  # small tiles wait for this loop
                    dynamic_scheduler.note_load(block, work.blocks)
            for step in self.steps:
                step.load(state, work)
        stages.drain(state)

    def consume(self, warp: Value) -> None:
        tiling, queue = self.spec.tiling, self.cta.queue
        turns, owner = (
            PingPongBarrier(warp >> 2, tiling.warpgroups, tiling.ping_pong),
            Var(Int32(0)),
        )
        consumer = Consumer(self.spec, self.cta, warp, turns)
        consumer.can_hold_back = self.main_loop.has_spare_registers and self.scheduler.keeps_maps
        self.main_loop.start(consumer)
        for step in self.steps:
            step.start(consumer)
        await_earlier_kernels()
        with queue.each() as slot:
            if tiling.ping_pong:
                either(
                    owner.get() == warp >> 2,
                    lambda: self.compute_tile(consumer, slot),
                    lambda: self.skip_tile(consumer, queue.read(slot)),
                )
                owner.set(owner.get() ^ 1)
            else:
                self.compute_tile(consumer, slot)
        for deferred in consumer.deferred:
            deferred()
        tma.wait_sources_read()

    def skip_tile(self, consumer: Consumer, work: Work) -> None:
        stages = ptx.uniform(sum((step.stages(work) for step in self.steps), work.blocks))
        consumer.read.advance(stages)
        consumer.released.advance(stages)

    def compute_tile(self, consumer: Consumer, slot: Value) -> None:
        queue = self.cta.queue
        work = queue.read(slot)
        self.main_loop.begin(work)
        for step in self.steps:
            step.begin(work)
        consumer.turns.wait()
        blocks = sum((step.blocks(work) for step in self.steps), work.blocks)
        accumulators = self.main_loop.accumulate(ptx.uniform(blocks))
        # A step's stages come before the other warpgroup's, so such a step hands over itself.
        with when(reduce(operator.and_, (step.frees_turn for step in self.steps))):
            consumer.turns.hand_over()
        work = queue.read(slot)
        for step in self.steps:
            step.overlap(work)
        self.main_loop.finish(accumulators)

        maps = self.scheduler.maps_of(slot, "out")
        tile = OutputTile(self.spec, consumer, queue.read(slot), maps, accumulators)
        for step in self.steps:
            if not step.is_lazy:
                tile.settle()
            step.apply(tile)
        if not self.scheduler.keeps_maps:
            tma.wait_sources_read()  # before the slot's descriptors are written again
