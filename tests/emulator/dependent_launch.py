"""Programmatic dependent launch: what a kernel does before its wait overlaps earlier kernels.

Launches run one after the other here, so the overlap is worked out from the order of each CTA's
`griddepcontrol` instructions. A kernel may start while the one before still runs. If all the CTAs
of that one have released it before any wait, then whatever that one overlaps may still run too.
"""

from .assembler import models
from .faults import Fault
from .values import require_converged


class Grid:
    """One launch on the machine's stream."""

    def __init__(self, label, previous):
        self.label, self.has_awaited, self.releases_early = label, False, True
        self._overlapped = [previous] if previous else []
        if previous and previous.releases_early:
            self._overlapped += previous._overlapped
        self._accesses = set()

    def check_access(self, warp, allocation, first, stop):
        """Any kernel may have written a tensor. Only ours touch parameters and tile counters."""
        if allocation.is_parameter:
            self._accesses.add((allocation, first, stop))
        if warp.has_awaited:
            return
        if not allocation.is_parameter:
            raise Fault("global memory is touched before the wait for earlier kernels")
        for grid in self._overlapped:
            if any(a is allocation and f < stop and first < s for a, f, s in grid._accesses):
                raise Fault(
                    f"a race: before the wait for earlier kernels, bytes {first:#x} to {stop:#x}"
                    f" are touched, which {grid.label} may still use"
                )

    def finish(self):
        """The next kernel waits only for this one, and relies on it for all before."""
        if not self.has_awaited:
            raise Fault("the kernel ends without the wait for earlier kernels")
        if not self.releases_early:
            self._overlapped = []


@models(r"griddepcontrol\.wait", ":")
def await_earlier_kernels(warp, mask):
    require_converged(mask)
    warp.has_awaited = warp.cta.machine.grid.has_awaited = True


@models(r"griddepcontrol\.launch_dependents", ":")
def release_later_kernels(warp, mask):
    """One warp does so for its whole CTA."""
    warp.cta.releases_early |= not warp.has_awaited
