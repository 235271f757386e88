"""Whatever changes after `optimize`, the model computes what it would have computed without it."""

import copy
import gc
import pickle
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.func import functional_call

from tests.support.optimized_models import (
    assert_steps_alike,
    build,
    calls,
    pair,
    step,
    tokens,
    transformers,
)
from torch_hopper import convert, optimize
from torch_hopper.models.transformers import decoder_layer
from torch_hopper.recognition import recognise
from torch_hopper.recognition.binding import bound

qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
RELEASE = Path(__file__).parents[1] / "released/c854ed2"


def small(family="qwen3", **settings):
    return pair(family, **{"num_hidden_layers": 1, "use_cache": False} | settings)


def description(model):
    layer = next(x for x in model.modules() if isinstance(x, decoder_layer.FusedDecoderLayer))
    return bound(layer, decoder_layer.describe)


def is_fused(model):
    layer = description(model)
    if layer is None or layer.attention.fused is None or layer.mlp.fused is None:
        return False
    projections = *layer.attention.fused.inputs, *layer.mlp.fused.layers
    norm = layer.mlp.before or layer.mlp.after or layer.attention.before
    return all(x.base is not None for x in projections) and norm.settings is not None


def setting(path, value):
    def change(models, monkeypatch):
        parent, _, name = path.rpartition(".")
        for model in models:
            owner = model.model.layers[0].get_submodule(parent)
            table = owner._modules if isinstance(value, nn.Module) else vars(owner)
            monkeypatch.setitem(table, name, copy.deepcopy(value))

    return change


def scaled(owner, name, factor=1.5):
    def change(models, monkeypatch):
        before = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: factor * before(*args, **more))

    return change


def residual_twice(models, monkeypatch):
    before = qwen3.Qwen3DecoderLayer.forward
    monkeypatch.setattr(
        qwen3.Qwen3DecoderLayer, "forward", lambda self, x, **more: x + before(self, x, **more)
    )


def no_rope(models, monkeypatch):
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))


def unequal_halves(models, monkeypatch):
    before = qwen3.Qwen3RotaryEmbedding.forward

    def forward(self, x, positions):
        cos, sin = before(self, x, positions)
        return cos * torch.linspace(0, 2, cos.shape[-1]), sin

    monkeypatch.setattr(qwen3.Qwen3RotaryEmbedding, "forward", forward)


def adopted_class(models, monkeypatch):
    mlp = models[1].model.layers[0].mlp
    for kind in (type(models[0].model.layers[0].mlp), type(mlp)):
        monkeypatch.setattr(
            kind, "forward", lambda self, x: self.down_proj(self.up_proj(x) + self.gate_proj(x))
        )


def hook_in_a_new_dict(models, monkeypatch):
    for model in models:
        layer = model.model.layers[0].mlp.up_proj
        monkeypatch.setattr(layer, "_forward_hooks", type(layer._forward_hooks)())
        layer.register_forward_hook(lambda module, args, out: 2 * out)


CHANGES = {
    "activation": (setting("mlp.act_fn", nn.ReLU()), False),
    "activation that is fused too": (setting("mlp.act_fn", nn.GELU("tanh")), True),
    "epsilon": (setting("post_attention_layernorm.variance_epsilon", 0.5), True),
    "epsilon of heads": (setting("self_attn.q_norm.variance_epsilon", 0.5), True),
    "scale": (setting("self_attn.scaling", 0.7), True),
    "norm of heads": (setting("self_attn.k_norm", nn.Softmax(1)), True),
    "norm": (setting("post_attention_layernorm", nn.Tanh()), False),
    "instance's forward": (setting("mlp.act_fn.forward", torch.tanh), False),
    "MLP's class": (scaled(qwen3.Qwen3MLP, "forward"), False),
    "norm's class": (scaled(qwen3.Qwen3RMSNorm, "forward"), False),
    "layer's class": (residual_twice, False),
    "our class": (adopted_class, False),
    "nn.Linear": (scaled(nn.Linear, "forward"), False),
    "F.linear": (scaled(F, "linear"), False),
    "F.silu": (scaled(F, "silu"), False),
    "rotate_half": (scaled(qwen3, "rotate_half", -1), False),
    "apply_rotary_pos_emb": (no_rope, True),
    "tables": (unequal_halves, True),
    "hook": (hook_in_a_new_dict, False),
}


@pytest.fixture(scope="module")
def models():
    return small()


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_acts_and_can_be_undone(models, name):
    (change, stays_fused), ids = CHANGES[name], tokens()
    before = step(models[0], ids)
    with pytest.MonkeyPatch.context() as monkeypatch:
        change(models, monkeypatch)
        assert_steps_alike(*models, ids)
        assert not torch.allclose(step(models[0], ids)[0], before[0], rtol=1e-6)
        assert is_fused(models[0]) == stays_fused
    assert is_fused(models[0]) and torch.equal(step(models[0], ids)[1], before[1])


def test_a_full_graph_follows_later_changes():
    (ours, plain), ids = small(), tokens()
    graphs = []
    ours.model.layers[0].compile(fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    assert_steps_alike(ours, plain, ids)
    for name in ("epsilon", "rotate_half", "hook", "activation that is fused too"):
        with pytest.MonkeyPatch.context() as monkeypatch:
            CHANGES[name][0]((ours, plain), monkeypatch)
            assert_steps_alike(ours, plain, ids)
    assert_steps_alike(ours, plain, ids)
    assert len(graphs) == 5 and "geglu" in graphs[-1] and "swiglu" in graphs[0]
    assert graphs[0].count("hopper._project") == 2 < graphs[2].count("hopper._project")


def test_a_sharded_and_checkpointed_graph_follows_later_changes(monkeypatch):
    ours, plain = small()
    ours.gradient_checkpointing_enable()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ours.model.layers[0].compile(backend="eager")
        for module in (ours.model.layers[0], ours):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (1,)))
        assert_steps_alike(ours, plain)
        assert calls(lambda: step(ours, tokens()))["_gated_mlp"] == 2
        CHANGES["epsilon"][0]((ours, plain), monkeypatch)
        assert_steps_alike(ours, plain)
    finally:
        dist.destroy_process_group()


def test_a_graph_that_itself_changes_a_block():
    mlps, x = [model.model.layers[0].mlp for model in small()], torch.randn(2, 5, 64)

    def call(mlp, activation):
        mlp.act_fn = activation
        return mlp(x)

    compiled = torch.compile(call, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(mlps[0], nn.Tanh()), call(mlps[1], nn.Tanh()))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["epsilon", "norm's class", "nn.Linear"])
def test_converted_modules_follow_later_changes(name, compiles, monkeypatch):
    plain, x = build("qwen3", num_hidden_layers=1), torch.randn(2, 5, 64)
    convert(ours := copy.deepcopy(plain))
    layers = ours.model.layers[0], plain.model.layers[0]
    parts = [nn.Sequential(x.post_attention_layernorm, x.mlp.up_proj) for x in layers]
    first = parts[0]
    parts[0] = torch.compile(
        lambda x: first(x), fullgraph=True, backend="eager", disable=not compiles
    )
    before = parts[0](x)
    CHANGES[name][0]((ours, plain), monkeypatch)
    torch.testing.assert_close(parts[0](x), parts[1](x))
    assert not torch.allclose(parts[0](x), before)


def test_the_config_that_the_user_holds_acts_and_other_models_keep_their_attention():
    plain = build("gemma2", num_hidden_layers=1)
    config, ours = plain.config, type(plain)(plain.config)
    ours.load_state_dict(plain.state_dict())
    optimize(ours)
    config.final_logit_softcapping = 0.05
    assert_steps_alike(ours, plain)
    assert (ours.config._attn_implementation, config._attn_implementation) == ("hopper", "eager")
    plain.set_attn_implementation("flex_attention")
    ours.config.use_cache = False
    assert ours.config._attn_implementation == "hopper" and not config.use_cache
    assert ours.config == config and ours.config.to_json_string() == config.to_json_string()
    assert type(ours.config) in {type(config): "as transformers' registries are"}
    for twin in (copy.copy(ours.config), pickle.loads(pickle.dumps(ours.config))):
        twin.use_cache = True
        assert type(twin) is type(config) and twin._attn_implementation == "hopper"
    assert not config.use_cache


def test_nested_configs_keep_their_attention_too():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    with torch.device("meta"):
        ours = transformers.CLIPModel(config)
    optimize(ours)
    config.text_config.eos_token_id = 7
    assert ours.text_model.config is ours.config.text_config
    assert ours.config.text_config._attn_implementation == "hopper"
    assert config.text_config._attn_implementation == "sdpa"
    assert (
        ours.text_model.config.eos_token_id
        == ours.config.to_dict()["text_config"]["eos_token_id"]
        == 7
    )


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_guards_of_its_own(twin, monkeypatch):
    (ours, plain), ids = small(), tokens()
    before, copied = step(ours, ids), twin(ours)
    assert is_fused(copied)
    CHANGES["activation"][0]((copied, plain), monkeypatch)
    assert_steps_alike(copied, plain)
    assert torch.equal(step(ours, ids)[1], before[1])


def test_tables_are_read_once_only_where_they_are_known_to_repeat():
    models, x, positions = small(), torch.randn(1, 5, 64), torch.arange(5)[None]
    cos, sin = models[0].model.rotary_emb(x, positions)
    for tables, fused in (((cos, sin), 1), ((torch.randn_like(cos), sin), 0)):
        ours, plain = (
            partial(
                model.model.layers[0].self_attn, x, position_embeddings=tables, attention_mask=None
            )
            for model in models
        )
        torch.testing.assert_close(ours()[0], plain()[0], rtol=1e-4, atol=1e-5)
        assert calls(ours)["_split_heads"] == fused


@pytest.mark.parametrize(
    "name", ["optimized_qwen3", "optimized_llama_lora", "optimized_gemma2_fp8"]
)
def test_a_pickle_of_the_release_is_fused_and_guarded(name):
    paths = sorted(RELEASE.glob(f"pickles/*{transformers.__version__[:4]}*/{name}.pt"))
    if not paths:
        pytest.skip("transformers' pickles do not cross its versions")
    stored = torch.load(paths[0], weights_only=False)
    model = stored["model"].eval()
    assert is_fused(model) and calls(lambda: model(stored["tokens"]))["_split_heads"] == 1
    before = model(stored["tokens"]).logits
    description(model).mlp.module.act_fn = nn.Tanh()
    assert not is_fused(model) and not torch.equal(model(stored["tokens"]).logits, before)


def test_guards_keep_nothing_alive():
    ours = small()[0]
    with torch.no_grad():
        ours(tokens())
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(ours.model.layers[0].mlp.up_proj.weight)
        del ours
        assert weight() is None
    finally:
        gc.enable()


def test_equal_layers_share_their_trials_and_calls_make_none(monkeypatch):
    tried, run = [], recognise._try
    monkeypatch.setattr(recognise, "_try", lambda *args: tried.append(1) or run(*args))
    counts = []
    for layers in (1, 4):
        recognise._verdicts.cache_clear()
        tried.clear()
        ours = small(num_hidden_layers=layers)[0]
        step(ours, tokens())
        counts.append(len(tried))
    assert counts[0] == counts[1] > 0
    first = description(ours)
    ours.eval()(tokens())
    ours.to(torch.float64).train()
    assert description(ours) is first and len(tried) == counts[1]


def test_torch_func_takes_gradients_for_swapped_parameters():
    ids, results = tokens(), []
    for model in small():
        model(ids)
        parameters = {name: 1.5 * x.detach() for name, x in model.named_parameters()}

        def loss(parameters, model=model):
            return functional_call(model, parameters, (), {"input_ids": ids, "labels": ids}).loss

        results.append(torch.func.grad(loss)(parameters))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_experts_follow_their_activation():
    models = small("qwen3_moe")
    for activation in (nn.GELU("tanh"), nn.LeakyReLU(0.3), nn.SiLU()):
        for model in models:
            model.model.layers[0].mlp.experts.act_fn = activation
        assert_steps_alike(*models)
    models = small("gpt_oss")
    for limit, alpha in ((0.01, 1.702), (7.0, 30.0)):
        for model in models:
            vars(model.model.layers[0].mlp.experts).update(limit=limit, alpha=alpha)
        assert_steps_alike(*models)


def adapted(models, **settings):
    peft = pytest.importorskip("peft")
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    for model in models:
        torch.manual_seed(2)
        yield peft.get_peft_model(model, peft.LoraConfig(**settings))


def test_adapters_follow_later_changes(monkeypatch):
    peft = pytest.importorskip("peft")
    models = list(adapted(small(), lora_dropout=1.0))  # at other rates, the masks differ
    layers = [model.base_model.model.model.layers[0].mlp.up_proj for model in models]
    second = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    changes = [
        lambda model, layer: setattr(layer.lora_dropout["default"], "p", 0.0),
        lambda model, layer: setattr(layer.lora_dropout["default"], "p", 1.0),
        lambda model, layer: layer.lora_dropout.eval(),
        lambda model, layer: layer.set_scale("default", 5.0),
        lambda model, layer: (model.add_adapter("second", second), model.set_adapter("second")),
        lambda model, layer: model.base_model.set_adapter(["default", "second"]),
        lambda model, layer: model.set_adapter("default"),
        lambda model, layer: layer.merge(),
        lambda model, layer: layer.unmerge(),
    ]
    for change in changes:
        for model, layer in zip(models, layers, strict=True):
            torch.manual_seed(3)
            change(model, layer)
        assert_steps_alike(*models)
    assert is_fused(models[0])
    scaled(type(layers[1]), "forward")(models, monkeypatch)
    assert_steps_alike(*models)


def test_a_hot_swap_keeps_the_full_graph():
    hotswap = pytest.importorskip("peft.utils.hotswap")
    models, graphs = list(adapted(small(), target_modules=["q_proj", "up_proj"])), []
    for model in models:
        hotswap.prepare_model_for_compiled_hotswap(model, target_rank=16)
    layer = models[0].base_model.model.model.layers[0]
    layer.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_steps_alike(*models)
    config = pytest.importorskip("peft").LoraConfig(r=16, lora_alpha=80)
    state = {k: torch.randn_like(x) / 9 for k, x in models[1].state_dict().items() if "lora" in k}
    for model in models:
        hotswap.hotswap_adapter_from_state_dict(model, state, "default", config)
    assert_steps_alike(*models)
    assert len(graphs) == 1 and "_gated_mlp" in graphs[0]


@pytest.mark.filterwarnings("ignore")
def test_adapters_on_experts_need_no_new_trials(monkeypatch):
    settings = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    models = list(adapted(small("qwen3_moe"), **settings))
    assert_steps_alike(*models)
    monkeypatch.setattr(recognise, "_try", None)
    assert_steps_alike(*models)


def test_fp8_spares_a_head_with_adapters():
    (model,) = adapted([build("llama", num_hidden_layers=1)], target_modules=["lm_head"])
    assert "base_model.model.lm_head.base_layer" in convert(model, fp8=True).without_fp8
    assert model.get_output_embeddings().base_layer.fp8_recipe is None
