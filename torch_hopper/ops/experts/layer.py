"""The arguments of a mixture of experts, and their checks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch_internals import CLAMP_HAS_GRADIENT_AT_BOUND
from ...reference.experts import Activation
from ...runtime.checks import (
    FLOATS,
    HALVES,
    check_choice,
    check_finite,
    check_sizes,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...specs.experts.kernels import MAX_EXPERTS, Swiglu
from ...specs.gemm.parts import GATED, UNGATED
from ..gemm.fp8_linear import RECIPES, Recipe
from ..gemm.gemm import check_addend, check_operands

TENSORS = (
    "Tensor input, Tensor weight_in, Tensor weight_out, Tensor expert_indices,"
    " Tensor expert_weights, Tensor? bias_in{0}, Tensor? bias_out{0}"
)
OPTIONS = (
    "str activation, str? fp8_recipe=None, bool interleaved=False, float? swiglu_limit=None,"
    " float swiglu_alpha=1.0, float swiglu_offset=0.0"
)


class Layer(NamedTuple):
    source: Tensor
    weight_in: Tensor
    weight_out: Tensor
    indices: Tensor
    weights: Tensor
    bias_in: Tensor | None = None
    bias_out: Tensor | None = None

    def check(self, activation: Activation) -> None:
        source, weight_in, weight_out, indices, weights, bias_in, bias_out = self
        check_tensor("input", source, source.device, floats_on(source.device, HALVES))
        if isinstance(weight_in, Tensor):  # quantised weights have checks of their own
            check_operands(source, weight_in, ("input", "weight_in"))
            check_operands(source, weight_out, ("input", "weight_out"))
        if source.dim() == 0:
            refuse_shape("input", source, "[..., width]")
        if weight_out.dim() != 3 or weight_out.shape[1] != source.shape[-1]:
            refuse_shape("weight_out", weight_out, f"[experts, {source.shape[-1]}, hidden]")
        experts, width, hidden = weight_out.shape
        if not 1 <= experts <= MAX_EXPERTS:
            refuse("the number of experts", experts, f"from 1 to {MAX_EXPERTS}")
        inner = hidden * (1 + (activation.name in GATED))
        if weight_in.shape != (experts, inner, width):
            refuse_shape("weight_in", weight_in, str([experts, inner, width]))
        check_tensor("expert_indices", indices, source.device, (torch.int64, torch.int32))
        if indices.dim() == 0 or indices.shape[:-1] != source.shape[:-1]:
            refuse_shape("expert_indices", indices, f"{list(source.shape[:-1])} and then the slots")
        check_tensor(
            "expert_weights",
            weights,
            source.device,
            floats_on(source.device, FLOATS),
            indices.shape,
        )
        check_addend("bias_in", bias_in, source, (experts, inner))
        check_addend("bias_out", bias_out, source, (experts, width))
        check_sizes(slots=indices.numel(), width=width, hidden=inner)


def checked_options(
    *,
    activation: str,
    fp8_recipe: str | None = None,
    interleaved: bool = False,
    swiglu_limit: float | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_offset: float = 0.0,
) -> tuple[Activation, Recipe | None]:
    check_choice("activation", activation, (*UNGATED, *GATED))
    check_choice("fp8_recipe", fp8_recipe, (None, "row", "block"))
    if swiglu_limit is not None:
        check_finite("swiglu_limit", swiglu_limit, at_least=0)
    check_finite("swiglu_alpha", swiglu_alpha)
    check_finite("swiglu_offset", swiglu_offset)
    limit = gradient_limit = math.inf if swiglu_limit is None else swiglu_limit
    if not CLAMP_HAS_GRADIENT_AT_BOUND:
        gradient_limit = limit * (1 - 2**-23) - 2**-126  # just below it in fp32, also at 0
    swiglu = Swiglu(limit, swiglu_alpha, swiglu_offset, gradient_limit)
    if activation != "swiglu" and swiglu != Swiglu():
        refuse("activation", repr(activation), "'swiglu' where a swiglu option is given")
    if interleaved and activation not in GATED:
        refuse("activation", repr(activation), "a gated one where it is interleaved")
    return Activation(activation, interleaved, swiglu), RECIPES[fp8_recipe] if fp8_recipe else None
