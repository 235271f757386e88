"""The private ops that `optimize` builds its blocks from."""

import itertools

import pytest
import torch
from torch.nn.functional import gelu, linear, silu

from tests.ops.gemm.test_gemm import every_plan
from tests.support.accuracy import assert_accurate, assert_follows, randn
from tests.support.replaying import always_replaying
from torch_hopper.ops.blocks import projections, steps
from torch_hopper.ops.blocks.projections import Projections
from torch_hopper.ops.blocks.stacked import StackedGemm
from torch_hopper.reference.dropout import kept_of_matrices
from torch_hopper.runtime.plan_cache import CACHE
from torch_hopper.specs.gemm.parts import GATED

hopper = torch.ops.hopper
SEED = 2**40 + 12345
EMPTY = None, None, None, None, 1.0


def gated(function, **options):
    return lambda both: function(both.chunk(2, -1)[0], **options) * both.chunk(2, -1)[1]


ACTIVATIONS = {
    "swiglu": gated(silu),
    "geglu": gated(gelu, approximate="tanh"),
    "geglu_exact": gated(gelu),
    "gelu": gelu,
    "relu2": lambda x: x.relu().square(),
}


def layer(device, width, in_features, bias=False, rank=0, trains=True, dtype=torch.bfloat16):
    def new(*shape, grad=True):
        return (randn(*shape, device=device, dtype=dtype) * shape[-1] ** -0.5).requires_grad_(grad)

    adapter = (new(rank, in_features), new(width, rank)) if rank else (None, None)
    return new(width, in_features, grad=trains), new(width) if bias else None, *adapter, 0.5


def plain_project(x, residual, dropped, *layers, drop=None):
    outputs = []
    for first in range(0, len(layers), 5):
        *tensors, scale = layers[first : first + 5]
        weight, bias, down, up = (t if t is None else t.to(x.dtype) for t in tensors)
        if weight is not None:
            outputs.append(linear(x, weight, bias))
        if down is not None:
            source = drop(x) if drop else x if dropped is None else dropped
            outputs[-1] += scale * linear(linear(source, down), up)
    return torch.cat(outputs, -1) + (0 if residual is None else residual)


def plain_mlp(x, residual, activation, _, *layers, drops=(None, None)):
    hidden = ACTIVATIONS[activation](plain_project(x, None, None, *layers[:10], drop=drops[0]))
    return plain_project(hidden, residual, None, *layers[10:], drop=drops[1])


def project(*args):
    return hopper._project(*args)[0]


def gated_mlp(*args):
    return hopper._gated_mlp(*args)[0]


def side_by_side(device, rows, dtype=torch.bfloat16):
    layers = [
        *layer(device, 48, 32, bias=True, rank=8, dtype=dtype),
        *layer(device, 720 if rows == 1 else 24, 32, rank=8 * (rows == 1), dtype=dtype),
        *layer(device, 13, 32, bias=True, rank=3, trains=False, dtype=dtype),
    ]
    return randn(2, rows, 32, device=device, grad=True), None, None, *layers


def mlp_arguments(device, rows, halves=2, activation="swiglu", hidden=40, **options):
    x, residual = (randn(rows, 32, device=device, grad=True) for _ in range(2))
    width = hidden * (1 + (activation in GATED))
    inner = [layer(device, width // halves, 32, **options) for _ in range(halves)]
    outer = layer(device, 32, hidden, **options)
    return x, residual, activation, True, *inner[0], *[*inner, EMPTY][1], *outer


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.bfloat16), (37, torch.bfloat16), (37, torch.float32)]
)
def test_layers_side_by_side(kernel_device, rows, dtype):
    assert_follows(project, plain_project, *side_by_side(kernel_device, rows, dtype))


@pytest.mark.parametrize(
    ("widths", "options"),
    [((256, 256, 40), {"bias": True}), ((256, 24), {"rank": 40}), ((256, 256, 8), {"rank": 8})],
)
def test_layers_whose_weights_one_gemm_reads_as_a_stack(
    kernel_device, monkeypatch, widths, options
):
    launches, launch = [], StackedGemm.launch
    monkeypatch.setattr(StackedGemm, "launch", lambda step: launches.append(1) or launch(step))
    monkeypatch.setattr(projections, "prefers_stack", lambda _, rows, *rest: len(rows) > 1)
    layers = [x for width in widths for x in layer(kernel_device, width, 40, **options)]
    x = randn(70, 40, device=kernel_device, grad=True)
    assert_follows(project, plain_project, x, None, None, *[*layers, *EMPTY][:15])
    assert len(launches) >= 2


@pytest.mark.large
@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.parametrize("rows", [900, 2050, 9000])
def test_stacks_at_the_sizes_of_a_model(device, rows, rank):
    layers = [x for width in (2048, 512, 512) for x in layer(device, width, 1024, rank=rank)]
    x = randn(rows, 1024, device=device, grad=True)
    assert_follows(project, plain_project, x, None, None, *layers)


@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32])
def test_an_adapter_with_its_own_input_and_a_residual(kernel_device, stream):
    x, dropped = (randn(70, 32, device=kernel_device, grad=True) for _ in range(2))
    residual = randn(70, 24, device=kernel_device, dtype=stream, grad=True)
    layers = *layer(kernel_device, 24, 32, rank=8, trains=False), *EMPTY * 2
    assert_follows(project, plain_project, x, residual, dropped, *layers)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (70, {"bias": True}),
        (90, {"dtype": torch.float32}),  # enough rows to join the weights
        (2, {"activation": "geglu"}),
        (70, {"halves": 1, "dtype": torch.float32}),
        (70, {"rank": 8, "trains": False}),
        (70, {"rank": 40, "bias": True, "dtype": torch.float32}),
        (70, {"rank": 4}),
        (3, {"rank": 8}),
        (70, {"halves": 1, "rank": 8}),
        (20, {"halves": 1, "rank": 3, "hidden": 21}),
        (20, {"halves": 1, "activation": "geglu_exact"}),
        (20, {"halves": 1, "activation": "gelu", "bias": True, "dtype": torch.float32}),
        (20, {"halves": 1, "activation": "relu2", "rank": 8}),
        (2, {"halves": 1, "activation": "gelu", "hidden": 21}),
    ],
)
def test_a_gated_mlp(kernel_device, rows, options):
    assert_follows(gated_mlp, plain_mlp, *mlp_arguments(kernel_device, rows, **options))


def test_every_plan_sums_the_gradient_of_a_bias(kernel_device, monkeypatch):
    rows, width, in_features = (3000, 1001, 1160) if kernel_device == "cuda" else (150, 75, 136)
    grad, x = (randn(rows, size, device=kernel_device) for size in (width, in_features))

    slot = x.new_empty(width, in_features), x.new_empty(width).float(), None, None, 1.0

    def gradients():
        return hopper._project_backward(grad, x, None, None, [0, 1, 1, 0], *slot, *EMPTY * 2)[2:4]

    for of_weight, of_bias in every_plan(monkeypatch, gradients):
        torch.testing.assert_close(of_bias, grad.float().sum(0), atol=1e-3, rtol=0)
        assert_accurate(of_weight, grad.double().T @ x.double(), grad.T @ x)


def test_a_transposed_weight_gets_its_gradient_as_it_lies(kernel_device):
    weight, *rest = layer(kernel_device, 24, 32, bias=True)
    weight = weight.detach().T.contiguous().T.requires_grad_()
    args = randn(20, 32, device=kernel_device), None, None, weight, *rest, *EMPTY * 2
    assert_follows(project, plain_project, *args)
    assert torch.autograd.grad(project(*args).sum(), weight)[0].stride() == weight.stride()


def dropping(p, first_stream):
    """Each call takes the next adapter's mask."""
    streams = itertools.count(first_stream)

    def drop(x):
        shape = 1, x[..., 0].numel(), x.shape[-1]
        kept = kept_of_matrices(torch.tensor(SEED, device=x.device), p, shape, next(streams))
        return x * kept.view(x.shape) / (1 - p)

    return drop


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (37, torch.float32)])
def test_each_adapter_has_a_dropout_of_its_own(kernel_device, rows, dtype):
    seed = torch.tensor(SEED, device=kernel_device)
    assert_follows(
        lambda *args: hopper._project(*args, seed, dropout_p=0.25)[0],
        lambda *args: plain_project(*args, drop=dropping(0.25, 0)),
        *side_by_side(kernel_device, rows, dtype),
    )


@pytest.mark.parametrize(
    ("rows", "options"),
    [(90, {"rank": 8, "dtype": torch.float32}), (20, {"halves": 1, "rank": 3, "hidden": 21})],
)
def test_a_gated_mlp_with_dropout(kernel_device, rows, options):
    seed = torch.tensor(SEED, device=kernel_device)
    assert_follows(
        lambda *args: hopper._gated_mlp(*args, seed, dropout_p=0.25)[0],
        lambda *args: plain_mlp(*args, drops=(dropping(0.25, 0), dropping(0.25, 3))),
        *mlp_arguments(kernel_device, rows, **options),
    )


def test_the_masks_drop_at_their_rate_and_independently():
    masks = [kept_of_matrices(torch.tensor(seed), 0.25, (2, 200, 256), 0) for seed in (1, 2)]
    samples = torch.cat([*masks, masks[0].roll(1, 1), masks[0].roll(1, 2)]).flatten(1).float()
    assert (samples.mean(1) - 0.75).abs().max() < 0.01
    assert (samples.corrcoef() - torch.eye(8)).abs().max() < 0.02


def plain_low(projections, run, x):
    """In the place of a GEMM of ours, which would take a turn among the plans."""
    lows = [y.scale * linear(x, y.down) for y in projections.layers if y.down is not None]
    return torch.cat(lows, 1) if lows else None


@pytest.mark.parametrize("rank", [0, 40])
@torch.no_grad()
def test_two_weights_act_as_one_under_every_plan(kernel_device, monkeypatch, rank):
    args = mlp_arguments(kernel_device, 140, hidden=72, rank=rank)
    expected, rounded = (
        plain_project(x, None, None, *args[4:14]) for x in (args[0].float(), args[0])
    )
    activated, plainly_activated = (
        silu(gate) * up for gate, up in (x.chunk(2, -1) for x in (expected, rounded))
    )
    if not rank:  # then nothing but the results is rounded
        rounded, plainly_activated = expected.bfloat16(), activated.bfloat16()
    monkeypatch.setattr(Projections, "low", plain_low)
    # The plans are those of one GEMM, so the second layer is left out.
    monkeypatch.setattr(Projections, "forward", lambda _, run, hidden, **__: (hidden, None))
    for hidden, preact, *_ in every_plan(monkeypatch, lambda: hopper._gated_mlp(*args)):
        assert_accurate(preact, expected, rounded)
        assert_accurate(hidden, activated, plainly_activated)


def test_adapters_of_different_scales_on_many_rows(kernel_device, monkeypatch):
    monkeypatch.setattr(steps, "_UNSPLIT_ROWS", 32)
    first, second = (layer(kernel_device, 16, 16, rank=8, trains=False) for _ in range(2))
    x = randn(40, 16, device=kernel_device, grad=True)
    assert_follows(project, plain_project, x, None, None, *first, *second[:4], -3.0, *EMPTY)


@torch.no_grad()
def test_an_adapter_joins_every_plan(kernel_device, monkeypatch):
    x, residual = randn(136, 520, device=kernel_device), randn(136, 72, device=kernel_device)
    args = x, residual, None, *layer(kernel_device, 72, 520, rank=72), *EMPTY * 2
    expected = plain_project(x.float(), residual.float(), *args[2:])
    monkeypatch.setattr(Projections, "low", plain_low)
    for out in every_plan(monkeypatch, lambda: project(*args)):
        assert_accurate(out, expected, plain_project(*args))


def test_no_rows(kernel_device):
    args = mlp_arguments(kernel_device, 0, rank=8, bias=True)
    gated_mlp(*args).sum().backward()
    assert all(not t.grad.any() for t in args if isinstance(t, torch.Tensor))


def test_a_result_can_be_edited_in_place(device):
    args = side_by_side(device, 9)
    assert_follows(lambda *x: project(*x).mul_(2), lambda *x: 2 * plain_project(*x), *args)


def test_frozen_layers_keep_no_input():
    x = randn(9, 32, device="cpu", grad=True)
    out = project(x, None, None, *layer("cpu", 8, 32, trains=False), *EMPTY * 2)
    assert not any(t is not None and t.shape == x.shape for t in out.grad_fn.saved_tensors)


def test_whole_blocks_have_plans(kernel_device):
    """A block without one would cost the host ten times as much."""
    with always_replaying():
        assert_follows(project, plain_project, *side_by_side(kernel_device, 37))
        assert_follows(gated_mlp, plain_mlp, *mlp_arguments(kernel_device, 70, rank=8))
        assert_follows(gated_mlp, plain_mlp, *mlp_arguments(kernel_device, 70, bias=True))
        assert len(CACHE.plans) == 6


def test_opcheck(device):
    for op, args in (
        (hopper._project, side_by_side(device, 37)),
        (hopper._gated_mlp, mlp_arguments(device, 37, rank=8, bias=True)),
    ):
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


def test_a_double_backward_is_refused():
    args = mlp_arguments("cpu", 9, trains=False)
    (gradient,) = torch.autograd.grad(gated_mlp(*args).sum(), args[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        gradient.square().sum().backward()
