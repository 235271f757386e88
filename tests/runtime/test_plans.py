"""A call whose signature has come back skips its checks and planning, with the same result."""

import gc
import re
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import tvm_ffi
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_hopper
from tests.emulator import emulating
from tests.support.accuracy import randn, run_with_gradients
from tests.support.replaying import always_replaying
from tests.support.samples import SAMPLES
from torch_hopper import _torch_internals
from torch_hopper.aot import loader
from torch_hopper.runtime import op as registry
from torch_hopper.runtime import plan_cache, stages, tile_counters
from torch_hopper.runtime.launching import address
from torch_hopper.runtime.plan import plan_of
from torch_hopper.runtime.plan_cache import CACHE, forget_calls, tensors_in
from torch_hopper.runtime.recorder import Recorder, active_recorder
from torch_hopper.runtime.recording import mapped

pytestmark = pytest.mark.counts_calls
LOWEST_ADDRESS = 2**40


def flattened(value):
    if isinstance(value, torch.Tensor):
        return [value.data_ptr(), value.dtype, *value.shape, *value.stride()]
    if isinstance(value, (tuple, list, tvm_ffi.Array)):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]


def is_address(value):
    return isinstance(value, int) and value >= LOWEST_ADDRESS


def recorded(launch, args):
    """The outputs, and the plan if there is one."""
    recorder = Recorder(tensors_in(args), torch.device("cpu"))
    inputs = iter(recorder.inputs)
    aliases = mapped(args, torch.Tensor, lambda _: next(inputs))
    outputs, recording = recorder.finish(recorder.launching(launch, aliases, {}))
    return outputs, recording and plan_of(recording, is_aligned=False)


def run_kernel(kernel, *addresses):
    active_recorder().run_kernel(None, kernel, [torch.empty(0), *addresses, ()])


def moved(tensor):
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


@pytest.mark.parametrize("size", [1, 72])
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_plan_launches_the_same_on_other_tensors(monkeypatch, zeroed_memory, sample, size):
    launched, checked = [], []
    monkeypatch.setattr(
        loader, "load", lambda spec: lambda *a: launched.extend(flattened((spec, a[1:])))
    )
    monkeypatch.setattr(tile_counters, "_ring", lambda *_: iter(lambda: 64, None))
    monkeypatch.setattr(_torch_internals, "is_capturing", bool)
    monkeypatch.setattr(_torch_internals, "current_stream_handle", bool)

    def observe(function, *args):
        launched.clear()
        return flattened(function(*args)) + launched

    def check(call, args, options):
        args, others = (tree_map_only(torch.Tensor, moved, args) for _ in range(2))
        _, plan = recorded(lambda *args: call(*args, **options).launch(), args)
        direct = observe(lambda: call(*others, **options).launch())
        if plan is None:
            assert call.op._schema.is_mutable
            return checked.append(call)
        replayed = observe(plan, tensors_in(others))
        stale, given = (set(filter(is_address, flattened(inputs))) for inputs in (args, others))
        assert not stale.intersection(replayed)
        for a, b in zip(direct, replayed, strict=True):
            assert a == b or (is_address(a) and is_address(b) and not given & {a, b})
        return checked.append(call)

    op, args, options = sample("cpu", torch.bfloat16, size)
    monkeypatch.setattr(registry, "_record", check)
    run_with_gradients(lambda *args: op(*args, **options), args)
    assert checked


def test_ops_take_addresses_where_a_recorder_sees_them():
    sources = (Path(torch_hopper.__file__).parent / "ops").rglob("*.py")
    lines = (line for path in sources for line in path.read_text().splitlines())
    hidden = r"data_ptr\(\)(?! %)|storage_offset|untyped_storage"
    assert [line for line in lines if re.search(hidden, line)] == []


def test_a_plan_keeps_no_tensor_and_needs_no_garbage_collector(monkeypatch, request):
    monkeypatch.setattr(loader, "load", lambda spec: lambda *a: None)
    request.addfinalizer(gc.enable)
    gc.disable()
    x = torch.zeros(64, 64, dtype=torch.bfloat16)
    out, plan = recorded(registry.launch_of(torch.ops.hopper.gemm.default), [x, x])
    references = [weakref.ref(tensor.untyped_storage()) for tensor in (out, x)]
    del x, out
    assert plan and all(reference() is None for reference in references)


@pytest.mark.parametrize(
    ("use", "has_plan"),
    [
        (lambda x: address(x) + 16, True),
        (lambda x: address(x[1:]), True),
        (lambda x: address(x) % 16, True),
        (lambda x: x[0].item() * 0, False),
        (lambda x: int(bool(x[0])) * 0, False),
        (lambda x: len(x.nonzero()) * 0, False),
        (lambda x: x.data_ptr(), False),
        (lambda x: address(x) - 16, False),
        (lambda x: 4 * address(x), False),
        (lambda x: address(x) % 128, False),
        (lambda x: address(x) & -256, False),
        (lambda x: address(x) + address(x), False),
        (lambda x: int(address(x) == address(x[1:])), False),
        (lambda x: int(address(x)), False),
    ],
)
def test_a_launch_that_depends_on_more_than_its_signature_has_no_plan(use, has_plan):
    first, second, seen = torch.tensor([1, 2]), torch.tensor([3, 4]), []
    _, plan = recorded(lambda x: run_kernel(lambda *a: seen.append(a[1]), use(x)), [first])
    assert seen == [use(first)] and bool(plan) == has_plan
    if plan:
        plan([second])
        assert seen[1] == use(second)


def test_pytorchs_ops_are_repeated_on_views_of_the_new_tensors():
    def launch(x, y):
        out = x.new_empty(2, 3)
        out[0], out[1, :2], out[1, 2] = x[1:].flip(0), y.view(torch.int16)[::2][:2], 7
        return out.T, (x * y).sum(), None, [y[2:]]

    shared = torch.arange(4)
    _, plan = recorded(launch, [shared, shared])
    x, y = torch.randint(99, (9,))[1:].view(2, 4)
    torch.testing.assert_close(plan([x, y]), launch(x, y))


@pytest.mark.parametrize(("size", "most"), [(1000, 2048), (stages._LARGE_BYTES + 1, 2)])
def test_temporaries_take_only_the_memory_of_those_that_are_alive(monkeypatch, size, most):
    """Small ones share a workspace, whose bytes count. Large ones are counted."""
    made, peaks, pairs = [], [], []

    def allocate(shape, *_):
        made.append(weakref.ref(tensor := torch.empty(shape, dtype=torch.uint8)))
        alive = [reference() for reference in made if reference() is not None]
        peaks.append(len(alive) if size > 1000 else sum(map(len, alive)))
        return tensor

    def launch(x):
        for _ in range(4):
            x, source = x.new_empty(size), x
            run_kernel(lambda *a: pairs.append(a[1:3]), address(source), address(x))

    monkeypatch.setattr(_torch_internals, "allocator", lambda _: allocate)
    x = torch.zeros(size, dtype=torch.uint8)
    recorded(launch, [x])[1]([x])
    assert max(peaks) == most and all(abs(a - b) >= size for a, b in pairs[4:])


@pytest.mark.parametrize("switch", ["0", "1"])
def test_users_can_switch_plans_off(monkeypatch, switch):
    monkeypatch.setenv("TORCH_HOPPER_REPLAY", switch)
    x = randn(2, 8, device="cpu")
    with emulating():
        first, *later = (torch.ops.hopper.rms_norm(x) for _ in range(4))
        assert bool(CACHE.plans) == (switch == "1")
    assert all(torch.equal(out, first) for out in later)


def test_a_long_run_keeps_only_its_latest_plans(monkeypatch):
    monkeypatch.setattr(plan_cache, "_CAPACITY", 12)
    with emulating():
        for rows in sorted([*range(1, 9)] * 2):
            torch.ops.hopper.rms_norm(randn(rows, 8, device="cpu"))
        shapes = [x for key in CACHE.plans for x in key if isinstance(x, torch.Size)]
        assert shapes == [(rows, 8) for rows in (5, 6, 7, 8)]


def test_each_alignment_has_its_plan(kernel_device):
    memory = randn(2 * 64 * 64 + 8, device=kernel_device)
    views = [memory[first : first + 2 * 64 * 64].view(2, 64, 64) for first in (0, 1, 8)]
    expected = [torch.ops.hopper.gemm(*view.clone()) for view in views]
    for index in [0] + [1, 2] * 3:
        assert torch.equal(torch.ops.hopper.gemm(*views[index]), expected[index])
    assert len(CACHE.plans) == 2


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_op_gives_the_same_both_ways(kernel_device, monkeypatch, sample):
    op, args, options = sample(kernel_device, torch.bfloat16, 24)
    monkeypatch.setenv("TORCH_HOPPER_REPLAY", "0")
    *expected, grads = run_with_gradients(partial(op, **options), args)
    monkeypatch.delenv("TORCH_HOPPER_REPLAY")
    forget_calls()
    with always_replaying():
        actual = run_with_gradients(partial(op, **options), args, grads)[:2]
    assert CACHE.plans
    assert all(map(torch.equal, tree_leaves(actual), tree_leaves(expected)))


@pytest.mark.parametrize("wrap", [lambda f, *a: f(*a), partial(checkpoint, use_reentrant=False)])
def test_a_planned_backward_follows_its_tensors_needs_and_options(kernel_device, wrap):
    def gradients(function, seed, alpha, trains):
        torch.manual_seed(seed)
        a, b, grad = torch.randint(-2, 3, (3, 16, 16)).to(kernel_device, torch.bfloat16)
        leaves = [x.requires_grad_() for x in (a, b)[:trains]]
        return torch.autograd.grad(wrap(partial(function, alpha=alpha), a, b), leaves, grad)

    for seed, case in enumerate(sorted([(1, 2), (2, 2), (2, 1)] * 3)):
        expected = gradients(lambda a, b, alpha: alpha * a @ b, seed, *case)
        torch.testing.assert_close(
            gradients(torch_hopper.gemm, seed, *case), expected, rtol=0, atol=0
        )
    assert sum(isinstance(key[0], type) for key in CACHE.plans) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("sample", SAMPLES)
def test_repeated_calls_follow_their_inputs(sample):
    def run(call, grads=None):
        op, args, options = call
        with torch.autograd.set_multithreading_enabled(False):
            return run_with_gradients(lambda *args: op(*args, **options), args, grads)

    first, second = (sample("cuda", torch.bfloat16, 72) for _ in range(2))
    forget_calls()
    *expected, grads = run(second)
    for _ in range(5):
        run(first)
    assert CACHE.plans
    assert all(map(torch.equal, tree_leaves(run(second, grads)[:2]), tree_leaves(expected)))


@pytest.mark.gpu
def test_a_tensor_that_was_passed_twice_is_not_confused():
    a, b = torch.randint(-3, 4, (2, 64, 64), device="cuda").bfloat16()
    for left, right in [(a, a)] * 5 + [(a, b), (b, a)]:
        assert torch.equal(torch.ops.hopper.gemm(left, right), left @ right)


@pytest.mark.gpu
@pytest.mark.parametrize("records_first", [False, True])
def test_calls_that_record_and_calls_that_do_not_share_a_plan(records_first):
    a = torch.randint(-3, 4, (64, 64), device="cuda").bfloat16().requires_grad_()
    forget_calls()
    for records in [records_first] * 5 + [not records_first]:
        with torch.set_grad_enabled(records):
            out = torch.ops.hopper.gemm(a, a)
        assert torch.equal(out, a @ a)
        assert out.requires_grad == records


@pytest.mark.gpu
def test_each_node_keeps_its_options_however_many_follow():
    a = torch.randint(-3, 4, (8, 8), device="cuda").half().requires_grad_()
    identity, alphas = torch.eye(8, device="cuda").half(), range(1, 600)
    outputs = [torch.ops.hopper.gemm(a, identity, alpha=alpha) for alpha in alphas]
    gc.collect()
    gradients = [torch.autograd.grad(out, a, identity)[0] for out in outputs]
    assert torch.stack(gradients)[:, 0, 0].tolist() == list(alphas)


@pytest.mark.gpu
def test_an_accumulation_notices_overlap_on_every_call():
    a, b, c = (torch.randint(-1, 2, (1024, 1024), device="cuda").half() for _ in range(3))
    for target in [c] * 5 + [a]:
        expected = target + a @ b
        torch.ops.hopper.gemm_accumulate_(target, a, b)
        assert torch.equal(target, expected)
