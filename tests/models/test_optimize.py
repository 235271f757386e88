"""`optimize` on transformers' models, against their eager selves."""

import copy
import inspect
import math
import pickle
import runpy
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.flop_counter import FlopCounterMode

from tests.support.accuracy import assert_accurate
from tests.support.optimized_models import FAMILIES, assert_steps_alike, build, calls, pair, step
from torch_hopper import optimize
from torch_hopper.blocks import fp8_rule, linear
from torch_hopper.integrations import flops
from torch_hopper.integrations.transformers import experts as _transformers_experts
from torch_hopper.reference.dropout import kept_of_matrices
from torch_hopper.specs.experts.kernels import prefers_fp8

transformers = pytest.importorskip("transformers")

from tests.integrations import test_transformers as base  # noqa: E402
from tests.integrations.test_transformers import LENGTH, padding, tokens  # noqa: E402


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fused_and_trains_alike(family):
    plain = build(family)
    ours = copy.deepcopy(plain)
    before, report = ours.state_dict(keep_vars=True), optimize(ours)
    after = ours.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    kinds = Counter(report.fused.values())
    assert kinds["decoder layer"] == 2 and kinds["loss without logits"] == 1, str(report)
    assert kinds["attention"] == 2, str(report)
    assert kinds["gated MLP"] + kinds["experts"] >= 2, str(report)
    assert_steps_alike(ours, plain)
    mask, ids = padding("right"), tokens()
    labels = ids.masked_fill(mask == 0, -100)
    assert_steps_alike(ours, plain, ids, attention_mask=mask, labels=labels, use_cache=False)
    assert optimize(ours) == report


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt_oss", "cohere", "glm4"])
def test_accuracy_in_bf16(device, family, autocast):
    exact = build(family, device, torch.bfloat16).float()
    plain = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    ours, ids = copy.deepcopy(plain), tokens(device)
    optimize(ours)
    expected = step(exact, ids)
    for model in (ours, plain):
        model.forward = torch.autocast(device, torch.bfloat16, autocast)(model.forward)
    (loss, gradients), (_, plain_gradients) = step(ours, ids), step(plain, ids)
    torch.testing.assert_close(loss, expected[0], rtol=3e-3, atol=0)
    assert_accurate(gradients, expected[1], plain_gradients, 3)


def test_a_layer_is_seven_ops_and_nothing_waits_for_the_device():
    ours, ids = pair("qwen3")[0], tokens()
    made = calls(lambda: ours(input_ids=ids, labels=ids, use_cache=False))
    ops = {name: count for name, count in made.items() if "::" not in name}
    per_layer = {"rms_norm": 2, "_project": 2, "_split_heads": 1, "fmha": 1, "_gated_mlp": 1}
    once = Counter(["rms_norm", "linear_cross_entropy"])
    assert ops == Counter({name: 2 * count for name, count in per_layer.items()}) + once
    assert not made.keys() & {"aten::item", "aten::linear", "aten::is_nonzero"}


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": torch.tensor(11)},
        {"shift_labels": torch.full((2, LENGTH), 5)},
        {"output_router_logits": True},
        {"position_ids": torch.arange(LENGTH).remainder(10)[None], "use_cache": False},
        {"position_ids": torch.arange(3, LENGTH + 3)[None], "output_hidden_states": True},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_what_trainers_pass(inputs):
    assert_steps_alike(*pair("qwen3_moe", router_aux_loss_coef=1.0), **inputs)


@pytest.mark.parametrize(
    "name",
    [
        *("", ".self_attn", ".self_attn.k_proj", ".self_attn.o_proj", ".self_attn.q_norm"),
        *(".mlp", ".mlp.up_proj", ".mlp.act_fn", ".input_layernorm", "lm_head"),
    ],
)
def test_hooks_that_are_added_later_act(name):
    def hook(module, args, out):
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    models = pair("qwen3")
    for model in models:
        module = model.get_submodule(name if name == "lm_head" else f"model.layers.1{name}")
        module.register_forward_hook(hook)
    assert_steps_alike(*models)


def share_dropout_masks(plain, p, monkeypatch):
    """Ours draws from one seed, and PEFT's adapters get the masks that it gives."""
    monkeypatch.setattr(linear, "new_seed", lambda x, _: torch.full((), 7))
    streams = {"k_proj": 1, "v_proj": 2, "up_proj": 1, "down_proj": 3}

    def drop(stream, x):
        shape = 1, x[..., 0].numel(), x.shape[-1]
        return x * kept_of_matrices(torch.tensor(7), p, shape, stream).view(x.shape) / (1 - p)

    for name, module in plain.named_modules():
        if name.endswith("lora_dropout.default"):
            module.forward = partial(drop, streams.get(name.split(".")[-3], 0))


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 3}},
        {"target_modules": "all-linear", "lora_dropout": 0.2},
        {
            "target_modules": ["q_proj", "down_proj"],
            "use_dora": True,
            "modules_to_save": ["lm_head"],
        },
    ],
    ids=["all", "some", "dropout", "dora"],
)
def test_lora(settings, order, monkeypatch):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))

    ours, plain = pair() if order == "after" else (first := build("llama"), copy.deepcopy(first))
    ours, plain, ids = adapted(ours), adapted(plain), tokens()
    if order == "before":
        optimize(ours)
    if "lora_dropout" in settings:
        share_dropout_masks(plain, settings["lora_dropout"], monkeypatch)
    assert_steps_alike(ours, plain)
    assert ("aten::linear" in calls(lambda: step(ours, ids))) == ("use_dora" in settings)
    with ours.disable_adapter(), plain.disable_adapter():
        torch.testing.assert_close(ours(ids).logits, plain(ids).logits, rtol=1e-4, atol=1e-4)
    merged = (model.merge_and_unload()(ids).logits for model in (ours, plain))
    torch.testing.assert_close(*merged, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    ours, plain = pair("qwen3")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_steps_alike(ours, plain)
    assert calls(lambda: step(ours, tokens()))["_gated_mlp"] == 4


def test_copies_pickles_and_checkpoints(tmp_path):
    ours, plain = pair("gemma3_text")
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_steps_alike(twin, plain)
        assert calls(lambda twin=twin: step(twin, tokens()))["_split_heads"] == 2
    assert all(parameter.grad is None for parameter in ours.parameters())
    assert inspect.signature(ours.forward) == inspect.signature(plain.forward)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(plain) and loaded.config.architectures == [type(plain).__name__]
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_model_with_the_same_config_is_untouched():
    other = build("mixtral")
    ours = type(other)(other.config)
    optimize(ours)
    assert all("::" in name for name in calls(lambda: step(other, tokens())))
    assert ours.config is ours.model.layers[0].self_attn.config is not other.config


def test_on_the_meta_device_and_without_drawing_random_numbers():
    plain = build("gemma2")
    with torch.device("meta"):
        ours, state = type(plain)(plain.config), torch.get_rng_state()
        assert not optimize(ours).skipped
    assert torch.equal(torch.get_rng_state(), state)
    ours.to_empty(device="cpu").init_weights()
    assert not ours.model.norm.weight.any()


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
def test_compiled_whole(family):
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours, plain = pair(family, use_cache=False, num_hidden_layers=1)
    ours.compile(fullgraph=True, backend=backend, dynamic=family == "qwen3")
    assert_steps_alike(ours, plain)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_steps_alike(ours, plain, tokens(batch=3 if family == "qwen3" else 2))
    assert "linear_cross_entropy" in graphs[0] and "varlen" not in graphs[0]
    assert graphs[0].count("hopper._project") == 2


@torch._dynamo.config.patch(error_on_recompile=True)
def test_layers_with_adapters_share_one_graph_for_all_lengths(device):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    eager = peft.get_peft_model(build("qwen3", device, torch.bfloat16, use_cache=False), lora)
    optimize(eager)
    eager.enable_input_require_grads()
    compiled = copy.deepcopy(eager)
    for layer in compiled.base_model.model.model.layers:
        layer.compile(fullgraph=True, dynamic=True)
    for length in (LENGTH, LENGTH - 5):
        ids = tokens(device)[:, :length]
        for ours, expected in zip(step(compiled, ids), step(eager, ids), strict=True):
            assert (ours - expected).norm() <= 0.01 * expected.norm()


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_heads_that_are_pruned_later():
    models = pair("qwen3")
    for model in models:
        attention = model.model.layers[0].self_attn
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
            layer.weight = nn.Parameter(layer.weight.detach().chunk(2)[0])
        attention.o_proj.weight = nn.Parameter(attention.o_proj.weight.detach().chunk(2, 1)[0])
    assert_steps_alike(*models)


@pytest.mark.parametrize("head_dim", [64, 512])
def test_the_kernels_train_a_model(kernel_device, head_dim):
    plain = build("qwen3", kernel_device, torch.bfloat16, num_hidden_layers=1, head_dim=head_dim)
    ours, exact, ids = copy.deepcopy(plain), copy.deepcopy(plain).float(), tokens(kernel_device)
    optimize(ours)
    assert_accurate(*(step(model, ids)[1] for model in (ours, exact, plain)), 3)


@pytest.mark.parametrize("order", ["before", "after"])
def test_fsdp(one_rank, order):
    plain = build("qwen3", tie_word_embeddings=True)
    ours = copy.deepcopy(plain)
    mesh, policy = dist.init_device_mesh("cpu", (1,)), MixedPrecisionPolicy(torch.float32)
    if order == "before":
        optimize(ours)
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if order == "after":
        optimize(ours)
    assert_steps_alike(ours, plain)
    made = calls(lambda: step(ours, tokens()))
    assert made["_gated_mlp"] == 2 and made["linear_cross_entropy"] == 1
    assert made["_project"] == 4


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_generate(device, family, cache):
    plain, ids = build(family, device, torch.bfloat16).eval(), tokens(device)
    trio = copy.deepcopy(plain), copy.deepcopy(plain).float(), plain
    optimize(trio[0])

    def generate(mask):
        base.assert_generates_alike(trio, ids, mask, cache_implementation=cache)

    generate(padding("left", device))
    made = calls(lambda: generate(torch.ones_like(ids)))
    assert (made["fmha"], made["fmha_kvcache"]) == ((2, 6) if cache == "static" else (8, 0))


def test_compiled_layers_get_exactly_the_documents_of_the_batch():
    ours, plain = pair(use_cache=False, num_hidden_layers=1)
    ours.model.layers[0].compile(fullgraph=True, backend="eager")
    positions = torch.arange(LENGTH).remainder(10)[None]
    assert_steps_alike(ours, plain, position_ids=positions)
    made = calls(lambda: step(ours, tokens(), position_ids=positions))
    assert made["fmha_varlen"] == made["aten::searchsorted"] == 1
    assert made["aten::_assert_async"] == 1  # the loss checks its labels


def test_compiled_decoding_reads_the_filled_part_of_a_static_cache():
    plain, ids = build("llama", dtype=torch.bfloat16, num_hidden_layers=1).eval(), tokens()
    trio = copy.deepcopy(plain), copy.deepcopy(plain).float(), plain
    optimize(trio[0])
    trio[0].forward = torch.compile(trio[0].forward, backend="aot_eager", fullgraph=True)
    options = {"cache_implementation": "static"}
    made = calls(lambda: base.assert_generates_alike(trio, ids, torch.ones_like(ids), **options))
    assert made["fmha_kvcache"] >= 3


def test_blocks_that_differ_are_left_alone():
    class Doubling(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, hidden_states, **keywords):
            return 2 * super().forward(hidden_states, **keywords)

    plain = build("olmoe", clip_qkv=8.0)
    report = optimize(ours := copy.deepcopy(plain))
    assert "with clamp" in report.skipped["model.layers.0.self_attn"]
    assert_steps_alike(ours, plain)

    plain = build("llama", hidden_act="mish")
    plain.model.layers[0].__class__ = Doubling
    report = optimize(ours := copy.deepcopy(plain))
    assert report.skipped.keys() == {"model.layers.0", "model.layers.0.mlp", "model.layers.1.mlp"}
    assert "it computes something other" in report.skipped["model.layers.0.mlp"]
    assert "Fused model.layers.*.mlp (2): the operations of a block" in str(report)
    assert_steps_alike(ours, plain)


def test_t5_with_its_last_layers_kept_in_fp32():
    """As transformers loads it in fp16. The stream is then fp32, and each norm narrows it."""
    sizes = {"vocab_size": 256, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
    exact = transformers.T5ForConditionalGeneration(config).half().float()
    plain, ids = copy.deepcopy(exact).half(), tokens()
    for name, module in plain.named_modules():
        module.to(torch.float32 if name.endswith(".wo") else None)
    report = optimize(ours := copy.deepcopy(plain))
    assert report.fused["encoder.block.0.layer.0.layer_norm"] == "norm"
    assert_accurate(*(step(model, ids)[1] for model in (ours, exact, plain)), 3)


def test_flops_are_counted_as_for_the_plain_model():
    flops.register()
    counts = []
    for model in pair():
        model.model.layers[1].mlp.down_proj.requires_grad_(False)
        layer, x = model.model.layers[1], torch.randn(2, LENGTH, 64, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            layer.self_attn.q_proj(layer.mlp(x)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_skip():
    plain = build("llama")
    ours = copy.deepcopy(plain)
    report = optimize(ours, skip=["*.0.mlp", "*k_proj", "lm_head"])
    assert type(ours.model.layers[0].mlp.up_proj) is type(ours.lm_head) is nn.Linear
    assert len(report.skipped) == 4 and type(ours) is type(plain)
    assert_steps_alike(ours, plain)
    assert calls(lambda: step(ours, tokens()))["aten::linear"] == 6
    assert not optimize(plain, skip="*").fused and plain.config._attn_implementation == "eager"
    with pytest.raises(ValueError, match="skip"):
        optimize(plain, skip=[nn.Linear])


def test_skipped_experts_keep_their_implementation():
    plain = build("qwen3_moe")
    optimize(ours := copy.deepcopy(plain), skip=["*.1.mlp.experts"])
    assert_steps_alike(ours, plain)
    assert sum(n for name, n in calls(lambda: ours(tokens())).items() if "moe" in name) == 1


@pytest.mark.parametrize("head_dim", [512, 528])
def test_attention_is_left_only_where_no_kernel_takes_its_heads(head_dim):
    plain = build("llama", head_dim=head_dim, num_hidden_layers=1)
    report = optimize(ours := copy.deepcopy(plain))
    assert ("wider than 512" in report.skipped.get("config", "")) == (head_dim > 512)
    assert calls(lambda: step(ours, tokens()))["fmha"] == (head_dim <= 512)
    assert_steps_alike(ours, plain)


def test_another_attention_can_be_chosen_afterwards():
    (ours, plain), ids = pair(), tokens()
    ours.set_attn_implementation("eager")
    maps = (model(ids, output_attentions=True).attentions for model in (ours, plain))
    torch.testing.assert_close(*maps)


def test_fp8_is_taken_only_where_it_is_faster(device, monkeypatch):
    plain, ids = build("qwen2", device, torch.bfloat16), tokens(device)
    ours = copy.deepcopy(plain)
    assert list(optimize(ours, fp8=True).without_fp8) == ["lm_head"]
    assert not any("fp8" in name for name in calls(lambda: step(ours, ids)))
    wide, narrow = [(16384, 2048), (2048, 8192)], [(3072, 512), (512, 1536)]
    assert fp8_rule.fp8_gain(8192, wide, 3) > 0 > fp8_rule.fp8_gain(8192, narrow, 3)
    assert fp8_rule.fp8_gain(8192, [(3072, 2048)], 3) > 0 > fp8_rule.fp8_gain(1, wide, 1)
    monkeypatch.setattr(fp8_rule, "fp8_gain", lambda *_: 1)
    assert not calls(lambda: step(ours, ids)).keys() & {"_project", "_gated_mlp"}
    (_, actual), (_, expected) = step(ours, ids), step(plain, ids)
    assert 0.03 < (actual - expected).norm() / expected.norm() < 0.4


def test_experts_take_fp8_only_with_many_tokens_each(device, monkeypatch):
    plain, ids = build("qwen3_moe", device, torch.bfloat16), tokens(device)
    ours, in_16_bits = copy.deepcopy(plain), copy.deepcopy(plain)
    optimize(ours, fp8=True), optimize(in_16_bits)
    assert prefers_fp8(2**17, 128, 2048, 768) > prefers_fp8(2**15, 128, 2048, 768)
    with torch.no_grad():
        assert torch.equal(ours(ids).logits, in_16_bits(ids).logits)
    monkeypatch.setattr(_transformers_experts, "prefers_fp8", lambda *_: True)
    (_, actual), (_, expected) = step(ours, ids), step(in_16_bits, ids)
    assert 0.01 < (actual - expected).norm() / expected.norm() < 0.4


def test_a_graph_for_many_lengths_chooses_fp8_by_the_length(monkeypatch):
    def backend(graph, inputs):
        are_fp8.append("fp8" in str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(fp8_rule, "_SAVED", 10**8)  # so that some 12 rows pay at these widths
    mlp, are_fp8 = build("llama", dtype=torch.bfloat16).model.layers[0].mlp, []
    model = nn.Sequential(mlp, nn.Linear(64, 128, dtype=torch.bfloat16))
    optimize(model, fp8=True)
    compiled = torch.compile(lambda x: model(x), fullgraph=True, backend=backend, dynamic=True)
    for length in (2, 50, 128):
        x = torch.randn(3, length, 64, dtype=torch.bfloat16)
        torch.testing.assert_close(compiled(x), model(x))
    assert are_fp8[-2:] == [False, True]


def test_the_example_learns_as_pytorch_does(monkeypatch, capsys):
    pytest.importorskip("accelerate")
    path, losses = str(Path(__file__).parents[2] / "examples/finetune.py"), []
    for ops in ("torch", "hopper"):
        monkeypatch.setattr("sys.argv", [path, "--device", "cpu", "--steps", "10", "--ops", ops])
        runpy.run_path(path, run_name="__main__")
        losses.append(float(capsys.readouterr().out.split()[-1]))
    assert losses[1] == pytest.approx(losses[0], rel=0.002) and losses[1] < math.log(256) - 0.1
