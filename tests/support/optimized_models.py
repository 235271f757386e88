"""Small transformers models, optimised and plain, and how their steps are compared."""

import copy
import os
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from torch_hopper import optimize
from torch_hopper.runtime.plan_cache import forget_calls

transformers = pytest.importorskip("transformers")

from tests.integrations import test_transformers as base  # noqa: E402
from tests.integrations.test_transformers import tokens  # noqa: E402

EXPERTS = {"num_experts_per_tok": 2, "head_dim": 64}
FAMILIES = base.FAMILIES | {
    "mistral": {"sliding_window": 7},
    "qwen2": {},
    "gemma3_text": {"head_dim": 64, "sliding_window": 7, "sliding_window_pattern": 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.3, "logits_scaling": 4.0, "attention_multiplier": 0.2},
    "cohere": {},
    "glm4": {"head_dim": 64},
    "qwen3_moe": {"num_experts": 2, "moe_intermediate_size": 32, **EXPERTS},
    "olmoe": {"num_experts": 2, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 2, **EXPERTS},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def build(family, device="cpu", dtype=torch.float32, **settings):
    settings = base.SIZES | FAMILIES.get(family, {}) | settings
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.2 * (parameter.dim() == 1)
    return model.to(device, dtype).train()


def pair(family="llama", **settings):
    """Ours and the plain model. In fp32 on the CPU, they differ by rounding alone."""
    plain = build(family, **settings)
    ours = copy.deepcopy(plain)
    optimize(ours)
    return ours, plain


def step(model, ids, **inputs):
    """The loss, and all the gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(input_ids=ids, **{"labels": ids} | inputs).loss
    loss.backward()
    trained = (p for p in model.parameters() if p.requires_grad)
    grads = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in trained]
    return loss.detach().reshape(1), torch.cat([g.flatten() for g in grads if g is not None])


def assert_steps_alike(ours, plain, ids=None, **inputs):
    ids = tokens() if ids is None else ids
    actual, expected = (step(model, ids, **inputs) for model in (ours, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def calls(function):
    """The ops of a run without launch plans, which would hide a layer's."""
    forget_calls()
    with (
        patch.dict(os.environ, TORCH_HOPPER_REPLAY="0"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        function()
    outermost = (e for e in profile.events() if "::" in e.name and not is_in_an_op(e.cpu_parent))
    return Counter(event.name.removeprefix("hopper::") for event in outermost)


def is_in_an_op(event):
    """On the CPU an assertion reads its tensor. On a GPU it does not wait."""
    names = "hopper::", "aten::_assert_async"
    return event is not None and (event.name.startswith(names) or is_in_an_op(event.cpu_parent))
