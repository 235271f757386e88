"""Flags in global memory, by which a CTA waits for another, and the sums that they put in order."""

import ml_dtypes
import numpy as np

from .assembler import models
from .barriers import Signal
from .values import require_one_lane, spread, stacked, uniform

_RAISED = Signal("a flag in global memory")


def _word(warp, mask, address):
    allocation, offsets = warp.memory.locate(warp, np.array([uniform(address, mask)]), 4)
    return allocation.bytes[offsets[0, 0] :][:4].view(np.int32)


@models(r"ld\.acquire\.gpu\.global\.b32", "i:*")
def wait_for_flag(warp, mask, address):
    """Kernels only spin on such a load, so it blocks until the flag is raised."""
    flag = _word(warp, mask, address)
    while not flag[0]:
        yield _RAISED
    return flag[0]


@models(r"st\.release\.gpu\.global\.b32", ":*i")
def raise_flag(warp, mask, address, value):
    require_one_lane(mask)
    _word(warp, mask, address)[0] = uniform(value, mask)
    _RAISED.wake()


@models(r"red\.relaxed\.gpu\.global\.add\.noftz\.v4\.bf16x2", ":*u")
def add_vectors(warp, mask, address, words):
    rows = stacked(words, np.uint32).T[mask].copy(order="C").view(ml_dtypes.bfloat16)
    allocation, offsets = warp.memory.locate(warp, spread(address)[mask], 16)
    allocation.bytes.view(ml_dtypes.bfloat16)[offsets[:, ::2] // 2] += rows
