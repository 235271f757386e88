"""Barriers, and the ring of buffers between a producer and its consumers."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from cutlass import Int32

from . import cluster
from .control import Value, Var, when
from .ptx import elected, instruction, thread_index, unsigned_divmod
from .shared import Arena


@dataclass(frozen=True)
class Barrier:
    """An mbarrier in shared memory."""

    address: Value

    def arrive(self, guard: Value = True) -> None:
        """One arrival for the whole warp."""
        instruction("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.address, elected() & guard)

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


class Ring:
    """A full and an empty barrier for each of `stages` buffers. Arrivals are counted in warps."""

    def __init__(self, arena: Arena, stages: int, producers: int, consumers: Value) -> None:
        self.stages = stages
        self.address = arena.take(16 * stages)
        with when(thread_index() == 0):
            for index, count in enumerate([producers, consumers] * stages):
                instruction(
                    "mbarrier.init.shared::cta.b64 [$0], $1;", self.address + 8 * index, count
                )

    @staticmethod
    def one_of(rings: Sequence["Ring"], index: Value) -> "Ring":
        """Of alike rings that were created one after the other."""
        ring = copy(rings[0])
        ring.address += index * (16 * ring.stages)
        return ring


class Cursor:
    """One warp's position in a ring."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._count = Var(Int32(0))

    @property
    def stage(self) -> Value:
        return unsigned_divmod(self._count.get(), self._ring.stages)[1]

    @property
    def _parity(self) -> Value:
        return unsigned_divmod(self._count.get(), self._ring.stages)[0] & 1

    @property
    def full(self) -> Barrier:
        return Barrier(self._ring.address + 16 * self.stage)

    @property
    def empty(self) -> Barrier:
        return Barrier(self._ring.address + 16 * self.stage + 8)

    def advance(self, stages: Value = 1) -> None:
        self._count.add(stages)

    def wait_full(self) -> Value:
        """Wait until the producer has filled the current stage, and return its index."""
        self.full.wait(self._parity)
        return self.stage

    def wait_empty(self) -> Value:
        """Wait until the consumers have released the current stage, and return its index."""
        self.empty.wait(self._parity ^ 1)
        return self.stage

    def release(self) -> None:
        self.empty.arrive()
        self.advance()


def publish_barriers(clustered: bool = False) -> None:
    """Make the rings' barriers visible to the whole block or cluster, and to TMA."""
    instruction("fence.mbarrier_init.release.cluster;")
    instruction("bar.sync 0;")
    if clustered:
        cluster.synchronise()


def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to WGMMA and TMA."""
    instruction("fence.proxy.async.shared::cta;")


class Turns:
    """Lets warpgroups start their products in rotation, so that one computes while others wait."""

    def __init__(self, group: Value, groups: int, enabled: bool = True) -> None:
        self._enabled = enabled
        self._mine = group + 1
        self._next = unsigned_divmod(group + 1, groups)[1] + 1
        with when(group == groups - 1):
            self.hand_over()

    def wait(self) -> None:
        if self._enabled:
            instruction("bar.sync $0, 256;", self._mine)

    def hand_over(self) -> None:
        if self._enabled:
            instruction("bar.arrive $0, 256;", self._next)
