"""`experts_implementation="hopper"` for transformers."""

import math
from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ..._torch_internals import constant_result, outside_tracing
from ...functional.experts import moe
from ...ops.experts.layer import checked_options
from ...runtime.checks import refuse
from ...specs.experts.kernels import prefers_fp8
from ...specs.gemm.parts import GATED, UNGATED

Options = tuple[tuple[str, Any], ...]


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
    if getattr(experts, "hopper_fp8", False) and weights[1].requires_grad and experts.training:
        fp8_recipe = "block" if prefers_fp8(top_k_index.numel(), *weights[1].shape) else fp8_recipe
    return moe(*tensors, fp8_recipe=fp8_recipe, **dict(options)).to(hidden_states.dtype)


def activation_of(experts: Any) -> Options | None:
    """The options of `moe` that give what the module gives on sample rows, if there are any."""
    if getattr(experts, "has_post_expert_norm", False):
        return None
    function = getattr(experts, "act_fn", None)
    maker = type(function) if isinstance(function, torch.nn.Module) else function
    numbers = _number(experts, "limit"), _number(experts, "alpha")
    form = getattr(function, "approximate", None)
    return _constant_match(type(experts), experts.has_gate, maker, form, *numbers)


def _number(experts: Any, name: str) -> float | None:
    value = getattr(experts, name, getattr(experts, f"swiglu_{name}", None))
    return float(guard_scalar(value)) if isinstance(value, int | float) else None


@constant_result
def _constant_match(*traits: Any) -> Options | None:
    return _match(*traits)


@cache
def _match(
    kind: Any,
    has_gate: bool,
    maker: Any,
    form: str | None,
    limit: float | None,
    alpha: float | None,
) -> Options | None:
    """It tries a stand-in, as Dynamo hands over constants and no modules."""
    with outside_tracing():
        # Magnitudes up to 1e4 meet any limit.
        wide: dict[str, Any] = {"device": "cpu", "dtype": torch.float64}
        sample = torch.randn(64, 16, generator=torch.Generator().manual_seed(0), **wide)
        sample *= torch.logspace(-1, 4, 64, **wide)[:, None]
        try:
            function = maker(*[form] * bool(form)) if isinstance(maker, type) else maker
            module = SimpleNamespace(
                act_fn=function, limit=limit, alpha=alpha, swiglu_limit=limit, swiglu_alpha=alpha
            )
            expected = (partial(kind._apply_gate, module) if has_gate else function)(sample.clone())
        except (AttributeError, TypeError, RuntimeError):  # it needs more than these traits
            return None
        for options in _candidates(has_gate, limit, alpha):
            actual = checked_options(**options)[0].forward(sample)
            if not expected.requires_grad and torch.allclose(actual, expected.double(), 1e-5, 1e-5):
                return tuple(options.items())
    return None


def _candidates(has_gate: bool, limit: float | None, alpha: float | None) -> list[dict[str, Any]]:
    if not has_gate:
        return [{"activation": name} for name in UNGATED]
    limit = limit if limit is not None and 0 <= limit < math.inf else None
    clamped = {"activation": "swiglu", "swiglu_limit": limit, "swiglu_alpha": alpha or 1.0}
    forms: list[dict[str, Any]] = [{"activation": name} for name in GATED]
    forms += clamped, clamped | {"swiglu_offset": 1.0}
    return [form | {"interleaved": flag} for form, flag in product(forms, (False, True))]
