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
RANKED_SEQUENCES = 32
"""So many packed ones are scanned in the order of their lengths: one for each lane of a warp."""

# Where the fp32 terms of dt's gradient lie, in bytes, for a chunk of a strip and a part of its
# state: one for each token as the later of a pair, two as the earlier, two with itself, and
# one for each warp.
AS_LATER, AS_EARLIER, WITH_ITSELF, OF_STATES = 0, 4 * CHUNK, 12 * CHUNK, 20 * CHUNK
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
    boundaries: int = 0
    slots: int = 0
    """One for each boundary, and unless it summarises, one for each packed sequence."""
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
        if isinstance(self, Mamba2Scan) and self.is_reversed:
            return [Mamba2Scan(*fields, states_only=x, is_reversed=True) for x in (False, True)]
        scans = Mamba2Scan(*fields), Mamba2Scan(*fields, states_only=True)
        return [*scans, Mamba2Decode(*fields), ZeroOutside()]


@dataclass(frozen=True)
class Mamba2Scan(_Recurrence):
    """Reversed, with b and c exchanged, it turns the output's gradient into that of x."""

    kind = "mamba2_scan"
    kernel = "mamba2.scan:Scan"

    states_only: bool = False
    is_reversed: bool = False
    cta_strips: int = runtime(1)
    summarises: int = runtime(0)
    segments: Segments = runtime(Segments())
    chunk_states: Address = runtime(0)
    """bf16 [chunk, head, head width, state width]: the state that enters each chunk."""
    chunk_slots: int = runtime(1)

    @property
    def most_strips(self) -> int:
        """Of a CTA."""
        return 1 if self.state_tile == MAX_WIDTH else 2


@dataclass(frozen=True)
class Mamba2Decode(_Recurrence):
    kind = "mamba2_decode"
    kernel = "mamba2.decode:Decode"


@dataclass(frozen=True)
class _Backward(_Mamba2):
    dtype: str
    problem: Problem = runtime(Problem())
    x: Rows = runtime(Rows())
    b: Rows = runtime(Rows())
    c: Rows = runtime(Rows())
    grad_out: Rows = runtime(Rows())


@dataclass(frozen=True)
class Mamba2Gradients(_Backward):
    """Those of b and c, and the terms of that of dt."""

    kind = "mamba2_gradients"
    kernel = "mamba2.gradients:Gradients"

    grad_b: Rows = runtime(Rows())
    grad_c: Rows = runtime(Rows())
    states: Address = runtime(0)
    grad_states: Address = runtime(0)
    terms: Address = runtime(0)
    chunk_slots: int = runtime(1)
    ctas: int = runtime(2)
    distance: int = runtime(1)
    """Between the two CTAs of a chunk. As a constant, it makes the compiler spill in the loop."""
    splits: int = runtime(1)
    """Of a group's strips. Each gives its own part of both gradients."""

    def variants(self) -> Sequence[Spec]:
        return [self, Mamba2StepGradients(), Mamba2ExactRates(self.dtype), NormParameterGradients()]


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
    """fp32 [chunk, 3, heads padded to 8]: of a, of d, and the variance of the sum for a."""


@dataclass(frozen=True)
class Mamba2ExactRates(_Backward):
    """Computes the gradient of a again, in fp32, where its sum has cancelled."""

    kind = "mamba2_exact_rates"
    kernel = "mamba2.exact_rates:ExactRates"

    first_state: Address = runtime(0)
    grad_last_state: Address = runtime(0)
    totals: Address = runtime(0)
    """The `sums` of `Mamba2StepGradients`, over all chunks."""
    head_warps: int = runtime(1)
    sums: Address = runtime(0)
    """fp32 [warp of a head, 2, heads padded to 8]: of a, and of d."""


def state_tile_for(width: int) -> int:
    return next(tile for tile in STATE_TILES if width <= tile)


class Width(NamedTuple):
    """Of one scan of one sequence."""

    groups: int
    strips: int
    """Of each group."""
    most_strips: int

    def ctas(self, cta_strips: int) -> int:
        return self.groups * ceil_div(self.strips, cta_strips)

    def waves(self, segments: int, cta_strips: int, sms: int) -> float:
        """In the time of a CTA with one strip. Two share their b and c."""
        return ceil_div(segments * self.ctas(cta_strips), sms) * (0.3 + 0.7 * cta_strips)

    def cta_strips(self, segments: int, sms: int) -> int:
        return min(range(1, self.most_strips + 1), key=lambda n: self.waves(segments, n, sms))


def segment_rows(width: Width, sequences: int, length: int, sms: int, is_packed: bool) -> int:
    chunks, ctas = ceil_div(length, CHUNK), width.ctas(width.most_strips)
    if is_packed:  # no segment takes more than an SM's share, or half of it if some may start late
        shares = sms if sequences <= RANKED_SEQUENCES else 2 * sms
        return CHUNK * max(ceil_div(chunks * ctas, shares), math.isqrt(chunks), 2)

    def waves(segments: int) -> float:
        return width.waves(count := sequences * segments, width.cta_strips(count, sms), sms)

    def time(segments: int) -> float:
        """In chunks. A summary costs less than a scan, and a segment reads all those before it."""
        both = waves(segments) + 0.4 * waves(segments - 1)
        return both * (ceil_div(chunks, segments) + 3) + 0.6 * segments

    most = min(chunks, 4 * sms // (sequences * ctas) + 1)
    return CHUNK * ceil_div(chunks, min(range(1, most + 1), key=time))


def strip_splits(strips: int, ctas: int, sms: int) -> int:
    """Among how many CTAs of `Mamba2Gradients` a group's strips are divided. None is empty."""

    def time(splits: int) -> int:
        """In strips. Starting and ending a chunk costs some, and so does adding the parts."""
        return ceil_div(ctas * splits, sms) * (ceil_div(strips, splits) + 2) + 2 * (splits > 1)

    splits = min(range(1, min(strips, 4 * sms // ctas + 1) + 1), key=time)
    return ceil_div(strips, ceil_div(strips, splits))


def head_warps(problem: Problem, sms: int) -> int:
    """Of `Mamba2ExactRates`. Mostly they end at once, so all heads together get a few waves."""
    pieces = problem.sequences.count * problem.head_width // 2
    return min(pieces, ceil_div(128 * sms, problem.heads), 256)


def _both_ways(dtype: str, state_tile: int) -> list[Spec]:
    scans = [Mamba2Scan(dtype, state_tile, is_reversed=x) for x in (False, True)]
    return [*scans, Mamba2Gradients(dtype)]


def core() -> list[Spec]:
    return _both_ways("bfloat16", 128)


def rest() -> Iterator[Spec]:
    for fields in product(HALVES, STATE_TILES):
        yield from _both_ways(*fields)


def forecast(spec: Spec) -> list[Spec]:
    return _both_ways(spec.dtype, spec.state_tile) if isinstance(spec, Mamba2Scan) else []
