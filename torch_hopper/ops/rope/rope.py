"""`rope`; `_split_heads`, which is the same for a fused projection's output; their backward ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference import rope as reference
from ...reference.rope import Settings
from ...runtime.checks import (
    FLOATS,
    broadcasts,
    check_finite,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.op import Call
from ...runtime.sharding import Sharding, broadcast_letters, row_letters
from ...specs.rope.kernels import MAX_HEAD_DIM, MAX_ROWS
from . import launch as rope_launch
from .launch import Heads

_ANGLES = "Tensor cos, Tensor sin"
_OPTIONS = "bool interleaved=False, float? eps=None, float weight_offset=0.0"
_WEIGHTS = "Tensor? q_weight, Tensor? k_weight"


class RopeCall(Call):
    """Its outputs are written group by group, as `groups` pairs them with the inputs."""

    is_backward = False

    def __init__(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        weights: Sequence[Tensor | None],
        *,
        interleaved: bool = False,
        eps: float | None = None,
        weight_offset: float = 0.0,
        **form: Any,
    ) -> None:
        self.x, self.cos, self.sin, self.weights, self.device = x, cos, sin, weights, x.device
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        self.settings, dtypes = (
            Settings(interleaved, eps, weight_offset, **form),
            floats_on(x.device, FLOATS),
        )
        check_tensor("x", x, self.device, dtypes)
        if x.dim() < 2 or not 1 <= x.shape[-1] <= MAX_HEAD_DIM:
            refuse_shape("x", x, f"[..., heads, D] with a D of 1 to {MAX_HEAD_DIM}")
        *sizes, heads, width = x.shape
        if math.prod(sizes) * heads > MAX_ROWS:
            refuse("the number of heads in all", math.prod(sizes) * heads, f"at most {MAX_ROWS}")
        check_tensor("cos", cos, self.device, dtypes)
        pairs = self.settings.pairs(cos) if cos.dim() else width
        if 2 * pairs > width or not broadcasts(cos.shape[:-1], sizes):
            refuse_shape("cos", cos, f"[..., at most {width // 2}], and broadcast to {sizes}")
        if rope_launch.padded_width(width, pairs) > MAX_HEAD_DIM:
            refuse_shape("cos", cos, f"[..., a multiple of 8] beside heads as wide as {width}")
        check_tensor("sin", sin, self.device, dtypes, cos.shape)
        for index, weight in enumerate(weights):
            if weight is not None:
                check_tensor("norm_weight", weight, self.device, dtypes, (self.norm_width(index),))
        check_finite("eps", eps, at_least=0)
        check_finite("weight_offset", weight_offset)

    def norm_width(self, index: int) -> int:
        return self.x.shape[-1]

    def groups(self, outputs: Any) -> list[Heads]:
        raise NotImplementedError

    def launches(self, outputs: Any) -> list[tuple[list[Heads], Tensor, Tensor]]:
        """The groups of each, with their tables."""
        return [(self.groups(outputs), self.cos, self.sin)]

    def new_weight_gradients(self) -> list[Tensor | None]:
        return [
            None if weight is None else weight.new_empty(weight.shape) for weight in self.weights
        ]

    def reference(self) -> Any:
        outputs = self.allocate()
        for groups, *tables in self.launches(outputs):
            for group in groups:
                self._compute(group, *(t if group.rotates else t[..., :0] for t in tables))
        return outputs

    def _compute(self, group: Heads, cos: Tensor, sin: Tensor) -> None:
        arguments = cos, sin, group.weight, self.settings
        if not self.is_backward:
            group.out.copy_(reference.forward(group.source, *arguments))
            return
        gradient, total = reference.backward(group.source, group.unnormalised, *arguments)
        group.out.copy_(gradient)
        if group.grad_weight is not None and total is not None:
            group.grad_weight.copy_(total)

    def launch(self) -> Any:
        outputs = self.allocate()
        for groups, cos, sin in self.launches(outputs):
            for group in groups:
                if group.grad_weight is not None and not group.source.numel():
                    group.grad_weight.zero_()
            if groups := [group for group in groups if group.source.numel()]:
                rope_launch.run(groups, cos, sin, self.settings, self.is_backward)
        return outputs


def _letters(x: Any, cos: Any) -> dict[str, str]:
    """For sharding by tokens and by heads."""
    rows = row_letters(x)
    angles = broadcast_letters(cos, rows[:-1] + ".")
    return {"x": rows + ".", "grad_out": rows + ".", "cos": angles, "sin": angles}


class Rope(
    RopeCall,
    schema=f"rope(Tensor x, {_ANGLES}, Tensor? norm_weight=None, *, {_OPTIONS}) -> Tensor",
):
    batched_as_rows = ("x",)

    def __init__(
        self, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, **options: Any
    ) -> None:
        super().__init__(x, cos, sin, [weight], **options)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        inputs = _letters(given.x, given.cos)
        return Sharding(inputs, [inputs["x"]])

    def allocate(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def groups(self, outputs: Tensor) -> list[Heads]:
        return [Heads(self.x, outputs, self.weights[0])]


class RopeBackward(
    RopeCall,
    schema=f"_rope_backward(Tensor grad_out, Tensor? x, {_ANGLES}, Tensor? norm_weight,"
    f" *, {_OPTIONS}) -> (Tensor grad_x, Tensor? grad_weight)",
):
    """Only a norm needs `x`."""

    is_backward = True

    def __init__(
        self, grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, *weight: Any, **options: Any
    ) -> None:
        super().__init__(grad, cos, sin, weight, **options)
        self.unnormalised = x

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        inputs = _letters(given.grad_out, given.cos)
        return Sharding(inputs, [inputs["x"], None if given.norm_weight is None else "."])

    def allocate(self) -> tuple:
        return self.x.new_empty(self.x.shape), *self.new_weight_gradients()

    def groups(self, outputs: tuple) -> list[Heads]:
        return [Heads(self.x, outputs[0], self.weights[0], self.unnormalised, outputs[1])]


def heads_of(qkv: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
    return qkv.unflatten(-1, (sum(counts), qkv.shape[-1] // sum(counts))).split(list(counts), -2)


class SplitHeads(
    RopeCall,
    schema=f"_split_heads(Tensor qkv, {_ANGLES}, {_WEIGHTS}, int[] heads,"
    f" *, {_OPTIONS}) -> (Tensor q, Tensor k, Tensor v)",
):
    """`qkv` is [..., sum(heads) D]. The values are copied, so that it can be freed."""

    def __init__(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        heads: Sequence[int],
        **options: Any,
    ) -> None:
        self.sources = heads_of(qkv, heads)
        super().__init__(self.sources[0], cos, sin, (q_weight, k_weight), **options)

    def allocate(self) -> tuple:
        return tuple(source.new_empty(source.shape) for source in self.sources)

    def groups(self, outputs: tuple) -> list[Heads]:
        values = Heads(self.sources[2], outputs[2], rotates=False)
        return [*map(Heads, self.sources, outputs, self.weights), values]


class SplitHeadsBackward(
    RopeCall,
    schema="_split_heads_backward(Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor? qkv,"
    f" {_ANGLES}, {_WEIGHTS}, *, {_OPTIONS})"
    " -> (Tensor grad_qkv, Tensor? grad_q_weight, Tensor? grad_k_weight)",
):
    is_backward = True

    def __init__(self, *args: Any, **options: Any) -> None:
        *self.grads, self.qkv, cos, sin, q_weight, k_weight = args
        super().__init__(self.grads[0], cos, sin, (q_weight, k_weight), **options)
        self.counts = [grad.shape[-2] for grad in self.grads]

    def allocate(self) -> tuple:
        *sizes, _, width = self.x.shape
        return self.x.new_empty(*sizes, sum(self.counts) * width), *self.new_weight_gradients()

    def groups(self, outputs: tuple) -> list[Heads]:
        targets = heads_of(outputs[0], self.counts)
        sources = [None] * 2 if self.qkv is None else heads_of(self.qkv, self.counts)
        values = Heads(self.grads[2], targets[2], rotates=False)
        return [*map(Heads, self.grads, targets, self.weights, sources, outputs[1:]), values]
