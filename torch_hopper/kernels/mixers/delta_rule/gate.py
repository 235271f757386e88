"""What depends on whether a head has one gate, or one for each key channel."""

from typing import NamedTuple

from ....specs.mixers.delta_rule import Problem
from ....specs.mixers.tensors import Rows
from ...common import ptx
from ...common.dsl import Value, instruction
from ...common.mma import Accumulator, SharedMatrix
from ...common.register_tiles import PerRow, RegisterTile
from .chunks import Chunk, Factors

_RESET = -150.0
"""In powers of two. A gate this strong already gives 0, and does not swamp a sum of gates."""


def log2_of(gate: Value) -> Value:
    return ptx.fmax_nan(gate * ptx.LOG2_E, _RESET)


def pinned(value: Value) -> Value:
    """The compiler keeps nothing that follows from it across a loop, or from an earlier use."""
    return instruction("", updated=[value])[0]


class Item(NamedTuple):
    """As one warp sees it."""

    problem: Problem
    chunk: Chunk
    head: Value
    warp: Value
    q: SharedMatrix
    k: SharedMatrix
    factors: Factors

    @property
    def index(self) -> Value:
        return self.chunk.slot * self.problem.heads + self.head


class StateTerms(NamedTuple):
    """Gradients through the states, with key channels as rows and tokens as columns.

    They still lack the decay of a gate for each channel.
    """

    q: RegisterTile
    k: RegisterTile
    end_k: RegisterTile
    decay: PerRow
    """Of each channel's decay over the whole chunk."""


class Totals(NamedTuple):
    """Where gradients go. Those of q and k are summed over a group of heads."""

    q: Accumulator
    k: Accumulator
    g: Rows
    part: Value
    """Which `GRADIENT_CHANNELS` the CTA has."""


class GateBackward:
    """Two warpgroups have 64 key channels each."""

    def add(
        self, item: Item, pairs: RegisterTile, terms: StateTerms, totals: Totals, is_precise: bool
    ) -> None:
        """Adds the gradients of q and k but for P's diagonal, and gives that of g.

        `pairs` is the gradient of P in the first warpgroup, and that of A in the second. Both lack
        their decay and their mask. It passes a barrier of both warpgroups.
        """
        raise NotImplementedError
