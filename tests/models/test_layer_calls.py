"""An eager decoder layer is one autograd node, and gives bit for bit what its ops give."""

import copy
from collections import Counter

import pytest
import torch

from tests.integrations.test_transformers import padding, tokens
from tests.support.optimized_models import assert_steps_alike, build, calls, pair, step
from torch_hopper import optimize
from torch_hopper.runtime.plan_cache import CACHE, forget_calls

peft = pytest.importorskip("peft")


def nodes(loss):
    seen, todo = set(), [loss.grad_fn]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return Counter(node.name() for node in seen)


def with_lora(model, **options):
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(
    ("family", "use_cache", "per_layer"),
    [
        ("qwen3", False, 1),
        ("qwen3", True, 2),
        ("gemma2", False, 1),
        ("cohere", True, 2),
        ("gpt_oss", False, 1),
        ("lora", False, 1),
    ],
)
def test_a_layer_is_one_node_or_beside_a_cache_two(
    device, monkeypatch, family, use_cache, per_layer
):
    model = build(family.replace("lora", "qwen2"), device, torch.bfloat16)
    model = with_lora(model, lora_dropout=0.25) if family == "lora" else model
    optimize(model)
    ids = tokens(device)
    inputs = {
        "use_cache": use_cache,
        "attention_mask": padding("right", device),
        "deterministic": True,
    }
    count = nodes(model(input_ids=ids, labels=ids, **inputs).loss)["HopperBlockBackward"]
    assert count == per_layer * model.config.num_hidden_layers
    first, planned = (step(model, ids, **inputs) for _ in range(2))
    forget_calls()
    monkeypatch.setenv("TORCH_HOPPER_REPLAY", "0")
    torch.testing.assert_close([first, planned], [step(model, ids, **inputs)] * 2, rtol=0, atol=0)


def test_all_layers_share_the_plans_of_a_length():
    model, counts = build("llama", num_hidden_layers=4, use_cache=False), []
    optimize(model)
    for length in (9, 12, 9):
        step(model, tokens()[:, :length])
        counts.append(len(CACHE.plans))
    assert counts == [2, 4, 4]


def ragged_inputs(kind, length):
    if kind == "padded":
        return {"attention_mask": (torch.arange(length) < length - 5).long()[None]}
    return {"position_ids": (torch.arange(length) % 13)[None]}


@pytest.mark.parametrize("kind", ["padded", "packed"])
@pytest.mark.parametrize("family", ["qwen2", "mistral"])
def test_small_batches_of_nearby_lengths_share_their_plans(family, kind):
    ours, plain = pair(family, use_cache=False)
    for length in (33, 39, 37):
        ids = torch.randint(100, (1, length))
        assert_steps_alike(ours, plain, ids, **ragged_inputs(kind, length))
    assert len(CACHE.plans) == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_rounded_length_changes_nothing_that_a_user_sees(device, is_reentrant):
    plain = build("llama", device, torch.bfloat16, use_cache=False)
    optimize(ours := copy.deepcopy(plain))
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ids = torch.randint(100, (2, 35), device=device)
    mask = (torch.arange(35) >= torch.tensor([[0], [4]])).long().to(device)
    labels = ids.where(mask.roll(1, 1) * mask > 0, -100)
    actual, expected = (step(x, ids, attention_mask=mask, labels=labels) for x in (ours, plain))
    assert (actual[1] - expected[1]).norm() < 0.03 * expected[1].norm()
    states = ours(ids, attention_mask=mask, output_hidden_states=True).hidden_states
    assert all(x.shape[:2] == ids.shape and x.is_contiguous() for x in states)


def test_a_call_takes_the_parameters_that_are_there_now():
    models = pair("qwen2", use_cache=False)
    assert_steps_alike(*models)
    for model in models:
        torch.manual_seed(0)
        attention, mlp = model.model.layers[0].self_attn, model.model.layers[1].mlp
        attention.q_proj.bias = None
        attention.o_proj.bias = torch.nn.Parameter(torch.randn(attention.o_proj.out_features))
        mlp.up_proj.weight = mlp.gate_proj.weight
        mlp.down_proj._parameters = copy.deepcopy(mlp.down_proj._parameters)
        mlp.down_proj.weight.data *= 2
    assert_steps_alike(*models)


def test_dropout_before_adapters_keeps_the_fusions_and_its_rate():
    plain = with_lora(build("llama", use_cache=False), lora_dropout=0.3, lora_alpha=32)
    optimize(ours := copy.deepcopy(plain))
    ids, layers = tokens(), plain.config.num_hidden_layers
    counts = calls(lambda: step(ours, ids))
    assert (counts["_gated_mlp"], counts["_project"]) == (layers, 2 * layers)
    with torch.no_grad():
        spreads = [
            torch.stack([x(ids).logits for _ in range(8)]).std(0).mean() for x in (ours, plain)
        ]
    assert spreads[0].item() == pytest.approx(spreads[1].item(), rel=0.05)
