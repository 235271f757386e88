"""Models of other libraries and of other shapes than Llama's."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.optimized_models import assert_steps_alike, build, calls, step, tokens
from tests.support.optimized_models import transformers as hf
from torch_hopper import optimize, restore
from torch_hopper.blocks import fp8_rule

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 256}


def encoder(family, **settings):
    special = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = hf.AutoConfig.for_model(family, num_hidden_layers=2, **SIZES, **special, **settings)
    return hf.AutoModelForMaskedLM.from_config(config, attn_implementation="eager").train()


GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "vocab_size_per_layer_input": 256}
MODELS = {
    "bert": (partial(encoder, "bert", attention_probs_dropout_prob=0.0), {"add_layer_norm": 4}),
    "modernbert": (partial(encoder, "modernbert"), {"_joined_heads": 2, "_gated_mlp": 2}),
    "gpt2": (partial(build, "gpt2", attn_pdrop=0.0), {"_gated_mlp": 2, "add_layer_norm": 2}),
    "gemma4": (partial(build, "gemma4_text", **GEMMA4), {"_joined_heads": 2, "_norm_then_add": 6}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_transformers(name):
    make, expected = MODELS[name]
    plain = make()
    report = optimize(ours := copy.deepcopy(plain))
    assert len(report.blocks) >= 2 and not report.largest_costs, str(report)
    assert_steps_alike(ours, plain)
    made = calls(lambda: ours.base_model(tokens(), use_cache=False))
    assert made.items() >= {"fmha": 2, **expected}.items(), made
    assert not made.keys() & {f"aten::{x}" for x in ("gelu", "rsqrt", "layer_norm", "neg")}, made
    ours.gradient_checkpointing_enable()
    assert_steps_alike(ours, plain)


@pytest.mark.parametrize("family", ["rembert", "mpt"])
def test_weights_of_attention_are_computed_only_on_request(family):
    sizes = SIZES | {"num_hidden_layers": 1, "is_decoder": True, "hidden_dropout_prob": 0.0}
    plain = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **sizes)).train()
    layer = (report := optimize(ours := copy.deepcopy(plain))).blocks[0]
    assert "where it has dropout or an unusual formula" in str(report)
    assert_steps_alike(ours, plain)
    ids = tokens()
    assert calls(lambda: ours(ids))["fmha"] == 1
    found = [model(ids, output_attentions=True).attentions for model in (ours, plain)]
    torch.testing.assert_close(*found)
    ours.get_submodule(layer).register_forward_hook(lambda *call: found.append(call[2][1]))
    ours(ids)
    torch.testing.assert_close(found[2], found[1][0])


def assert_alike(ours, plain, run):
    found = []
    for model in (ours, plain):
        out = run(model)
        loss = (out * torch.arange(out.numel()).cos().view_as(out)).mean()
        found.append(
            (out, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True))
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_vision_tower_packs_its_images():
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen

    sizes = {"depth": 1, "embed_dim": 64, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = hf.Qwen2VLVisionConfig(**sizes, attn_implementation="eager")
    plain = qwen.Qwen2VisionTransformerPretrainedModel(config)
    optimize(ours := copy.deepcopy(plain))
    pixels, grids = torch.randn(48, 24), torch.tensor([[1, 4, 4], [1, 2, 4], [1, 4, 6]])
    assert_alike(ours, plain, lambda model: model(pixels, grids).pooler_output)
    made = calls(lambda: ours(pixels, grids))
    assert (made["fmha_varlen"], made["fmha"], made["_joined_heads"]) == (1, 0, 1)
    restore(ours)
    assert not calls(lambda: ours(pixels, grids))["fmha_varlen"]


@pytest.mark.parametrize("top", [1, 2])
def test_llama_4s_experts(top):
    sizes = {"intermediate_size_mlp": 64, "num_local_experts": 4, "num_experts_per_tok": top}
    plain = build("llama4_text", **sizes, head_dim=32)
    report = optimize(ours := copy.deepcopy(plain))
    assert report.fused["model.layers.0.feed_forward"] == "experts", str(report)
    assert_steps_alike(ours, plain)
    assert not calls(lambda: step(ours, tokens())).keys() & {"aten::repeat", "aten::silu"}
    for model in (ours, plain):
        model.model.layers[0].feed_forward.experts.act_fn = nn.Tanh()
    assert_steps_alike(ours, plain)


class Sorted(nn.Module):
    """Experts as torchtitan has them, behind a layer that has its MLP inline."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 128), nn.Linear(128, 128)
        self.experts = nn.Parameter(torch.randn(2, 16, 128) / 8)

    def forward(self, x):
        x = x + self.down(F.gelu(self.up(x)))
        ends = torch.tensor([16, 32], dtype=torch.int32, device=x.device)
        return F.grouped_mm(x, self.experts.transpose(-2, -1), offs=ends)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_grouped_products_and_fp8(monkeypatch, is_compiled):
    plain, x = Sorted().bfloat16(), torch.randn(32, 128).bfloat16()
    optimize(ours := copy.deepcopy(plain), fp8=True)
    monkeypatch.setattr(fp8_rule, "fp8_gain", lambda *_: 1)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    assert 0.005 < (run(x) - plain(x)).norm() / plain(x).norm() < 0.05
    made = calls(lambda: run(x))
    assert made["grouped_gemm"] == 1 and not made.keys() & {"aten::gelu", "aten::add"}, made
