"""What an epilogue step can do. Most need only `apply`."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ....specs.base import HALVES
from ....specs.gemm import parts
from ...common.dsl import Value, either
from ...common.pipeline import PipelineState
from ..part import GemmPart
from ..tile import Consumer, OutputTile
from ..work import Work

Declared = TypeVar("Declared", bound=parts.Step)


class Step(GemmPart[Declared]):
    is_lazy = False
    """Whether it reads the tile through `element`, and not through its accumulators."""
    frees_turn: Value = True
    """False for a tile in which it reads stages, and then hands the ping-pong barrier over."""

    def start(self, consumer: Consumer) -> None:
        """Once in each consumer warp."""
        self.consumer = consumer

    def begin(self, work: Work) -> None:
        """Before a tile's main loop, which hides the latency of what it starts."""

    def overlap(self, work: Work) -> None:
        """During the tile's last MMA."""

    def apply(self, tile: OutputTile) -> None:
        raise NotImplementedError

    def stages(self, work: Work) -> Value:
        """How many stages `load` fills after a tile's operands."""
        return 0

    def blocks(self, work: Work) -> Value:
        """How many of its `stages` are operands, which the main loop multiplies."""
        return 0

    def load(self, state: PipelineState, work: Work) -> None:
        """In the loaders' warp."""

    def by_dtype(self, is_float32: Value, action: Callable[[str], None]) -> None:
        """For an input that is fp32, or else of the operands' 16-bit dtype."""
        if (dtype := self.spec.a.dtype) in HALVES:
            either(is_float32 != 0, partial(action, "float32"), partial(action, dtype))
        else:
            action("float32")
