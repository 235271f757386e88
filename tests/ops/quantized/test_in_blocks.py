"""The blocks and `moe` on quantised weights follow the same on the widened ones."""

import pytest
import torch

import torch_hopper
from tests.ops.experts.test_moe import plain_moe
from tests.ops.test_blocks import EMPTY, plain_mlp, plain_project
from tests.support.accuracy import assert_follows, randn, run_with_gradients
from tests.support.quantized_weights import forcing, random_weight
from torch_hopper.blocks import linear
from torch_hopper.blocks.mlp import Mlp, feed_forward
from torch_hopper.blocks.quantized import QuantizedWeight

GPT_OSS = {"interleaved": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_offset": 1.0}


def adapted(kind, n, k, device):
    """The weight, and the bias, down and up of a layer."""
    tensors = [randn(*shape, device=device) / 8 for shape in ((n,), (8, k), (n, 8))]
    return random_weight(kind, n, k, device=device), [x.requires_grad_() for x in tensors]


def stored(weight):
    return QuantizedWeight(weight.format, tuple(weight.shape), None, *weight[1:])


def blocks_of(weights, tensors):
    return [
        linear.Linear(stored(weight), bias, linear.Adapter(down, up, 0.5))
        for weight, (bias, down, up) in zip(weights, tensors, strict=True)
    ]


def plain_layers(weights, tensors):
    pairs = zip(weights, tensors, strict=True)
    return [x for weight, rest in pairs for x in (weight.reference().bfloat16(), *rest, 0.5)]


@pytest.mark.parametrize("tokens", [None, 16])
def test_double_quantisation(kernel_device, tokens):
    """Its second group of scales starts within a row."""
    weight = random_weight("nested", 88, 192, device=kernel_device)
    x = torch.eye(192, dtype=torch.bfloat16, device=kernel_device)[::12]
    with forcing(tokens):
        out = linear.project([linear.Linear(stored(weight))], x)
    assert torch.equal(out.T, weight.reference().bfloat16()[:, ::12])


@pytest.mark.parametrize(("kind", "tokens"), [("e4m3", None), ("nf4", 16)])
def test_layers_side_by_side(kernel_device, kind, tokens):
    weights, tensors = zip(*(adapted(kind, n, 64, kernel_device) for n in (24, 8)), strict=True)

    def plain(x, tensors):
        return plain_project(x, None, None, *plain_layers(weights, tensors), *EMPTY)

    def ours(x, tensors):
        return linear.project(blocks_of(weights, tensors), x)

    with forcing(tokens):
        assert_follows(ours, plain, randn(5, 64, device=kernel_device, grad=True), tensors)


@pytest.mark.parametrize(("kind", "tokens"), [("nested", None), ("mxfp4", 64)])
def test_an_mlp(kernel_device, kind, tokens):
    weights, tensors = zip(*(adapted(kind, 64, 64, kernel_device) for _ in range(3)), strict=True)

    def plain(x, residual, tensors):
        return plain_mlp(x, residual, "swiglu", None, *plain_layers(weights, tensors))

    def ours(x, residual, tensors):
        *inner, outer = blocks_of(weights, tensors)
        return feed_forward(Mlp(tuple(inner), outer, "swiglu"), x, residual)

    x, residual = (randn(20, 64, device=kernel_device, grad=True) for _ in range(2))
    with forcing(tokens):
        assert_follows(ours, plain, x, residual, tensors)


def assert_moe_follows(kind, device, rows, experts, width, hidden, options, chosen=None):
    shapes = (experts, 2 * hidden, width), (experts, width, hidden)
    weights = [random_weight(kind, *shape, device=device) for shape in shapes]
    biases = [randn(*shape[:2], device=device, grad=device == "cuda") for shape in shapes]
    chosen = torch.tensor(chosen or range(-1, experts))
    indices = chosen[torch.randint(len(chosen), (rows, 2))].to(device)
    options = {"activation": "swiglu", **options}

    def ours(x, slots, *biases):
        tensors = *(w.data for w in weights), indices, slots, *biases, *(w.scale for w in weights)
        return torch_hopper.moe(x, *tensors, format=kind, **options)

    def plain(x, slots, *biases):
        widened = [weight.reference().bfloat16().to(x.dtype) for weight in weights]
        return plain_moe(x, *widened, indices, slots, *biases, **options)

    x, slots = (randn(rows, size, device=device, grad=True) for size in (width, 2))

    assert_follows(ours, plain, x, slots, *biases)


@pytest.mark.parametrize(
    ("kind", "tokens", "options"), [("mxfp4", 16, GPT_OSS), ("e4m3", None, {})]
)
def test_experts(kernel_device, kind, tokens, options):
    """One expert has two tiles, most have none, and some slots are dropped."""
    experts = 35 if tokens else 3
    with forcing(tokens):
        chosen = [-1, 1, *[experts - 1] * 3]
        assert_moe_follows(kind, kernel_device, 17, experts, 32, 32, options, chosen)


def test_compiled_experts(device):
    weights = [random_weight("mxfp4", 2, n, 32, device=device) for n in (64, 32)]
    tensors = *(w.data for w in weights), torch.randint(2, (5, 1), device=device)

    def function(x, slots):
        scales = {"scale_in": weights[0].scale, "scale_out": weights[1].scale}
        return torch_hopper.moe(x, *tensors, slots, format="mxfp4", activation="swiglu", **scales)

    args = [randn(5, size, device=device, grad=True) for size in (32, 1)]
    *expected, grads = run_with_gradients(function, args)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run_with_gradients(compiled, args, grads)[:2], expected)


def test_experts_whose_widths_fill_no_vector(device):
    assert_moe_follows("e4m3", device, 5, 2, 20, 12, {})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nf4", "mxfp4", "e4m3"])
@pytest.mark.parametrize("rows", [1, 30, 500, 6000])
def test_experts_at_every_size(kind, rows):
    assert_moe_follows(kind, "cuda", rows, 40, 704, 576, GPT_OSS if kind == "mxfp4" else {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": None}, "format is None"),
        ({"scale_out": None}, "scale_in or scale_out is None"),
        ({"fp8_recipe": "row"}, "fp8_recipe is 'row'"),
        ({"format": "nf4"}, "the dtype of scale_in"),
        ({"activation": "gelu"}, "the shape of weight_in"),
    ],
)
def test_experts_name_bad_arguments(change, message):
    up, down = (random_weight("mxfp4", 2, n, 32, device="cpu") for n in (64, 32))
    tensors = (
        randn(3, 32, device="cpu"),
        up.data,
        down.data,
        torch.ones(3, 1).long(),
        torch.ones(3, 1),
    )
    options = {"scale_in": up.scale, "scale_out": down.scale, "format": "mxfp4"}
    with pytest.raises(ValueError, match=message):
        torch_hopper.moe(*tensors, **{**options, "activation": "swiglu", **change})
