"""`experts_implementation="hopper"` for transformers."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._torch_internals import outside_tracing
from ..functional.experts import moe
from ..ops.checks import refuse
from ..ops.experts.layer import checked_options
from ..specs.gemm_parts import GATED, UNGATED

_KNOWN = "_hopper_activation"


def register_experts(name: str) -> None:
    ALL_EXPERTS_FUNCTIONS.register(name, run_experts)


def run_experts(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    fp8_recipe: str | None = None,
) -> Tensor:
    options, names = (
        activation_of(experts),
        ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"),
    )
    if options is None:
        refuse(
            "the experts' class",
            type(experts).__name__,
            "one whose activation `moe` has, with no norm after it",
        )
    weights = [getattr(experts, name) for name in names]
    weights = [weight.mT for weight in weights] if experts.is_transposed else weights
    biases = [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in names]
    tensors: list[Any] = [hidden_states, *weights, top_k_index, top_k_weights, *biases]
    return moe(*tensors, fp8_recipe=fp8_recipe, **dict(options)).to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def activation_of(experts: Any) -> tuple[tuple[str, Any], ...] | None:
    """The options of `moe` that give what the module gives on sample rows, if there are any."""
    if _KNOWN not in vars(experts):
        with outside_tracing():
            vars(experts)[_KNOWN] = next(_matches(experts), None)
    return vars(experts)[_KNOWN]


def _matches(experts: Any) -> Iterator[tuple[tuple[str, Any], ...]]:
    function = experts._apply_gate if experts.has_gate else experts.act_fn
    has_parameters = any(True for child in experts.children() for _ in child.parameters())
    if has_parameters or getattr(experts, "has_post_expert_norm", False):
        return
    # Magnitudes up to 1e4 meet any limit.
    sample = torch.randn(
        64, 16, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float64
    )
    sample *= torch.logspace(-1, 4, 64, device="cpu", dtype=torch.float64)[:, None]
    expected = function(sample.clone()).double()
    for options in _candidates(experts):
        if torch.allclose(checked_options(**options)[0].forward(sample), expected, 1e-5, 1e-5):
            yield tuple(options.items())


def _candidates(experts: Any) -> Iterator[dict[str, Any]]:
    if not experts.has_gate:
        yield from ({"activation": name} for name in UNGATED)
        return

    def attribute(name: str) -> float | None:
        value = getattr(experts, name, getattr(experts, f"swiglu_{name}", None))
        return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None

    clamped = {
        "activation": "swiglu",
        "swiglu_limit": attribute("limit"),
        "swiglu_alpha": attribute("alpha") or 1.0,
    }
    forms: list[dict[str, Any]] = [
        *({"activation": name} for name in GATED),
        clamped,
        clamped | {"swiglu_offset": 1.0},
    ]
    for form, interleaved in product(forms, (False, True)):
        yield form | {"interleaved": interleaved}
