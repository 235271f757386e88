"""`torch_hopper.nn` and `convert`."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call

import torch_hopper
from tests.support.accuracy import assert_follows, randn


def with_parameters(module, x, *parameters):
    names = [name for name, _ in module.named_parameters()]
    return functional_call(module, dict(zip(names, parameters, strict=True)), x)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (64, 40)),
        ("Linear", (64, 40, False)),
        ("RMSNorm", (64, 1e-6)),
        ("RMSNorm", ((5, 64), 1e-2, False)),
        ("LayerNorm", (64,)),
        ("LayerNorm", ((5, 64), 1e-2, True, False)),
    ],
)
def test_follows_the_module_of_pytorch(device, name, args):
    ours, plain = (getattr(package, name)(*args) for package in (torch_hopper.nn, nn))
    ours.load_state_dict(plain.state_dict())
    shapes = (3, 5, 64), *(parameter.shape for parameter in plain.parameters())
    tensors = [randn(*shape, device=device, grad=True) for shape in shapes]
    assert_follows(partial(with_parameters, ours), partial(with_parameters, plain), *tensors)


def test_a_norm_with_an_offset_starts_as_the_identity():
    norm, x = torch_hopper.nn.RMSNorm(8, weight_offset=1.0), torch.randn(3, 8)
    assert not norm.weight.any()
    torch.testing.assert_close(norm(x), nn.RMSNorm(8)(x))


def test_refusals():
    with pytest.raises(ValueError, match="shape of input"):
        torch_hopper.nn.LayerNorm((2, 4))(torch.zeros(4, 2))
    with pytest.raises(ValueError, match="fp8_recipe"):
        torch_hopper.nn.Linear(8, 8, fp8_recipe="column")


def model():
    shared = nn.Linear(64, 64)
    return nn.Sequential(nn.RMSNorm(64), shared, nn.GELU(), nn.LayerNorm(64), shared)


def test_convert_keeps_parameters_hooks_and_results():
    ours, x, calls = model(), torch.randn(3, 64), []
    expected, before = ours(x), ours.state_dict(keep_vars=True)
    ours[0].register_forward_hook(lambda *_: calls.append("hook"))
    report = torch_hopper.convert(ours)
    assert (report.converted, report.skipped) == (["0", "1", "3"], {})
    assert all(type(ours[i]).__module__.startswith("torch_hopper") for i in (0, 1, 3, 4))
    after = ours.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    torch.testing.assert_close(ours(x), expected)
    assert calls == ["hook"]
    assert torch_hopper.convert(ours) == report


def test_a_model_converted_on_meta_can_be_pickled():
    with torch.device("meta"):
        ours = model()
        torch_hopper.convert(ours, fp8=True)
    assert pickle.loads(pickle.dumps(ours))[1].fp8_recipe == "row"


def test_convert_says_what_it_left_alone():
    patched = nn.Linear(8, 8).bfloat16()
    patched.forward = torch.relu
    cases = {
        "class of its own": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8).bfloat16()),
        "has been replaced": patched,
        "float64": nn.LayerNorm(8).double(),
        "kept in fp32": nn.Linear(8, 8),
        "width is 300000": nn.RMSNorm(300_000),
    }
    kinds = list(map(type, cases.values()))
    report = torch_hopper.convert(nn.ModuleDict(cases))
    assert list(map(type, cases.values())) == kinds and not report.converted
    for reason in cases:
        assert reason in report.skipped[reason] and report.skipped[reason] in str(report)


def test_fp8_stays_near_the_16_bit_model(device):
    plain, x = model().to(device, torch.bfloat16), randn(32, 64, device=device)
    ours, direction = copy.deepcopy(plain), randn(32, 64, device=device)
    torch_hopper.convert(ours, fp8=True)
    results = [(m(x), *torch.autograd.grad(m(x), m[1].weight, direction)) for m in (ours, plain)]
    for actual, expected in zip(*results, strict=True):
        assert 0.01 < (actual - expected).norm() / expected.norm() < 0.15


class Named(nn.Linear):
    """A subclass that computes what its base does."""


def test_convert_takes_a_subclass_that_keeps_the_forward():
    layer, x = Named(8, 8), torch.randn(3, 8)
    expected = layer(x)
    assert torch_hopper.convert(layer).converted == [""]
    for twin in (layer, pickle.loads(pickle.dumps(layer))):
        assert isinstance(twin, Named) and isinstance(twin, torch_hopper.nn.Linear)
        torch.testing.assert_close(twin(x), expected)


def test_convert_reaches_under_the_hooks_of_accelerate():
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer, x = hooks.add_hook_to_module(nn.Linear(8, 8), Doubling()), torch.randn(3, 8)
    expected = layer(x)
    torch_hopper.convert(layer)
    torch.testing.assert_close(layer(x), expected)
    assert "Hopper" in hooks.remove_hook_from_module(layer)(x).grad_fn.name()


def test_fp8_spares_adapters():
    peft = pytest.importorskip("peft")
    adapted = peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["0"]), nn.Sequential(nn.Linear(8, 8))
    )
    report = torch_hopper.convert(adapted, fp8=True)
    assert report.without_fp8 == ["0.lora_A.default", "0.lora_B.default"]
    assert adapted[0].base_layer.fp8_recipe == "row" and not adapted[0].lora_A.default.fp8_recipe
