"""The ops behind `flex_attention`. They take functions as text.

Their tensors have the heads first: views around the ops would be four more nodes for autograd.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import CLAMP_HAS_GRADIENT_AT_BOUND
from ...reference import attention as reference
from ...runtime.autocast import Autocast
from ...runtime.checks import check_tensor, refuse, refuse_shape
from ...runtime.declarations import Checkpoint
from ...runtime.launching import address
from ...runtime.op import Call
from ...specs.attention import parts
from ...specs.attention.nodes import FLOATS, MAX_TENSORS
from . import launch as attention_launch
from .block_mask import BlockMaskInputs
from .flops import backward_flops, forward_flops
from .fmha import OUTPUTS, checked_saved
from .inputs import AttentionInputs, check_differentiable, check_program
from .prepared import Prepared, padded

# A score function's tensors are separate arguments, as tensors in a list get no gradient.
SCORE_TENSORS = [f"score_tensor_{index}" for index in range(MAX_TENSORS)]
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor[] block_lists, Tensor[] mask_tensors, "
    + "".join(f"Tensor? {name}=None, " for name in SCORE_TENSORS)
    + '*, int[2] block_size=[128, 128], str mask_program="", str score_program="",'
    " float? softmax_scale=None"
)


def _heads_first(*results: Tensor) -> list[Tensor]:
    """In place, as an op must not return a view."""
    return [result.transpose_(1, 2) for result in results]


def _heads_second(**tensors: Tensor) -> list[Tensor]:
    for name, tensor in tensors.items():
        if tensor.dim() != 4:
            refuse_shape(name, tensor, "[batch, heads, length, head_dim]")
    return [tensor.transpose(1, 2) for tensor in tensors.values()]


class _Flex(Call):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_lists: Sequence[Tensor],
        mask_tensors: Sequence[Tensor],
        *score_tensors: Tensor | None,
        block_size: Sequence[int] = (128, 128),
        mask_program: str = "",
        score_program: str = "",
        softmax_scale: float | None = None,
    ) -> None:
        q, k, v = _heads_second(query=q, key=k, value=v)
        inputs = AttentionInputs(q, k, v, None, None, None, None, None, softmax_scale=softmax_scale)
        self.inputs, self.device, self.program = inputs, inputs.device, score_program
        self.tensors = [tensor for tensor in score_tensors if tensor is not None]
        self.mask = None
        if block_lists:
            self.mask = BlockMaskInputs(inputs, block_lists, block_size, mask_program, mask_tensors)
        if score_program:
            kinds = FLOATS if q.dtype == torch.float64 else ("float",)
            check_program("score_mod", score_program, kinds, self.tensors, inputs)
        if (entries := sum(2 + 2 * t.dim() for t in self.tensors)) > parts.TENSOR_TABLE:
            name = "the number of score_mod's tensors plus that of their dimensions"
            refuse(name, entries // 2, f"at most {parts.TENSOR_TABLE // 2}")

    def _operands(self) -> reference.Operands:
        q, k, v = self.inputs.q, self.inputs.k, self.inputs.v
        has_scores = q.numel() and k.numel()
        visible = self.mask.visible(q) if self.mask and has_scores else None
        function = (self.program, self.tensors) if self.program and has_scores else None
        return reference.Operands(q, k, v, visible, None, None, function)

    def _prepared(
        self, gradients: dict[int, Tensor], inputs: AttentionInputs, is_backward: bool
    ) -> Prepared:
        ready = Prepared(inputs, is_backward)
        if self.program:
            table: list[int] = []
            for index, tensor in enumerate(self.tensors):
                if index in gradients or (tensor.dim() and tensor.stride(-1) != 1):
                    tensor = ready.keep(tensor.contiguous())
                table += address(tensor), address(gradients.get(index))
                for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
                    table += size, stride * tensor.itemsize
            tensors = padded(table, parts.ScoreFunction.tensors)
            learned = sum(1 << index for index in gradients)
            closed = int(CLAMP_HAS_GRADIENT_AT_BOUND)
            ready.score_changes = (
                parts.ScoreFunction(self.program, learned, tensors=tensors, closed_bounds=closed),
            )
        ready.bit_mask = self.mask.prepare(ready) if self.mask else None
        return ready


class Flex(_Flex, schema=f"_flex_attention({_INPUTS}) -> ({OUTPUTS})"):
    autocast = Autocast(("q", "k", "v"))
    checkpoint = Checkpoint.SAVE_ATTENTION

    def flops(self) -> int:
        return forward_flops(self.inputs)

    def allocate(self) -> tuple[Tensor, ...]:
        out, lse = self.inputs.new_outputs()
        return *_heads_first(out), lse

    def reference(self) -> tuple[Tensor, ...]:
        out, lse = self.inputs.new_outputs()
        reference.forward(self._operands(), None, None, self.inputs.options, out, lse)
        return *_heads_first(out), lse

    def launch(self) -> tuple[Tensor, ...]:
        out, lse = attention_launch.forward(self.inputs, partial(self._prepared, {}))
        return *_heads_first(out), lse


class FlexBackward(
    _Flex,
    schema="_flex_attention_backward(Tensor grad_out, Tensor out, Tensor lse, Tensor? grad_lse,"
    f" {_INPUTS}, int learned=0) -> (Tensor dq, Tensor dk, Tensor dv, Tensor? dtensors)",
):
    """`learned` has a bit for each tensor of the score function that gets a gradient. `dtensors`
    holds those one after the other."""

    def __init__(
        self,
        grad_out: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_lse: Tensor | None,
        *inputs: Any,
        learned: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(*inputs, **options)
        if self.mask:
            check_differentiable(self.inputs.q, self.inputs.v)
        grad_out, out = _heads_second(grad_out=grad_out, out=out)
        self.saved = checked_saved(self.inputs, grad_out, out, lse, grad_lse)
        self.learned = {i: tensor for i, tensor in enumerate(self.tensors) if learned >> i & 1}
        for index, tensor in self.learned.items():
            dtypes = [tensor.dtype] if tensor.is_floating_point() else [torch.float32]
            check_tensor(f"score_tensor_{index}", tensor, self.device, dtypes)

    def flops(self) -> int:
        return backward_flops(self.inputs)

    def _new_gradients(self) -> tuple[Tensor | None, dict[int, Tensor]]:
        if not self.learned:
            return None, {}
        ends = list(accumulate((tensor.numel() for tensor in self.learned.values()), initial=0))
        whole = self.saved.lse.new_zeros(ends[-1])
        pieces = zip(self.learned.items(), ends, ends[1:], strict=False)
        return whole, {i: whole[first:stop].view(t.shape) for (i, t), first, stop in pieces}

    def allocate(self) -> tuple[Tensor | None, ...]:
        return *_heads_first(*self.inputs.new_gradients()), self._new_gradients()[0]

    def reference(self) -> tuple[Tensor | None, ...]:
        results, (whole, targets) = self.inputs.new_gradients(), self._new_gradients()
        delta, options = self.saved.lse.new_empty(self.inputs.lse_shape), self.inputs.options
        reference.backward(
            self._operands(), None, self.saved, options, *results, delta, grad_tensors=targets
        )
        return *_heads_first(*results), whole

    def launch(self) -> tuple[Tensor | None, ...]:
        if self.learned and self.inputs.must_repeat:
            accepted = "False under use_deterministic_algorithms: its gradient is added atomically"
            refuse("requires_grad of a tensor of score_mod", True, accepted)
        whole, targets = self._new_gradients()
        results = attention_launch.backward(
            self.inputs, self.saved, False, partial(self._prepared, targets)
        )
        return *_heads_first(*results), whole
