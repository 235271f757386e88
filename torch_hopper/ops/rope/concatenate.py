"""`_concatenate_heads`, for latent attention. RoPE's kernel copies the parts."""

import torch
from torch import Tensor

from ...reference.rope import Settings
from ...runtime.checks import FLOATS, check_tensor, floats_on, refuse_shape
from ...runtime.op import Call
from ...specs.rope.kernels import MAX_HEAD_DIM, VECTOR
from . import launch as rope_launch
from .launch import Heads


def takes_widths(*widths: int) -> bool:
    return all(0 < width <= MAX_HEAD_DIM and width % VECTOR == 0 for width in widths)


class ConcatenateHeads(Call, schema="_concatenate_heads(Tensor first, Tensor second) -> Tensor"):
    """Along the last dimension of [batch, length, heads, D]."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.parts, self.device = (first, second), first.device
        check_tensor("first", first, self.device, floats_on(self.device, FLOATS))
        check_tensor(
            "second", second, self.device, [first.dtype], (*first.shape[:3], second.shape[-1])
        )
        self.widths = [first.shape[-1], second.shape[-1]]
        if first.dim() != 4 or not takes_widths(*self.widths):
            refuse_shape(
                "first", first, f"[batch, length, heads, a multiple of 8 up to {MAX_HEAD_DIM}]"
            )

    def allocate(self) -> Tensor:
        return self.parts[0].new_empty(*self.parts[0].shape[:3], sum(self.widths))

    def reference(self) -> Tensor:
        return torch.cat(self.parts, -1, out=self.allocate())

    def launch(self) -> Tensor:
        out = self.allocate()
        no_angles, how = out.new_empty(0), Settings(False, 0.0, 0.0)
        for part, target in zip(self.parts, out.split(self.widths, -1), strict=True):
            if part.numel():
                rope_launch.run([Heads(part, target)], no_angles, no_angles, how, backward=False)
        return out
