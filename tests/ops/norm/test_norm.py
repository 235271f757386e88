"""The norms against fp64."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.support.accuracy import assert_accurate, assert_follows, large, randn, run_with_gradients
from torch_hopper.runtime import hardware
from torch_hopper.specs.norm import kernels as specs
from torch_hopper.specs.norm.kernels import NormForward

KINDS = ["rms_norm", "layer_norm"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def plain_norm(kind, x, weight=None, bias=None, *, eps=1e-5, weight_offset=0.0, out_dtype=None):
    dtype = torch.promote_types(x.dtype, out_dtype or x.dtype)
    out = getattr(F, kind)(x.to(dtype), x.shape[-1:], eps=eps)
    out = out if weight is None else out * (weight + weight_offset)
    out = out if bias is None else out + bias
    return out if x.dtype == torch.float64 else out.to(out_dtype or x.dtype)


def check(kind, x, *parameters, **options):
    function = partial(getattr(torch_hopper, kind), eps=1e-5, **options)
    assert_follows(
        function, partial(plain_norm, kind, **options), x, *parameters, floor=lambda _: 1e-5
    )


def parameters(kind, width, device, dtype=torch.bfloat16):
    return [
        randn(width, device=device, dtype=dtype, grad=True)
        for _ in range(1 + (kind == "layer_norm"))
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "width"),
    [
        *((3000, 3), (4099, 64), (1, 128), (700, 768), (300, 1001), (1100, 1536), (290, 5120)),
        *((270, 8192), (9, 8200), (140, 20_000), (37, 65_544), (17, 262_144)),
    ],
)
def test_widths(device, kind, dtype, rows, width):
    check(
        kind,
        randn(rows, width, device=device, dtype=dtype, grad=True),
        *parameters(kind, width, device, dtype),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize(("rows", "width"), [(1000, 72), (80, 1280), (15, 5120), (15, 20_000)])
def test_every_depth_of_the_backward(kernel_device, monkeypatch, kind, stages, rows, width):
    monkeypatch.setattr(specs, "pipeline", lambda spec, *_: (3, min(stages, spec.max_stages)))
    x = randn(rows, width, device=kernel_device, grad=True)
    check(kind, x, *parameters(kind, width, kernel_device))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(150, 100), (19, 1001), (9, 4100)])
def test_a_width_that_is_no_multiple_of_8(kernel_device, kind, dtype, rows, width):
    x = randn(rows, width + 2, device=kernel_device, dtype=dtype)[:, 1:-1].requires_grad_()
    check(kind, x, *parameters(kind, width, kernel_device, dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cluster_of_sixteen(kernel_device, kind):
    x = randn(2, 140_000, device=kernel_device, grad=True)
    check(kind, x, *parameters(kind, 140_000, kernel_device))


def test_a_gpu_without_such_clusters_refuses_the_width(kernel_device, monkeypatch):
    monkeypatch.setattr("torch_hopper.ops.norm.launch.fits_cluster", lambda *a: a[-1] <= 8)
    with pytest.raises(ValueError, match=r"width of input is 140000.* cluster of 16 SMs"):
        torch_hopper.rms_norm(randn(2, 140_000, device=kernel_device))


@pytest.mark.gpu
def test_the_driver_tells_the_largest_cluster():
    hardware._function_of.cache_clear()
    spec = NormForward("bfloat16", "bfloat16", False, "none")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fits = [hardware.fits_cluster(spec, torch.device("cuda", 0), size) for size in (16, 32)]
    assert fits == [True, False]


@pytest.mark.parametrize("memory_rate", [2e12, 3.35e12, 4.8e12])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("variant", [("bfloat16", "none"), ("float32", "float32")], ids=str)
def test_the_backward_fits_the_gpu(memory_rate, centred, variant):
    dtype, residual = variant
    for width, rows in itertools.product(range(1, specs.MAX_WIDTH, 499), (1, 300, 10**6)):
        spec, geometry = specs.plan(specs.NormBackward, (dtype, dtype, centred, residual), width)
        clusters, stages = specs.pipeline(spec, geometry, rows, width, 132, memory_rate)
        assert 1 <= clusters <= min(rows, 132 // geometry.cluster)
        assert 1 <= stages <= spec.max_stages


@pytest.mark.parametrize("kind", KINDS)
def test_a_single_column(device, kind):
    x = randn(50, 1, device=device)
    check(kind, x, *parameters(kind, 1, device))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights", [None, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [520, 17_000])
def test_weights(device, kind, weights, width):
    x = randn(3, 50, width, device=device, grad=True)
    given = parameters(kind, width, device, weights) if weights else []
    check(kind, x, *given, weight_offset=1.0)


def test_a_bias_alone(device):
    check("layer_norm", randn(50, 96, device=device), None, randn(96, device=device, grad=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_out_dtype(device, kind, dtypes):
    x = randn(90, 1024, device=device, dtype=dtypes[0], grad=True)
    check(kind, x, *parameters(kind, 1024, device, torch.float32), out_dtype=dtypes[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [100, 4096, large(40_000)])
def test_residual(device, kind, residual_dtype, width):
    def plain(x, residual, *rest):
        total = (x + residual).to(residual.dtype)
        return plain_norm(kind, total, *rest).to(x.dtype), total

    x, residual = (
        randn(150, width, device=device, dtype=d, grad=True)
        for d in (torch.bfloat16, residual_dtype)
    )
    function, weights = (
        partial(getattr(torch_hopper, f"add_{kind}"), eps=1e-5),
        parameters(kind, width, device),
    )
    assert_follows(function, plain, x, residual, *weights)
    assert_follows(
        lambda *args: function(*args)[0], lambda *args: plain(*args)[0], x, residual, *weights
    )
    assert torch.equal(function(x, residual, *weights)[1], x + residual)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [520, pytest.param(20_000, marks=pytest.mark.large)])
def test_a_residual_form_in_fp32(device, kind, width):
    x, residual = (randn(300, width, device=device, dtype=torch.float32, grad=True) for _ in "xr")
    assert_follows(
        partial(getattr(torch_hopper, f"add_{kind}"), eps=1e-5),
        lambda x, residual, *rest: (plain_norm(kind, x + residual, *rest), x + residual),
        x,
        residual,
        *parameters(kind, width, device, torch.float32),
        floor=lambda _: 1e-5,
    )


@pytest.mark.parametrize("width", [1001, 4096, 65_536])
def test_layer_norm_does_not_cancel(device, width):
    x = torch.randn(8, width, device=device) + 1e4
    x[0], x[1, 0] = 12345.678, 3e6
    grad = torch.randn_like(x)
    actual, exact = (
        run_with_gradients(function, [rows.requires_grad_()], [grad])[:2]
        for function, rows in (
            (torch_hopper.layer_norm, x),
            (partial(plain_norm, "layer_norm"), x.double()),
        )
    )
    torch.testing.assert_close(actual, exact, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [24, 128, 1000, 4096, 40_000])
def test_a_row_does_not_depend_on_its_neighbours(device, width):
    """The means span both sides of where LayerNorm sums a second time."""
    means = torch.tensor([0, 0.9, 1.1, 30, 0.3, -2, 0, 1e3], device=device).repeat(5)
    x = torch.randn(len(means), width, device=device) + means[:, None]
    check("layer_norm", x.requires_grad_(), *parameters("layer_norm", width, device, x.dtype))
    grad, others = torch.randn_like(x), x.detach().clone()
    others[1::2] = torch.randn_like(x[1::2])
    first, second = (
        run_with_gradients(torch_hopper.layer_norm, [rows.requires_grad_()], [grad])
        for rows in (x, others)
    )
    for (a,), (b,) in zip(first[:2], second[:2], strict=True):
        assert torch.equal(a[::2], b[::2])


@pytest.mark.parametrize("value", [0.1, 12345.678, 1e8, 3e19])
def test_a_constant_row_gives_the_bias(device, value):
    x, bias = torch.full((3, 1000), value, device=device), torch.randn(1000, device=device)
    torch.testing.assert_close(torch_hopper.layer_norm(x, None, bias), bias.expand_as(x))


@pytest.mark.parametrize("dtypes", [DTYPES[:3:2], DTYPES[::-2]], ids=str)
def test_weight_and_bias_of_different_dtypes(device, dtypes):
    tensors = (randn(520, device=device, dtype=dtype, grad=True) for dtype in dtypes)
    check("layer_norm", randn(50, 520, device=device, grad=True), *tensors)


@pytest.mark.counts_calls
@pytest.mark.parametrize("heads_first", [False, True])
def test_heads_of_a_fused_projection_are_read_in_place(device, heads_first):
    q = randn(2, 37, 3, 6, 128, device=device)[:, :, 1].transpose(1, 1 + heads_first)
    weight = randn(128, device=device, grad=True)
    check("rms_norm", q.requires_grad_(), weight)
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch_hopper.rms_norm(q, weight)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_the_default_eps_and_autocast(device):
    x = randn(4, 64, device=device, dtype=torch.float32) * 1e-4
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(torch_hopper.rms_norm(x), F.rms_norm(x, (64,)).float())


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("kind", KINDS)
def test_over_two_billion_elements(kind):
    x = torch.randn(2**24 + 5, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    function, grad = getattr(torch_hopper, kind), torch.randn_like(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (out,), (gradient, _), _ = run_with_gradients(
        function, [x, x.new_ones(128).requires_grad_()], [grad]
    )
    assert torch.cuda.max_memory_allocated() - before < 2 * x.nbytes + 2**23
    plain = partial(plain_norm, kind)
    exact, same = (
        run_with_gradients(plain, [rows], [grad[-9:]]) for rows in (x[-9:].double(), x[-9:])
    )
    assert_accurate(out[-9:], exact[0][0], same[0][0])
    assert_accurate(gradient[-9:], exact[1][0], same[1][0], 3)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(1, 262_145)], {}, "width of 1 to 262144"),
        ([()], {}, "shape of input"),
        ([(4, 8), (9,)], {}, "shape of weight"),
        ([(4, 8)], {"eps": -1.0}, "eps is -1.0"),
        ([(4, 8)], {"out_dtype": torch.int32}, "out_dtype"),
    ],
)
def test_refusals(device, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        torch_hopper.rms_norm(*(randn(*shape, device=device) for shape in shapes), **options)
