"""Under `torch.func`, forward mode and the compiler's memory budget, ops are right or raise."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_hopper
from tests.ops.test_every_op import call_of, tensors_of
from tests.support.accuracy import randn, run_with_gradients
from tests.support.samples import DIFFERENTIABLE, SAMPLES

every_op = pytest.mark.parametrize("sample", SAMPLES)
with_gradient = pytest.mark.parametrize("sample", DIFFERENTIABLE)


def of_leaves(sample, device, is_chosen):
    """The sample as a function of some of its tensors, and those."""
    function, args = call_of(sample, device, 24)
    leaves, layout = tree_flatten(args)
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and is_chosen(x)]
    leaves = [x.detach() if torch.is_tensor(x) else x for x in leaves]

    def call(*chosen):
        given = dict(zip(places, chosen, strict=True))
        return tensors_of(
            function(*tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], layout))
        )

    return call, [leaves[place] for place in places]


def loss_of(function):
    return lambda *args: sum(out.float().nan_to_num(0, 0, 0).sin().sum() for out in function(*args))


@with_gradient
def test_every_tangent_is_refused(device, sample):
    function, primals = of_leaves(sample, device, lambda x: x.requires_grad)
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(function, tuple(primals), tuple(primals))
    with forward_ad.dual_level():
        assert function(*primals)
        for index, primal in enumerate(primals):
            dual = forward_ad.make_dual(primal, torch.ones_like(primal))
            with pytest.raises(NotImplementedError, match="forward mode"):
                function(*primals[:index], dual, *primals[index + 1 :])


def test_a_tangent_under_autocast_is_refused(device):
    weight = randn(8, 8, device=device, dtype=torch.float32, grad=True)
    with torch.autocast(device), forward_ad.dual_level(), pytest.raises(NotImplementedError):
        torch_hopper.linear(forward_ad.make_dual(weight.detach(), weight.detach()), weight)


@with_gradient
def test_func_grad(device, sample):
    function, leaves = of_leaves(sample, device, lambda x: x.requires_grad)
    actual = torch.func.grad(loss_of(function), tuple(range(len(leaves))))(*leaves)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    expected = torch.autograd.grad(loss_of(function)(*leaves), leaves)
    # Under a transform, the loss computes its gradients in another way.
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0.016)


@every_op
@pytest.mark.parametrize("count", [0, 3])
def test_vmap(device, sample, count):
    function, tensors = of_leaves(sample, device, lambda x: x.is_floating_point())
    batch = torch.stack([tensors[0].float() * factor for factor in (1, 2, 0.5)], -1).to(
        tensors[0].dtype
    )
    each = [function(own, *tensors[1:]) for own in batch.unbind(-1)]
    actual = torch.vmap(function, (-1, *[None] * len(tensors[1:])))(
        batch[..., :count], *tensors[1:]
    )
    expected = [torch.stack(outputs)[:count] for outputs in zip(*each, strict=True)]
    torch.testing.assert_close(actual, expected)


@with_gradient
def test_a_gradient_for_each_sample(device, sample):
    function, (first, *rest) = of_leaves(sample, device, lambda x: x.requires_grad)
    gradient = torch.func.grad(loss_of(function), tuple(range(1 + len(rest))))
    batch = torch.stack([first, first / 2])
    each = zip(*(gradient(own, *rest) for own in batch), strict=True)
    actual = torch.vmap(gradient, (0, *[None] * len(rest)))(batch, *rest)
    torch.testing.assert_close(actual, tuple(map(torch.stack, each)))


@pytest.mark.parametrize("name", ["linear", "fp8_linear"])
def test_backward_through_vmap(device, name):
    layer, args = (
        getattr(torch_hopper, name),
        [randn(*s, device=device, grad=True) for s in ((1, 9, 16), (24, 16))],
    )
    *expected, grads = run_with_gradients(layer, args)
    torch.testing.assert_close(
        run_with_gradients(torch.vmap(layer, (0, None)), args, grads)[:2], expected
    )


def test_a_gradient_of_a_gradient():
    def second(linear):
        first = torch.func.grad(lambda x, weight: linear(x, weight).sin().sum())
        return torch.func.grad(lambda weight: first(x, weight).square().sum())(weight)

    x, weight = torch.randn(2, 8, 8, dtype=torch.float64)
    torch.testing.assert_close(second(torch_hopper.linear), second(torch.nn.functional.linear))


@with_gradient
def test_a_gradient_penalty_loses_no_term(device, sample):
    """The incoming gradient is a constant here, so only the saved tensors tie it to the graph."""
    function, leaves = of_leaves(sample, device, lambda x: x.requires_grad)
    out = function(*(leaf.requires_grad_() for leaf in leaves))[0]
    leaf = leaves[sample.__name__ == "gated_sum"]  # a residual's gradient is the incoming one
    (gradient,) = torch.autograd.grad(out, leaf, torch.ones_like(out), create_graph=True)
    try:
        penalty = torch.autograd.grad(gradient.square().sum(), leaves, materialize_grads=True)
    except NotImplementedError as error:
        assert "has no gradient" in str(error)
    else:
        assert any(term.any() for term in penalty)


@pytest.mark.parametrize("budget", [0.0, 0.1])
def test_the_compilers_memory_budget_keeps_the_dropout_mask(device, budget):
    def model(q, v):
        return torch_hopper.fmha(q * 2, q.sin(), v * 1, dropout_p=0.5) * 1

    q = torch.zeros(1, 64, 2, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    identity = torch.eye(64).to(q)[None, :, None].repeat(1, 1, 2, 1)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        run = partial(run_with_gradients, torch.compile(model, fullgraph=True))
        ((out,), (_, grad_v), _), ((again,), *_) = (
            run([q, identity.requires_grad_()], [identity.detach()]) for _ in range(2)
        )
    assert torch.equal(grad_v.transpose(1, 3) != 0, out != 0)
    assert not torch.equal(out, again)


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default
        return op(*args, **kwargs or {})


@pytest.mark.gpu
@pytest.mark.parametrize(("cache_enabled", "casts"), [(True, 1), (False, 3)])
@pytest.mark.parametrize("records", [False, True])
def test_autocast_casts_a_weight_once_for_us_and_pytorch(cache_enabled, casts, records):
    x, weight = (
        randn(8, 16, device="cuda"),
        randn(24, 16, device="cuda", dtype=torch.float32, grad=True),
    )
    region = torch.autocast("cuda", torch.bfloat16, cache_enabled=cache_enabled)
    with torch.set_grad_enabled(records), region, Casts() as seen:
        outputs = [torch_hopper.linear(x, weight), torch_hopper.linear(x, weight)]
        outputs.append(torch.nn.functional.linear(x, weight))
    assert seen.count == casts
    assert all(out.requires_grad == records for out in outputs)


@pytest.mark.gpu
def test_a_weight_that_was_first_cast_without_gradients_still_gets_one():
    x, weight = (
        randn(8, 16, device="cuda"),
        randn(24, 16, device="cuda", dtype=torch.float32, grad=True),
    )
    with torch.autocast("cuda", torch.bfloat16):
        with torch.no_grad():
            torch_hopper.linear(x, weight)
        torch_hopper.linear(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, x.float().sum(0).expand(24, -1))
