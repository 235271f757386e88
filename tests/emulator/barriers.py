"""mbarriers, named barriers and the cluster's barrier."""

import numpy as np

from .assembler import models
from .faults import Fault
from .values import require_converged, require_one_lane, spread, uniform


class Signal:
    """What warps sleep on."""

    def __init__(self, description):
        self.description, self.sleepers = description, []

    def wake(self):
        for warp in self.sleepers:
            warp.cta.machine.ready.append(warp)
        self.sleepers.clear()


class Mbarrier(Signal):
    def __init__(self, address, count):
        super().__init__(f"the mbarrier at {address}")
        self.count = self.missing = count
        self.phase = self.bytes_due = 0
        self._loads = self.last_phases_loads = 0

    def update(self, arrivals=0, bytes_due=0, unfinished_loads=0):
        self._loads |= unfinished_loads
        self.missing -= arrivals
        self.bytes_due += bytes_due
        if self.missing < 0:
            raise Fault(f"more than its {self.count} arrivals reach {self.description} in a phase")
        if self.missing == self.bytes_due == 0:
            self.phase, self.missing = self.phase ^ 1, self.count
            self.last_phases_loads, self._loads = self._loads, 0
            self.wake()


class Rendezvous(Signal):
    """Of so many warps, or else of all `members` that have not exited."""

    def __init__(self, description, members):
        super().__init__(description)
        self._members, self._needed, self._votes, self.results = members, None, [], []

    def arrive(self, needed=None, vote=False):
        if self._votes and needed != self._needed:
            raise Fault(f"warps disagree on the count of {self.description}")
        self._needed, number = needed, len(self.results)
        self._votes.append(vote)
        self.check()
        return number

    def check(self):
        if self._votes and len(self._votes) >= (self._needed or len(self._members)):
            self.results.append(np.bool_(any(self._votes)))
            self._votes = []
            self.wake()

    def wait(self, number):
        while len(self.results) <= number:
            yield self
        yield
        return self.results[number]


def mbarrier(cta, address):
    if (address & 0xFFFFFF) not in cta.mbarriers:
        raise Fault(f"no mbarrier has been initialised at {address & 0xFFFFFF}")
    return cta.mbarriers[address & 0xFFFFFF]


@models(r"mbarrier\.init\.shared::cta\.b64", ":i")
def initialise(warp, mask, address, count):
    start = 4 * warp.cta.shared.span(uniform(address, mask), 8).start
    warp.cta.mbarriers[start] = Mbarrier(start, uniform(count, mask))


@models(r"mbarrier\.arrive\.shared::(cta|cluster)\.b64", ":i")
def arrive(warp, mask, space, address):
    for target in spread(address)[mask].tolist():
        cta = warp.cta if space == "cta" else warp.cta.peer(target >> 24)
        mbarrier(cta, target).update(arrivals=1, unfinished_loads=warp.loads.started)
    yield


@models(r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64", ":i")
def arrive_expecting(warp, mask, address, size):
    require_one_lane(mask)
    mbarrier(warp.cta, uniform(address, mask)).update(1, uniform(size, mask))


@models(r"mbarrier\.try_wait\.parity\.shared::cta\.b64", "p:i")
def wait(warp, mask, address, parity):
    barrier, parity = mbarrier(warp.cta, uniform(address, mask)), uniform(parity, mask)
    while barrier.phase == parity:
        yield barrier
    warp.loads.handed_over = barrier.last_phases_loads
    return np.True_


@models(r"cp\.async\.mbarrier\.arrive\.shared::cta\.b64", ":i")
def arrive_after_copies(warp, mask, address):
    barrier, copies = mbarrier(warp.cta, uniform(address, mask)), warp.copies.take()
    barrier.missing += 1
    warp.cta.machine.defer(barrier, *copies, lambda: barrier.update(arrivals=1))


@models(r"cp\.async\.mbarrier\.arrive\.noinc\.shared::cta\.b64", ":i")
def arrive_with_copies(warp, mask, address):
    barrier, lanes = mbarrier(warp.cta, uniform(address, mask)), len(spread(address)[mask])
    warp.cta.machine.defer(barrier, *warp.copies.take(), lambda: barrier.update(arrivals=lanes))


@models(r"st\.async\.shared::cluster\.mbarrier::complete_tx::bytes\.b32", ":iui")
def store_remotely(warp, mask, *operands):
    for address, value, barrier in zip(*(spread(x)[mask].tolist() for x in operands), strict=True):
        cta = warp.cta.peer(address >> 24)
        cta.receive(cta.shared.span(address, 4), value, 4, barrier)


@models(r"bar\.(sync|arrive)", ":i")
def named_barrier(warp, mask, kind, name, threads=None):
    require_converged(mask)
    barrier = warp.cta.named_barriers[uniform(name)]
    number = barrier.arrive(None if threads is None else uniform(threads) // 32)
    if kind == "sync":
        yield from barrier.wait(number)
    yield


@models(r"bar\.red\.or\.pred", "p:ip")
def vote_in_cta(warp, mask, name, condition):
    require_converged(mask)
    barrier = warp.cta.named_barriers[uniform(name)]
    return (yield from barrier.wait(barrier.arrive(vote=condition.any())))


@models(r"barrier\.cluster\.arrive\.relaxed", ":")
def arrive_in_cluster(warp, mask):
    warp.cluster_round = warp.cta.cluster_barrier.arrive()


@models(r"barrier\.cluster\.wait", ":")
def wait_in_cluster(warp, mask):
    yield from warp.cta.cluster_barrier.wait(warp.cluster_round)
