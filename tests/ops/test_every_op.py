"""What every op survives.

On the CPU an op runs its reference, which tests its fake and its gradient's formula. What only
kernels can get wrong is tested on the GPU, and in part on the CPU back end.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulator import emulating
from tests.support.accuracy import run_with_gradients
from tests.support.samples import DIFFERENTIABLE, SAMPLES, SMOOTH
from torch_hopper.aot import loader

every_op = pytest.mark.parametrize("sample", SAMPLES)
with_gradient = pytest.mark.parametrize("sample", DIFFERENTIABLE)
smooth = pytest.mark.parametrize("sample", SMOOTH)
KERNELS = [
    pytest.param("cpu", marks=pytest.mark.emulated),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
LAYOUTS = ["misaligned", "spaced", "reversed"]
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def call_of(sample, device, size=72, dtype=torch.bfloat16):
    op, args, options = sample(device, dtype, size)
    return lambda *args: op(*args, **options), args


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_compiled_alike(actual, expected):
    """Inductor fuses the small sums around our ops, and so rounds them less often."""
    for ours, eager in zip(tensors_of(actual), tensors_of(expected), strict=True):
        assert (ours.double() - eager.double()).norm() <= 5e-3 * eager.double().norm()


def assert_follows_reference(sample, actual, expected):
    tolerance = 0.04 if "fp8" in sample.__name__ or sample.__name__ == "scaled_fmha" else 0.01
    for ours, reference in zip(tensors_of(actual), tensors_of(expected), strict=True):
        ours, reference = (t.cpu().double().clamp(min=-1e4) for t in (ours, reference))
        assert (ours - reference).norm() <= tolerance * reference.norm()


def restrided(tensor, layout):
    """The same values, laid out otherwise."""
    source = tensor.detach()
    if layout == "misaligned":
        view = source.new_empty(source.numel() + 1)[1:].view(source.shape)
    elif layout == "spaced":
        view = source.new_empty((*source.shape, 2))[..., 0]
    else:
        view = source.new_empty(source.shape[::-1]).permute(tuple(reversed(range(source.dim()))))
    return view.copy_(source).requires_grad_(tensor.requires_grad)


@every_op
def test_opcheck(device, sample):
    op, args, options = sample(device, torch.bfloat16, 24)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if all(t.itemsize > 1 or not t.is_floating_point() for t in tensors_of(args)):
        checks.append("test_schema")  # which itself fails on fp8
    assert set(torch.library.opcheck(op, args, options, test_utils=checks).values()) == {"SUCCESS"}


@smooth
def test_gradcheck(sample):
    function, args = call_of(sample, "cpu", 4, torch.float64)
    leaves = [t for t in tensors_of(args) if t.requires_grad]
    # gradcheck perturbs the leaves in place.
    assert torch.autograd.gradcheck(
        lambda *_: tuple(tensors_of(function(*args))), leaves, fast_mode=True
    )


@every_op
def test_meta_tensors_get_the_real_layout(device, sample):
    def layouts(outputs):
        return [(t.shape, t.stride(), t.dtype) for t in tensors_of(outputs)]

    function, args = call_of(sample, device)
    on_meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), args)
    assert layouts(function(*on_meta)) == layouts(function(*args))


@every_op
@torch._dynamo.config.patch(error_on_recompile=True)
def test_inductor_makes_one_graph_for_all_sizes(device, sample):
    # On the CPU, compiling C++ for PyTorch's own ops would take most of the time.
    options = {"fallback_by_default": device == "cpu"}
    function = call_of(sample, device)[0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, options=options)
    for size in (72, 200, 136):
        function, args = call_of(sample, device, size)
        *expected, grads = run_with_gradients(function, args)
        assert_compiled_alike(run_with_gradients(compiled, args, grads)[:2], expected)


@torch._inductor.config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_inductor_prints_none_of_our_ops_for_a_new_one_behind_them(device, monkeypatch):
    """It would print each input once for every path to it, which no deep model outlasts."""
    from torch._inductor.ir import ExternKernel

    printed = []
    monkeypatch.setattr(ExternKernel, "__str__", lambda node: printed.append(node) or "")
    doubled = torch.library.custom_op(
        f"tests::doubled_on_{device}",
        lambda x: 2 * x,
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    doubled.register_fake(torch.empty_like)
    x = torch.randn(64, 64, device=device, dtype=torch.bfloat16)

    def function(x):
        return doubled(torch.ops.hopper.gemm(x, x))

    assert_same(torch.compile(function, fullgraph=True)(x), function(x))
    assert len(printed) == 0


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(sample, layout):
    function, args = call_of(sample, "cuda")
    *expected, grads = run_with_gradients(function, args)
    args, grads = tree_map_only(torch.Tensor, partial(restrided, layout=layout), (args, grads))
    torch.testing.assert_close(run_with_gradients(function, args, grads)[:2], expected)


@pytest.mark.emulated
@every_op
def test_mixed_layouts_on_the_cpu_back_end(sample):
    """It also faults on a misaligned access, and on an element that is never written."""
    function, args = call_of(sample, "cpu", size=21)
    *expected, grads = run_with_gradients(function, args)
    layouts = cycle(LAYOUTS)
    args, grads = tree_map_only(torch.Tensor, lambda t: restrided(t, next(layouts)), (args, grads))
    with emulating() as machine:
        actual = run_with_gradients(function, args, grads)[:2]
    assert machine.launched
    assert_follows_reference(sample, actual, expected)


@pytest.mark.gpu
@every_op
def test_any_stride_on_a_dimension_of_one(sample):
    def scrambled(tensor):
        strides = [
            7 if size == 1 else s for size, s in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        return tensor.as_strided(tensor.shape, strides)

    function, args = call_of(sample, "cuda", size=1)
    *expected, grads = run_with_gradients(function, args)
    args, grads = tree_map_only(torch.Tensor, scrambled, (args, grads))
    torch.testing.assert_close(run_with_gradients(function, args, grads)[:2], expected)


@every_op
@pytest.mark.parametrize("where", KERNELS)
def test_size_zero(where, sample):
    function, args = call_of(sample, "cpu", size=0)
    *expected, grads = run_with_gradients(function, args)
    args, grads = tree_map_only(torch.Tensor, lambda t: t.to(where), (args, grads))
    with emulating() if where == "cpu" else nullcontext():
        actual = run_with_gradients(function, args, grads)[:2]
    torch.testing.assert_close(actual, expected, check_device=False, atol=0.05, rtol=0.02)
    assert not any(t.float().isnan().any() for t in tensors_of(actual))


@pytest.mark.gpu
@with_gradient
def test_expanded_gradients(sample):
    function, args = call_of(sample, "cuda")
    ones = [t.new_ones(()).expand_as(t) for t in run_with_gradients(function, args)[2]]
    expected = run_with_gradients(function, args, [t.contiguous() for t in ones])[1]
    torch.testing.assert_close(run_with_gradients(function, args, ones)[1], expected)


@pytest.mark.gpu
@every_op
def test_every_element_is_written(sample):
    function, args = call_of(sample, "cuda")
    *expected, grads = run_with_gradients(function, args)
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        assert_same(run_with_gradients(function, args, grads)[:2], expected)
    finally:
        torch.use_deterministic_algorithms(False)


@with_gradient
def test_backward_twice_changes_nothing(device, sample):
    function, args = call_of(sample, device)
    outputs = [t for t in tensors_of(function(*args)) if t.requires_grad]
    grads = list(map(torch.randn_like, outputs))
    watched = tensors_of([args, outputs, grads])
    copies = [t.detach().clone() for t in watched]
    leaves = [t for t in tensors_of(args) if t.requires_grad]
    assert_same(*(torch.autograd.grad(outputs, leaves, grads, retain_graph=True) for _ in range(2)))
    assert_same(watched, copies)


@smooth
def test_double_backward_is_right_or_refused(sample):
    function, args = call_of(sample, "cpu", 4, torch.float64)
    leaves = [t for t in tensors_of(args) if t.requires_grad]
    try:
        assert torch.autograd.gradgradcheck(
            lambda *_: tuple(tensors_of(function(*args))), leaves, fast_mode=True
        )
    except NotImplementedError as error:
        assert "has no gradient" in str(error)


@pytest.mark.gpu
@every_op
def test_a_new_thread(sample):
    function, args = call_of(sample, "cuda")
    loader.load.cache_clear()
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(function, *args).result(), function(*args))


@pytest.mark.gpu
@every_op
def test_a_thousand_calls_agree(sample):
    function, args = call_of(sample, "cuda", 200)
    *first, grads = run_with_gradients(function, args)
    differences = torch.zeros((), device="cuda", dtype=torch.bool)
    for _ in range(1000):
        again = run_with_gradients(function, args, grads)[:2]
        for a, b in zip(tensors_of(first), tensors_of(again), strict=True):
            differences |= (a != b).any()
    assert not differences


@pytest.mark.gpu
@every_op
def test_cold_capture_in_a_graph(sample):
    """Capture runs on a side stream, and fails at any host sync."""
    function, args = call_of(sample, "cuda")
    *expected, grads = run_with_gradients(function, args)
    loader.load.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_with_gradients(function, args, grads)[:2]
    graph.replay()
    assert_same(actual, expected)


@pytest.mark.gpu
@every_op
def test_no_tensor_is_kept(sample):
    function, args = call_of(sample, "cuda")
    before = torch.cuda.memory_allocated()
    # The engine's own thread may hold the gradients a moment longer.
    with torch.autograd.set_multithreading_enabled(False):
        run_with_gradients(function, args)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
@every_op
def test_reduce_overhead(sample):
    function, args = call_of(sample, "cuda")
    *expected, grads = run_with_gradients(function, args)
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_compiled_alike(run_with_gradients(compiled, args, grads)[:2], expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_another_gpu(sample):
    function, args = call_of(sample, "cuda:0")
    moved = tree_map_only(torch.Tensor, lambda t: t.to("cuda:1"), args)
    assert_same(function(*moved), function(*args), check_device=False)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@every_op
def test_a_tensor_on_the_wrong_device_is_refused(sample):
    function, args = call_of(sample, "cuda")
    if len(tensors := tensors_of(args)) > 1:
        with pytest.raises(ValueError, match="the device of"):
            function(
                *tree_map_only(torch.Tensor, lambda t: t.cpu() if t is tensors[-1] else t, args)
            )
    assert tensors_of(function(*args))
