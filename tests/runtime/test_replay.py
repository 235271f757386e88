"""A call whose signature has come back skips its checks and planning, with the same result."""

import gc
import weakref
from functools import partial

import pytest
import torch
import tvm_ffi
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulator import emulating
from tests.support.accuracy import randn, run_with_gradients
from tests.support.replaying import always_replaying
from tests.support.samples import SAMPLES
from torch_hopper.aot import loader
from torch_hopper.ops.gemm.gemm import Gemm
from torch_hopper.runtime import op as registry
from torch_hopper.runtime.replay import Trace, run_kernel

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


class Keeping(torch.overrides.TorchFunctionMode):
    """Every result, so that no later tensor gets its address."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        vars(self).setdefault("results", []).append(function(*args, **kwargs or {}))
        return self.results[-1]


def moved(tensor):
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


@pytest.mark.parametrize("size", [1, 72])
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_replay_launches_the_same_on_its_own_tensors(monkeypatch, zeroed_memory, sample, size):
    launched, checked = [], []
    monkeypatch.setattr(
        loader, "load", lambda spec: lambda *a: launched.extend(flattened((spec, a[1:])))
    )

    def observe(function, *args):
        launched.clear()
        return flattened(function(*args)) + launched

    def check(call, args, options):
        args, others = (tree_map_only(torch.Tensor, moved, args) for _ in range(2))
        launched.clear()
        with Keeping() as _kept, Trace(args) as trace:
            outputs = call(*trace.inputs, **options).launch()
        stale, own = set(filter(is_address, launched)), set(filter(is_address, flattened(others)))
        direct = observe(lambda: call(*others, **options).launch())
        replayed = observe(trace.finish(outputs), others)
        assert not stale.intersection(replayed)
        for a, b in zip(direct, replayed, strict=True):
            assert a == b or (is_address(a) and is_address(b) and not own & {a, b})
        checked.append(call)

    op, args, options = sample("cpu", torch.bfloat16, size)
    monkeypatch.setattr(registry, "_record", check)
    run_with_gradients(lambda *args: op(*args, **options), args)
    assert checked


def test_a_trace_frees_its_tensors_without_the_garbage_collector(monkeypatch, request):
    monkeypatch.setattr(loader, "load", lambda spec: lambda *a: None)
    request.addfinalizer(gc.enable)
    gc.disable()
    with Trace([torch.zeros(64, 64, dtype=torch.bfloat16)] * 2) as trace:
        out = Gemm(*trace.inputs).launch()
    replay, references = trace.finish(out), list(map(weakref.ref, (out, *trace.inputs)))
    del trace, out
    assert replay and all(reference() is None for reference in references)


@pytest.mark.parametrize(
    ("use", "is_replayed"),
    [
        (lambda x: x.data_ptr() + 16, True),
        (lambda x: x.data_ptr() % 16, True),
        (lambda x: x.numel(), True),
        (lambda x: x[0].item(), False),
        (lambda x: int(x[0]), False),
        (lambda x: x.tolist()[0], False),
        (lambda x: int(bool(x[0])), False),
        (lambda x: x.storage_offset(), False),
        (lambda x: x.data_ptr() - 16, False),
        (lambda x: 4 * x.data_ptr(), False),
        (lambda x: x.data_ptr() % 128, False),
        (lambda x: x.data_ptr() & -256, False),
        (lambda x: x.data_ptr() + x.data_ptr(), False),
        (lambda x: int(x.data_ptr() == x[1:].data_ptr()), False),
        (lambda x: int(x.data_ptr()), False),
    ],
)
def test_a_launch_that_depends_on_more_than_its_signature_is_not_replayed(use, is_replayed):
    first, second, seen = torch.tensor([1, 2]), torch.tensor([3, 4]), []
    with Trace([first]) as trace:
        run_kernel(lambda _, value: seen.append(value), trace.inputs[0], use(trace.inputs[0]))
    replay = trace.finish(None)
    assert seen == [use(first)] and bool(replay) == is_replayed
    if replay:
        replay([second])
        assert seen[1] == use(second)


@pytest.mark.parametrize("switch", ["0", "1"])
def test_users_can_switch_it_off(monkeypatch, switch):
    monkeypatch.setenv("TORCH_HOPPER_REPLAY", switch)
    x = randn(2, 8, device="cpu")
    with emulating():
        first, *later = (torch.ops.hopper.rms_norm(x) for _ in range(6))
        assert any(registry._replays.values()) == (switch == "1")
    assert all(torch.equal(out, first) for out in later)


def test_each_alignment_has_a_replay_of_its_own(kernel_device):
    memory = randn(2 * 64 * 64 + 8, device=kernel_device)
    views = [memory[first : first + 2 * 64 * 64].view(2, 64, 64) for first in (0, 1, 8)]
    expected = [torch.ops.hopper.gemm(*view.clone()) for view in views]
    for index in [0] * 3 + [1, 2] * 6:
        assert torch.equal(torch.ops.hopper.gemm(*views[index]), expected[index])
    assert len(registry._replays) == 2 and all(registry._replays.values())


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_op_gives_the_same_both_ways(kernel_device, monkeypatch, sample):
    op, args, options = sample(kernel_device, torch.bfloat16, 24)
    monkeypatch.setenv("TORCH_HOPPER_REPLAY", "0")
    *expected, grads = run_with_gradients(partial(op, **options), args)
    monkeypatch.delenv("TORCH_HOPPER_REPLAY")
    registry.forget_calls()
    with always_replaying():
        actual = run_with_gradients(partial(op, **options), args, grads)[:2]
    assert registry._replays and all(registry._replays.values())
    assert all(map(torch.equal, tree_leaves(actual), tree_leaves(expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("sample", SAMPLES)
def test_repeated_calls_follow_their_inputs(sample):
    def run(call, grads=None):
        op, args, options = call
        with torch.autograd.set_multithreading_enabled(False):
            return run_with_gradients(lambda *args: op(*args, **options), args, grads)

    first, second = (sample("cuda", torch.bfloat16, 72) for _ in range(2))
    registry.forget_calls()
    *expected, grads = run(second)
    for _ in range(5):
        run(first)
    assert any(registry._replays.values())
    assert all(map(torch.equal, tree_leaves(run(second, grads)[:2]), tree_leaves(expected)))


@pytest.mark.gpu
def test_a_tensor_that_was_passed_twice_is_not_confused():
    a, b = torch.randint(-3, 4, (2, 64, 64), device="cuda").bfloat16()
    for left, right in [(a, a)] * 5 + [(a, b), (b, a)]:
        assert torch.equal(torch.ops.hopper.gemm(left, right), left @ right)


@pytest.mark.gpu
@pytest.mark.parametrize("records_first", [False, True])
def test_calls_that_record_and_calls_that_do_not_share_a_replay(records_first):
    a = torch.randint(-3, 4, (64, 64), device="cuda").bfloat16().requires_grad_()
    registry.forget_calls()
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


def test_a_temporary_is_freed_after_its_last_use():
    made, alive = [], []

    def kernel(*_):
        alive.append(sum(reference() is not None for reference in made))

    def watched(tensor):
        if torch.overrides.has_torch_function_unary(tensor):
            return torch.overrides.handle_torch_function(watched, (tensor,), tensor)
        made.append(weakref.ref(copy := tensor.clone()))
        return copy

    x, anchor = torch.ones(4), torch.empty(0)
    with Trace((x,)) as trace:
        for _ in range(3):
            temporary = watched(trace.inputs[0])
            run_kernel(kernel, anchor, temporary.data_ptr())
            del temporary
    trace.finish(None)((x,))
    assert alive == [1] * 6
