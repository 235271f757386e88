"""A layer as one call, or beside a cache as one on each side of its attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..functional.described_attention import AttentionCall
from .layer import Layer, halves_of, run_back, run_front, run_mixer_layer, run_whole
from .length_buckets import Lengthening, shortened, takes_zeros
from .mlp import Mlp
from .one_call import OneCall, has_functions


def _without_called_mlp(layer: Layer) -> Layer:
    branch = layer.mlp
    if branch is None or (isinstance(branch.block, Mlp) and not has_functions(branch[1:])):
        return layer
    return layer._replace(mlp=branch._replace(block=None, after=None))


def mixer_layer_call(layer: Layer) -> OneCall | None:
    """As `LayerCalls.of`, for a layer that has a `Mixer`."""
    layer = _without_called_mlp(layer)
    is_known = layer.attention.block is not None and not has_functions(layer)
    return OneCall(run_mixer_layer, layer) if is_known else None


class LayerCalls:
    """Each way gives None if a weight is no plain tensor now, and otherwise what `run_back` gives.

    An MLP that is a function, such as a mixture of experts, is left to the caller.
    """

    def __init__(self, halves: tuple) -> None:
        self._whole = OneCall(run_whole, halves)
        self._front, self._back = OneCall(run_front, halves[0]), OneCall(run_back, halves[1])
        self._takes_zeros, self._size = takes_zeros(halves), 0

    @staticmethod
    def of(layer: Layer) -> "LayerCalls | None":
        """For a layer of `Place`s, unless a part other than its MLP is a function."""
        front, back = halves_of(layer)
        back = back._replace(mlp=_without_called_mlp(layer).mlp)
        return None if has_functions((front, back)) else LayerCalls((front, back))

    def whole(
        self, x: Tensor, tables: Any, call: AttentionCall, lengthening: Lengthening | None
    ) -> tuple[Tensor, ...] | None:
        if (weights := self._whole.weights()) is None:
            return None
        if lengthening is None or not self._takes_zeros:
            return self._whole.run(weights, x, tables, call)
        self._size = self._size or sum(map(Tensor.numel, weights))
        arguments = lengthening.apply(x, tables, call, self._size)
        return shortened(self._whole.run(weights, *arguments), x.shape[1])

    def around(self, x: Tensor, tables: Any, mix: Callable) -> tuple[Tensor, ...] | None:
        """`mix(q, k, v)` attends."""
        first, second = self._front.weights(), self._back.weights()
        if first is None or second is None:
            return None
        q, k, v, *rest = self._front.run(first, x, tables)
        return self._back.run(second, mix(q, k, v), *rest)
