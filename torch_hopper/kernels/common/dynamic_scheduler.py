"""The dynamic tile scheduler: each cluster fetches its next tile index by an atomic add.

    each CTA's loader        nears the end of a tile    --demand-->  warp 0 of each CTA
    the cluster's thread 0   adds to the tile counter   --mailbox->  warp 0 of each CTA

If another stream delays a cluster, the others take its tiles. An index is fetched just in time,
because fetching early would keep a tile from an idle cluster. A tile that is too short to hide the
fetch waits for no demand. Without a counter, the schedule is static: round-robin over the clusters.

The first fetch comes before `await_earlier_kernels`. That is safe because consecutive kernels on a
stream have different counters, and a kernel with a counter releases the next only after its wait.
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
        """In all threads. Warp 0 fetches when the loader has `lead` blocks of a tile left."""
        self._tile_counter, self._lead, self._ctas = tile_counter, lead, cluster_ctas
        self.is_dynamic, self._is_clustered = tile_counter.counter != 0, arena.clustered
        self._demand = Pipeline(arena, 1).add_producers(cluster_ctas)
        if self._is_clustered:
            self._mail, self._mailbox = Pipeline(arena, 1).add_producers(), arena.take(4)
        self._first = self._fetch()
        self._index, self._count = (
            (cluster.index(), cluster.count()) if self._is_clustered else (cta_index(), cta_count())
        )

    @property
    def _is_fetcher(self) -> Value:
        rank = cluster.rank() if self._is_clustered else 0
        return self.is_dynamic & (thread_index() + rank == 0)

    def _fetch(self) -> Value:
        text, tile_counter = "@$3 atom.global.add.u32 $0, [$1], $2;", self._tile_counter
        return instruction(
            text, tile_counter.counter, tile_counter.run, self._is_fetcher, updated=[Int32(0)]
        )[0]

    def _due_block(self, blocks: Value) -> Value:
        """Negative for no demand. A pair of CTAs always makes one, as it frees the mailbox."""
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
        """In warp 0: runs the body on rising tile indices, until that says there are no more."""
        self._demanded = PipelineState(self._demand)
        inbox = PipelineState(self._mail) if self._is_clustered else None
        tile_index, left, more = Var(self._index), Var(Int32(0)), Var(Boolean(True))
        fetched = Var(self._first)
        with repeat_while(more.get):
            with when(self.is_dynamic & (left.get() == 0)):
                tile_index.set(self._broadcast(fetched.get(), inbox))
                left.set(self._tile_counter.run)
            yield tile_index.get(), more
            tile_index.add(select(self.is_dynamic, 1, self._count))
            left.add(-1)
            with when(more.get() & (left.get() == 0)):
                fetched.set(self._fetch())

    def leave(self) -> None:
        """In warp 0, after `each`. The last cluster to leave clears the counter."""
        text, counter = "@$3 atom.global.inc.u32 $0, [$1+4], $2;", self._tile_counter.counter
        gone = instruction(text, counter, self._count - 1, self._is_fetcher, updated=[Int32(-1)])[0]
        ptx.store("global", counter, [0], gone == self._count - 1)

    def _broadcast(self, fetched: Value, inbox: PipelineState | None) -> Value:
        """Gives the index of the cluster's first thread to warp 0 of each CTA."""
        tile_index = Var(ptx.uniform(fetched))
        if inbox:
            with when(self._ctas > 1):
                lane = ptx.lane_index()
                with when((cluster.rank() == 0) & (lane < self._ctas)):
                    inbox.full.send(tile_index.get(), self._mailbox, lane)
                with when(ptx.elected()):
                    inbox.full.arrive_expecting(4)
                inbox.wait_full()
                inbox.advance()
                tile_index.set(ptx.uniform(ptx.load("shared", self._mailbox, Int32)[0]))
        return tile_index.get()
