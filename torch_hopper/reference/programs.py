"""Runs a score function or a mask function on whole tensors: [batch, heads, queries, keys]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..specs.attention.programs import POSITIONS, Node, parsed

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "floordiv": lambda a, b: a // b.masked_fill(b == 0, 1),
    "to_float": Tensor.clone,
    "to_int": Tensor.trunc,
}
"""All others have their name in `torch`."""


class Evaluation:
    def __init__(self, text: str, tensors: Sequence[Tensor], scores: Tensor) -> None:
        """A mask function takes only the shape, the dtype and the device of the `scores`."""
        self._program, self._tensors, self._scores = parsed(text), tensors, scores
        self._values: dict[int, Tensor] = {}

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
            dtype = {"bool": torch.bool, "int": torch.int64}.get(node.kind, self._scores.dtype)
            self._values[number] = self._computed(node, dtype).to(dtype)
        return self._values[number]

    def _computed(self, node: Node, dtype: torch.dtype) -> Tensor:
        scores, name = self._scores, node.operation
        if name == "score":
            return scores
        if node.constant is not None:
            return scores.new_full((), node.constant, dtype=dtype)
        if name in POSITIONS:
            dim = POSITIONS.index(name)
            return torch.arange(scores.shape[dim], device=scores.device).view(-1, *[1] * (3 - dim))
        if name == "load":
            return self._tensors[node.tensor][self._indices(node)]
        operation = _OPERATIONS.get(name) or getattr(torch, name)
        return operation(*map(self._value, node.operands))
