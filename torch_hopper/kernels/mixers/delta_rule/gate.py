"""What depends on whether a head has one gate, or one for each key channel."""

from typing import NamedTuple

from ....specs.mixers.delta_rule import Problem
from ....specs.mixers.tensors import Rows
from ...common.dsl import Value, instruction
from ...common.mma import Accumulator, SharedMatrix
from ...common.register_tiles import PerRow, RegisterTile
from .chunks import Chunk, Factors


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
    g: Rows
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
    """Two warpgroups have 64 key channels each. Both pass a barrier between the two methods."""

    def share(self, item: Item, pairs: RegisterTile) -> None:
        """Takes the gradient of P from the first warpgroup, and that of A from the second.

        Both lack their decay and their mask.
        """
        raise NotImplementedError

    def finish(self, item: Item, terms: StateTerms, totals: Totals) -> None:
        """Adds the gradients of q and k but for P's diagonal, and writes that of g.

        It passes another barrier, behind which `share` may write again.
        """
        raise NotImplementedError
