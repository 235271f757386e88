"""`experts_implementation="hopper"` for transformers."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...functional.experts import moe
from ...ops.experts.layer import checked_options
from ...recognition.binding import bound
from ...recognition.code import enter
from ...recognition.guards import Guard
from ...recognition.operations import ACTIVATION_FUNCTIONS
from ...recognition.recognise import recognise
from ...recognition.trial import ROW_SIZES, Trial
from ...recognition.verdicts import Unsuitable
from ...runtime.checks import refuse
from ...specs.experts.kernels import prefers_fp8
from ...specs.gemm.parts import GATED, UNGATED

Options = tuple[tuple[str, Any], ...]


class Activation(NamedTuple):
    options: Options = ()
    """Those of `moe` that compute it."""
    objection: str | None = None
    """Why there are none."""


def register_experts(name: str) -> None:
    ALL_EXPERTS_FUNCTIONS.register(name, run_experts)


def run_experts(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    fp8_recipe: str | None = None,
) -> Tensor:
    activation = bound(experts, describe_activation) or Activation((), "the graph changes it")
    if activation.objection is not None:
        if hasattr(experts, "hopper_fp8"):  # `optimize` chose us, and the user has changed it since
            fallback = ALL_EXPERTS_FUNCTIONS["grouped_mm"]
            return fallback(experts, hidden_states, top_k_index, top_k_weights)
        refuse(
            "the experts' class",
            f"{type(experts).__name__} ({activation.objection})",
            'one whose activation `moe` has, with no norm after it; "grouped_mm" takes any',
        )
    names = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    weights = [getattr(experts, name) for name in names]
    weights = [weight.mT for weight in weights] if experts.is_transposed else weights
    biases = [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in names]
    tensors: list[Any] = [hidden_states, *weights, top_k_index, top_k_weights, *biases]
    if getattr(experts, "hopper_fp8", False) and weights[1].requires_grad and experts.training:
        fp8_recipe = "block" if prefers_fp8(top_k_index.numel(), *weights[1].shape) else fp8_recipe
    return moe(*tensors, fp8_recipe=fp8_recipe, **dict(activation.options)).to(hidden_states.dtype)


def describe_activation(experts: Any, guard: Guard) -> Activation:
    try:
        return Activation(recognise(experts, _recognise, guard))
    except Unsuitable as reason:
        return Activation(objection=f"`moe` does not have its activation: {reason}")


def _recognise(trial: Trial) -> Options:
    """It tries what transformers' own grouped implementations call between the two products."""
    experts = trial.module
    if getattr(experts, "has_post_expert_norm", False):
        raise Unsuitable("a norm follows it")
    has_gate = experts.has_gate
    function = experts._apply_gate if has_gate else experts.act_fn

    def run(sizes: Any) -> tuple[Tensor, Tensor]:
        x = trial.rows(16, sizes=sizes).flatten(0, 1)
        allowed = *ACTIVATION_FUNCTIONS, "clamp"
        return x, trial.run(lambda x: enter(function, x.clone()), x, functions=allowed)

    samples, limits = [run(ROW_SIZES)], {abs(x) for x in trial.numbers("clamp")} - {math.inf}
    clamps = [step for step in trial.functions() if step.name == "clamp"]
    if len(trial.functions()) - len(clamps) > 1 or len(limits) > 1 or len(clamps) > 2:
        raise Unsuitable("it takes more steps than any that `moe` has")
    limit = limits.pop() if limits else None
    if limit is not None:
        samples.append(run([limit, 1.0]))
    for options in _candidates(has_gate, limit, trial.numbers("mul")):
        activation = checked_options(**options)[0]
        if all(trial.agree(actual, activation.forward(x)) for x, actual in samples):
            return tuple(options.items())
    raise Unsuitable("it computes something else")


def _candidates(has_gate: bool, limit: float | None, factors: list[float]) -> Iterator[dict]:
    names = (GATED if has_gate else UNGATED) if limit is None else ()
    forms: list[dict[str, Any]] = [{"activation": name} for name in names]
    if not has_gate:
        yield from forms
        return
    for alpha, offset in product((1.0, *factors), (0.0, 1.0)):
        numbers = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_offset": offset}
        forms.append({"activation": "swiglu", **numbers})
    yield from (form | {"interleaved": flag} for form, flag in product(forms, (False, True)))
