"""`restore`, a second `optimize`, and the report."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import parametrize

import torch_hopper
from tests.models.test_optimize import one_rank  # noqa: F401
from tests.released.test_released import SECOND, transformers_version
from tests.support.optimized_models import build, calls, pair, step, tokens, transformers
from torch_hopper import convert, optimize, restore


def described(model):
    """All but the tensors, for each module."""
    return [
        (
            type(module),
            sorted(vars(module)),
            len(module._forward_pre_hooks) + len(module._forward_pre_hooks_with_kwargs),
            (config := getattr(module, "config", None)) and id(type(config)),
            config and (config._attn_implementation, config._experts_implementation),
        )
        for module in model.modules()
    ]


def assert_is_plain(model, plain):
    ids = tokens()
    torch.testing.assert_close(step(model, ids), step(plain, ids), rtol=0, atol=0)
    assert described(model) == described(plain)


@pytest.mark.parametrize(
    ("family", "twin"),
    [
        ("qwen3_moe", lambda model: model),
        ("qwen3_moe", copy.deepcopy),
        ("gemma2", lambda model: pickle.loads(pickle.dumps(model))),
    ],
    ids=["itself", "a copy", "a pickle"],
)
def test_nothing_of_ours_is_left(family, twin):
    plain = build(family)
    ours = copy.deepcopy(plain)
    config = ours.config
    optimize(ours, fp8=True)
    step(ours, tokens())
    restore(restored := twin(ours))
    assert_is_plain(restored, plain)
    assert b"torch_hopper" not in pickle.dumps(restored)
    assert (restored.config is config) == (restored is ours)


def test_what_the_user_did_since_stays():
    peft = pytest.importorskip("peft")
    models, seen = [], []
    for model in pair():
        torch.manual_seed(2)
        model.set_attn_implementation("sdpa")
        model.model.register_forward_pre_hook(lambda *_: seen.append(1))
        parametrize.register_parametrization(model.model.layers[0].mlp.up_proj, "weight", nn.Tanh())
        # As accelerate does for mixed precision.
        model.forward = torch.autocast("cpu", enabled=False)(model.forward)
        lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, lora))
    restore(models[0])
    ids = tokens()
    torch.testing.assert_close(*(step(model, ids) for model in models), rtol=0, atol=0)
    assert len(seen) == 2 and type(models[0].base_model.model) is type(models[1].base_model.model)
    layer = models[0].base_model.model.model.layers[0].mlp.up_proj
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def test_a_wrapper_that_would_still_call_us_is_refused():
    ours, _ = pair()
    layer = ours.model.layers[0]
    layer.forward = torch.no_grad()(layer.forward)
    before = described(ours)
    with pytest.raises(ValueError, match=r"model\.layers\.0 .*del module\.forward"):
        restore(ours)
    assert described(ours) == before and optimize(ours).fused["model.layers.0"] == "decoder layer"


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("order", ["before", "after"])
def test_sharding_stays(order):
    plain, ids, mesh = build("llama"), tokens(), dist.init_device_mesh("cpu", (1,))
    ours = copy.deepcopy(plain)
    if order == "before":
        optimize(ours)
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh)
    optimize(ours)
    ours(ids)  # which leaves the root's parameters gathered
    found = torch_hopper.compare(ours, lambda: ours(input_ids=ids, labels=ids).loss)
    assert max(error.ours for error in found.gradients.values()) < 1e-4
    assert calls(lambda: step(ours, ids))["_gated_mlp"] == 2
    restore(ours)
    assert type(ours).__bases__ == (FSDPModule, type(plain))
    assert len({type(layer) for layer in ours.model.layers}) == 1
    torch.testing.assert_close(step(ours, ids), step(plain, ids), rtol=0, atol=0)


@pytest.mark.usefixtures("one_rank")
def test_compare_keeps_gradients_that_lie_in_the_buckets_of_ddp():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    optimize(layer)
    model = nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
    for _ in range(3):
        model(x).sum().backward()
    before = layer.weight.grad.clone()
    torch_hopper.compare(model, lambda: model(x).sum())
    assert torch.equal(layer.weight.grad, before)


def test_modules_that_were_built_as_ours_stay_ours():
    ours = torch_hopper.nn
    built = [ours.Linear(8, 8, fp8_recipe="row"), ours.Linear(8, 8), ours.LayerNorm(8)]
    model = nn.Sequential(*built, ours.RMSNorm(8), nn.Linear(8, 8), nn.RMSNorm(8), nn.LayerNorm(8))
    before = repr(model), [type(module) for module in model]
    convert(model[4:], fp8=True)
    optimize(model, fp8=True)
    assert [model[at].fp8_recipe for at in (0, 1, 4)] == ["row", "tile", "row"]
    restore(model)
    assert (repr(model), [type(module) for module in model]) == before


@pytest.mark.parametrize("name", ["optimized_qwen3_moe", "optimized_llama_lora"])
def test_a_pickle_of_a_release_is_restored(name):
    stored = torch.load(SECOND / f"pickles/{transformers_version()}/{name}.pt", weights_only=False)
    model, ids = stored["model"], stored["tokens"]
    restore(model)
    assert b"torch_hopper" not in pickle.dumps(model)
    assert all("::" in op for op in calls(lambda: step(model, ids)))
    torch.testing.assert_close(step(model, ids)[0][0], stored["results"]["loss"], rtol=0.01, atol=0)


def test_a_second_call_applies_its_own_arguments():
    plain, skip = build("qwen3_moe"), ["*.0.self_attn", "*.1.mlp", "lm_head"]
    once, twice = copy.deepcopy(plain), copy.deepcopy(plain)
    optimize(twice, fp8=True, skip=["*.1.self_attn"])
    assert optimize(twice, skip=skip) == optimize(once, skip=skip)
    assert described(twice) == described(once) and not twice.model.layers[0].mlp.experts.hopper_fp8
    optimize(twice, skip="*")
    restore(twice)
    assert_is_plain(twice, plain)


def test_a_pattern_that_matches_nothing_changes_nothing():
    for model in pair():
        before = described(model)
        with pytest.raises(ValueError, match=r"'q_proj', but .* such as '\*\.q_proj'"):
            optimize(model, skip=["*.mlp", "*.mlp.up_proj", "q_proj"])
        assert described(model) == before


def test_the_report_claims_only_what_runs():
    model, kept = build("llama"), []
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *call: kept.append(call))
    report = optimize(model, skip=["*.0.mlp.up_proj"])
    assert not calls(lambda: step(model, tokens()))["_gated_mlp"]
    assert "gated MLP" not in report.fused.values()
    assert report.skipped["model.layers.0.mlp"] == "it has to call up_proj"
    assert report.largest_costs == ("matrix products in model.layers.0.mlp.up_proj",)
    assert len(str(optimize(build("qwen3"))).splitlines()) == 6


def test_the_report_names_the_largest_costs_that_are_left():
    model = nn.ModuleDict({"stem": nn.Conv2d(3, 8, 2), "block": nn.TransformerEncoderLayer(8, 2)})
    report = optimize(model)
    assert str(report).endswith("Still not ours: convolutions in stem.")
    assert "block.self_attn.out_proj" not in report.fused
    bloom = transformers.BloomModel(transformers.BloomConfig(vocab_size=8, hidden_size=16))
    cost = "attention in h.*.self_attention (2), where it has dropout or an unusual formula"
    assert optimize(bloom).largest_costs == (cost,)
    assert not optimize(build("deepseek_v3")).largest_costs
