"""The kernels of the gated delta rule, and how they divide long sequences.

An *item* is one chunk of one value head. `kernels/mixers/delta_rule` opens with the mathematics.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

from ..base import HALVES, Address, Spec, ceil_div, runtime
from .tensors import Rows, Sequences

CHUNK = 64
KEY_TILES = 64, 128, 256
MAX_HEAD_DIM = KEY_TILES[-1]
GRADIENT_CHANNELS = 128
"""Of the keys, in one CTA of `DeltaGradients`."""
NORM_EPS = 1e-6
DECODED_TOKENS = 8
"""Up to this length, the plain recurrence still runs at the memory's rate."""
SPLIT_FROM = 3
"""A split passes over a sequence twice, so it pays only for more than so many segments."""
_SHORTEST_SEGMENT = 4


class Factor(IntEnum):
    """Where an item's fp32 factors lie, in bytes. All but two have a value for each token."""

    Q_NORM = 0
    K_NORM = 256
    LOG_DECAY = 512
    SCALARS = 768
    """What restores C and P; a head's decay over the whole chunk; and whether its keys repeat."""
    BETA = 784
    Q_SCALE = 1040
    K_SCALE = 1296
    END = 1552
    """The keys' scale to the chunk's end; or each channel's decay over the whole chunk."""


class Problem(NamedTuple):
    sequences: Sequences = Sequences()
    key_heads: int = 1
    heads: int = 1
    key_width: int = 0
    value_width: int = 0
    scale: float = 1.0
    normalises: int = 0
    beta_dtype: int = 0
    """An index into `FLOATS`."""


class Inputs(NamedTuple):
    """Or their gradients. `g` is fp32."""

    q: Rows = Rows()
    k: Rows = Rows()
    v: Rows = Rows()
    g: Rows = Rows()
    beta: Rows = Rows()


class Workspace(NamedTuple):
    """Each tensor has an entry for each item."""

    slots: int = 0
    """Of chunks."""
    factor_bytes: int = 0
    factors: Address = 0
    pairs: Address = 0
    """C and P."""
    decayed: Address = 0
    """Under a gate for each channel: Qs, Ks, Ke, and what Ke's rounding leaves."""
    states: Address = 0
    grad_states: Address = 0
    errors: Address = 0
    grad_updates: Address = 0
    """Like the errors, with room for what their rounding leaves."""


class Segments(NamedTuple):
    chunks: int = 1
    """Of each segment of a sequence that is split."""
    slots: int = 0
    boundaries: int = 0
    """Slots for the boundaries between two segments of one sequence."""
    directions: int = 1
    summaries: Address = 0
    """fp32 [direction, boundary, head, value width + key width, key width]."""


class States(NamedTuple):
    """fp32 [sequence, head, key width, value width]. Any may be absent."""

    first: Address = 0
    last: Address = 0
    grad_last: Address = 0
    grad_first: Address = 0


@dataclass(frozen=True)
class _DeltaRule(Spec):
    family = "mixers"
    choices = MappingProxyType(
        {"dtype": HALVES, "key_tile": KEY_TILES, "task": ("outputs", "states", "summaries")}
    )

    dtype: str
    gates_channels: bool = False
    problem: Problem = runtime(Problem())
    inputs: Inputs = runtime(Inputs())


@dataclass(frozen=True)
class _Chunked(_DeltaRule):
    workspace: Workspace = runtime(Workspace())


@dataclass(frozen=True)
class DeltaPrepare(_Chunked):
    """All of a chunk that depends neither on the values nor on the state."""

    kind = "delta_rule_prepare"
    kernel = "delta_rule.prepare:Prepare"

    key_tile: int = 128

    def variants(self) -> Sequence[Spec]:
        decode = DeltaDecode(self.dtype, self.gates_channels, key_tile=self.key_tile)
        return [self, decode, self.scan()]

    def scan(self, task: str = "outputs") -> "DeltaScan":
        """Of what it has prepared."""
        scan = DeltaScan(self.dtype, self.gates_channels, key_tile=self.key_tile, task=task)
        return replace(scan, problem=self.problem, inputs=self.inputs, workspace=self.workspace)


@dataclass(frozen=True)
class DeltaScan(_Chunked):
    """Carries states along the chunks. The task "states" also carries their gradients back."""

    kind = "delta_rule_scan"
    kernel = "delta_rule.scan:Scan"

    key_tile: int = 128
    task: str = "outputs"
    segments: Segments = runtime(Segments())
    states: States = runtime(States())
    out: Rows = runtime(Rows())
    """Or the gradient of `v`."""
    grad_out: Rows = runtime(Rows())

    @property
    def warpgroups(self) -> int:
        return 1 if self.key_tile == MAX_HEAD_DIM else 2

    def variants(self) -> Sequence[Spec]:
        return [self, replace(self, task="summaries"), DeltaCombine()]


@dataclass(frozen=True)
class DeltaCombine(Spec):
    """Turns the segments' summaries into the states at their boundaries."""

    kind = "delta_rule_combine"
    family = "mixers"
    kernel = "delta_rule.combine:Combine"

    problem: Problem = runtime(Problem())
    segments: Segments = runtime(Segments())
    states: States = runtime(States())


@dataclass(frozen=True)
class DeltaGradients(_Chunked):
    """Those of q, k, g and beta.

    Keys wider than `GRADIENT_CHANNELS` take two CTAs. Each gives a part of the gradient of a
    head's gate, and the backward of an RMS norm must finish those of normalised q and k.
    """

    kind = "delta_rule_gradients"
    kernel = "delta_rule.gradients:Gradients"

    grads: Inputs = runtime(Inputs())
    grad_out: Rows = runtime(Rows())
    inverse_root_width: float = runtime(1.0)
    """Of the keys, without their padding."""


@dataclass(frozen=True)
class DeltaDecode(_DeltaRule):
    """The plain recurrence."""

    kind = "delta_rule_decode"
    kernel = "delta_rule.decode:Decode"

    key_tile: int = 128
    states: States = runtime(States())
    out: Rows = runtime(Rows())

    def variants(self) -> Sequence[Spec]:
        return [self, DeltaPrepare(self.dtype, self.gates_channels, key_tile=self.key_tile)]


def factor_bytes(key_tile: int, gates_channels: bool) -> int:
    return Factor.END + 4 * (key_tile if gates_channels else CHUNK)


def key_tile_for(width: int) -> int:
    return next(tile for tile in KEY_TILES if width <= tile)


def segment_chunks(longest: int, total: int, ctas: int, sms: int) -> int:
    """How many chunks a segment has, given those of the longest possible sequence and of all.

    A segment takes `ctas` CTAs. The states at the boundaries follow one after the other, so there
    are no more segments than each has chunks.
    """
    chunks = max(ceil_div(total, max(sms // ctas, 1)), math.isqrt(longest), _SHORTEST_SEGMENT)
    return chunks if longest > SPLIT_FROM * chunks else longest


def _both_ways(prepare: DeltaPrepare) -> list[Spec]:
    return [prepare, prepare.scan("states"), DeltaGradients(prepare.dtype, prepare.gates_channels)]


def core() -> Iterator[Spec]:
    for gates_channels in (False, True):
        yield from _both_ways(DeltaPrepare("bfloat16", gates_channels))


def rest() -> Iterator[Spec]:
    for dtype, gates_channels, key_tile in product(HALVES, (False, True), KEY_TILES):
        yield from _both_ways(DeltaPrepare(dtype, gates_channels, key_tile=key_tile))


def forecast(spec: Spec) -> list[Spec]:
    return _both_ways(spec) if isinstance(spec, DeltaPrepare) else []
