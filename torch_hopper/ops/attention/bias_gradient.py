"""Where the kernel for dQ leaves the gradient of a bias."""

from dataclasses import replace

import torch
from torch import Tensor

from ...runtime.checks import FLOATS
from ...runtime.launching import address, dtype_name, round_up
from ...specs.attention import parts
from .inputs import AttentionInputs
from .prepared import Prepared


class BiasGradient:
    """Scores that share an element add to it atomically, unless the result must repeat."""

    def __init__(self, inputs: AttentionInputs, bias: Tensor) -> None:
        self._bias, self._keys = bias, inputs.k.shape[1]
        outer, shape = inputs.lse_shape, (1, 1, 1, 1, *bias.shape)[-4:]
        if shape == (*outer, self._keys):
            dtype, self._form = bias.dtype, dtype_name(bias.dtype, FLOATS)
        elif inputs.must_repeat:
            dtype, self._form = torch.float32, "float32"
        else:
            dtype, outer = torch.float32, shape[:3]
            self._form = "added_by_key" if shape[2] == 1 else "added"
        self._memory = bias.new_zeros((*outer, round_up(self._keys, 2)), dtype=dtype)

    def prepare(self, inputs: AttentionInputs, is_backward: bool) -> Prepared:
        ready, memory = Prepared(inputs, is_backward), self._memory
        strides = (
            memory.stride(dim) * memory.itemsize * (memory.shape[dim] > 1) for dim in range(3)
        )
        target = parts.BiasGradient(address(memory), *strides)
        ready.score_changes = tuple(
            replace(change, gradient=self._form, target=target)
            if isinstance(change, parts.Bias)
            else change
            for change in ready.score_changes
        )
        return ready

    def result(self) -> Tensor:
        total = self._memory[..., : self._keys].sum_to_size(self._bias.shape)
        if total.dtype == self._bias.dtype and total.numel() == self._memory.numel():
            return total
        return self._bias.new_empty(self._bias.shape).copy_(total)
