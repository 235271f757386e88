"""The named sets, and the guesses of what comes next, against recordings of real programs."""

import importlib
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_hopper
from tests.support.accuracy import run_with_gradients
from tests.support.samples import SAMPLES, flex_attention, fmha_kvcache_in_e4m3, fmha_with_options
from torch_hopper.aot import kernel_list
from torch_hopper.runtime.op import Call
from torch_hopper.specs.base import HALVES
from torch_hopper.specs.gemm.compositions import dense
from torch_hopper.specs.gemm.kernels import GATED, UNGATED
from torch_hopper.specs.sets import core, everything, for_all_sizes, likely_after

CORE, ALL = set(core()), set(everything())


def subclasses(cls):
    return [member for child in cls.__subclasses__() for member in (child, *subclasses(child))]


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Gives the specs so far, and starts a new list. Ops return zeros, which is quick."""

    def zeros(call):
        return tree_map_only(torch.Tensor, torch.Tensor.zero_, call.allocate())

    for call in subclasses(Call):
        monkeypatch.setattr(call, "reference", zeros)
    path = tmp_path / "kernels.jsonl"
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(path))

    def take():
        specs = kernel_list.read(path)
        assert specs
        path.unlink()
        kernel_list._append_once.cache_clear()
        return specs

    return take


def lacking(kernels, specs):
    return sorted(spec.label for spec in specs if spec not in kernels)


@pytest.mark.parametrize("kernels", [CORE, ALL], ids=["core", "all"])
def test_a_set_holds_the_variants_of_its_kernels(kernels):
    assert not lacking(kernels, {other for spec in kernels for other in spec.variants()})


@pytest.fixture
def example_step(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    llama = importlib.import_module("llama")

    def step(size, ops, **changes):
        config = replace(llama.SIZES[size], layers=1, **changes)
        with torch.autocast("cpu", torch.bfloat16):
            tokens = torch.zeros(config.batch, config.length + 1, dtype=torch.long)
            loss = llama.Llama(config, ops)(tokens)
        loss.backward()

    return step


@pytest.mark.parametrize("ops", ["hopper", "fp8"])
def test_core_serves_the_example(recorded, example_step, ops):
    example_step("tiny", ops)
    example_step("small", ops)
    example_step("1b", ops, length=512, vocabulary=4000)
    assert not lacking(CORE, for_all_sizes(recorded()))


def test_a_short_recording_serves_a_long_run(recorded, example_step):
    example_step("small", "hopper", batch=1, length=8)
    built = for_all_sizes(recorded())
    example_step("small", "hopper")
    assert not lacking(built, recorded())


def test_a_recording_of_split_products_alone_serves_whole_ones(recorded):
    weight = torch.empty(64, 8192, dtype=torch.bfloat16, device="meta")
    torch_hopper.linear(weight.new_empty(1, 8192), weight)
    split = recorded()
    assert [spec.out_dtype for spec in split] == ["float32", "bfloat16"]
    torch_hopper.linear(weight.new_empty(65536, 8192), weight)
    assert not lacking(for_all_sizes(split), recorded())


def test_the_example_has_one_unforeseen_kernel_for_each_op(recorded, example_step):
    example_step("small", "hopper")
    foreseen, unforeseen = set(), []
    for spec in recorded():
        if spec not in foreseen:
            unforeseen.append(spec.kind)
            foreseen.update(likely_after(spec))
    assert unforeseen == [
        "norm_forward",
        "gemm",
        "rope",
        "fmha_forward",
        "gemm",
        "loss_order_tokens",
    ]
    assert len(foreseen) <= 96


def test_no_guess_leaves_the_set_of_all_kernels():
    assert not lacking(ALL, {guess for spec in CORE for guess in likely_after(spec)})


def test_a_gemm_with_any_scheduler_has_a_forecast():
    plain = dense("bfloat16", "bfloat16")
    for scheduler in {spec.scheduler for spec in ALL if spec.kind == "gemm"}:
        assert likely_after(replace(plain, scheduler=scheduler))


def matrix(rows, columns, dtype, is_column_major):
    shape = (columns, rows) if is_column_major else (rows, columns)
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="meta", requires_grad=True)
    return tensor.T if is_column_major else tensor


@pytest.mark.parametrize("dtype", HALVES)
def test_all_serves_products_in_every_layout(recorded, dtype):
    for *layouts, grad_layout in product((False, True), repeat=4):
        x, up, down = map(matrix, (256, 256, 256), (256, 256, 128), [dtype] * 3, layouts)
        ends = torch.empty(2, dtype=torch.int32, device="meta")
        outputs = [
            torch_hopper.linear(x, up),
            torch_hopper.gemm(x, up, out_dtype=torch.float32),
            *torch_hopper.gemm_list([x], [up]),
            torch_hopper.grouped_gemm(x, up.expand(2, -1, -1), ends),
            torch_hopper.grouped_gemm(x, up, ends)[0],
        ]
        for name in (*UNGATED, *GATED):
            outputs.append(torch_hopper.linear_act(x, up, activation=name))
            outputs.append(torch_hopper.mlp(x, up, down if name in GATED else up, activation=name))
        grads = [matrix(*out.shape, dtype, grad_layout).to(out.dtype) for out in outputs]
        torch.autograd.backward(outputs, grads)
    assert not lacking(ALL, recorded())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_serves_a_plain_call_of_every_op(recorded, dtype):
    for sample in SAMPLES:
        if sample not in (fmha_with_options, fmha_kvcache_in_e4m3, flex_attention):
            op, args, options = sample("cpu", dtype, 72)
            run_with_gradients(partial(op, **options), args)
    assert not lacking(ALL, for_all_sizes(recorded()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_serves_masks_of_wide_heads_and_learned_biases(recorded, dtype):
    def train(head_dim, bias):
        q = torch.empty(2, 256, 4, head_dim, dtype=dtype, device="meta", requires_grad=True)
        torch_hopper.fmha(q, q, q, bias=bias).sum().backward()

    for head_dim, queries in product((384, 512), (1, 256)):
        train(head_dim, torch.empty(2, 1, queries, 256, dtype=torch.bool, device="meta"))
    for batch, bias_dtype in product((1, 2), (dtype, torch.float32)):
        train(64, torch.empty(batch, 4, 256, 256, dtype=bias_dtype, device="meta").requires_grad_())
    assert not lacking(ALL, recorded())


def widths(width, hidden, heads, kv_heads, **others):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (width, hidden, heads, kv_heads), strict=True)) | others


FEW_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
DECODERS = {
    "llama": widths(960, 2560, 15, 5),  # SmolLM2-360M
    "qwen3": widths(1024, 3072, 16, 8, head_dim=128),  # 0.6B
    "phi3": widths(3072, 1024, 32, 32),  # mini, with a narrower MLP like the next three
    "gemma2": widths(2304, 1024, 8, 4, head_dim=256),  # 2B
    "gpt_oss": widths(2880, 256, 64, 8, head_dim=64, **FEW_EXPERTS),
    "deepseek_v3": widths(2048, 1024, 16, 16, q_lora_rank=None),  # Moonlight
    "gemma3_text": widths(640, 2048, 4, 1, head_dim=256),  # 270M
    "gpt2": {"n_inner": 64},
}
ENCODERS = {
    "bert": {},
    "electra": widths(384, 1536, 12, 12),  # with MiniLM's heads
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
}


def converted(family, dtype, fp8=False):
    """One layer of it, with weights that are never read."""
    transformers = pytest.importorskip("transformers")
    importlib.import_module("torch_hopper.integrations.transformers").register()
    tokens = {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    settings = (DECODERS | ENCODERS)[family] | tokens
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **settings)
    auto = getattr(transformers, f"AutoModelFor{'Causal' if family in DECODERS else 'Masked'}LM")
    with importlib.import_module("transformers.initialization").no_init_weights():
        model = auto.from_config(
            config, dtype=dtype, attn_implementation="hopper", experts_implementation="eager"
        )
    torch_hopper.convert(model, fp8=fp8)
    return model


def train_and_generate(model):
    tokens = torch.ones(2, 16, dtype=torch.long)
    padding = (torch.arange(16) >= torch.tensor([[0], [5]])).long()
    for mask in (torch.ones_like(padding), padding):
        model.train()(tokens, attention_mask=mask, labels=tokens).loss.backward()
        with torch.no_grad():
            model.eval()(tokens, attention_mask=mask)
        for cache in ("dynamic", "static") if model.can_generate() else ():
            model.generate(
                tokens, attention_mask=mask, max_new_tokens=2, cache_implementation=cache
            )


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", DECODERS | ENCODERS)
def test_core_serves_models_in_bf16(recorded, family, autocast):
    model = converted(family, torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        train_and_generate(model)
    assert not lacking(CORE, recorded())


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_core_serves_optimised_models_and_their_adapters(recorded, family, autocast):
    peft = pytest.importorskip("peft")
    model = converted(family, torch.float32 if autocast else torch.bfloat16)
    torch_hopper.optimize(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        train_and_generate(model)
        train_and_generate(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")))
    assert not lacking(CORE, for_all_sizes(recorded()))


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_core_serves_a_model_in_fp8(recorded, autocast):
    model = converted("llama", torch.float32 if autocast else torch.bfloat16, fp8=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        train_and_generate(model)
    assert not lacking(CORE, recorded())


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "bert"])
def test_all_serves_models_under_fp16_autocast(recorded, family):
    model = converted(family, torch.float32)
    with torch.autocast("cpu", torch.float16):
        train_and_generate(model)
    assert not lacking(ALL, recorded())
