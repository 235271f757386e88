"""What a score change can do, and a kernel's list of them.

A logit is a score times a scale above 0. The scale is left to the softmax, where it costs nothing,
unless a change must apply it. Every kernel must get the same bits, so no rounding is left to the
compiler.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

from ....specs.attention import parts as attention_parts
from ...common.dsl import Value, when
from ...common.kernel import part_class
from ..work import Block

Declared = TypeVar("Declared", bound=attention_parts.ScoreChange)


class ScoreChange(Generic[Declared]):
    def __init__(self, part: Declared, scale: Value) -> None:
        """`scale` is that of the scores that it is given."""
        self.part, self.scale = part, scale

    @property
    def scale_after(self) -> Value:
        return 1.0

    def open(self, block: Block) -> None:
        """Before waiting for the block's MMA. It starts the loads that `apply` needs."""

    def apply(self, scores: Sequence[Value]) -> list[Value]:
        raise NotImplementedError

    def chain(self, gradients: Sequence[Value]) -> list[Value]:
        """Multiplies by the derivative of the logits that the last `apply` gave."""
        return list(gradients)

    def learn(self, gradients: Sequence[Value]) -> None:
        """Adds to the gradients of its tensors, given those of what it made of the scores."""


class ScoreChanges:
    def __init__(self, parts: Sequence[attention_parts.ScoreChange], scale: Value) -> None:
        self._changes: list[ScoreChange] = []
        for part in (part for part in parts if not part.is_padding):
            self._changes.append(part_class(part, __package__)(part, scale))
            scale = self._changes[-1].scale_after
        self.scale = scale
        """Of the scores that `apply` gives."""

    def open(self, block: Block) -> None:
        for change in self._changes:
            change.open(block)

    def apply(self, scores: list[Value]) -> list[Value]:
        for change in self._changes:
            scores = change.apply(scores)
        return scores

    def chain(self, gradients: list[Value]) -> list[Value]:
        for change in self._changes:
            gradients = change.chain(gradients)
        return list(gradients)

    def backward(
        self, scores: list[Value], gradients: list[Value], adds: Value = True
    ) -> list[Value]:
        """`chain` for a kernel that learns. It takes the logits' gradients, so it comes later."""
        first = self._changes[0]
        if first.part.has_derivative:
            first.apply(scores)
        chained = first.chain(gradients)
        with when(adds):
            for change in self._changes:
                change.learn(gradients)
        return chained
