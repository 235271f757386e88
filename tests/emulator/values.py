"""A register is a NumPy scalar where all lanes agree, and otherwise an array of 32."""

import numpy as np

from .faults import Fault

LANES = np.arange(32, dtype=np.int32)
ALL = np.ones(32, bool)
"""The mask of a converged warp, which is recognised by its identity."""


def narrow(mask, condition):
    """The lanes of `mask` in which `condition` holds, or None."""
    if not condition.ndim:
        return mask if condition else None
    lanes = mask & condition
    count = np.count_nonzero(lanes)
    return ALL if count == 32 else lanes if count else None


def select(condition, a, b):
    return np.where(condition, a, b) if condition.ndim else a if condition else b


def blend(mask, new, old):
    return new if mask is ALL else np.where(mask, new, old)


def spread(value):
    return value if value.ndim else np.full(32, value)


def stacked(registers, dtype):
    rows = np.empty((len(registers), 32), dtype)
    for index, register in enumerate(registers):
        rows[index] = register
    return rows


def uniform(value, mask=ALL):
    """An operand that all active lanes must agree on, as a Python number."""
    if not value.ndim:
        return value.item()
    active = value[mask]
    if (active != active[0]).any():
        raise Fault(f"the lanes of a warp disagree on an operand: {active}")
    return active[0].item()


def require_converged(mask):
    if mask is not ALL:
        raise Fault("a warp-wide instruction runs in only some lanes")


def require_one_lane(mask):
    if np.count_nonzero(mask) != 1:
        raise Fault("an instruction for one thread runs in several")
