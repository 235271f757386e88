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

from ..base import HALVES, Address, Spec, ceil_div, require_one_of, runtime
from .tensors import Rows, Sequences

CHUNK = 64
KEY_TILES = 64, 128, 256
MAX_HEAD_DIM = KEY_TILES[-1]
GRADIENT_CHANNELS = 128
"""Of the keys, in one CTA of `DeltaGradients`."""
NORM_EPS = 1e-6
DECODED_TOKENS = 8
"""Up to this length, the plain recurrence still runs at the memory's rate."""
FUSED_WIDTH = 128
"""Of the keys and of the values, in `DeltaBackward`."""
MOST_PREPARED_HEADS = 4
"""By one CTA, which has a warp for each one's gates."""
COPIES = MappingProxyType({"queries": 0, "keys": 1, "end_keys": 3})
"""Where an item's copies of q and k lie. The remainders of the keys follow them."""
STRIP_WIDTHS = range(16, CHUNK + 1, 16)
"""C and P are lower triangles, so memory holds each 16 rows only up to the diagonal."""
PAIR_BYTES = 2 * 2 * 16 * sum(STRIP_WIDTHS)
FLAGS = MappingProxyType({"q": 4 * CHUNK * CHUNK, "k": 4 * CHUNK * CHUNK + 4})
"""Behind an item's remainders: whether `DeltaBackward` has added that gradient to its group's."""
REMAINDER_BYTES = FLAGS["q"] + 128
_LARGEST_FUSED_GROUP = 8
"""`DeltaBackward` rounds the gradients of q and k once for each value head."""
_SPLIT_FROM = 3
"""A split passes over a sequence twice, so it pays only for more than so many segments."""
_SHORTEST_SEGMENT = 4
_MOST_CTA_WORKS = 8
_TASKS = "outputs", "states", "checkpoints", "summaries"


class Factor(IntEnum):
    """Where an item's fp32 factors lie, in bytes. Most have a value for each token."""

    Q_NORM = 0
    K_NORM = 256
    LOG_DECAY = 512
    DECAY = 768
    """Under a head's gate: one, over the whole chunk."""
    IS_PRECISE = 772
    """This and the next are single integers."""
    LEVELS = 776
    """Under a gate for each channel."""
    BETA = 800
    Q_SCALE = 1056
    K_SCALE = 1312
    END = 1568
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
    item_bytes: int = 0
    prepared: Address = 0
    """C, P and the factors. A forward may keep this for its backward, which only reads it."""
    factors: Address = 0
    """The first item's."""
    remainders: Address = 0
    """Of C and P. Only a precise chunk writes any remainder."""
    copies: Address = 0
    """Of q and k, where the scans cannot take those as given."""
    states: Address = 0
    """This and the rest are transposed, and each is followed by its remainder."""
    grad_states: Address = 0
    errors: Address = 0
    grad_updates: Address = 0


class Segments(NamedTuple):
    chunks: int = 1
    """Of each segment of a sequence that is split."""
    longest_whole: int = 1
    """The chunks of the longest sequence that is not."""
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
    choices = MappingProxyType({"dtype": HALVES, "key_tile": KEY_TILES, "task": _TASKS})

    dtype: str
    gates_channels: bool = False
    problem: Problem = runtime(Problem())
    inputs: Inputs = runtime(Inputs())


@dataclass(frozen=True)
class _Chunked(_DeltaRule):
    workspace: Workspace = runtime(Workspace())

    @property
    def operand_copies(self) -> int:
        """Of each item."""
        return 5 if self.gates_channels else 3 * (self.dtype != "bfloat16")


@dataclass(frozen=True)
class DeltaPrepare(_Chunked):
    """All of a chunk that depends neither on the values nor on the state."""

    kind = "delta_rule_prepare"
    kernel = "delta_rule.prepare:Prepare"

    key_tile: int = 128
    cta_heads: int = runtime(1)

    def variants(self) -> Sequence[Spec]:
        decode = DeltaDecode(self.dtype, self.gates_channels, key_tile=self.key_tile)
        return [self, decode, self.scan()]

    def scan(self, task: str = "outputs") -> "DeltaScan":
        """Of what it has prepared."""
        scan = DeltaScan(self.dtype, self.gates_channels, key_tile=self.key_tile, task=task)
        return replace(scan, problem=self.problem, inputs=self.inputs, workspace=self.workspace)


@dataclass(frozen=True)
class DeltaRemainders(DeltaPrepare):
    """Writes only the remainders, where a forward has kept the rest."""

    kind = "delta_rule_remainders"
    kernel = "delta_rule.remainders:Remainders"

    cta_works: int = runtime(1)
    """How many CTAs of `DeltaPrepare` one stands for."""

    def validate(self) -> None:
        super().validate()
        require_one_of("operand_copies", self.operand_copies, (0,))

    def variants(self) -> Sequence[Spec]:
        return [self]


@dataclass(frozen=True)
class DeltaScan(_Chunked):
    """Carries states along the chunks. All tasks but "outputs" can carry their gradients back."""

    kind = "delta_rule_scan"
    kernel = "delta_rule.scan:Scan"

    key_tile: int = 128
    task: str = "outputs"
    cta_values: int = runtime(64)
    """With fewer than its warpgroups could take, a step takes less time."""
    segments: Segments = runtime(Segments())
    pieces: Segments = runtime(Segments())
    """Those of `DeltaBackward`, for the task "checkpoints"."""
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
    cta_works: int = runtime(1)
    """How many chunks of a key head a CTA takes, one after the other."""

    @property
    def target_heads(self) -> int:
        """Of dq and dk. Gates for each channel leave no registers to sum a group's."""
        return self.problem.heads if self.gates_channels else self.problem.key_heads


@dataclass(frozen=True)
class DeltaBackward(_Chunked):
    """All gradients, from each chunk's state and errors. `is_fused` says for which calls."""

    kind = "delta_rule_backward"
    kernel = "delta_rule.backward:Backward"

    pieces: Segments = runtime(Segments())
    """A CTA takes one. The gradients of the states between them take the summaries' place."""
    states: States = runtime(States())
    grads: Inputs = runtime(Inputs())
    grad_out: Rows = runtime(Rows())

    def validate(self) -> None:
        super().validate()
        require_one_of("dtype", self.dtype, ("bfloat16",))
        require_one_of("gates_channels", self.gates_channels, (False,))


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


def item_bytes(key_tile: int, gates_channels: bool) -> int:
    """Of `Workspace.prepared`, in whole cache lines."""
    return 128 * ceil_div(PAIR_BYTES + factor_bytes(key_tile, gates_channels), 128)


def key_tile_for(width: int) -> int:
    return next(tile for tile in KEY_TILES if width <= tile)


def is_fused(prepare: DeltaPrepare) -> bool:
    """Whether `DeltaBackward` serves the call. Its shared memory holds nothing more."""
    problem = prepare.problem
    fits = max(prepare.key_tile, problem.value_width) <= FUSED_WIDTH and not prepare.operand_copies
    return fits and problem.heads <= _LARGEST_FUSED_GROUP * problem.key_heads


def _even_share(total: int, ctas: int, sms: int) -> int:
    return max(ceil_div(total, max(sms // ctas, 1)), _SHORTEST_SEGMENT)


def segments_for(longest: int, total: int, ctas: int, sms: int) -> Segments:
    """Of a scan, given the chunks of the longest possible sequence and of all.

    A segment takes `ctas` CTAs. The states at the boundaries follow one after the other, so there
    are no more segments than each has chunks.
    """
    chunks = max(_even_share(total, ctas, sms), math.isqrt(longest))
    return _split(longest, chunks, _SPLIT_FROM * chunks)


def pieces_for(longest: int, total: int, heads: int, sms: int) -> Segments:
    """Of `DeltaBackward`. A scan of all but a sequence's first piece finds their boundaries.

    Several sequences of one length gain nothing from a short second piece.
    """
    chunks = _even_share(total, heads, sms)
    return _split(longest, chunks, chunks + chunks // (8 if total == longest else 2))


def _split(longest: int, chunks: int, longest_whole: int) -> Segments:
    return (
        Segments(chunks, longest_whole) if longest > longest_whole else Segments(longest, longest)
    )


def cta_heads(prepare: DeltaPrepare) -> int:
    """Those of a group share their keys' products, unless their copies take the keys' memory."""
    group = 1 if prepare.operand_copies else prepare.problem.heads // prepare.problem.key_heads
    return max(heads for heads in range(1, MOST_PREPARED_HEADS + 1) if group % heads == 0)


def cta_works(works: int, sms: int) -> int:
    """More hide each other's loads, and fewer leave less of a last wave."""
    return min(max(works // (8 * sms), 1), _MOST_CTA_WORKS)


def _both_ways(prepare: DeltaPrepare, any_values: bool = False) -> list[Spec]:
    apart = [prepare.scan("states"), DeltaGradients(prepare.dtype, prepare.gates_channels)]
    fused = [prepare.scan("checkpoints"), DeltaBackward("bfloat16")] if is_fused(prepare) else []
    kept = (
        [] if prepare.operand_copies else [DeltaRemainders("bfloat16", key_tile=prepare.key_tile)]
    )
    return [prepare, *kept, *fused, *(apart if any_values or not fused else [])]


def core() -> Iterator[Spec]:
    for gates_channels in (False, True):
        yield from _both_ways(DeltaPrepare("bfloat16", gates_channels), any_values=True)


def rest() -> Iterator[Spec]:
    for dtype, gates_channels, key_tile in product(HALVES, (False, True), KEY_TILES):
        yield from _both_ways(
            DeltaPrepare(dtype, gates_channels, key_tile=key_tile), any_values=True
        )


def forecast(spec: Spec) -> list[Spec]:
    return _both_ways(spec) if type(spec) is DeltaPrepare else []
