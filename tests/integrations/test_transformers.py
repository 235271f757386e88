"""Converted transformers models with our attention, against their eager selves."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torch_hopper
from tests.support.accuracy import assert_accurate
from torch_hopper.nn import adoption

transformers = pytest.importorskip("transformers")

from torch_hopper.integrations.transformers import register  # noqa: E402

LENGTH, VOCABULARY = 24, 128
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Every token takes every expert, so that no rounding error changes a router's choice.
FAMILIES = {
    "llama": {"head_dim": 64},
    "qwen3": {"head_dim": 64},
    "gemma2": {
        "head_dim": 128,
        "sliding_window": 7,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 16,
    },
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": 7,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
}
MAIN_FAMILIES = ["llama", "gemma2", "gpt_oss"]


@pytest.fixture(autouse=True)
def _registered():
    register()


def models(family, device="cpu", auto=transformers.AutoModelForCausalLM, **settings):
    """Ours, and the eager model in fp32 and in bf16. In fp64, eager padding gives NaN."""
    config = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES.get(family, {}) | settings
    )
    plain = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) * (1 if "sinks" in name else 0.2)
    plain.to(device, torch.bfloat16).eval()
    ours = copy.deepcopy(plain)
    ours.set_attn_implementation("hopper")
    assert ours.config._attn_implementation == "hopper"
    torch_hopper.convert(ours)
    return ours, copy.deepcopy(plain).float(), plain


def tokens(device="cpu", batch=2):
    return torch.randint(2, VOCABULARY, (batch, LENGTH)).to(device)


def padding(side, device="cpu"):
    mask = torch.ones(2, LENGTH, dtype=torch.long, device=device)
    mask[0, slice(9) if side == "left" else slice(-9, None)] = 0
    return mask


def training_step(model, run):
    """The logits, and the gradients of the matrices and of the vectors."""
    logits = run(model.train())
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(
        logits, parameters, direction.to(logits), materialize_grads=True
    )
    by_rank = ([g.flatten() for g in gradients if (g.dim() == 1) == flat] for flat in (False, True))
    return logits.detach(), *map(torch.cat, by_rank)


def assert_trains_alike(trio, run, run_plain=None):
    steps = [training_step(trio[0], run), *(training_step(m, run_plain or run) for m in trio[1:])]
    for name, factor, *results in zip(
        ("logits", "matrices", "vectors"), (2, 3, 3), *steps, strict=True
    ):
        assert_accurate(*results, factor, name)


def called_ops(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events() if event.name.startswith("hopper::fmha")}


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_training(family, side):
    ids, mask = tokens(), side and padding(side)
    real = torch.ones_like(ids, dtype=torch.bool) if side is None else mask.bool()
    assert_trains_alike(models(family), lambda model: model(ids, mask).logits[real])


DOCUMENTS = [[10, 1, 13], [24]]


def packed_positions(device="cpu"):
    rows = [torch.cat([torch.arange(length) for length in row]) for row in DOCUMENTS]
    return torch.stack(rows).to(device)


def by_document(ids):
    def run(model):
        documents = ids.view(1, -1).split([length for row in DOCUMENTS for length in row], 1)
        logits = torch.cat([model(document).logits for document in documents], 1)
        return logits.view(*ids.shape, -1)

    return run


@pytest.mark.parametrize("told_by", ["positions", "positions beside a cache", "bounds"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_do_not_see_each_other(family, told_by):
    ids = tokens()
    inputs = {"position_ids": packed_positions(), "use_cache": "cache" in told_by}
    if told_by == "bounds":
        bounds = torch.tensor([0, 10, 11, 24, 48])
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    trio = models(family)
    assert_trains_alike(trio, lambda model: model(ids, **inputs).logits, by_document(ids))
    assert called_ops(lambda: trio[0](ids, **inputs)) == {"hopper::fmha_varlen"}


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("step", [4, -1], ids=["a gap", "a repeat"])
def test_positions_that_do_not_fall_back_act_as_in_eager_attention(step, use_cache):
    """Beside a cache it sees one text. Without one, transformers itself starts a document."""
    ids, positions = tokens(), torch.arange(LENGTH) + step * (torch.arange(LENGTH) > 9)
    inputs = {"position_ids": positions[None], "use_cache": use_cache}
    assert_trains_alike(models("llama"), lambda model: model(ids, **inputs).logits)


@pytest.mark.parametrize("compiles", [False, True])
def test_packed_documents_in_an_encoder(compiles):
    trio = models("modernbert", auto=transformers.AutoModelForMaskedLM, local_attention=8)
    ids, positions = tokens(), packed_positions()

    def run(model):
        return model(ids, position_ids=positions).logits

    ours = torch.compile(run, backend="aot_eager", fullgraph=True) if compiles else run
    assert_trains_alike(trio, ours, run)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_compiled_training(family, device):
    ids, trio = tokens(device), models(family, device)
    if family == "gpt_oss":  # its loop over the experts cannot be traced
        trio[0].set_experts_implementation("batched_mm")
    # Inductor takes seconds for each model, so it gets one.
    backend = "inductor" if family == "llama" else "aot_eager"
    inputs = {"position_ids": packed_positions(device), "use_cache": False}

    def run(model):
        return torch.compile(model, backend=backend, fullgraph=True)(ids, **inputs).logits

    assert_trains_alike(trio, run, by_document(ids))


@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_compiled_training_with_padding_and_checkpointing():
    """The setting is for transformers' own attention layers, which set a global."""
    ids, mask, trio = tokens(), padding("left"), models("gemma2")
    trio[0].gradient_checkpointing_enable()

    def run(model):
        return model(ids, mask, use_cache=False).logits[:, 9:]

    assert_trains_alike(trio, torch.compile(run, backend="aot_eager", fullgraph=True), run)


def test_a_graph_refuses_more_documents_than_it_has_room_for():
    register(max_documents=0)
    ids, model = tokens(), torch.compile(models("llama")[0], backend="aot_eager", fullgraph=True)
    whole = torch.arange(LENGTH).repeat(2, 1)
    model(ids, position_ids=whole, use_cache=False)
    assert called_ops(lambda: model(ids, position_ids=whole, use_cache=False)) == {"hopper::fmha"}
    with pytest.raises(RuntimeError, match="max_documents"):
        model(ids, position_ids=packed_positions(), use_cache=False)


def assert_generates_alike(trio, ids, mask, **options):
    """The eager models read the generated text in one pass, so a close call cannot part them."""
    steps = 4
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    made = trio[0].generate(
        ids, attention_mask=mask, max_new_tokens=steps, do_sample=False, **options
    )
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    inputs = made.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        expected = [model(*inputs).logits[:, -steps:] for model in trio[1:]]
    assert_accurate(torch.stack(made.logits, 1).bfloat16(), *expected)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_generate(family, device):
    ids, trio = tokens(device), models(family, device)
    for mask in (torch.ones_like(ids), padding("left", device)):
        assert_generates_alike(trio, ids, mask)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_with_each_cache(family, cache):
    ids, trio = (
        tokens(),
        models(family, sliding_window=26) if family == "gemma2" else models(family),
    )
    for mask in (torch.ones_like(ids), padding("left")):
        assert_generates_alike(trio, ids, mask, cache_implementation=cache)


def test_compiled_generation_with_a_static_cache():
    ids, trio = tokens(), models("llama")
    trio[0].forward = torch.compile(trio[0].forward, backend="aot_eager", fullgraph=True)
    assert_generates_alike(trio, ids, padding("left"), cache_implementation="static")


def test_dropout_acts_only_in_training():
    ids, (model, *_) = tokens(), models("llama", attention_dropout=0.5)

    def logits(seed):
        torch.manual_seed(seed)
        return model(ids).logits

    assert torch.equal(logits(0), logits(1))
    model.train()
    assert torch.equal(logits(0), logits(0)) and not torch.equal(logits(0), logits(1))


def test_a_custom_mask_replaces_the_causal_one():
    ids, visible = tokens(), (torch.rand(2, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH).bool()
    mask = torch.where(visible, 0, -1e4)
    assert_trains_alike(models("llama"), lambda model: model(ids, mask.to(model.dtype)).logits)


def test_chunked_attention():
    settings = {"attention_chunk_size": 5, "intermediate_size_mlp": 64, "moe_layers": []}
    ids, trio = tokens(), models("llama4_text", head_dim=16, **settings)
    assert_trains_alike(trio, lambda model: model(ids).logits)


@pytest.mark.parametrize("side", [None, "right"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders(family, side):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    settings = {"local_attention": 8} if family == "modernbert" else no_dropout
    ids, trio = tokens(), models(family, auto=transformers.AutoModelForMaskedLM, **settings)
    assert_trains_alike(trio, lambda model: model(ids, side and padding(side)).logits[:, :-9])


def test_what_cannot_be_honoured_raises():
    ids, (model, *_) = tokens(), models("llama")
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    bounds = torch.tensor([0, 10, 48])
    with pytest.raises(ValueError, match="packed batch"):
        model(ids, padding("left"), cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)


@pytest.mark.parametrize("family", FAMILIES)
def test_convert_reaches_every_norm_and_linear_layer(family):
    ours, _, plain = models(family)
    for module, before in zip(ours.modules(), plain.modules(), strict=True):
        name = type(before).__name__
        assert isinstance(module, type(before)) and type(module).__name__ == name
        assert isinstance(module, torch_hopper.nn.RMSNorm) == name.endswith("Norm")
        assert isinstance(module, torch_hopper.nn.Linear) == name.endswith("Linear")
    assert list(ours.state_dict()) == list(plain.state_dict())
    assert ours.model.norm.weight_offset == (family == "gemma2")


def test_a_converted_norm_survives_copies_and_pickles():
    ids, (ours, _, _) = tokens(), models("gemma2")
    report, kind = torch_hopper.convert(ours), type(ours.model.norm)
    assert "model.norm" in report.converted and not report.skipped
    stored = pickle.dumps(ours)
    for twin in (copy.deepcopy(ours), pickle.loads(stored)):
        assert type(twin.model.norm) is kind and torch.equal(twin(ids).logits, ours(ids).logits)
    adoption.adopted.cache_clear()  # as in a new process
    assert torch.equal(pickle.loads(stored)(ids).logits, ours(ids).logits)
    fresh, x = kind(8, eps=1e-3), torch.randn(3, 8)
    torch.testing.assert_close(fresh(x), torch.nn.functional.rms_norm(x, (8,), eps=1e-3))


def test_a_subclass_of_layer_norm_without_a_bias_is_converted():
    class CastingLayerNorm(torch.nn.LayerNorm):
        __module__ = "transformers_modules.casting"

        def forward(self, rows):
            return super().forward(rows).to(rows.dtype)

    norm, x = CastingLayerNorm(8, bias=False), torch.randn(3, 8)
    expected = norm(x)
    assert torch_hopper.convert(norm).converted == [""]
    for module in (norm, type(norm)(8, bias=False)):
        torch.testing.assert_close(module(x), expected)


def test_convert_leaves_a_norm_that_fails_on_the_samples():
    class StrictRMSNorm(type(models("llama")[2].model.norm)):
        __module__ = "transformers_modules.strict"

        def forward(self, rows):
            raise ValueError("it takes matrices")

    assert "fails on sample inputs" in torch_hopper.convert(StrictRMSNorm(8)).skipped[""]


def test_convert_leaves_a_norm_that_computes_something_else():
    class ScaledRMSNorm(type(models("llama")[2].model.norm)):
        __module__ = "transformers_modules.scaled"

        def forward(self, rows):
            return 2 * super().forward(rows)

    assert "something other" in torch_hopper.convert(ScaledRMSNorm(8)).skipped[""]


def test_fp8_spares_the_output_head():
    model = models("llama")[2]
    assert torch_hopper.convert(model, fp8=True).without_fp8 == ["lm_head"]
    assert model.lm_head.fp8_recipe is None and model.model.layers[0].mlp.up_proj.fp8_recipe


def test_pretrained_gpt2():
    name = "openai-community/gpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="hopper"
        )
    except OSError:
        pytest.skip("needs the weights of GPT-2")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["The capital of France is", "Hello"], padding=True, return_tensors="pt")
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    plain = copy.deepcopy(model)
    plain.set_attn_implementation("eager")
    assert "transformer.ln_f" in torch_hopper.convert(model).converted
    made, expected = (m.generate(**batch, **options) for m in (model, plain))
    assert torch.equal(made.sequences, expected.sequences)
    torch.testing.assert_close(made.logits, expected.logits, rtol=1e-4, atol=1e-3)


def test_a_model_spread_over_devices(device):
    """On a GPU the first layer stays on the CPU. Without one, meta is the second device."""
    hooks = pytest.importorskip("accelerate.hooks")
    ids, mask, (ours, exact, plain) = tokens(), padding("left"), models("llama")
    second = "meta" if device == "cpu" else device
    for module in (ours.model.layers[1], ours.model.norm, ours.lm_head):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(second, place_submodules=True))
    with torch.no_grad():
        logits = ours(ids, mask, use_cache=False).logits
        assert logits.device.type == second
        if device != "cpu":
            expected = (model(ids, mask).logits[:, 9:] for model in (exact, plain))
            assert_accurate(logits[:, 9:].cpu(), *expected)


def test_under_mixed_precision_fsdp_only_one_layer_counts_the_documents():
    ids, (model, *_) = tokens(), models("llama")
    inputs = {"position_ids": packed_positions(), "use_cache": False}
    expected = model(ids, **inputs).logits
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, policy = dist.init_device_mesh("cpu", (1,)), MixedPrecisionPolicy(torch.bfloat16)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert torch.equal(model(ids, **inputs).logits, expected)
    finally:
        dist.destroy_process_group()
    assert sum(event.name == "aten::searchsorted" for event in profile.events()) == 1
