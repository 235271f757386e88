"""FLOP formulas of the ops that `optimize` builds blocks from."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..ops.blocks.projections import FIELDS, SLOTS, layers_of

_LAYERS = slice(-SLOTS * FIELDS, None)


def _pass_over(rows: Tensor, layers: Sequence[Any], of_weights: int, of_adapters: int) -> int:
    """For so many GEMMs with each weight, and with each of an adapter's matrices."""
    elements = 0
    for layer in layers_of(layers):
        elements += of_weights * layer.weight.numel()
        if layer.down is not None:
            elements += of_adapters * (layer.down.numel() + layer.up.numel())
    return 2 * math.prod(rows.shape[:-1]) * elements


def _forward(*args: Any, **_: Any) -> int:
    return _pass_over(args[0], args[_LAYERS], 1, 1)


def _backward(grad: Tensor, layers: Sequence[Any], of_input: int, needs: Sequence[int]) -> int:
    return _pass_over(grad, layers, of_input + needs[0], of_input + needs[2])


def _project_backward(*args: Any, **_: Any) -> int:
    of_input, *needs = args[_LAYERS.start - 1]
    return _backward(args[0], args[_LAYERS], of_input, needs)


def _mlp_backward(*args: Any, **_: Any) -> int:
    (of_input, *needs), layers = args[_LAYERS.start - 1], args[_LAYERS]
    inner = _backward(args[0], layers[:-FIELDS], of_input, needs[:3])
    return inner + _backward(args[0], layers[-FIELDS:], 1, needs[3:])


FORMULAS: dict[tuple[str, ...], Any] = {
    ("_project", "_gated_mlp"): _forward,
    ("_project_backward",): _project_backward,
    ("_gated_mlp_backward",): _mlp_backward,
}
