"""Hybrid models: their token mixers, and the attention with an output gate beside them."""

import copy
import inspect
import pickle
import sys
from itertools import accumulate, pairwise
from unittest.mock import patch

import pytest
import torch

from tests.support.hybrid_models import HYBRIDS, hybrid, hybrid_pair
from tests.support.optimized_models import assert_steps_alike, build, calls, step, tokens
from torch_hopper import optimize, restore
from torch_hopper.integrations.transformers import documents
from torch_hopper.models.transformers.mixers.mixer import FusedMixer

SCANS = dict.fromkeys(["qwen3_5_text", "qwen3_next", "kimi_linear"], "gated_delta_rule")
SCANS |= dict.fromkeys(["nemotron_h", "granitemoehybrid"], "mamba2_scan")
SCANS |= {"lfm2": "causal_conv1d"}
TAME = {"rms_norm_eps": 1e-2}  # a new delta rule's output is tiny, and its norm magnifies rounding
each_family = pytest.mark.parametrize("family", HYBRIDS)


def short():
    return tokens()[:, :12]


def mixer_of(model):
    return next(x for x in model.modules() if any(type(y) is torch.nn.Conv1d for y in x.children()))


def logits(model, ids, **inputs):
    return model(input_ids=ids, **inputs).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@each_family
def test_a_step_is_the_plain_models_with_padding_and_with_a_cache(family):
    ours, plain, report = hybrid_pair(family)
    kinds = list(report.fused.values())
    assert kinds.count("token mixer") == 1, str(report)
    assert kinds.count("decoder layer") == len(ours.model.layers), str(report)
    ids, mask = short(), torch.ones(2, 12, dtype=torch.long)
    mask[0, 8:] = mask[1, 3:5] = 0
    for inputs in ({}, {"attention_mask": mask}, {"attention_mask": mask, "use_cache": True}):
        assert_steps_alike(ours, plain, ids, **inputs)
        with torch.no_grad():
            found = calls(lambda: ours(ids, **inputs))  # noqa: B023
        found["causal_conv1d"] += found["_gated_conv1d"]
        assert found[SCANS[family]] == found["causal_conv1d"] == 1
        assert not found["aten::conv1d"]


@each_family
def test_the_documents_of_a_packed_batch_stay_apart(family):
    ours, plain, _ = hybrid_pair(family)
    ids, lengths = short()[:1], [5, 1, 6]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    expected = torch.cat([logits(plain, ids[:, a:b]) for a, b in pairwise(bounds.tolist())], 1)
    expected.square().sum().backward()
    positions = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    numbers = {"seq_idx": torch.repeat_interleave(torch.tensor(lengths)).int()[None]}
    offsets = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    for inputs in (numbers, offsets, positions | {"use_cache": True}, positions):
        assert_close(actual := logits(ours, ids, **inputs), expected)
    actual.square().sum().backward()
    for x, y in zip(mixer_of(ours).parameters(), mixer_of(plain).parameters(), strict=True):
        torch.testing.assert_close(x.grad, y.grad, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        twice = logits(ours, ids.expand(2, -1), **positions)
    assert_close(twice, expected.expand(2, -1, -1))


def cache_of(output):
    return next(output[name] for name in ("cache", "past_key_values") if name in output)


def continued(model, ids, cache, **inputs):
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(ids, use_cache=True, **{name: cache}, **inputs)


@each_family
@torch.no_grad()
def test_a_cache_takes_a_prompt_its_continuation_and_single_tokens(family):
    ours, plain, _ = hybrid_pair(family)
    ids, cache, plain_cache = short(), None, None
    for start, end in pairwise([0, 2, 9, 10, 11]):
        actual = continued(ours.eval(), ids[:, start:end], cache)
        expected = continued(plain.eval(), ids[:, start:end], plain_cache)
        cache, plain_cache = cache_of(actual), cache_of(expected)
        assert_close(actual.logits, expected.logits)
    assert calls(lambda: continued(ours, ids[:, 11:], cache))[SCANS[family]] == 1
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    options["attention_mask"] = (torch.arange(12) >= torch.tensor([[0], [4]])).long()
    assert torch.equal(ours.generate(ids, **options), plain.generate(ids, **options))


def test_a_packed_batch_cannot_continue_a_cache():
    ours, ids = hybrid_pair("qwen3_5_text")[0], short()[:1]
    cache = cache_of(continued(ours, ids, None))
    with pytest.raises(ValueError, match="use_cache=False"):
        continued(ours, ids, cache, seq_idx=(torch.arange(12) // 6)[None])


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "nemotron_h"])
def test_adapters_and_gradient_checkpointing(family):
    peft = pytest.importorskip("peft")
    model = hybrid(family)
    targets = [name for name, _ in mixer_of(model).named_children() if "in_proj" in name]
    targets += ["q_proj", "v_proj"] + ["out_proj"] * (family != "nemotron_h")
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    plain = peft.get_peft_model(model, config)
    ours = copy.deepcopy(plain)
    assert "token mixer" in optimize(ours).fused.values()
    assert_steps_alike(ours, plain, short())
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_steps_alike(ours, plain, short())


def test_each_layer_of_qwen3_5_is_one_node():
    ours, _, report = hybrid_pair("qwen3_5_text")
    assert report.fused["model.layers.1.self_attn"] == "attention" and not report.skipped
    ends = []
    for layer in ours.model.layers:
        layer.register_forward_hook(lambda _, args, out: ends.append((args[0], out)))
    ours(short())
    assert len(ends) == 2
    for x, out in ends:
        assert type(out.grad_fn).__name__ == "HopperBlockBackward"
        assert x.grad_fn in dict(out.grad_fn.next_functions)


@each_family
def test_a_step_reads_no_mask_on_the_device(family):
    ours, ids = hybrid_pair(family)[0], short()
    with torch.inference_mode():
        expected = logits(ours, ids)
    assert_close(logits(ours, ids), expected)
    assert not calls(lambda: ours(ids))["aten::all"]


def test_attention_with_a_gate_reads_positions_on_three_axes():
    ours, plain, _ = hybrid_pair("qwen3_5_text")
    assert_steps_alike(ours, plain, short(), position_ids=torch.randint(50, (3, 2, 12)))


def doubled(function):
    return lambda *args, **keywords: tuple(
        x if x is None else 2 * x for x in function(*args, **keywords)
    )


def clamped(function):
    return lambda x, mask: function(x, mask).clamp(-0.5, 0.5)


def by_length(function):
    return lambda x, mask: function(x, mask) * (2 if x.shape[1] > 10 else 1)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("apply_mask_to_padding_states", clamped),
        ("apply_mask_to_padding_states", by_length),
        ("torch_chunk_gated_delta_rule", doubled),
        ("l2norm", lambda function: lambda x, **options: x / 4),
    ],
)
def test_a_function_that_is_changed_later_takes_effect(name, change, monkeypatch):
    (ours, plain, _), ids = hybrid_pair("qwen3_5_text"), short()
    for model in (ours, plain):
        mixer_of(model).norm.variance_epsilon = 1.0  # which lets the scan's scale show
    before, home = logits(ours, ids), sys.modules[type(plain).__module__]
    monkeypatch.setattr(home, name, change(getattr(home, name)))
    assert not torch.allclose(logits(plain, ids), before, atol=1e-3)
    assert_close(logits(ours, ids), logits(plain, ids))


@pytest.mark.parametrize(
    "change",
    [
        lambda mixer: setattr(mixer, "activation", "tanh"),
        lambda mixer: setattr(mixer.norm, "activation", "sigmoid"),
        lambda mixer: mixer.norm.register_forward_hook(lambda _, args, out: out + args[1]),
        lambda mixer: mixer.in_proj_ba.register_forward_hook(lambda _, args, out: out.flip(-1)),
        lambda mixer: mixer.register_forward_hook(lambda _, args, out: -out),
        lambda mixer: torch.nn.utils.parametrizations.weight_norm(mixer.conv1d),
    ],
)
def test_a_mixer_that_is_changed_later_stays_right_and_on_our_scan(change):
    (ours, plain, _), ids = hybrid_pair("qwen3_next"), short()
    logits(ours, ids)
    for model in (ours, plain):
        change(mixer_of(model))
    assert_steps_alike(ours, plain, ids)
    assert calls(lambda: ours(ids))["_gated_delta_rule_keeping"] == 1


def test_the_report_says_why_a_mixer_is_no_block_or_is_left():
    report = optimize(hybrid("nemotron_h", mamba_hidden_act="relu"), skip=["*.up_proj"])
    assert report.fused["model.layers.0.mixer"].startswith("token mixer, around its own forward")
    assert report.largest_costs == ("matrix products in model.layers.1.mixer.up_proj",)
    model = build("mamba", state_size=4)
    assert "which no kernel computes" in optimize(model).skipped["backbone.layers.0.mixer"]


def test_a_pickle_is_optimised_too_and_can_be_restored():
    ours, plain, _ = hybrid_pair("lfm2")
    ours(short())
    twin = pickle.loads(pickle.dumps(ours))
    assert isinstance(mixer_of(twin), FusedMixer)
    assert_steps_alike(twin, plain, short())
    restore(twin)
    assert list(map(type, twin.modules())) == list(map(type, plain.modules()))


@pytest.mark.parametrize(("family", "use_cache"), [("qwen3_5_text", False), ("nemotron_h", True)])
def test_a_compiled_model_is_one_graph_and_keeps_documents_apart(family, use_cache):
    (ours, _, _), ids, graphs = hybrid_pair(family), short(), []
    inputs = {"position_ids": (torch.arange(12) % 7)[None], "use_cache": use_cache}
    compiled = torch.compile(
        ours.model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with patch.object(documents, "max_documents", 3):
        assert_close(compiled(ids, **inputs)[0], ours.model(ids, **inputs)[0])
    (graph,) = graphs
    assert SCANS[family] in graph.code and "causal_conv1d" in graph.code


def test_a_graph_outlives_a_new_trial_of_the_same_code(monkeypatch):
    (ours, plain, _), x, graphs = hybrid_pair("qwen3_5_text"), torch.randn(2, 12, 64), []

    def importing(graph, _):
        monkeypatch.setattr(torch, f"submodule{len(graphs)}", torch, raising=False)
        return graphs.append(graph) or graph

    compiled = torch.compile(mixer_of(ours), fullgraph=True, backend=importing)
    for _ in range(2):
        assert_close(compiled(x), mixer_of(plain)(x))
    assert len(graphs) == 1


def losses(model, batches, dtype=None):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for ids in batches:
        optimizer.zero_grad()
        with torch.autocast(ids.device.type, dtype, enabled=dtype is not None):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found).cpu()


def counting(steps, batch, length, device="cpu"):
    """Each row counts with a stride of its own, which a model must read from the context."""
    starts, strides = torch.randint(1, 5, (2, steps, batch, 1))
    return ((starts + strides * torch.arange(length)) % 50 + 2).to(device)


def test_the_loss_follows_the_plain_models():
    (ours, plain, _), batches = hybrid_pair("qwen3_5_text"), counting(10, 2, 12)
    expected = losses(plain, batches)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(losses(ours, batches), expected, rtol=1e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_the_loss_follows_the_plain_models_for_200_steps(family):
    (ours, plain, _), batches = hybrid_pair(family), counting(200, 4, 80, "cuda")
    actual, expected = (losses(x.cuda(), batches, torch.bfloat16) for x in (ours, plain))
    assert expected[-20:].mean() < 0.2 * expected[0]
    means = (x.view(10, 20).mean(1) for x in (actual, expected))
    torch.testing.assert_close(*means, rtol=0.05, atol=0.01)


def errors_in_bf16(family, device, length, **inputs):
    """Of our gradients and the plain model's. Ours come from a launch plan."""
    exact, ids = hybrid(family, **TAME).bfloat16().float(), counting(1, 2, length, device)[0]
    exact.to(device)
    ours, plain = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    optimize(ours)
    first, actual, rounded, expected = (
        step(model, ids, **inputs)[1].float() for model in (ours, ours, plain, exact)
    )
    return [((x - expected).norm() / expected.norm()).item() for x in (rounded, first, actual)]


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_kernels_are_as_accurate_as_the_plain_model(family, use_cache):
    plain, *ours = errors_in_bf16(family, "cuda", 150, use_cache=use_cache)
    assert max(ours) <= 2 * plain + 0.01


@pytest.mark.gpu
@each_family
@torch.no_grad()
def test_the_kernels_decode_and_keep_documents_apart(family):
    ours, ids = hybrid_pair(family, **TAME)[0].to("cuda", torch.bfloat16).eval(), tokens("cuda")
    expected = logits(ours, ids).float()
    positions = torch.arange(ids.shape[1], device="cuda").repeat(2)[None]
    packed = logits(ours, ids.view(1, -1), position_ids=positions).view_as(expected)
    prompt = continued(ours, ids[:, :-1], None)
    decoded = torch.cat([prompt.logits, continued(ours, ids[:, -1:], cache_of(prompt)).logits], 1)
    for actual in (packed, decoded):
        assert (actual - expected).norm() < 0.03 * expected.norm()
