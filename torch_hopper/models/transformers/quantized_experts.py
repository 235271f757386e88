"""The experts of transformers' fp8 checkpoints, and gpt-oss's in MXFP4."""

from typing import Any

import torch
from torch import Tensor, nn

from ...blocks.linear import gemm_dtype
from ...functional.experts import moe
from ...integrations.transformers.experts import Options, describe_activation
from ...recognition.attributes import original_class
from ...recognition.binding import bound
from ...recognition.guards import Guard
from ...recognition.verdicts import Unsuitable
from ..quantized_linears import (
    FP8_HOME,
    check_code,
    check_fp8,
    check_fp8_settings,
    library_class,
    probed,
    unless_unsuitable,
)
from ..walk import Walk

_MXFP4_HOME = "transformers.integrations.mxfp4"
_MXFP4_NAMES = "gate_up_proj", "down_proj"


def fuse_quantized_experts(walk: Walk) -> None:
    for name, module in walk.modules.items():
        if library_class(module, FP8_HOME, "FP8Experts"):
            walk.fuse_while_suitable(name, "experts", FusedFp8Experts, _fp8_options)
        elif library_class(module, _MXFP4_HOME, "Mxfp4GptOssExperts"):
            _unswizzle(module)
            walk.fuse_while_suitable(name, "experts", FusedMxfp4Experts, _check_mxfp4)


def _fp8_names(has_gate: bool) -> tuple[str, str]:
    return "gate_up_proj" if has_gate else "up_proj", "down_proj"


def _check_fp8_weights(parameters: dict[str, Any], has_gate: bool) -> None:
    for name in _fp8_names(has_gate):
        check_fp8(parameters.get(name), parameters.get(f"{name}_scale_inv"))
    if has_gate and parameters["down_proj"].shape[-1] % 128:
        raise Unsuitable("its gate ends within a block of scales")


def _fp8_options(experts: nn.Module, guard: Guard) -> Options:
    """Those of `moe`."""
    kind = library_class(experts, FP8_HOME, "FP8Experts")
    check_code(experts, kind, guard, "transformers.integrations.")
    check_fp8_settings(experts, guard)
    probed(guard, _check_fp8_weights, experts, guard.read(experts, "has_gate"))
    options, objection = describe_activation(experts, guard)
    if objection is not None:
        raise Unsuitable(objection)
    return options


def _describe_fp8(experts: nn.Module, guard: Guard) -> Options | None:
    return unless_unsuitable(_fp8_options, experts, guard)


class FusedFp8Experts(nn.Module):
    has_gate: bool

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        options = bound(self, _describe_fp8) if gemm_dtype(hidden_states) else None
        if options is None:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        names = _fp8_names(self.has_gate)
        weights = [getattr(self, name) for name in names]
        scales = [getattr(self, f"{name}_scale_inv").float() for name in names]
        tensors: Any = hidden_states, *weights, top_k_index, top_k_weights, None, None, *scales
        return moe(*tensors, format="e4m3", **dict(options)).to(hidden_states.dtype)


def _storages(experts: Any, name: str) -> tuple[Any, Any]:
    """Of a weight's data and of its scales. Both are [E, K, N] to Triton, and None until loaded."""
    scales = getattr(getattr(experts, f"{name}_precision_config"), "weight_scale", None)
    return getattr(getattr(experts, name), "storage", None), getattr(scales, "storage", None)


def _unswizzle(experts: nn.Module) -> None:
    """transformers shuffles the bits as it loads them. They go back to the checkpoint's layout,
    which its own kernels and `save_pretrained` take too. A copy would double their memory."""
    for name in _MXFP4_NAMES:
        data, scales = _storages(experts, name)
        if scales is not None and data.layout.name is not None:
            # One expert at a time, as the temporaries are many times as large.
            plain = torch.cat([data.layout.unswizzle_data(x).mT for x in data.data.split(1)])
            getattr(experts, name).storage = type(data)(plain.contiguous().mT)


def _check_mxfp4(experts: nn.Module, guard: Guard) -> bool:
    kind = library_class(experts, _MXFP4_HOME, "Mxfp4GptOssExperts")
    routed = [(original_class(experts), "forward_routed")] * hasattr(kind, "forward_routed")
    check_code(experts, kind, guard, _MXFP4_HOME, *routed)
    for data, scales in (_storages(experts, name) for name in _MXFP4_NAMES):
        if scales is None or data.layout.name is not None or scales.layout.name is not None:
            raise Unsuitable("its weights are not loaded, or not in the checkpoint's layout")
    return True


def _slots(routing: Any, places: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's expert and weight. Triton's router gives them sorted by expert, and the place
    of each slot, which is -1 for another rank's expert."""
    places = places.view(-1, routing.n_expts_act).long()
    experts = torch.searchsorted(routing.expt_hist.cumsum(0), places, right=True)
    return experts.where(places >= 0, -1), routing.gate_scal[places]


class FusedMxfp4Experts(nn.Module):
    """Older releases of transformers have no `forward_routed`, and call `forward` in that way."""

    _original: Any
    alpha: float
    limit: float

    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        if hasattr(self._original, "forward_routed"):
            return super().forward(*args, **keywords)
        return self.forward_routed(*args, **keywords)

    def forward_routed(
        self, hidden_states: Tensor, routing_data: Any, gather_idx: Any, scatter_idx: Any
    ) -> Tensor:
        if not (gemm_dtype(hidden_states) and unless_unsuitable(_check_mxfp4, self, Guard())):
            theirs = getattr(self._original, "forward_routed", self._original.forward)
            return theirs(self, hidden_states, routing_data, gather_idx, scatter_idx)
        weights, scales = zip(*(_storages(self, name) for name in _MXFP4_NAMES), strict=True)
        tensors: Any = (
            *(hidden_states, *(x.data.mT for x in weights)),
            *_slots(routing_data, gather_idx.dst_indx),
            *(getattr(self, f"{name}_bias") for name in _MXFP4_NAMES),
            *(x.data.mT for x in scales),
        )
        out = moe(
            *tensors,
            format="mxfp4",
            activation="swiglu",
            interleaved=True,
            swiglu_limit=self.limit,
            swiglu_alpha=self.alpha,
            swiglu_offset=1.0,
        )
        return out.to(hidden_states.dtype)
