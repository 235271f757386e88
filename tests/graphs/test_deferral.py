"""A block's Python gets what it would get without us, whatever it does with its tensors."""

import copy
import gc
import pickle
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tests.support.blocks import WIDTH, Own, assert_alike, pair, results, sample
from tests.support.optimized_models import calls
from torch_hopper import optimize, restore


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


reverse = Reversal.apply


def around(change):
    """An MLP, with something else done between its layers."""
    return lambda m, x: x + m.out(F.gelu(change(m.q(m.norm(x)))))


def usual(m, x):
    return x + m.out(F.gelu(m.q(m.norm(x))))


def without_gradients(x):
    with torch.no_grad():
        scale = x.abs().mean() * (x * 2).mean(-1, keepdim=True)
    return x * scale


def in_autocast(m, x):
    before = m.q(x)
    with torch.autocast("cpu", torch.bfloat16):
        within = F.linear(x * 0 + 1, torch.ones(WIDTH, WIDTH))
    return before + within, within


def through_a_view(x):
    part = x[:, 1]
    x *= 2
    part += 1
    return x


def into_a_blank(x):
    out = x.new_empty(x.shape)
    out[:, :3].copy_(x[:, 3:6])
    out[:, 3:] = x[:, 3:]
    return out


def overwritten_input(m, x):
    stream = x.tanh().flip(1) * 1
    stream.data_ptr()
    stream += m.q(F.layer_norm(stream.clone(), [WIDTH]))
    return stream


def seeded(x):
    first = F.dropout(x, 0.5)
    torch.manual_seed(5)
    return F.dropout(first, 0.5) * torch.rand_like(x[:, :1, :1].detach())


def forked_generator(x):
    first = F.dropout(x, 0.5)
    with torch.random.fork_rng([]):
        second = F.dropout(x * 2, 0.5)
    return first + second + F.dropout(x * 3, 0.5)


def dropping_twice(x):
    return checkpoint(F.dropout, F.dropout(x), use_reentrant=False)


def through_complex_numbers(x):
    pairs = x.unflatten(-1, (-1, 2)) * 1
    numbers = torch.view_as_complex(pairs)
    pairs *= 2
    numbers *= 3
    parts = torch.view_as_real(product := numbers * 2)
    parts *= 3
    return (pairs + torch.view_as_real(product * 2)).flatten(-2) / 9


def gaining_a_gradient(m, x):
    y = F.linear(x.detach(), m.q.weight.detach())
    y += m.k(x)
    return y * (1 + y.requires_grad)


def hooked_and_written(x):
    (x := x * 2).register_hook(lambda grad: 3 * grad)
    return x.relu_()


def hooked_under_two_names(x):
    (same := (x := x * 2).contiguous()).register_hook(lambda grad: 3 * grad)
    return same.relu_() + x.sin()


def hooked_copy(x):
    (rows := (x := x.transpose(0, 1)).reshape(-1, WIDTH)).register_hook(lambda grad: 3 * grad)
    return (rows.mul_(2).view(x.shape) + x).transpose(0, 1)


def written_after_attention(m, x):
    both = m.qkv(x)
    q, k, v = (both.unflatten(-1, (3, 2, -1))[:, :, at].transpose(1, 2) for at in range(3))
    out = (q @ k.mT).softmax(-1) @ v
    both.data_ptr()
    return out, both.mul_(2)


def written_by_numpy(m, x):
    values = torch.ones(x.shape).numpy()
    hidden = m.q(x) + torch.from_numpy(values)
    values += 1
    return m.out(hidden)


def asking_a_blank(x):
    out = torch.empty_like(x)
    factor = 1 + out.requires_grad
    return out.copy_(x) * factor


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        return out / 2 if function in (torch.Tensor.mul, torch.Tensor.tanh) else out


def in_a_mode(m, x):
    hidden = m.q(x).tanh() * 3
    with Halving():
        hidden = reverse(m.k(hidden) * 3)
    return m.out(hidden)


def bent(x):
    return x * torch.tanh(x)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that TorchScript is deprecated
    scripted = torch.jit.script(bent)


CHANGES = {
    "function": around(reverse),
    "branch_on_values": around(lambda x: x * 2 if x.sum() > 0 else x),
    "branch_on_length": around(lambda x: x * x.shape[1] ** -0.5),
    "no_grad": around(without_gradients),
    "autocast": in_autocast,
    "view": around(through_a_view),
    "blank": around(into_a_blank),
    "input": overwritten_input,
    "random": around(seeded),
    "other_draw": around(lambda x: F.dropout(x) + torch.empty(x.shape).exponential_()),
    "generator": around(forked_generator),
    "random_checkpoint": around(dropping_twice),
    "complex": around(through_complex_numbers),
    "gaining": gaining_a_gradient,
    "numpy": around(lambda x: x + torch.from_numpy(x.detach().numpy() ** 2)),
    "numpy_write": written_by_numpy,
    "blank_flag": around(asking_a_blank),
    "mode": in_a_mode,
    "hook": around(lambda x: [x, x.register_hook(lambda grad: 3 * grad)][0]),
    "hook_and_write": around(hooked_and_written),
    "two_names": around(hooked_under_two_names),
    "hooked_copy": around(hooked_copy),
    "written_after_attention": written_after_attention,
    "itself": around(lambda x: x * (1 + (x.contiguous() is x))),
    "number": around(lambda x: x * float(x.detach().mean())),
    "checkpoint": around(lambda x: checkpoint(lambda y: y.tanh() * y, x, use_reentrant=False)),
    "script": around(lambda x: scripted(x)),
    "vmap": around(torch.vmap(lambda x: x.tanh() * x)),
    "compiled": around(torch.compile(lambda x: x.tanh() * x, backend="eager", fullgraph=True)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_block_may_do(name):
    ours, plain = pair(usual)
    assert_alike(ours, plain)
    ours.function = plain.function = CHANGES[name]
    assert_alike(ours, plain)
    assert sys.getprofile() is None


def test_a_tensor_that_it_keeps_is_plain_and_lies_on_the_gradients_way():
    def keeping(m, x):
        m.kept = F.gelu(m.q(x))
        return m.out(m.kept)

    found = []
    for block in pair(keeping):
        found.append((torch.autograd.grad(block(sample()).sum(), block.kept), block.kept))
        assert type(block.kept) is torch.Tensor and not vars(block.kept)
    torch.testing.assert_close(*found)


def test_a_result_keeps_its_attributes():
    def tagging(m, x):
        (out := usual(m, x)).tag = "kept"
        return out

    assert vars(pair(tagging)[0](sample())) == {"tag": "kept"}


def test_a_dropped_call_stays_out_of_the_backward():
    ours, _ = pair(lambda m, x: [m.k(x), usual(m, x)][1])
    ours.k.weight.register_hook(lambda _: pytest.fail("its hook has run"))
    for _ in range(3):
        ours(sample()).sum().backward()
    assert ours.k.weight.grad is None


@pytest.mark.parametrize(
    "function", [lambda m, x: usual(m, x).flatten(1), lambda m, x: (m.q(x) @ x.mT).softmax(-1) @ x]
)
def test_a_result_may_be_written(function):
    blocks = pair(function)
    for _ in range(3):  # later calls are one node
        found = [results(m, sample(), lambda x, m=m: m(x).relu_()) for m in blocks]
        torch.testing.assert_close(*found, rtol=1e-4, atol=2e-4)


def test_a_module_that_holds_torchscript_is_no_block():
    plain = Own(lambda m, x: m.out(m.activation(m.q(x))))
    ours = copy.deepcopy(plain)
    ours.activation = plain.activation = scripted
    assert not optimize(ours).blocks
    assert_alike(ours, plain)


def test_hooks_on_its_parts():
    ours, plain = pair(usual)
    for block in (ours, plain):
        block.q.register_forward_hook(lambda _, args, out: out.clamp(max=0.5))
        block.norm.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    assert_alike(ours, plain)


def test_a_checkpoint_around_a_block_that_fills_a_cache():
    def caching(m, x):
        hidden = m.q(m.norm(x))
        if "table" not in vars(m):
            with torch.no_grad():
                m.table = torch.outer(m.cos[:, 0], m.weight).cos()
        return x + m.out(F.gelu(hidden)) * m.table

    ours, plain = pair(caching)
    assert_alike(ours, plain, run=lambda x: checkpoint(ours, x, use_reentrant=False))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_drops_the_same_twice(is_reentrant):
    def dropping(m, x):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
        bias = m.weight[: x.shape[1]] * 1
        first = F.scaled_dot_product_attention(q, k, v, bias, 0.5) * torch.rand(x.shape[1], 1)
        scores = (q @ k.mT).masked_fill(m.cos[:, : x.shape[1]] * 2 > 3, -torch.inf)
        return first + F.dropout(scores.softmax(-1), 0.5) @ v

    ours, found = pair(dropping)[0], []
    for run in (ours, partial(checkpoint, ours, use_reentrant=is_reentrant)):
        torch.manual_seed(0)
        out = run(x := sample().requires_grad_())
        out.sin().sum().backward()
        found.append((out, x.grad))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_an_error_is_pytorchs_and_leaves_nothing_behind():
    ours, _ = pair(lambda m, x: m.q(x) + x[..., :5])
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(sample())
    assert sys.getprofile() is None and type(sample() + 1) is torch.Tensor


def test_another_thread_is_refused_by_name():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="skip"):
        pair(lambda m, x: pool.submit(m.q(x).sum).result())[0](sample())


def test_under_a_profiler():
    ours, plain = pair(usual)
    sys.setprofile(profiler := lambda *_: None)
    try:
        assert_alike(ours, plain)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_it_frees_its_tensors_at_once():
    ours, x = pair(usual)[0], sample()
    gc.disable()
    try:
        held = [weakref.ref(x), weakref.ref(ours(x))]
        del x
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


def test_copies_transforms_and_restore():
    ours, plain = pair(usual)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_alike(twin, plain, sample(5))
        assert calls(lambda twin=twin: results(twin, sample()))["_gated_mlp"] == 1
    gradients = [torch.func.grad(lambda x, m=m: m(x).sum())(sample()) for m in (ours, plain)]
    torch.testing.assert_close(*gradients)
    assert not optimize(ours, skip=["q"]).blocks and type(ours) is Own
    optimize(ours), restore(ours)
    assert type(ours) is Own
