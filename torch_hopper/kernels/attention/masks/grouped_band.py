"""A band over rows of which several share each position."""

from ....specs.attention import parts
from ....specs.attention.parts import Problem
from ...common import ptx
from ...common.dsl import Value
from .band import Band


class GroupedBand(Band):
    def __init__(self, part: parts.GroupedBand, problem: Problem, transposed: bool) -> None:
        super().__init__(part, problem, transposed)
        self._group = part.group

    def position(self, row: Value) -> Value:
        return ptx.unsigned_divmod(row, self._group)[0]
