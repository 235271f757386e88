"""Deals work indices to the clusters of a persistent kernel, from a counter in global memory.

    a loader's warp      near a tile's end  --demand-->  the scheduler's warp of each CTA
    the first CTA's      draws              --mailbox->  the scheduler's warp of each CTA

So a cluster that starts late, because another stream holds its SMs, finds the work done. Indices
are drawn just in time, as a cluster that drew ahead would keep them from an idle one. Only after
a tile that is too short to hide a draw does the next one follow at once.

The first draw comes before the wait for the kernel before. That is safe if neighbours on a stream
have different counters, and neither lets its successor start before its own wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ...specs.tile_counter import TileCounter
from . import cluster, ptx
from .dsl import (
    Boolean,
    Int32,
    Value,
    Var,
    cta_count,
    cta_index,
    instruction,
    maximum,
    repeat_while,
    select,
    thread_index,
    when,
)
from .pipeline import Pipeline, PipelineState
from .shared import Arena


class DynamicScheduler:
    def __init__(
        self, arena: Arena, tile_counter: TileCounter, lead: int, cluster_ctas: Value = 1
    ) -> None:
        """In all threads. Warp 0 draws when the loader has `lead` blocks of a tile to go."""
        self._tile_counter, self._lead, self._ctas = tile_counter, lead, cluster_ctas
        self.is_dynamic, self._is_clustered = tile_counter.counter != 0, arena.clustered
        self._demand = Pipeline(arena, 1).add_producers(cluster_ctas)
        if self._is_clustered:
            self._mail, self._mailbox = Pipeline(arena, 1).add_producers(), arena.take(4)
        self._first = self._draw()
        self._index, self._count = (
            (cluster.index(), cluster.count()) if self._is_clustered else (cta_index(), cta_count())
        )

    @property
    def _draws(self) -> Value:
        rank = cluster.rank() if self._is_clustered else 0
        return self.is_dynamic & (thread_index() + rank == 0)

    def _draw(self) -> Value:
        text, tile_counter = "@$3 atom.global.add.u32 $0, [$1], $2;", self._tile_counter
        return instruction(
            text, tile_counter.counter, tile_counter.run, self._draws, updated=[Int32(0)]
        )[0]

    def _due_block(self, blocks: Value) -> Value:
        """A pair of CTAs has one for every tile, as their demand also frees the mailbox."""
        return maximum(blocks - self._lead, self._ctas - 2)

    def note_load(self, block: Value, blocks: Value) -> None:
        """In one loading warp of each CTA, after each of a tile's blocks."""
        is_due = self.is_dynamic & (block == self._due_block(blocks))
        barrier = PipelineState(self._demand).full
        if self._is_clustered:
            barrier.arrive_in_cluster(self._ctas, is_due)
        else:
            barrier.arrive(is_due)

    def wait_for_demand(self, blocks: Value) -> None:
        """In warp 0, after each tile that it has published."""
        with when(self.is_dynamic & (self._due_block(blocks) >= 0)):
            self._demanded.wait_full()
            self._demanded.advance()

    @contextmanager
    def each(self) -> Iterator[tuple[Value, Var]]:
        """In warp 0: runs the body on rising work indices, until that says there are no more."""
        self._demanded = PipelineState(self._demand)
        inbox = PipelineState(self._mail) if self._is_clustered else None
        work_index, left, more = Var(self._index), Var(Int32(0)), Var(Boolean(True))
        drawn = Var(self._first)
        with repeat_while(more.get):
            with when(self.is_dynamic & (left.get() == 0)):
                work_index.set(self._shared(drawn.get(), inbox))
                left.set(self._tile_counter.run)
            yield work_index.get(), more
            work_index.add(select(self.is_dynamic, 1, self._count))
            left.add(-1)
            with when(more.get() & (left.get() == 0)):
                drawn.set(self._draw())

    def leave(self) -> None:
        """In warp 0, after `each`. The last cluster to leave clears the counter."""
        text, counter = "@$3 atom.global.inc.u32 $0, [$1+4], $2;", self._tile_counter.counter
        gone = instruction(text, counter, self._count - 1, self._draws, updated=[Int32(-1)])[0]
        ptx.store("global", counter, [0], gone == self._count - 1)

    def _shared(self, drawn: Value, inbox: PipelineState | None) -> Value:
        """What the cluster's first thread has drawn."""
        work_index = Var(ptx.uniform(drawn))
        if inbox:
            with when(self._ctas > 1):
                lane = ptx.lane_index()
                with when((cluster.rank() == 0) & (lane < self._ctas)):
                    inbox.full.send(work_index.get(), self._mailbox, lane)
                with when(ptx.elected()):
                    inbox.full.arrive_expecting(4)
                inbox.wait_full()
                inbox.advance()
                work_index.set(ptx.uniform(ptx.load("shared", self._mailbox, Int32)[0]))
        return work_index.get()
