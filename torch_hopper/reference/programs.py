"""Runs a score function or a mask function on whole tensors: [batch, heads, queries, keys]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._torch_internals import CLAMP_HAS_GRADIENT_AT_BOUND
from ..specs.attention.derivatives import CLOSED_BOUNDS
from ..specs.attention.nodes import Node
from ..specs.attention.programs import parsed
from ..specs.attention.ranges import POSITIONS


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """The CPU would trap on 0, and on the least integer by -1."""
    return (a // b.masked_fill((b == 0) | (b == -1), 1)).where(b != -1, -a)


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "floordiv": _floor_divide,
    "mod": lambda a, b: a - _floor_divide(a, b) * b,
    **dict.fromkeys(("to_int", "to_float", "to_double"), Tensor.detach),
}
"""All others have their name in `torch`. Each result is then cast to its node's kind."""


class Evaluation:
    def __init__(self, text: str, tensors: Sequence[Tensor], scores: Tensor) -> None:
        """The result has the dtype of the `scores`, whose values a mask function does not read."""
        self._program, self._tensors, self._scores = parsed(text), tensors, scores
        self._values: dict[int, Tensor] = {}
        self._dtypes = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
        self._dtypes["double"] = torch.float64
        self._dtypes[self._program.nodes[self._program.result].kind] = scores.dtype

    @property
    def result(self) -> Tensor:
        return self._value(self._program.result).expand_as(self._scores)

    def chain(self, gradients: Tensor) -> Tensor:
        """From the result's gradient to the scores'."""
        return self._times(self._program.slope, gradients)

    def learn(self, gradients: Tensor, targets: dict[int, Tensor]) -> None:
        """From the result's gradient, adds to those of some of the tensors."""
        for number, slope in self._program.load_slopes.items():
            node = self._program.nodes[number]
            if node.tensor in targets:
                terms = self._times(slope, gradients).sum_to_size(self._value(number).shape)
                terms = terms.to(gradients.dtype)
                indices = (*self._indices(node), terms.new_zeros((), dtype=torch.int64))
                targets[node.tensor].unsqueeze(-1).index_put_(indices, terms, accumulate=True)

    def _times(self, slope: int | None, gradients: Tensor) -> Tensor:
        """Where a score is hidden, its slope may be NaN."""
        product = gradients * (0 if slope is None else self._value(slope))
        return product.masked_fill(gradients == 0, 0)

    def _indices(self, load: Node) -> tuple[Tensor, ...]:
        def inside(index: Tensor, size: int) -> Tensor:
            return (index % size).where((index >= -size) & (index < size), size - 1)

        return tuple(map(inside, map(self._value, load.operands), self._tensors[load.tensor].shape))

    def _value(self, number: int) -> Tensor:
        if number not in self._values:
            node = self._program.nodes[number]
            dtype = self._dtypes[node.kind]
            self._values[number] = self._computed(node, dtype).to(dtype)
        return self._values[number]

    def _computed(self, node: Node, dtype: torch.dtype) -> Tensor:
        scores, name = self._scores, node.operation
        if name == "score":
            return scores
        if node.constant is not None:
            wide = torch.float64 if dtype.is_floating_point else dtype
            return scores.new_full((), node.constant, dtype=wide)
        if name == CLOSED_BOUNDS:
            return scores.new_full((), CLAMP_HAS_GRADIENT_AT_BOUND)
        if name == "narrow":
            return self._value(node.operands[0]).to(getattr(torch, node.dtype))
        if name in POSITIONS:
            dim = POSITIONS.index(name)
            return torch.arange(scores.shape[dim], device=scores.device).view(-1, *[1] * (3 - dim))
        if name == "load":
            return self._tensors[node.tensor][self._indices(node)]
        operation = _OPERATIONS.get(name) or getattr(torch, name)
        return operation(*map(self._value, node.operands))
