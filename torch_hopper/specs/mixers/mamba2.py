"""The kernels of Mamba-2's scan, and how they divide their work.

A *strip* is 64 channels of one head. `kernels/mixers/mamba2` opens with the mathematics.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

from ..base import HALVES, Address, Spec, ceil_div, runtime
from ..norm.kernels import NormParameterGradients
from .outside import ZeroOutside
from .tensors import Rows, Sequences

BLOCK, CHUNK, STRIP = 64, 128, 64
STATE_TILES = 64, 128, 256
MAX_WIDTH = STATE_TILES[-1]
GRADIENT_COLUMNS = 128
"""Of the state, in one CTA of `Mamba2Gradients`."""
DECODED_TOKENS = 4
"""Up to this length, the plain recurrence still runs at the memory's rate."""

# Where the fp32 terms of dt's gradient lie, in bytes, for a chunk of a strip and a part of its
# state: one for each token as the later of a pair, four as the earlier, and one for each warp.
AS_LATER, AS_EARLIER, OF_STATES = 0, 4 * CHUNK, 20 * CHUNK
TERM_BYTES = OF_STATES + 32


class Floats(NamedTuple):
    address: Address = 0
    dtype: int = 0
    """An index into `FLOATS`."""


class Problem(NamedTuple):
    sequences: Sequences = Sequences()
    heads: int = 1
    groups: int = 1
    head_width: int = 0
    state_width: int = 0
    dt: Rows = Rows()
    dt_dtype: int = 0
    a: Floats = Floats()
    d: Floats = Floats()


class Segments(NamedTuple):
    """A sequence of more than `rows` tokens is split."""

    rows: int = CHUNK
    slots: int = 0
    summaries: Address = 0
    """fp32 [boundary, head, head width, state width]: what a segment adds to the state."""
    decays: Address = 0
    """fp32 [boundary, head]: by what it multiplies the state."""


@dataclass(frozen=True)
class _Mamba2(Spec):
    family = "mixers"
    choices = MappingProxyType({"dtype": HALVES, "state_tile": STATE_TILES})


@dataclass(frozen=True)
class _Recurrence(_Mamba2):
    """In attention's words: the queries are c, the keys b, and the values x."""

    dtype: str
    state_tile: int
    problem: Problem = runtime(Problem())
    queries: Rows = runtime(Rows())
    keys: Rows = runtime(Rows())
    values: Rows = runtime(Rows())
    out: Rows = runtime(Rows())
    first_state: Address = runtime(0)
    last_state: Address = runtime(0)

    def variants(self) -> Sequence[Spec]:
        fields = self.dtype, self.state_tile
        scans = Mamba2Scan(*fields), Mamba2Scan(*fields, states_only=True)
        return [*scans, Mamba2Decode(*fields), ZeroOutside()]


@dataclass(frozen=True)
class Mamba2Scan(_Recurrence):
    """Reversed, with b and c exchanged, it turns the output's gradient into that of x."""

    kind = "mamba2_scan"
    kernel = "mamba2.scan:Scan"

    states_only: bool = False
    is_reversed: int = runtime(0)
    summarises: int = runtime(0)
    segments: Segments = runtime(Segments())
    chunk_states: Address = runtime(0)
    """16-bit [chunk, head, head width, state width]: the state that enters each chunk."""
    chunk_slots: int = runtime(1)

    @property
    def warpgroups(self) -> int:
        """Each takes a strip."""
        return 1 if self.state_tile == MAX_WIDTH else 2


@dataclass(frozen=True)
class Mamba2Decode(_Recurrence):
    kind = "mamba2_decode"
    kernel = "mamba2.decode:Decode"


@dataclass(frozen=True)
class Mamba2Gradients(_Mamba2):
    """Those of b and c, and the terms of that of dt."""

    kind = "mamba2_gradients"
    kernel = "mamba2.gradients:Gradients"

    dtype: str
    problem: Problem = runtime(Problem())
    x: Rows = runtime(Rows())
    b: Rows = runtime(Rows())
    c: Rows = runtime(Rows())
    grad_out: Rows = runtime(Rows())
    grad_b: Rows = runtime(Rows())
    grad_c: Rows = runtime(Rows())
    states: Address = runtime(0)
    grad_states: Address = runtime(0)
    terms: Address = runtime(0)
    chunk_slots: int = runtime(1)
    splits: int = runtime(1)
    """Of a group's strips. Each gives its own part of both gradients."""

    def variants(self) -> Sequence[Spec]:
        return [self, Mamba2StepGradients(), NormParameterGradients()]


@dataclass(frozen=True)
class Mamba2StepGradients(_Mamba2):
    """Adds the terms to the gradient of dt, and to each chunk's part of those of a and d."""

    kind = "mamba2_step_gradients"
    kernel = "mamba2.step_gradients:StepGradients"

    problem: Problem = runtime(Problem())
    terms: Address = runtime(0)
    chunk_slots: int = runtime(1)
    grad_dt: Rows = runtime(Rows())
    sums: Address = runtime(0)
    """fp32 [chunk, 2, heads padded to 8]."""


def state_tile_for(width: int) -> int:
    return next(tile for tile in STATE_TILES if width <= tile)


def segment_rows(length: int, ctas: int, sms: int, is_packed: bool) -> int:
    """`ctas` scan all sequences unsplit, or if they are packed, any one of them."""
    chunks = ceil_div(length, CHUNK)
    if is_packed:  # no segment takes more than half of an SM's share
        return CHUNK * max(ceil_div(chunks * ctas, 2 * sms), math.isqrt(chunks), 2)

    def time(segments: int) -> float:
        """In chunks. A summary costs a third of a scan, and a segment reads all those before it."""
        waves = ceil_div(ctas * segments, sms) + ceil_div(ctas * (segments - 1), sms) / 3
        return waves * (ceil_div(chunks, segments) + 2) + 0.4 * segments

    return CHUNK * ceil_div(chunks, min(range(1, min(chunks, 4 * sms // ctas + 1) + 1), key=time))


def strip_splits(strips: int, ctas: int, sms: int) -> int:
    """Among how many CTAs of `Mamba2Gradients` a group's strips are divided. None is empty."""

    def time(splits: int) -> int:
        """In strips. Starting and ending a CTA costs some, and so does adding the parts."""
        return ceil_div(ctas * splits, sms) * (ceil_div(strips, splits) + 3) + 2 * (splits > 1)

    splits = min(range(1, min(strips, 4 * sms // ctas + 1) + 1), key=time)
    return ceil_div(strips, ceil_div(strips, splits))


def core() -> list[Spec]:
    return [Mamba2Scan("bfloat16", 128), Mamba2Gradients("bfloat16")]


def rest() -> Iterator[Spec]:
    for dtype, state_tile in product(HALVES, STATE_TILES):
        yield from (Mamba2Scan(dtype, state_tile), Mamba2Gradients(dtype))


def forecast(spec: Spec) -> list[Spec]:
    return [Mamba2Gradients(spec.dtype)] if isinstance(spec, Mamba2Scan) else []
