"""`scaled_fmha`, and its form for packed sequences."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference import attention as reference
from ...runtime.checks import HALVES, check_choice, refuse
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, dtype_name, trimmed
from ...runtime.op import Call
from ...specs.attention.kernels import MAX_HEAD_DIM, ScaledAttentionForward
from ...specs.attention.parts import Band
from ...specs.attention.rules import paired_tiles
from .flops import forward_flops
from .fmha import MASK, OUTPUTS
from .head_scales import check_scales, dequantised, described, factors
from .inputs import E4M3, AttentionInputs, Bounds
from .prepared import aligned_rows, heads_of, launch_persistent, problem_of, softcap_of, window_of

_SCALES = "scale_q", "scale_k", "scale_v", "scale_out"
_REST = (
    "Tensor scale_q, Tensor scale_k, Tensor scale_v, Tensor? scale_out=None,"
    f" *, {MASK}, ScalarType? out_dtype=None"
)


class _Scaled(Call):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Bounds | None,
        *scales: Tensor | None,
        out_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self.inputs = AttentionInputs(
            q, k, v, bounds, None, None, None, None, dtypes=(E4M3, torch.int8), **options
        )
        self.scales = dict(zip(_SCALES, (*scales, None), strict=False))
        self.dtype, self.device = out_dtype or torch.bfloat16, q.device
        check_choice("out_dtype", self.dtype, (*HALVES, E4M3))
        for name, tensor in (("q", q), ("v", v)):
            if tensor.shape[-1] > MAX_HEAD_DIM:
                refuse(f"the head dimension of {name}", tensor.shape[-1], f"at most {MAX_HEAD_DIM}")
        check_scales(self.inputs, **self.scales)

    def flops(self) -> int:
        return forward_flops(self.inputs)

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.inputs.new_outputs(self.dtype)

    def _sequences(self, side: int) -> slice | Tensor:
        """The sequence of each packed query (side 0) or key (side 1)."""
        inputs = self.inputs
        if not inputs.bounds:
            return slice(None)
        rows = torch.arange(len((inputs.q, inputs.k)[side]), device=self.device)
        return torch.searchsorted(inputs.bounds[side][1:-1].contiguous(), rows, right=True)

    def reference(self) -> tuple[Tensor, Tensor]:
        inputs, (out, lse) = self.inputs, self.inputs.new_outputs(torch.float32)
        q, k, v = (
            dequantised(getattr(inputs, x), self.scales[f"scale_{x}"], self._sequences(x != "q"))
            for x in "qkv"
        )
        operands = reference.Operands(q, k, v, None, None, None)
        reference.forward(operands, inputs.bounds, None, inputs.options, out, lse)
        out /= factors(self.scales["scale_out"], out, self._sequences(0))
        largest = torch.finfo(self.dtype).max
        return (out.clamp(-largest, largest) if self.dtype == E4M3 else out).to(self.dtype), lse

    def launch(self) -> tuple[Tensor, Tensor]:
        inputs = self.inputs
        if inputs.q.numel() == 0 or inputs.k.numel() == 0:
            out, lse = self.allocate()
            return out.zero_(), lse.fill_(-torch.inf)
        wide = torch.float16 if self.dtype == torch.float16 else torch.bfloat16
        values = inputs.v if inputs.v.dtype == E4M3 else inputs.v.to(wide)
        q, k, v = map(aligned_rows, (inputs.q, inputs.k, values))
        dim = next(dim for dim in (64, 128, 256) if dim >= max(q.shape[-1], v.shape[-1]))
        bounds = [ends.contiguous() for ends in inputs.bounds or ()]
        problem = problem_of(inputs, *map(address, bounds))
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=self.dtype)
        lse = q.new_empty(inputs.lse_shape, dtype=torch.float32)
        band = Band(**window_of(inputs, max(problem.queries, problem.keys)))
        scales: dict[str, Any] = {name: described(scale) for name, scale in self.scales.items()}
        spec = ScaledAttentionForward(
            dtype_name(inputs.q.dtype),
            dim,
            dim,
            softcap_of(inputs),
            mask=band,
            result=dtype_name(self.dtype),
            problem=problem,
            scale=inputs.options.scale(inputs.q.shape[-1]),
            q=heads_of(q),
            k=heads_of(k),
            v=heads_of(v),
            out=heads_of(out),
            lse=address(lse),
            **scales,
        )
        scheduler = paired_tiles(spec, problem, band, gpu_of(self.device).sms)
        launch_persistent(replace(spec, scheduler=scheduler), self.device)
        return trimmed(out, inputs.v.shape[-1]), lse


class ScaledFmha(
    _Scaled, schema=f"scaled_fmha(Tensor q, Tensor k, Tensor v, {_REST}) -> ({OUTPUTS})"
):
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, *scales: Any, **options: Any) -> None:
        super().__init__(q, k, v, None, *scales, **options)


class ScaledFmhaVarlen(
    _Scaled,
    schema="_scaled_fmha_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q,"
    f" Tensor cu_seqlens_k, {_REST}) -> ({OUTPUTS})",
):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *scales: Any,
        **options: Any,
    ) -> None:
        super().__init__(q, k, v, (cu_seqlens_q, cu_seqlens_k), *scales, **options)
