"""A step that takes a tile as tokens' logits, one strip at a time."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, minimum, select, when
from ...common.wgmma import Registers, column_of, row_of
from ..logits import counted_rows, softcap_derivative
from ..tile import OutputTile, thread_column
from ..work import Work
from .step import Step

Declared = TypeVar("Declared", bound=parts.LogitStep)


class Token(NamedTuple):
    """One of a thread's two rows in a strip."""

    row: Value
    exists: Value
    target: Value
    """Its column, counted from the thread's first."""


class LogitStep(Step[Declared]):
    first_column: Value = 0

    def begin(self, work: Work) -> None:
        assert isinstance(self.spec.scheduler, parts.Counted)
        self._count = counted_rows(self.spec.scheduler.count)

    def apply(self, tile: OutputTile) -> None:
        work, count = tile.work, minimum(self._count, self.spec.problem.m)

        def token(row: Value) -> Token:
            address, exists = ptx.advanced(self.part.targets, (row, 4)), row < count
            target = ptx.load_over("global", address, [Int32(-1)], exists)[0]
            return Token(row, exists, target - self.first_column - thread_column(work))

        for strip, first in zip(tile.accumulators, self.consumer.rows, strict=True):
            rows = (work.row + first + (ptx.lane_index() >> 2) + i for i in (0, 8))
            self.apply_to_strip(strip, list(map(token, rows)), work)

    def apply_to_strip(self, strip: Registers, tokens: list[Token], work: Work) -> None:
        raise NotImplementedError

    def near_targets(self, tokens: list[Token], action: Callable[[], None]) -> None:
        """Most tiles hold none of a warp's targets."""
        lane_column = 2 * (ptx.lane_index() & 3)
        columns = [token.target + lane_column for token in tokens]
        upper, lower = ((c >= 0) & (c < self.spec.tile_width) for c in columns)
        with when(ptx.any_lane(upper | lower)):
            action()

    def at_targets(self, strip: Registers, tokens: list[Token]) -> list[Value]:
        """0 in the threads that do not hold them."""
        found = [Float32(0)] * 2
        for i, value in enumerate(strip.get()):
            is_target = tokens[row_of(i)].target == column_of(i)
            found[row_of(i)] = select(is_target, value, found[row_of(i)])
        return found

    def change_targets(
        self, strip: Registers, tokens: list[Token], change: Callable[[Value, int], Value]
    ) -> None:
        """`change` takes the value and its row."""
        strip.set(
            [
                select(tokens[row_of(i)].target == column_of(i), change(value, row_of(i)), value)
                for i, value in enumerate(strip.get())
            ]
        )

    def through_softcap(self) -> Callable[[Value, Value], Value]:
        """Takes a gradient and its logit."""
        caps = [step.cap for step in self.spec.epilogue if isinstance(step, parts.Softcap)]
        if not caps:
            return lambda gradient, _: gradient
        inverse = ptx.reciprocal(caps[0])
        return lambda gradient, logit: gradient * softcap_derivative(logit, inverse)
