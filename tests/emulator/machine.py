"""Runs a launch: its clusters as there is room, and each warp as a coroutine."""

import gc
import math
import random
import sys
from collections import deque
from contextlib import contextmanager
from functools import cache, partial
from itertools import product

import numpy as np

from torch_hopper.specs.arguments import bind, signature

from . import accesses, dsl, flags, lanes, mma  # noqa: F401  (they register their instructions)
from .barriers import Rendezvous, Signal, mbarrier
from .dependent_launch import Grid
from .faults import Fault
from .memory import FIRST_SHARED_ADDRESS, GlobalMemory, SharedMemory
from .program import Program
from .tma import MAP_BYTES
from .unfinished_loads import UnfinishedLoads
from .values import LANES


def _kind(argument):
    return {int: dsl.Int32, float: dsl.Float32}.get(argument.hint, dsl.Int64)


class Traced:
    """A kernel's host function and device function."""

    def __init__(self, spec):
        sys.modules["torch_hopper.kernels.common.dsl"] = dsl
        from torch_hopper.kernels.common.kernel import kernel_class

        spec.validate()
        host, (kernel, names) = Program(), self._bound(kernel_class(spec), spec)
        maps, self.launch = kernel.tensor_maps(), kernel.launch()

        def listed(sizes):
            sizes = sizes if isinstance(sizes, tuple) else (1 if sizes is None else sizes,)
            return f"[{', '.join(f'int({dsl.Int32(size).name})' for size in (*sizes, 1, 1)[:3])}]"

        shapes = ", ".join(
            map(listed, (self.launch.grid, self.launch.threads, self.launch.cluster))
        )
        host.emit(f"return [{', '.join(value.name for value in maps.values())}], {shapes}")
        self.host = host.finish(names)

        self.program, (kernel, names) = Program(), self._bound(kernel_class(spec), spec)
        maps = {name: dsl.parameter(dsl.TensorMap) for name in maps}
        kernel.run(maps)
        self.program.emit("yield")
        self.device = self.program.finish(
            ["warp", *(value.name for value in maps.values()), *names]
        )

    def _bound(self, implementation, spec):
        alone, together = signature(spec)
        groups = [[dsl.parameter(_kind(a)) for _ in range(a.length or 1)] for a in alone + together]
        values = [
            tuple(g) if a.length else g[0] for a, g in zip(alone + together, groups, strict=True)
        ]
        self.dtypes = [value.dtype for group in groups for value in group]
        bound = bind(spec, (*values[: len(alone)], values[len(alone) :]))
        return implementation(bound), [value.name for group in groups for value in group]


trace = cache(Traced)


class Groups:
    """A warp's asynchronous operations of one kind, each as the function that completes it."""

    def __init__(self, machine, description):
        self._machine, self._description = machine, description
        self._open, self._committed = [], deque()

    def __bool__(self):
        return bool(self._open) or any(self._committed)

    def add(self, complete):
        self._open.append(complete)

    def take(self):
        taken, self._open = self._open, []
        return taken

    def commit(self):
        self._committed.append(self.take())

    def wait(self, pending):
        due = [f for _ in range(len(self._committed) - pending) for f in self._committed.popleft()]
        if due:
            signal = Signal(self._description)
            self._machine.defer(signal, *due, signal.wake)
            yield signal


class Warp:
    def __init__(self, cta, index, threads):
        self.cta, self.index, self.memory, self.has_awaited = cta, index, cta.machine.memory, False
        self.thread_index = divmod(32 * index + LANES, threads[0])[::-1]
        self.copies, self.stores, self.mmas = (
            Groups(cta.machine, x) for x in ("cp.async", "TMA", "WGMMA")
        )
        self.loads = UnfinishedLoads()
        self.awaited = self.coroutine = None

    def position(self):
        """What describes the kernel's current line, even later."""
        return partial(self.cta.program.describe, self.coroutine.gi_frame.f_lineno)

    def __str__(self):
        return f"warp {self.index} of CTA {self.cta.index[0]}"


class Cta:
    def __init__(self, machine, traced, index, grid, cluster, cluster_barrier):
        self.machine, self.program = machine, traced.program
        self.index, self.grid = np.array(index, np.int32), np.array(grid, np.int32)
        self.cluster, self.cluster_barrier, self.rank = cluster, cluster_barrier, len(cluster)
        self.shared = SharedMemory(traced.launch.shared_bytes)
        self.shared_base = np.int32(FIRST_SHARED_ADDRESS | self.rank << 24)
        self.warps, self.mbarriers, self.open_operands = set(), {}, {}
        self.releases_early = False
        self.named_barriers = [Rendezvous(f"barrier {name}", self.warps) for name in range(16)]

    def peer(self, rank):
        if rank >= len(self.cluster) or not self.cluster[rank].warps:
            raise Fault(f"an access out of bounds: CTA {rank} of the cluster is not running")
        return self.cluster[rank]

    def receive(self, words, values, size, barrier_address):
        """Starts a copy that counts on an mbarrier."""
        barrier, land = mbarrier(self, barrier_address), self.shared.start_write(words, values)
        self.machine.defer(barrier, land, partial(barrier.update, bytes_due=-size))


@contextmanager
def _without_garbage_collection():
    """It would scan every traced statement and every register, again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Machine:
    def __init__(self, sms=4, held=0, starts_late=False, cuts_float8_sums=False, seed=0):
        """Another stream holds `held` of the SMs, which ops cannot know.

        With `starts_late`, a cluster starts only when all the others are stuck or done. With
        `cuts_float8_sums`, 8-bit floats are summed as coarsely as on a GPU, and slowly.
        """
        self.sms, self._free = sms, sms - held
        self._starts_late, self.cuts_float8_sums = starts_late, cuts_float8_sums
        self._random, self.memory, self.launched = random.Random(seed), GlobalMemory(), []
        self.grid = None
        """The latest launch."""
        self.counters = np.zeros(4096, np.uint8)
        self.memory.add(self.counters, self.counters.ctypes.data, 4096).is_parameter = True

    def load(self, spec):
        return partial(self._launch, spec)

    def defer(self, signal, *steps):
        self._deferred.append((signal, steps))

    @_without_garbage_collection()
    def _launch(self, spec, anchor, *packed):
        self.launched.append(spec)
        traced, self.grid = trace(spec), Grid(spec.label, self.grid)
        flat = (x for item in packed for x in ([item] if isinstance(item, int) else item))
        arguments = [dtype(value) for dtype, value in zip(traced.dtypes, flat, strict=True)]
        with np.errstate(all="ignore"):
            maps, grid, threads, (size, _, _) = traced.host(*arguments)
            if min(grid) < 1 or grid[0] % size or math.prod(threads) not in range(32, 1025, 32):
                raise Fault(f"{spec.label} is launched with {grid=} and {threads=}")
            parameters = np.frombuffer(b"".join(maps) + bytes(MAP_BYTES), np.uint8).copy()
            base = parameters.ctypes.data
            self.memory.add(parameters, base, parameters.size).is_parameter = True
            arguments[:0] = [np.int64(base + MAP_BYTES * index) for index in range(len(maps))]
            places = [place[::-1] for place in product(*map(range, grid[::-1]))]
            clusters = deque(places[first : first + size] for first in range(0, len(places), size))
            start = partial(self._start, traced, grid, threads, arguments)
            try:
                self._run(clusters, start, max(self._free // size, 1))
                self.grid.finish()
            except Fault as fault:
                raise Fault(f"{spec.label}: {fault}") from None

    def _start(self, traced, grid, threads, arguments, places):
        cluster, members = [], set()
        barrier = Rendezvous("the cluster's barrier", members)
        for place in places:
            cluster.append(cta := Cta(self, traced, place, grid, cluster, barrier))
            for index in range(math.prod(threads) // 32):
                warp = Warp(cta, index, threads)
                warp.coroutine, warp.members = traced.device(warp, *arguments), members
                cta.warps.add(warp)
                members.add(warp)
                self.ready.append(warp)
        return members

    def _run(self, clusters, start, room):
        self.ready, self._deferred, running = [], [], []
        while True:
            while self.ready:
                self._resume(warp := self._pop_any(self.ready))
                if not warp.members:
                    running = [members for members in running if members]
                if clusters and len(running) < room and not self._starts_late:
                    running.append(start(clusters.popleft()))
            if self._deferred:
                awaited = [i for i, (signal, _) in enumerate(self._deferred) if signal.sleepers]
                for step in self._deferred.pop(self._random.choice(awaited or [0]))[1]:
                    step()
            elif clusters and len(running) < room:
                running.append(start(clusters.popleft()))
            elif running:
                raise Fault(_deadlock(warp for members in running for warp in members))
            else:
                return

    def _pop_any(self, items):
        index = self._random.randrange(len(items))
        items[index], items[-1] = items[-1], items[index]
        return items.pop()

    def _resume(self, warp):
        frame = warp.coroutine.gi_frame
        try:
            warp.awaited = warp.coroutine.send(None)
            (warp.awaited.sleepers if warp.awaited else self.ready).append(warp)
        except StopIteration:
            _exit(warp)
        except Fault as fault:
            raise Fault(
                f"{fault}\n  {warp} at {warp.cta.program.describe(frame.f_lineno)}"
            ) from None


def _exit(warp):
    cta = warp.cta
    if warp.stores or warp.mmas or warp.copies:
        raise Fault(f"{warp} exits before the wait for its copies or MMAs")
    warp.coroutine = None
    cta.warps.remove(warp)
    warp.members.remove(warp)
    if not cta.warps and cta.shared.incoming.any():
        raise Fault(f"{warp} is the last to exit, while a copy to its CTA is in flight")
    if not cta.warps:
        cta.machine.grid.releases_early &= cta.releases_early
    cta.named_barriers[0].check()
    cta.cluster_barrier.check()


def _deadlock(warps):
    waits = {}
    for warp in sorted(warps, key=str):
        waits.setdefault(warp.position()(), f"{warp} waits for {warp.awaited.description}")
    return "a deadlock" + "".join(f"\n  {wait} at {line}" for line, wait in waits.items())
