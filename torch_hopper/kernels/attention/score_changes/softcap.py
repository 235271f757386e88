"""`cap * tanh(logit / cap)`. The cap becomes the scale."""

from collections.abc import Sequence

from ....specs.attention import parts
from ...common import ptx
from ...common.dsl import Value
from .score_change import ScoreChange


class Softcap(ScoreChange[parts.Softcap]):
    @property
    def scale_after(self) -> Value:
        return self.part.cap

    def apply(self, scores: Sequence[Value]) -> list[Value]:
        factor = self.scale / self.part.cap
        self._capped = [ptx.tanh(score * factor) for score in scores]
        return self._capped

    def chain(self, gradients: Sequence[Value]) -> list[Value]:
        return [g * ptx.fma(t, -t, 1.0) for g, t in zip(gradients, self._capped, strict=True)]
