"""`optimize` on bitsandbytes' 4-bit layers, fp8 checkpoints and gpt-oss's MXFP4 experts."""

import copy
import gc
import pickle
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integrations.test_transformers import tokens
from tests.support.optimized_models import assert_steps_alike, build, calls, step
from tests.support.quantized_weights import random_weight
from torch_hopper import dequantize, optimize, restore

with pytest.MonkeyPatch.context() as importing:
    importing.setitem(sys.modules, "kernels", None)  # or it would fetch one from the hub
    bnb = pytest.importorskip("bitsandbytes")

from transformers import FineGrainedFP8Config, GptOssConfig
from transformers.integrations import finegrained_fp8, mxfp4
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tests.models.test_layer_calls import nodes, with_lora


def narrow_layer(layer, **options):
    options = {"quant_type": "nf4", "compute_dtype": layer.weight.dtype, **options}
    narrow = bnb.nn.Linear4bit(*layer.weight.shape[::-1], layer.bias is not None, **options)
    narrow.load_state_dict(layer.state_dict())
    narrow.bias = layer.bias
    return narrow.to(layer.weight.device)


def in_four_bits(model, **options):
    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.layers.set_submodule(name, narrow_layer(layer, **options))
    model.is_loaded_in_4bit = True
    return model


def with_twin(plain):
    ours = copy.deepcopy(plain)
    return ours, plain, optimize(ours)


def assert_near(actual, expected, tolerance):
    for ours, plain in zip(actual, expected, strict=True):
        assert ours.dtype == plain.dtype
        assert (ours.float() - plain.float()).norm() <= tolerance * plain.float().norm()


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_weight_is_that_of_bitsandbytes(device, is_nested):
    plain = nn.Linear(192, 120, bias=False, device=device, dtype=torch.bfloat16)
    layer = narrow_layer(plain, compress_statistics=is_nested)
    expected = bnb.functional.dequantize_4bit(
        layer.weight.data, layer.weight.quant_state
    ).bfloat16()
    assert optimize(layer).fused == {"": "linear layer"}
    assert torch.equal(layer(torch.eye(192).to(expected)).T, expected)


@pytest.mark.parametrize(("family", "is_nested"), [("qwen2", True), ("phi3", False)])
def test_qlora_is_one_node_a_layer_and_keeps_no_wide_weight(device, family, is_nested):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    base = in_four_bits(build(family, device, dtype), compress_statistics=is_nested)
    (ours, plain, report), ids = with_twin(with_lora(base)), tokens(device)
    assert not report.skipped and not report.largest_costs
    for _ in range(2):
        assert_near(step(ours, ids), step(plain, ids), 0.05 if device == "cuda" else 1e-4)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = ours.model.model(input_ids=ids, use_cache=False).last_hidden_state
    assert nodes(out)["HopperBlockBackward"] == 2
    shapes = {
        x.weight.quant_state.shape for x in ours.modules() if isinstance(x, bnb.nn.Linear4bit)
    }
    assert not [x.shape for x in saved if x.is_floating_point() and x.shape in shapes]


def test_a_base_that_was_prepared_for_training_under_autocast(device):
    """All else is fp32 then, and so is what a 4-bit layer gives."""
    base = in_four_bits(build("llama", device), compute_dtype=torch.bfloat16)
    (ours, plain, _), ids = with_twin(with_lora(base)), tokens(device)
    x = torch.randn(2, 3, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_near(step(ours, ids), step(plain, ids), 0.06)
        for name in ("mlp", "mlp.up_proj", "mlp.up_proj.base_layer"):
            actual, expected = (
                m.model.model.layers[0].get_submodule(name)(x) for m in (ours, plain)
            )
            assert_near([actual], [expected], 0.02)


def test_it_follows_what_changes_afterwards(monkeypatch):
    ours, plain, _ = with_twin(with_lora(in_four_bits(build("llama"))))
    assert_steps_alike(ours, plain)
    with ours.disable_adapter(), plain.disable_adapter(), torch.no_grad():
        ids = tokens()
        torch.testing.assert_close(ours(ids).logits + 0, plain(ids).logits, rtol=1e-4, atol=1e-4)
    layers = [model.model.model.layers[0].mlp.up_proj.base_layer for model in (ours, plain)]
    old = weakref.ref(layers[0].weight)
    for kind in ("nf4", "fp4"):
        values = torch.randn(128, 64) / 8
        for layer in layers:
            layer.weight = bnb.nn.Params4bit(values, quant_type=kind).to("cpu")
        assert_steps_alike(ours, plain)
    gc.collect()
    assert old() is None
    with monkeypatch.context() as patching:
        theirs = bnb.matmul_4bit
        patching.setattr(bnb, "matmul_4bit", lambda *args, **more: theirs(*args, **more) / 2)
        assert_steps_alike(ours, plain)
    assert_steps_alike(pickle.loads(pickle.dumps(ours)), plain)
    restore(ours)
    assert list(map(type, ours.modules())) == list(map(type, plain.modules()))


def test_a_compiled_layer_is_one_graph():
    ours, plain, _ = with_twin(with_lora(in_four_bits(build("llama", num_hidden_layers=1))))
    ours.model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_steps_alike(ours, plain, use_cache=False)


@pytest.mark.parametrize(
    ("options", "in_features", "reason"),
    [
        ({"quant_type": "fp4"}, 64, "no kernel reads fp4"),
        ({"quant_storage": torch.bfloat16}, 64, "its codes are stored as torch.bfloat16"),
        ({}, 96, "its rows are not whole blocks of 64"),
    ],
)
def test_what_no_kernel_reads_is_left_with_its_reason(options, in_features, reason):
    ours, plain, report = with_twin(narrow_layer(nn.Linear(in_features, 8), **options))
    assert reason in report.skipped[""]
    assert torch.equal(ours(x := torch.randn(3, in_features)), plain(x))


def test_a_layer_is_taken_once_it_is_quantised():
    layer = bnb.nn.LinearNF4(64, 8)
    assert "not quantised yet" in optimize(layer).skipped[""]
    assert calls(lambda: layer.to("cpu")(torch.randn(3, 64)))["_quantized_project"] == 1


def in_fp8(model, **options):
    """As `from_pretrained` leaves it. `model` gets the values that its weights then stand for."""
    config = FineGrainedFP8Config(**options)
    narrow = copy.deepcopy(model)
    finegrained_fp8.replace_with_fp8_linear(narrow, ["lm_head"], config, pre_quantized=True)
    state = dict(model.state_dict())
    for name in [
        x.removesuffix("_scale_inv") for x in narrow.state_dict() if x.endswith("_scale_inv")
    ]:
        _, data, scale, *_ = random_weight("e4m3", *state[name].shape, device=model.device)
        blocks = scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
        state[name].copy_(data.float() * blocks[..., : data.shape[-2], : data.shape[-1]])
        state |= {name: data, f"{name}_scale_inv": scale}
    narrow.load_state_dict(state, strict=False, assign=True)
    return narrow


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_an_fp8_checkpoint(device, family):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    plain = build(family, device, dtype, intermediate_size=256, moe_intermediate_size=128)
    ours, ids = in_fp8(plain), tokens(device)
    report = optimize(ours)
    assert not report.skipped or set(report.skipped.values()) == {"it is a router"}
    losses = [step(model, ids)[0] for model in (ours, plain)]
    gradients = [model.get_input_embeddings().weight.grad for model in (ours, plain)]
    for pair in (losses, gradients):
        assert_near(pair[:1], pair[1:], 0.05 if device == "cuda" else 1e-4)
    assert all(x.grad is None for name, x in ours.named_parameters() if "_proj" in name)
    assert calls(lambda: ours(ids))["_quantized_project"] == 4


def test_other_fp8_layers_are_left_with_their_reason():
    layers = [
        finegrained_fp8.FP8Linear(128, 128, block_size=(64, 64)),
        finegrained_fp8.FP8Linear(128, 128, block_size=(128, 128), activation_scheme="static"),
    ]
    first, second = optimize(nn.Sequential(*layers)).skipped.values()
    assert "blocks of 128 x 128" in first and "static scale" in second


@dataclass
class Storage:
    """Stands in for that of the Triton kernels, which transformers fetches from the hub."""

    data: torch.Tensor
    layout: object = type("Strided", (), {"name": None})


def test_the_experts_of_gpt_oss(device):
    config = GptOssConfig(num_local_experts=4, hidden_size=64, intermediate_size=96)
    experts = mxfp4.Mxfp4GptOssExperts(config).to(device)
    config._experts_implementation = "eager"
    plain = GptOssExperts(config).to(device)
    swizzled = SimpleNamespace(name="HOPPER_VALUE", unswizzle_data=torch.bitwise_not)
    for name, shape in (("gate_up_proj", (4, 192, 64)), ("down_proj", (4, 64, 96))):
        _, data, scale, *_ = random_weight("mxfp4", *shape, device=device)
        widened = mxfp4.convert_moe_packed_tensors(data.unflatten(-1, (-1, 16)), scale)
        assert torch.equal(dequantize(data, scale, format="mxfp4"), widened.mT)
        getattr(plain, name).data.copy_(widened)
        getattr(plain, f"{name}_bias").data.copy_(getattr(experts, f"{name}_bias").normal_())
        delattr(experts, name)
        setattr(experts, name, SimpleNamespace(storage=Storage(~data.mT, swizzled)))
        scales = SimpleNamespace(weight_scale=SimpleNamespace(storage=Storage(scale.mT)))
        setattr(experts, f"{name}_precision_config", scales)
    model = build("gpt_oss", device, torch.bfloat16, num_hidden_layers=1)
    model.model.layers[0].mlp.experts = experts
    assert optimize(model).fused["model.layers.0.mlp.experts"] == "experts"

    x = torch.randn(9, 64, device=device, dtype=torch.bfloat16)
    weights, indices = torch.randn(9, 4, device=device).softmax(-1).topk(2)
    order = indices.flatten().argsort(stable=True)
    counts = F.one_hot(indices.flatten(), 4).sum(0).int()
    routing = SimpleNamespace(gate_scal=weights.flatten()[order], expt_hist=counts, n_expts_act=2)
    places = SimpleNamespace(dst_indx=order.argsort().int())
    name = "forward_routed" if hasattr(mxfp4.Mxfp4GptOssExperts, "forward_routed") else "forward"
    actual = getattr(experts, name)(x, routing, places, scatter_idx=None)
    assert_near([actual], [plain(x.float(), indices, weights).bfloat16()], 0.02)
