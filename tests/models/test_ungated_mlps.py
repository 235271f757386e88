"""MLPs without a gate, and GPT-2's transposed layers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.accuracy import assert_accurate
from tests.support.optimized_models import assert_steps_alike, build, calls, step, tokens
from torch_hopper import optimize, restore
from torch_hopper.blocks import fp8_rule

ACT2FN = pytest.importorskip("transformers.activations").ACT2FN
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D


class Block(nn.Module):
    def __init__(self, act, bias=True):
        super().__init__()
        self.last, self.act, self.first = nn.Linear(128, 48, bias), act, nn.Linear(64, 128, bias)

    def forward(self, x):
        return self.last(self.act(self.first(x)))


def results(model, x):
    torch.manual_seed(1)
    out = model(x := x.detach().to(next(model.parameters())).requires_grad_())
    weights = torch.linspace(-1, 1, out.numel(), device=x.device).view_as(out)
    return out, *torch.autograd.grad((out * weights).sum(), [x, *model.parameters()])


def assert_alike(ours, plain, is_fused=True):
    x = torch.randn(2, 9, 64) * 3
    torch.testing.assert_close(results(ours, x), results(plain, x), rtol=1e-4, atol=1e-5)
    assert ("_gated_mlp" in calls(lambda: ours(x))) == is_fused


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_python", "relu2", "relu", "silu"])
def test_an_mlp_is_found_by_its_parts(name):
    plain = Block(ACT2FN[name], bias=name != "relu2")
    report = optimize(ours := copy.deepcopy(plain))
    assert report.fused[""] == "MLP" and not report.skipped
    assert_alike(ours, plain)


@pytest.mark.parametrize(
    "act",
    [
        ACT2FN["quick_gelu"],
        ACT2FN["gelu_10"],
        nn.LeakyReLU(1e-9),
        lambda x: F.gelu(x.detach()) + 0 * x,
    ],
)
def test_other_activations_are_left(act):
    report = optimize(block := copy.deepcopy(plain := Block(act)))
    assert "" not in report.fused | report.skipped
    assert_alike(block, plain, False)


def test_later_changes_act():
    plain = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64), nn.Dropout(0.3))
    optimize(ours := copy.deepcopy(plain))
    assert_alike(pickle.loads(pickle.dumps(ours)), plain)
    assert_alike(torch.compile(ours, backend="aot_eager", fullgraph=True), plain)
    changes = [
        (lambda model: setattr(model[1], "approximate", "tanh"), True),
        (lambda model: model.insert(2, nn.Dropout(0.5)), False),
        (nn.Module.eval, True),
        (lambda model: model[0].register_forward_hook(lambda _, args, out: 2 * out), False),
    ]
    for change, is_fused in changes:
        change(ours), change(plain)
        assert_alike(ours, plain, is_fused)
    assert_alike(ours[:2], plain[:2], False)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear, lambda k, n: Conv1D(n, k)], ids=["linear", "conv1d"])
def test_accuracy_of_the_kernels(kernel_device, layer, autocast):
    plain = nn.Sequential(layer(64, 128), nn.GELU("tanh"), layer(128, 64))
    exact = copy.deepcopy(plain.to(kernel_device, torch.bfloat16)).double()
    optimize(ours := copy.deepcopy(plain := plain.float() if autocast else plain))
    x = torch.randn(2, 20, 64).bfloat16()
    with torch.autocast(kernel_device, torch.bfloat16, autocast):
        found = [results(model, x) for model in (ours, exact, plain)]
    for three in zip(*found, strict=True):
        assert_accurate(*three, 3)


def test_fp8(monkeypatch):
    plain, x = Block(nn.GELU()).bfloat16(), torch.randn(32, 64)
    optimize(ours := copy.deepcopy(plain), fp8=True)
    monkeypatch.setattr(fp8_rule, "fp8_gain", lambda *_: 1)
    for actual, expected in list(zip(results(ours, x), results(plain, x), strict=True))[:3]:
        assert 0.01 < (actual - expected).norm() / expected.norm() < 0.15


@pytest.mark.parametrize("family", ["gpt2", "nemotron", "phi"])
def test_a_language_model(family):
    plain = build(family, **{"attn_pdrop": 0.0} if family == "gpt2" else {})
    report = optimize(ours := copy.deepcopy(plain))
    assert [*report.fused.values()].count("MLP") == 2 and not report.largest_costs, str(report)
    assert_steps_alike(ours, plain)
    made = calls(lambda: step(ours, tokens()))
    assert made["_gated_mlp"] == 2 and not made.keys() & {"aten::addmm", "aten::linear"}
    restore(ours)
    assert [*map(type, ours.modules())] == [*map(type, plain.modules())]


def test_adapters_on_transposed_layers():
    peft = pytest.importorskip("peft")
    plain = build("gpt2", attn_pdrop=0.0)
    optimize(ours := copy.deepcopy(plain))
    options = {"target_modules": ["c_fc", "c_attn"], "fan_in_fan_out": True}
    models = []
    for model in (ours, plain):
        torch.manual_seed(2)
        models += [peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))]
    assert_steps_alike(*models)
