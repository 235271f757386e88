"""The tile scheduler of a persistent cluster: it finds the tile that an index stands for."""

from collections.abc import Callable
from typing import TypeVar

from ....specs.gemm import parts
from ....specs.gemm.kernels import Problem
from ...common import ptx
from ...common.dsl import Int32, Value, maximum, minimum, select, when
from ...common.kernel import Maps, await_earlier_kernels, release_later_kernels
from ...common.pipeline import PipelineState
from ...common.segments import SegmentSearch
from ..part import GemmPart
from ..stages import place_in_cluster
from ..work import Work

Declared = TypeVar("Declared", bound=parts.Scheduler)


class Scheduler(GemmPart[Declared]):
    starts_early = False
    """Whether it reads no tensor, and so runs while the kernel before still does."""
    keeps_maps = True
    """Whether all tiles use the same descriptors."""

    def locate(self, tile_index: Value) -> tuple[Work, Value]:
        """The tile, and whether it exists. The indices rise from call to call."""
        raise NotImplementedError

    def prepare(self) -> None:
        self._search = SegmentSearch()

    def publish(self, outbox: PipelineState, work: Work) -> None:
        self.cta.queue.publish(outbox, work)

    def maps_of(self, slot: Value, *names: str) -> Maps:
        """In any warp: the descriptors for the tile in a slot, of which it will use `names`."""
        return self.cta.maps

    def run(self) -> None:
        """The role of its warp."""
        outbox = PipelineState(self.cta.queue.pipeline)
        dynamic_scheduler = self.cta.dynamic_scheduler
        if self.starts_early:
            with when(~dynamic_scheduler.is_dynamic):
                release_later_kernels()
        else:
            await_earlier_kernels()
        self.prepare()
        with dynamic_scheduler.each() as (tile_index, more):
            work, exists = self.locate(tile_index)
            more.set(exists)
            with when(exists):
                self.publish(outbox, work)
                dynamic_scheduler.wait_for_demand(work.blocks)
        self.cta.queue.publish(outbox, Work())
        dynamic_scheduler.leave()

    def grid(self, m: Value, n: Value) -> tuple[Value, Value]:
        """How many of a cluster's tiles cover an output."""
        spec = self.spec
        return (
            ptx.ceil_div(m, spec.tiling.rows * spec.raster.cluster_rows),
            ptx.ceil_div(n, spec.tile_width * spec.raster.cluster_columns),
        )

    def place(self, index: Value, grid: tuple[Value, Value], k: Value) -> Work:
        """Bands are swept back and forth, so that a turn finds its operand still in the L2."""
        spec, raster, flipped = self.spec, self.spec.raster, self.spec.raster.bands_of_columns != 0
        across, along = select(flipped, grid[1], grid[0]), select(flipped, grid[0], grid[1])
        band, within = ptx.unsigned_divmod(index, raster.band * along)
        step, lane = ptx.unsigned_divmod(within, minimum(raster.band, across - band * raster.band))
        step, lane = select((band & 1) == 0, step, along - 1 - step), band * raster.band + lane
        row = select(flipped, step, lane) * raster.cluster_rows
        column = select(flipped, lane, step) * raster.cluster_columns
        down, right = place_in_cluster(raster)
        return Work(
            blocks=maximum(ptx.ceil_div(k, spec.block_k), 1),
            row=(row + down) * spec.tiling.rows,
            column=(column + right) * spec.tile_width,
        )

    def seek(
        self, tile_index: Value, count: Value, sizes_of: Callable[[Value], Problem]
    ) -> tuple[Work, Value]:
        """`locate` among `count` GEMMs of different sizes, which become the batches."""

        def work_of(segment: Value) -> Value:
            rows, columns = self.grid(*sizes_of(segment)[:2])
            return rows * columns

        self._search.seek(tile_index, count, work_of)
        segment = self._search.segment.get()
        m, n, k, _ = sizes_of(segment)
        work = self.place(tile_index - self._search.first_index.get(), self.grid(m, n), k)
        return work._replace(batch=segment), segment < count

    def group(self, offsets: Value, index: Value, total: Value) -> tuple[Value, Value]:
        """Its origin and length, within `total` whatever the offsets. One more has the rest."""
        groups = self.spec.problem.batches

        def origin(group: Value) -> Value:
            is_stored, address = (
                (group >= 1) & (group <= groups),
                ptx.advanced(offsets, (group - 1, 4)),
            )
            stored = ptx.load("global", address, Int32, guard=is_stored)[0]
            return select(group <= groups, ptx.clamp(stored, 0, total), total)

        first = origin(index)
        return first, maximum(origin(index + 1) - first, 0)
