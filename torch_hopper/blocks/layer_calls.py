"""A layer as one call, or beside a cache as one on each side of its attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..functional.described_attention import AttentionCall
from .layer import Layer, halves_of, run_back, run_front, run_whole
from .mlp import Mlp
from .one_call import OneCall, has_functions


class LayerCalls:
    """Each way gives None if a weight is no plain tensor now, and otherwise what `run_back` gives.

    An MLP that is a function, such as a mixture of experts, is left to the caller.
    """

    def __init__(self, halves: tuple) -> None:
        self._whole = OneCall(run_whole, halves)
        self._front, self._back = OneCall(run_front, halves[0]), OneCall(run_back, halves[1])

    @staticmethod
    def of(layer: Layer) -> "LayerCalls | None":
        """For a layer of `Place`s, unless a part other than its MLP is a function."""
        front, back = halves_of(layer)
        if not isinstance(layer.mlp.block, Mlp) or has_functions(layer.mlp[1:]):
            back = back._replace(mlp=back.mlp._replace(block=None, after=None))
        return None if has_functions((front, back)) else LayerCalls((front, back))

    def whole(self, x: Tensor, tables: Any, call: AttentionCall) -> tuple[Tensor, ...] | None:
        weights = self._whole.weights()
        return None if weights is None else self._whole.run(weights, x, tables, call)

    def around(self, x: Tensor, tables: Any, mix: Callable) -> tuple[Tensor, ...] | None:
        """`mix(q, k, v)` attends."""
        first, second = self._front.weights(), self._back.weights()
        if first is None or second is None:
            return None
        q, k, v, *rest = self._front.run(first, x, tables)
        return self._back.run(second, mix(q, k, v), *rest)
