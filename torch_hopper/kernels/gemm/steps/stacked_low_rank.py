"""The adapters of a stack of weights: their ups form one block-diagonal matrix."""

from dataclasses import replace
from typing import Any

from ...common.dsl import Value
from ..loaders.stacked_loader import StackedLoader
from ..loaders.tma_loader import TmaLoader
from .low_rank import LowRank


class StackedLowRank(LowRank):
    part: Any

    def right_operand(self) -> tuple[TmaLoader, Value]:
        part, stacked = self.part, self.spec.b
        ups: Any = replace(stacked, matrix=part.b, stack=part.stack)  # type: ignore[call-arg]
        return StackedLoader(ups, self.with_k(part.rank), "b", k_step=part.rank), part.total_rank
