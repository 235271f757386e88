"""Dense products and linear layers against fp64."""

import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.emulator import Machine, emulating
from tests.support.accuracy import assert_accurate, assert_follows, randn
from torch_hopper.ops.gemm import launch
from torch_hopper.ops.gemm.gemm import Gemm
from torch_hopper.ops.gemm.launch import Operands
from torch_hopper.runtime.plan_cache import forget_calls
from torch_hopper.specs.gemm import rules
from torch_hopper.specs.gemm.compositions import dense

hopper = torch.ops.hopper
LAYOUTS = ["nn", "nt", "tn", "tt"]
ACTIVATIONS = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: F.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1],
}


def matrix(*shape, layout="n", **options):
    if layout == "n":
        return randn(*shape, **options)
    grad = options.pop("grad", False)
    return randn(*shape[:-2], shape[-1], shape[-2], **options).mT.requires_grad_(grad)


def operands(m, n, k, layout, batch=(), **options):
    return matrix(*batch, m, k, layout=layout[0], **options), matrix(
        *batch, k, n, layout=layout[1], **options
    )


def plain_gemm(a, b, bias=None, c=None, *, alpha=1.0, beta=1.0):
    out = a @ b * alpha
    return out + (0 if c is None else beta * c) + (0 if bias is None else bias)


def every_plan(monkeypatch, run):
    """Calls `run` once for each tile, cluster and split that the cost model weighs.

    The CPU back end is slow, so there the tiles take turns at the clusters, and take one split.
    """
    plans = []

    def weighed(spec, problem, sms):
        found = list(rules.plans(spec, problem, sms))
        split = {plan.spec.tile: plan for plan in found if plan.raster.splits > 1}
        whole = [plan for plan in found if plan.raster.splits == 1]
        by_tile = [[plan for plan in whole if plan.spec.tile == tile] for tile in spec.tiles]
        whole = [ways[index % len(ways)] for index, ways in enumerate(by_tile) if ways]
        return found if sms > Machine().sms else [*whole, *split.values()]

    def choose(*arguments):
        plans[:] = plans or weighed(*arguments)
        return plans[index]

    monkeypatch.setattr(rules, "choose", choose)
    for index in itertools.count():
        forget_calls()
        yield run()
        assert plans, "no kernel ran"
        if index + 1 >= len(plans):
            return


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (16, 1000, 2048), (197, 72, 12), (300, 1, 520), (8, 50257, 16), (520, 776, 200)],
    ids=str,
)
def test_sizes_and_layouts(device, layout, sizes):
    assert_follows(hopper.gemm, plain_gemm, *operands(*sizes, layout, device=device, grad=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("c_shape", [(3, 150, 200), (150, 200), (200,), (150, 1)], ids=str)
def test_batches_with_every_addend(device, dtype, c_shape):
    make = partial(randn, device=device, dtype=dtype, grad=True)
    args = (
        *operands(150, 200, 72, "nt", (3,), device=device, dtype=dtype, grad=True),
        make(200),
        make(*c_shape),
    )
    options = {"alpha": -0.5, "beta": 1.5}
    assert_follows(partial(hopper.gemm, **options), partial(plain_gemm, **options), *args)


@pytest.mark.parametrize("shapes", [((3, 40, 24), (24, 56)), ((40, 24), (3, 24, 56))], ids=str)
def test_one_matrix_for_all_batches(device, shapes):
    assert_follows(hopper.gemm, plain_gemm, *(randn(*s, device=device, grad=True) for s in shapes))


def test_c_is_not_read_with_beta_zero(device):
    a, b = operands(40, 56, 24, "nt", device=device)
    c = a.new_full((40, 56), math.nan)
    assert torch.equal(hopper.gemm(a, b, None, c, beta=0.0), hopper.gemm(a, b))
    hopper.gemm_accumulate_(c, a, b, beta=0.0)
    assert torch.equal(c, hopper.gemm(a, b))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("addend", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(392, 520, 1000), (2600, 2824, 136)], ids=str)
@pytest.mark.gpu
def test_every_plan_of_many_tiles(monkeypatch, layout, addend, sizes):
    check_every_plan("cuda", monkeypatch, layout, addend, sizes)


@pytest.mark.parametrize(
    ("layout", "addend", "sizes"),
    [
        ("nt", torch.bfloat16, (72, 72, 392)),
        ("nn", torch.float32, (264, 392, 72)),
        ("tn", torch.bfloat16, (392, 264, 8)),
    ],
    ids=str,
)
def test_every_plan(kernel_device, monkeypatch, layout, addend, sizes):
    check_every_plan(kernel_device, monkeypatch, layout, addend, sizes)


@pytest.mark.emulated
@pytest.mark.parametrize("cluster", [(2, 2), (4, 1), (1, 4)], ids=str)
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_clusters_of_four(monkeypatch, cluster, layout):
    """Some of their tiles lie past the end of M or of N."""

    def choose(spec, problem, _sms):
        plans = (plan for plan in rules.plans(spec, problem, 132) if plan.spec.tile == "64x64p")
        return next(plan for plan in plans if plan.raster[1:3] == cluster)

    monkeypatch.setattr(rules, "choose", choose)
    a, b = (x.round() for x in operands(83, 104, 136, layout, device="cpu"))
    with emulating():
        assert torch.equal(hopper.gemm(a, b), (a.float() @ b.float()).bfloat16())


def check_every_plan(device, monkeypatch, layout, addend, sizes):
    """Small integers make every sum exact."""
    a, b = (x.mul(2).round() for x in operands(*sizes, layout, device=device))
    bias, c = (
        randn(*shape, device=device, dtype=addend).round() for shape in (sizes[1:2], sizes[:2])
    )
    expected = plain_gemm(a.float(), b.float(), bias, c, alpha=0.5, beta=2.0).to(addend)
    run = partial(hopper.gemm, a, b, bias, c, alpha=0.5, beta=2.0, out_dtype=addend)
    assert all(torch.equal(out, expected) for out in every_plan(monkeypatch, run))


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_every_plan_of_an_activation(kernel_device, monkeypatch, activation):
    m, n = (2100, 2320) if kernel_device == "cuda" else (140, 272)
    args = [randn(*shape, device=kernel_device) for shape in ((m, 72), (n, 72), (n,))]
    sums = F.linear(*(x.double() for x in args))
    expected = ACTIVATIONS[activation](sums), sums
    for outputs in every_plan(
        monkeypatch, partial(hopper.linear_act, *args, activation=activation)
    ):
        torch.testing.assert_close(outputs, expected, check_dtype=False, atol=1e-3, rtol=5e-3)


@pytest.mark.parametrize("layout", ["n", "t"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(264, 136, 72), (64, 72, 4096), (33, 21, 50)], ids=str)
def test_accumulate(device, layout, dtype, sizes):
    a, b = operands(*sizes, "tn", device=device)
    frame = matrix(sizes[0] + 8, sizes[1] + 8, layout=layout, device=device, dtype=dtype)
    c, exact, version = frame[: sizes[0], : sizes[1]], frame.double(), frame._version
    exact[: sizes[0], : sizes[1]] = plain_gemm(a.double(), b.double(), None, c.double(), beta=0.5)
    hopper.gemm_accumulate_(c, a, b, beta=0.5)
    assert frame._version > version
    assert_accurate(frame, exact, exact.to(dtype), floor=2e-3)


def test_accumulate_in_pytorch(device):
    args = randn(40, 56, device=device), *operands(40, 56, 24, "nt", device=device)
    torch.library.opcheck(hopper.gemm_accumulate_, args)
    compiled, eager = args[0].clone(), args[0].clone()
    torch.compile(torch_hopper.gemm_accumulate_, fullgraph=True)(compiled, *args[1:])
    torch_hopper.gemm_accumulate_(eager, *args[1:])
    assert torch.equal(compiled, eager)
    with pytest.raises(ValueError, match="no gradient"):
        torch_hopper.gemm_accumulate_(eager, args[1].requires_grad_(), args[2])


@pytest.mark.parametrize("shape", [(72,), (3, 50, 72)], ids=str)
@pytest.mark.parametrize("residual", [torch.bfloat16, torch.float32], ids=str)
def test_linear(device, shape, residual):
    make = partial(randn, device=device, grad=True)
    args = make(*shape), make(200, 72), make(200), make(*shape[:-1], 200, dtype=residual)
    assert_follows(
        partial(hopper.linear, out_dtype=residual), lambda *x: F.linear(*x[:3]) + x[3], *args
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("width", [528, 38])
def test_activations(device, activation, width):
    args = [
        randn(*shape, device=device).div(2).requires_grad_()
        for shape in ((2, 99, 40), (width, 40), (width,))
    ]
    function = partial(torch_hopper.linear_act, activation=activation)
    assert_follows(function, lambda *args: ACTIVATIONS[activation](F.linear(*args)), *args)


def test_autocast(device):
    x, weight, bias = (
        randn(*s, device=device, dtype=torch.float32, grad=True) for s in ((8, 16), (24, 16), (24,))
    )
    with torch.autocast(device, torch.float16):
        out = hopper.linear(x, weight, bias)
        torch.testing.assert_close(out, F.linear(x, weight, bias), atol=4e-3, rtol=2e-3)
    assert torch.autograd.grad(out.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    "layer",
    [
        hopper.linear,
        lambda x, weight: hopper.linear_act(x, weight, activation="relu")[1],
        lambda x, weight: hopper.grouped_gemm(
            x, weight.T[None], x.new_tensor([len(x)], dtype=torch.int32)
        ),
    ],
    ids=["linear", "linear_act", "grouped_gemm"],
)
def test_autocast_does_not_round_the_gradient_of_an_fp32_weight(device, layer):
    x, grad = (torch.randint(-99, 99, (136, n), device=device).bfloat16() for n in (16, 24))
    weight = randn(24, 16, device=device, dtype=torch.float32, grad=True)
    with torch.autocast(device, torch.bfloat16):
        layer(x, weight).backward(grad)
    assert torch.equal(weight.grad.double(), grad.double().T @ x.double())


def test_double_backward_under_autocast(device):
    def penalty_gradient(linear):
        with torch.autocast(device, torch.bfloat16):
            out = linear(x, weight)
        gradients = torch.autograd.grad(out.square().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), weight)[0]

    x, weight = (randn(n, 16, device=device, dtype=torch.float32, grad=True) for n in (8, 24))
    ours, theirs = map(penalty_gradient, (hopper.linear, F.linear))
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()


@pytest.mark.parametrize("dtypes", [(torch.int8, torch.int8), (torch.uint8, torch.int8)], ids=str)
@pytest.mark.parametrize("sizes", [(140, 264, 144), (17, 9, 1027)], ids=str)
def test_integers_are_exact(kernel_device, monkeypatch, dtypes, sizes):
    device = kernel_device
    (m, n, k), low = sizes, [torch.iinfo(dtype).min for dtype in dtypes]
    a = torch.randint(low[0], low[0] + 256, (m, k), dtype=dtypes[0], device=device)
    b = torch.randint(low[1], low[1] + 256, (k, n), dtype=dtypes[1], device=device)
    expected = (a.double() @ b.double()).int()
    assert all(
        torch.equal(out, expected) for out in every_plan(monkeypatch, partial(hopper.gemm, a, b))
    )


@pytest.mark.parametrize(("k", "pitch"), [(100, 208), (679, 1408), (4100, 8320)])
def test_a_copy_of_long_rows_starts_each_on_a_line_of_the_l2(k, pitch):
    a, b = (torch.empty(size, k, dtype=torch.bfloat16, device="meta") for size in (24, 40))
    assert Operands(a, b.T).a.matrix.stride == pitch


def test_rows_that_straddle_lines_get_plans_that_load_less():
    def loads_per_product(k):
        a, b = (torch.empty(size, k, dtype=torch.bfloat16, device="meta") for size in (1280, 192))
        with mock.patch.object(rules, "choose", wraps=rules.choose) as spy:
            Gemm(a, b.T).launch()
        spec, raster, _ = rules.choose(*spy.call_args.args)
        rows, columns = spec.tiling.rows * raster.cluster_rows, spec.tiling.columns
        return 1 / rows + 1 / (columns * raster.cluster_columns)

    assert loads_per_product(11512) < loads_per_product(11520)


def test_neighbours_in_one_wave_share_the_operand_that_their_cluster_does_not():
    spec, problem = dense("bfloat16", "bfloat16"), rules.Problem(1024, 1024, 3072)
    plans = (plan for plan in rules.plans(spec, problem, 132) if plan.spec.tile == "64x128p")
    rasters = {plan.raster[1:3]: plan.raster for plan in plans if plan.raster.splits == 1}
    assert [rasters[cluster].bands_of_columns for cluster in ((2, 1), (1, 2))] == [1, 0]


def test_a_green_context_keeps_to_pairs(monkeypatch):
    def cluster_size():
        a, b = (torch.empty(size, 3072, dtype=torch.bfloat16, device="meta") for size in (788, 768))
        with mock.patch.object(launch, "launch") as spy:
            Gemm(a, b.T).launch()
        return math.prod(spy.call_args.args[0].raster[1:3])

    assert cluster_size() == 4
    monkeypatch.setattr(launch, "green_sms", lambda _: 128)
    assert cluster_size() <= 2


@pytest.mark.gpu
def test_a_weight_that_the_kernel_before_writes():
    """A product with few rows prefetches its weight before that kernel has ended."""
    left, right = (x.sign() for x in operands(2048, 2048, 64, "nt", device="cuda"))
    x, weight = torch.eye(16, 2048).to(left), left.new_zeros(2048, 2048)
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for step in range(20):
            hopper.gemm_accumulate_(weight, left, right, alpha=(-1.0) ** step, beta=0.0)
            outputs.append(hopper.linear(x, weight))
    graph.replay()
    expected = (left @ right).T[:16]
    assert all(torch.equal(out, expected * (-1) ** step) for step, out in enumerate(outputs))


@pytest.mark.gpu
@pytest.mark.counts_calls
@pytest.mark.parametrize("layout", LAYOUTS)
def test_aligned_views_are_not_copied(layout):
    a, b = (x[8:, 8:] for x in operands(2056, 2056, 136, layout, device="cuda"))
    hopper.gemm(a, b)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    hopper.gemm(a, b)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(
    "shapes", [((2**23 + 8, 264), (264, 264)), ((70_000, 8, 16), (70_000, 16, 8))], ids=str
)
def test_the_last_rows_of_many(shapes):
    a, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    last = a[-9:], b[-9:] if b.dim() == 3 else b
    assert_accurate(hopper.gemm(a, b)[-9:], last[0].double() @ last[1].double(), last[0] @ last[1])


@pytest.mark.parametrize(
    ("op", "shapes", "options", "message"),
    [
        ("gemm", [(4, 8), (9, 4)], {}, "shape of b"),
        ("gemm", [(8,), (8, 4)], {}, "shape of a"),
        ("gemm", [(2, 4, 8), (3, 8, 4)], {}, "of 2 batches"),
        ("gemm", [(4, 8), (8, 4), (5,)], {}, "shape of bias"),
        ("gemm", [(4, 8), (8, 4), (4,), (3, 4)], {}, "shape of c"),
        ("gemm", [(4, 8), (8, 4)], {"out_dtype": torch.float16}, "out_dtype"),
        ("gemm_accumulate_", [(4, 5), (4, 8), (8, 4)], {}, "shape of c"),
        ("linear", [(4, 8), (4, 9)], {}, "shape of weight"),
        ("linear_act", [(4, 8), (4, 8)], {"activation": "tanh"}, "activation is 'tanh'"),
        ("linear_act", [(4, 8), (5, 8)], {"activation": "geglu"}, "even number of rows"),
    ],
)
def test_refusals(device, op, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(hopper, op)(*(randn(*shape, device=device) for shape in shapes), **options)
