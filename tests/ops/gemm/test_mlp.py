"""`mlp`, whose backward goes through the activation in the epilogue of a product."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_hopper
from tests.ops.gemm.test_gemm import ACTIVATIONS, every_plan
from tests.ops.test_every_op import assert_compiled_alike, restrided
from tests.support.accuracy import assert_follows, randn, run_with_gradients, widened
from torch_hopper.integrations import flops

swiglu_mlp = partial(torch_hopper.mlp, activation="swiglu")


def layers(device, activation="swiglu", rows=(2, 99), hidden=264, dtype=torch.bfloat16):
    wide = hidden * (2 if activation.endswith("glu") else 1)
    shapes = (*rows, 40), (wide, 40), (52, hidden), (wide,), (52,)
    return [randn(*s, device=device, dtype=dtype).div(2).requires_grad_() for s in shapes]


def plain(activation, x, weight_in, weight_out, bias_in, bias_out):
    return F.linear(ACTIVATIONS[activation](F.linear(x, weight_in, bias_in)), weight_out, bias_out)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("hidden", [264, 19])
def test_activations(device, activation, hidden):
    function = partial(torch_hopper.mlp, activation=activation)
    assert_follows(function, partial(plain, activation), *layers(device, activation, hidden=hidden))


@pytest.mark.parametrize(
    ("rows", "hidden"), [((), 24), ((1,), 1), ((0, 3), 24), ((5,), 0)], ids=str
)
def test_few_rows_or_columns(device, rows, hidden):
    args = layers(device, rows=rows, hidden=hidden, dtype=torch.float16)
    assert_follows(swiglu_mlp, partial(plain, "swiglu"), *args)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_every_plan(kernel_device, monkeypatch, activation):
    halves, (m, n) = (
        1 + (activation == "swiglu"),
        (4200, 2120) if kernel_device == "cuda" else (140, 200),
    )
    grad, weight, saved = (
        randn(*shape, device=kernel_device) for shape in ((m, 136), (136, n), (m, halves * n))
    )
    out, (gradient,), _ = run_with_gradients(
        ACTIVATIONS[activation],
        [saved.double().requires_grad_()],
        [grad.double() @ weight.double()],
    )
    expected = torch.cat([gradient, *out], -1).unflatten(-1, (halves + 1, -1))
    run = partial(torch.ops.hopper._backward_through_activation, grad, weight, saved, activation)
    for parts in every_plan(monkeypatch, run):
        torch.testing.assert_close(parts, expected, check_dtype=False, atol=2e-3, rtol=5e-3)


@pytest.mark.parametrize("layout", ["misaligned", "spaced", "reversed"])
def test_any_layout(device, layout):
    args = layers(device)
    *expected, grads = run_with_gradients(swiglu_mlp, args)
    args, grads = ([restrided(t, layout) for t in tensors] for tensors in (args, grads))
    torch.testing.assert_close(run_with_gradients(swiglu_mlp, args, grads)[:2], expected)


@pytest.mark.parametrize("trained", range(5))
def test_frozen_arguments(device, trained):
    args = [t.requires_grad_(index == trained) for index, t in enumerate(layers(device))]
    assert_follows(swiglu_mlp, partial(plain, "swiglu"), *args)


def test_the_activation_is_not_saved(device):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        swiglu_mlp(*layers(device))
    assert (2, 99, 528) in shapes and (2, 99, 264) not in shapes


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiled_under_autocast(device):
    function = torch.autocast(device, torch.bfloat16)(lambda *args: swiglu_mlp(*args))
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for rows in (72, 200):
        args = layers(device, rows=(3, rows), dtype=torch.float32)
        *expected, grads = run_with_gradients(function, args)
        assert_compiled_alike(run_with_gradients(compiled, args, grads)[:2], expected)


def test_compiled_autograd_under_autocast():
    function = torch.autocast("cpu", torch.bfloat16)(lambda *args: swiglu_mlp(*args))
    args = layers("cpu", dtype=torch.float32)
    _, expected, grads = run_with_gradients(function, args)
    out = function(*args)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        out.backward(*grads)
    torch.testing.assert_close([arg.grad for arg in args], expected)


def test_flops():
    flops.register()
    with FlopCounterMode(display=False) as counter:
        run_with_gradients(swiglu_mlp, layers("cpu"))
    assert counter.get_total_flops() == 3 * 2 * 198 * (40 * 528 + 264 * 52)


def assert_near_exact(activation, recipe, args, run=lambda function: function):
    function = run(partial(torch_hopper.mlp, activation=activation, fp8_recipe=recipe))
    *actual, grads = run_with_gradients(function, args)
    exact = run_with_gradients(partial(plain, activation), widened(args), grads)
    for ours, expected in zip([*actual[0], *actual[1]], [*exact[0], *exact[1]], strict=True):
        assert ours.shape == expected.shape
        assert (ours - expected).norm() <= (0.12 if recipe == "tensor" else 0.09) * expected.norm()


@pytest.mark.parametrize(
    ("activation", "recipe", "hidden"),
    [
        ("swiglu", "row", 136),
        ("geglu", "block", 72),
        ("gelu", "tensor", 19),
        ("swiglu", "block", 19),
        ("swiglu", "tile", 136),
        ("geglu", "tile", 256),
    ],
)
def test_fp8(kernel_device, activation, recipe, hidden):
    args = layers(kernel_device, activation, rows=(2, 67), hidden=hidden)
    args[3].requires_grad_(recipe == "tensor")  # whose gradient needs a 16-bit one of the input
    assert_near_exact(activation, recipe, args)


@pytest.mark.parametrize("trained", range(5))
def test_fp8_with_all_but_one_tensor_frozen(device, trained):
    args = [t.requires_grad_(i == trained) for i, t in enumerate(layers(device))]
    assert_near_exact("swiglu", "row", args)


def test_fp8_compiles_under_autocast_and_takes_no_rows(device):
    def compiled(function):
        return torch.compile(
            torch.autocast(device, torch.bfloat16)(function), fullgraph=True, backend="aot_eager"
        )

    assert_near_exact("swiglu", "row", layers(device, dtype=torch.float32), compiled)
    assert_near_exact("swiglu", "row", layers(device, rows=(0, 3)))


def test_fp8_refuses_a_double_backward_and_bad_arguments():
    x, *others = layers("cpu")
    (grad,) = torch.autograd.grad(
        swiglu_mlp(x, *others, fp8_recipe="row").sum(), x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="has no gradient"):
        grad.sum().backward()
    with pytest.raises(ValueError, match="recipe is 'column'"):
        swiglu_mlp(x, *others, fp8_recipe="column")
    with pytest.raises(ValueError, match="shape of weight_in"):
        swiglu_mlp(x, others[0][1:], others[1], fp8_recipe="row")
