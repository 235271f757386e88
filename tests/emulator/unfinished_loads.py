"""Finds TMA overwriting shared memory that a thread's load may not have read yet.

An arrival at an mbarrier does not wait for the warp's loads. A proxy fence does. The next MMA
counts as their end too, as kernels use what they have loaded before they start it.
"""

from .faults import Fault


class UnfinishedLoads:
    """Their words of shared memory, as the bits of an integer."""

    def __init__(self):
        self.started = 0
        self.handed_over = 0
        """Those of the warps whose arrivals this one last waited for."""

    def add(self, access):
        self.started |= access.bits

    def finish(self):
        self.started = 0

    def check_overwrite(self, span):
        if (self.started | self.handed_over) & (1 << span.stop) - (1 << span.start):
            raise Fault("TMA overwrites what a thread has loaded without a proxy fence")
