"""mbarriers, and the pipeline of buffers between producers and consumers."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from . import cluster
from .dsl import Int32, Value, Var, instruction, thread_index, when
from .ptx import elected, lane_index, unsigned_divmod
from .shared import Arena


@dataclass(frozen=True)
class Barrier:
    """An mbarrier in shared memory."""

    address: Value

    def arrive(self, guard: Value = True) -> None:
        """One arrival for the whole warp."""
        instruction("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.address, elected() & guard)

    def arrive_in_cluster(self, ctas: Value, guard: Value = True) -> None:
        """One arrival for the whole warp in each CTA, of which there are 1 or 2."""
        lane = lane_index()
        barrier = cluster.in_cta(self.address, lane & (ctas - 1))
        text = "@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];"
        instruction(text, barrier, (lane < ctas) & guard)

    def send(self, word: Value, address: Value, cta_rank: Value) -> None:
        """Stores a word in a CTA of the cluster, where it counts on this barrier."""
        text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $2, [$1];"
        instruction(text, *(cluster.in_cta(at, cta_rank) for at in (address, self.address)), word)

    def arrive_expecting(self, size: Value) -> None:
        """Arrive, from one thread, and hold the phase open until `size` bytes have landed."""
        instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.address, size)

    def wait(self, parity: Value) -> None:
        instruction(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
            " @!done bra again; }",
            self.address,
            parity,
        )


class Pipeline:
    """A full and an empty barrier for each of `stages` buffers.

    Whoever fills or releases them registers before `initialise_pipelines`, which sets the counts.
    """

    def __init__(self, arena: Arena, stages: int) -> None:
        self.stages, self.address = stages, arena.take(16 * stages)
        self._producers: list[Value] = []
        self._consumers: list[Value] = []
        self._is_initialised = False
        arena.pipelines.append(self)

    def add_producers(self, warps: Value = 1) -> "Pipeline":
        assert not self._is_initialised
        self._producers.append(warps)
        return self

    def add_consumers(self, warps: Value = 1) -> "Pipeline":
        assert not self._is_initialised
        self._consumers.append(warps)
        return self

    def initialise(self) -> None:
        self._is_initialised = True
        # An empty barrier that nobody uses still needs a count.
        counts = sum(self._producers), sum(self._consumers or [1])
        for index, count in enumerate(counts * self.stages):
            instruction("mbarrier.init.shared::cta.b64 [$0], $1;", self.address + 8 * index, count)

    @staticmethod
    def one_of(pipelines: Sequence["Pipeline"], index: Value) -> "Pipeline":
        """Of alike pipelines that were created one after the other."""
        pipeline = copy(pipelines[0])
        pipeline.address += index * (16 * pipeline.stages)
        return pipeline


def initialise_pipelines(arena: Arena) -> None:
    """From all threads. The barriers become visible to the CTA or the cluster, and to TMA."""
    with when(thread_index() == 0):
        for pipeline in arena.pipelines:
            pipeline.initialise()
    instruction("fence.mbarrier_init.release.cluster;")
    instruction("bar.sync 0;")
    if arena.clustered:
        cluster.synchronise()


class PipelineState:
    """One warp's position in a pipeline."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._count = Var(Int32(0))

    @property
    def stage(self) -> Value:
        return unsigned_divmod(self._count.get(), self._pipeline.stages)[1]

    @property
    def _parity(self) -> Value:
        return unsigned_divmod(self._count.get(), self._pipeline.stages)[0] & 1

    @property
    def full(self) -> Barrier:
        return Barrier(self._pipeline.address + 16 * self.stage)

    @property
    def empty(self) -> Barrier:
        return Barrier(self._pipeline.address + 16 * self.stage + 8)

    def advance(self, stages: Value = 1) -> None:
        self._count.add(stages)

    def wait_full(self) -> Value:
        """Wait until the producers have filled the current stage, and return its index."""
        self.full.wait(self._parity)
        return self.stage

    def wait_empty(self) -> Value:
        """Wait until the consumers have released the current stage, and return its index."""
        self.empty.wait(self._parity ^ 1)
        return self.stage

    def release(self) -> None:
        self.empty.arrive()
        self.advance()


class PingPongBarrier:
    """Lets warpgroups start their MMAs in rotation, so that one computes while others wait."""

    def __init__(self, warpgroup: Value, warpgroups: int, enabled: bool = True) -> None:
        self._enabled = enabled
        self._mine = warpgroup + 1
        self._next = unsigned_divmod(warpgroup + 1, warpgroups)[1] + 1
        with when(warpgroup == warpgroups - 1):
            self.hand_over()

    def wait(self) -> None:
        if self._enabled:
            instruction("bar.sync $0, 256;", self._mine)

    def hand_over(self) -> None:
        if self._enabled:
            instruction("bar.arrive $0, 256;", self._next)
