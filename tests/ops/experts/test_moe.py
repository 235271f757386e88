"""`moe`: its values under any routing, its options, and what it keeps."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.support.accuracy import assert_follows, randn, run_with_gradients, widened
from torch_hopper.reference.experts import sort_routes
from torch_hopper.specs.experts import kernels as experts
from torch_hopper.specs.gemm import rules

ACTIVATIONS = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
GATES = {"swiglu": F.silu, "geglu": ACTIVATIONS["gelu_tanh"]}
GPT_OSS = {"interleaved": True, "swiglu_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_offset": 1.0}


def activate(x, activation, interleaved=False, swiglu_limit=None, swiglu_alpha=1, swiglu_offset=0):
    if activation in ACTIVATIONS:
        return ACTIVATIONS[activation](x)
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)
    if swiglu_limit is None:
        return GATES[activation](gate) * up
    gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
    return gate * torch.sigmoid(swiglu_alpha * gate) * (up + swiglu_offset)


def plain_moe(x, weight_in, weight_out, indices, weights, bias_in=None, bias_out=None, **options):
    out = 0 * x.to(torch.promote_types(x.dtype, torch.float32))
    for expert in range(len(weight_in)):
        biases = [
            None if bias is None else bias[expert].to(x.dtype) for bias in (bias_in, bias_out)
        ]
        tokens, slots = (indices == expert).nonzero(as_tuple=True)
        hidden = activate(F.linear(x[tokens], weight_in[expert], biases[0]), **options)
        rows = F.linear(hidden, weight_out[expert], biases[1]) * weights[tokens, slots, None]
        out = out.index_add(0, tokens, rows.to(out.dtype))
    return out.to(x.dtype)


def layer(
    device,
    tokens=70,
    width=72,
    hidden=40,
    experts=3,
    top=2,
    halves=2,
    biases=False,
    dtype=torch.bfloat16,
):
    def parameter(*shape, fan_in=1):
        return (randn(*shape, device=device, dtype=dtype) / max(fan_in, 1) ** 0.5).requires_grad_()

    return [
        parameter(tokens, width),
        parameter(experts, halves * hidden, width, fan_in=width),
        parameter(experts, width, hidden, fan_in=hidden),
        torch.randint(experts, (tokens, top)).to(device),
        torch.rand(tokens, top).to(device).requires_grad_(),
        *[parameter(experts, halves * hidden), parameter(experts, width)] * biases,
    ]


def transposed(weight):
    return weight.detach().mT.contiguous().mT.requires_grad_()


def assert_right(args, **options):
    options = {"activation": "swiglu", **options}

    def floor(result):
        """The router's gradient is fp32, but made of 16-bit terms, and its rows are short."""
        is_routers = result.dtype == torch.float32 and result.numel()
        return torch.finfo(args[0].dtype).eps * result.abs().mean() if is_routers else 0

    functions = (partial(function, **options) for function in (torch_hopper.moe, plain_moe))
    assert_follows(*functions, *args, floor=floor)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATES])
def test_every_activation(device, activation):
    assert_right(
        layer(device, halves=1 + (activation in GATES), biases=True), activation=activation
    )


@pytest.mark.parametrize("limit", [0.0, 7.0])
def test_the_gradient_at_the_limit_is_that_of_clamp(kernel_device, limit):
    """The bias alone is the activation's input, so no rounding moves it off the limit."""
    args = layer(kernel_device, tokens=4, width=16, hidden=16, experts=1, top=1, biases=True)
    values = torch.tensor([limit, -limit, limit * 127 / 128, limit * 129 / 128])
    args[1].data.zero_()
    args[5].data.copy_(torch.cat([values.repeat(4), values.repeat_interleave(4)]))
    options = {"activation": "swiglu", "swiglu_limit": limit, "swiglu_offset": 0.5}
    actual, expected = (
        torch.autograd.grad(function(*args, **options).sum(), args[5])[0]
        for function in (torch_hopper.moe, plain_moe)
    )
    assert torch.equal(actual == 0, expected == 0)


@pytest.mark.parametrize(
    "options",
    [{}, GPT_OSS, {"activation": "geglu", "interleaved": True}, {"activation": "gelu"}],
    ids=str,
)
@pytest.mark.parametrize("flips", [False, True])
def test_both_layouts_and_the_options_of_a_gate(kernel_device, options, flips):
    args = layer(kernel_device, halves=1 + (options.get("activation") != "gelu"), biases=True)
    args[1:3] = map(transposed, args[1:3]) if flips else args[1:3]
    assert_right(args, **options)
    gradients = run_with_gradients(
        partial(torch_hopper.moe, **{"activation": "swiglu", **options}), args
    )[1]
    assert [t.stride() for t in gradients[1:3]] == [t.stride() for t in args[1:3]]


def test_the_reference_has_the_options_of_gpt_oss():
    assert_right(layer("cpu", biases=True), **GPT_OSS)


ROUTINGS = {
    "one expert has all": lambda indices: torch.ones_like(indices),
    "an expert is empty": lambda indices: indices & 2,
    "dropped slots": lambda indices: (
        indices * 2 - 2 + (torch.rand(indices.shape) < 0.1).to(indices.device) * 2**32
    ),
    "all are dropped": lambda indices: indices + 3,
    "int32": lambda indices: (indices - 1).int(),
}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["fused", "gpt-oss"])
def test_any_routing(kernel_device, routing, options):
    args = layer(kernel_device, width=24, hidden=16, biases=True)
    args[3] = ROUTINGS[routing](args[3])
    args[4] = (
        args[4].detach().masked_fill((args[3] < 0) | (args[3] > 2), torch.nan).requires_grad_()
    )
    assert_right(args, **options)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1},
        {"tokens": 5, "top": 9},
        {"width": 13, "hidden": 5},
        {"hidden": 0},
        {"top": 0},
        {"experts": 1},
        {"dtype": torch.float16},
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["fused", "gpt-oss"])
def test_any_size(kernel_device, sizes, options):
    assert_right(
        layer(kernel_device, **{"tokens": 20, "width": 16, "hidden": 8, "biases": True, **sizes}),
        **options,
    )


@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["fused", "gpt-oss"])
def test_wide_experts_take_copies_of_their_rows(kernel_device, monkeypatch, options):
    monkeypatch.setattr(experts, "copies_rows", lambda *_: True)
    args = layer(kernel_device, width=264, hidden=16, biases=True)
    args[3] -= 1
    assert_right(args, **options)


@pytest.mark.parametrize("variant", range(4))
def test_every_tile_and_cluster(kernel_device, monkeypatch, variant):
    def choose(*args):
        plans = list(rules.plans(*args))
        return plans[variant % len(plans)]

    monkeypatch.setattr(rules, "choose", choose)
    tokens, width, hidden = (3000, 520, 392) if kernel_device == "cuda" else (170, 136, 136)
    args = layer(kernel_device, tokens, width, hidden, experts=2)
    args[3][:160, 0] = args[3][:110, 1] = 1  # a group of more blocks than are looked ahead
    assert_right(args)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (37, 5), (700, 35), (4, 2048)])
def test_the_sort_is_stable(kernel_device, tokens, experts):
    tokens *= 40 if kernel_device == "cuda" else 1
    args = layer(kernel_device, tokens, 8, 8, experts, top=3)
    args[3] = torch.randint_like(args[3], -1, experts + 1)
    routing = torch.ops.hopper._moe(*args, None, None, False, activation="swiglu")[1]
    assert torch.equal(routing, sort_routes(args[3], experts))


def assert_right_in_fp8(args, recipe, limit=0.09, **options):
    """Errors are about 0.06, but scatter more in the router's gradient for a few tokens."""
    options = {"activation": "swiglu", **options}
    ours = partial(torch_hopper.moe, fp8_recipe=recipe, **options)
    *actual, grads = run_with_gradients(ours, args)
    exact = run_with_gradients(partial(plain_moe, **options), widened(args), grads)
    for result, expected in zip([*actual[0], *actual[1]], [*exact[0], *exact[1]], strict=True):
        assert (result - expected).norm() <= limit * expected.norm()


@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["plain", "gpt-oss"])
def test_fp8(kernel_device, recipe, options):
    args = layer(kernel_device, 45, 144, 72, biases=True)
    args[3][::7, 0] = -1
    args[1:3] = map(transposed, args[1:3]) if options else args[1:3]
    assert_right_in_fp8(args, recipe, 0.08, **options | ({"swiglu_limit": 7.0} if options else {}))


@pytest.mark.parametrize("routing", ["one expert has all", "all are dropped"])
def test_fp8_with_empty_experts_and_many_tiles(kernel_device, routing):
    args = layer(kernel_device, 150, 32, 16, halves=1)
    args[3] = ROUTINGS[routing](args[3])
    assert_right_in_fp8(args, "block", activation="gelu")


def test_fp8_with_frozen_experts_and_without_a_gradient(kernel_device):
    args = layer(kernel_device, 20, 32, 16)
    args[1:3] = map(torch.detach, args[1:3])
    assert_right_in_fp8(args, "row")
    call = partial(torch_hopper.moe, *args, activation="swiglu", fp8_recipe="row")
    assert torch.equal(call(), torch.no_grad()(call)())


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize(
    "sizes", [(1, 2048, 768, 40), (5000, 2048, 768, 40), (3000, 720, 1456, 4)], ids=str
)
def test_fp8_at_the_sizes_of_a_model(recipe, sizes):
    assert_right_in_fp8(layer("cuda", *sizes, top=8, biases=True), recipe)


def test_fp32_biases_as_autocast_leaves_them(kernel_device):
    args = layer(kernel_device, tokens=20, biases=True)
    args[5:] = (bias.detach().float().requires_grad_() for bias in args[5:])
    assert_right(args)


def test_leading_dimensions_autocast_and_frozen_tensors(device):
    x, *others = layer(device, tokens=12, dtype=torch.float32)
    narrow = [t.detach().bfloat16() for t in (x, *others[:2])]
    expected = torch_hopper.moe(*narrow, *others[2:], activation="swiglu")
    with torch.autocast(device, torch.bfloat16):
        slots = (t.unflatten(0, (3, 4)) for t in others[2:])
        out = torch_hopper.moe(
            x.detach().unflatten(0, (3, 4)), *others[:2], *slots, activation="swiglu"
        )
    assert torch.equal(out, expected.unflatten(0, (3, 4)))
    out.sum().backward()
    assert others[0].grad.dtype == torch.float32 and others[0].grad.any()


def test_no_output_of_an_expert_is_saved(device):
    args, saved = layer(device, tokens=400, width=256, hidden=8, top=4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        torch_hopper.moe(*args, activation="swiglu")
    assert max(saved) == args[0].numel()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7, 64, 5000])
@pytest.mark.parametrize("hidden", [512, 768])
def test_the_sizes_of_a_model(tokens, hidden):
    assert_right(layer("cuda", tokens, 2048, hidden, experts=16, top=8))


@pytest.mark.gpu
@pytest.mark.huge
def test_over_two_billion_elements_in_the_experts_outputs():
    args = layer("cuda", 4, 4096, 64, experts=4, top=8)
    many = [
        t if t.dim() == 3 else t.detach().repeat(17_000, 1).requires_grad_(t.requires_grad)
        for t in args
    ]
    out = torch_hopper.moe(*many, activation="swiglu")
    grad = torch.autograd.grad(out, many[0], out.detach())[0]
    torch.testing.assert_close(out[-4:], torch_hopper.moe(*args, activation="swiglu"))
    assert torch.equal(out[-4:], out[:4]) and torch.equal(grad[-4:], grad[:4])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({1: lambda t: t[:, 1:]}, {}, "shape of weight_in"),
        ({2: lambda t: t[:, 1:]}, {}, "shape of weight_out"),
        ({2: lambda t: t.half()}, {}, "dtype of weight_out"),
        ({3: lambda t: t.float()}, {}, "dtype of expert_indices"),
        ({3: lambda t: t[1:]}, {}, "shape of expert_indices"),
        ({4: lambda t: t[:, 1:]}, {}, "shape of expert_weights"),
        ({5: lambda t: t[0]}, {}, "shape of bias_in"),
        ({2: lambda t: t[:1].expand(2049, -1, -1)}, {}, "number of experts is 2049"),
        ({}, {"activation": "tanh"}, "activation is 'tanh'"),
        ({}, {"fp8_recipe": "tensor"}, "fp8_recipe is 'tensor'"),
        ({}, {"activation": "geglu", "swiglu_limit": 7.0}, "swiglu option"),
        ({}, {"activation": "relu", "interleaved": True}, "a gated one"),
        ({}, {"swiglu_limit": -1.0}, "swiglu_limit is -1"),
    ],
)
def test_bad_arguments_are_named(device, change, options, message):
    args = [change.get(i, lambda t: t)(t) for i, t in enumerate(layer(device, biases=True))]
    with pytest.raises(ValueError, match=message):
        torch_hopper.moe(*args, **{"activation": "swiglu", **options})
