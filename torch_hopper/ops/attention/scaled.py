"""`scaled_fmha`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference import attention as reference
from ...specs.attention import MAX_HEAD_DIM, HeadScales, Problem, ScaledAttentionForward
from ...specs.attention_parts import Band
from ...specs.attention_rules import paired_tiles
from ..checks import HALVES, check_choice, check_tensor, refuse
from ..hardware import gpu_of
from ..launching import address, aligned, dtype_name, round_up, trimmed
from ..registry import Call
from .fmha import MASK, OUTPUTS
from .inputs import AttentionInputs
from .prepared import heads_of, launch_persistent, softcap_of, window_of

_E4M3 = torch.float8_e4m3fn


class ScaledFmha(
    Call,
    schema="scaled_fmha(Tensor q, Tensor k, Tensor v, Tensor scale_q, Tensor scale_k,"
    f" Tensor scale_v, Tensor? scale_out=None, *, {MASK}, ScalarType? out_dtype=None)"
    f" -> ({OUTPUTS})",
):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *scales: Tensor | None,
        out_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self.inputs = AttentionInputs(
            q, k, v, None, None, None, None, None, dtypes=(_E4M3,), **options
        )
        self.scales, self.dtype, self.device = (
            (*scales, None)[:4],
            out_dtype or torch.bfloat16,
            q.device,
        )
        check_choice("out_dtype", self.dtype, (*HALVES, _E4M3))
        for name, tensor in (("q", q), ("v", v)):
            if tensor.shape[3] > MAX_HEAD_DIM:
                refuse(f"the head dimension of {name}", tensor.shape[3], f"at most {MAX_HEAD_DIM}")
        for name, scale in zip(
            ("scale_q", "scale_k", "scale_v", "scale_out"), self.scales, strict=True
        ):
            if scale is not None:
                shape = None if scale.numel() == 1 else (k.shape[0], k.shape[2])
                check_tensor(name, scale, q.device, (torch.float32,), shape)

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.inputs.new_outputs(self.dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        inputs, (out, lse) = self.inputs, self.inputs.new_outputs(torch.float32)

        def factor(scale: Tensor | None, like: Tensor) -> Tensor | float:
            if scale is None or like.numel() == 0:
                return 1.0
            scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
            return scale.repeat_interleave(like.shape[2] // scale.shape[1], 1)[:, None, :, None]

        q, k, v = (
            t.float() * factor(s, t)
            for t, s in zip((inputs.q, inputs.k, inputs.v), self.scales, strict=False)
        )
        reference.forward(
            reference.Operands(q, k, v, None, None, None), None, None, inputs.options, out, lse
        )
        out /= factor(self.scales[3], out)
        largest = torch.finfo(self.dtype).max
        return (out.clamp(-largest, largest) if self.dtype == _E4M3 else out).to(self.dtype), lse

    def launch(self) -> tuple[Tensor, Tensor]:
        inputs = self.inputs
        if inputs.q.numel() == 0 or inputs.k.numel() == 0:
            out, lse = self.allocate()
            return out.zero_(), lse.fill_(-torch.inf)
        q, k, v = (
            aligned(tensor.view(torch.uint8), round_up(tensor.shape[3], 16))
            for tensor in (inputs.q, inputs.k, inputs.v)
        )
        dim = next(dim for dim in (64, 128, 256) if dim >= max(q.shape[3], v.shape[3]))
        (batches, queries, heads, _), (_, keys, kv_heads, width) = q.shape, v.shape
        out = q.new_empty((batches, queries, heads, width), dtype=self.dtype)
        lse = q.new_empty(inputs.lse_shape, dtype=torch.float32)
        band, scales = (
            Band(**window_of(inputs, max(queries, keys))),
            list(map(_described, self.scales)),
        )
        spec = ScaledAttentionForward(
            dtype_name(_E4M3),
            dim,
            dim,
            softcap_of(inputs),
            mask=band,
            result=dtype_name(self.dtype),
            problem=Problem(batches, batches, queries, keys, heads, kv_heads),
            scale=inputs.options.scale(inputs.q.shape[3]),
            q=heads_of(q),
            k=heads_of(k),
            v=heads_of(v),
            out=heads_of(out),
            lse=address(lse),
            scale_q=scales[0],
            scale_k=scales[1],
            scale_v=scales[2],
            scale_out=scales[3],
        )
        scheduler = paired_tiles(spec, spec.problem, band, gpu_of(self.device).processors)
        launch_persistent(replace(spec, scheduler=scheduler), self.device)
        return trimmed(out, inputs.v.shape[3]), lse


def _described(scale: Tensor | None) -> HeadScales:
    if scale is None or scale.numel() == 1:
        return HeadScales(address(scale))
    return HeadScales(address(scale), *scale.stride())
