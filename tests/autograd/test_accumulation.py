"""A weight's gradient is added to `.grad` in its GEMM, unless somebody would have seen it."""

import pytest
import torch

import torch_hopper
from tests.support.accuracy import randn
from torch_hopper.blocks.linear import Linear, project
from torch_hopper.blocks.one_call import OneCall, Place
from torch_hopper.runtime import accumulation


def projected(layers, x):
    return (project(layers, x),)


class Block:
    """Two weights whose gradients are the halves of one GEMM's result."""

    def __init__(self, device, dtype=torch.bfloat16):
        self.weights = [randn(16, 32, device=device, dtype=dtype, grad=True) for _ in range(2)]
        table = dict(zip("ab", self.weights, strict=True))
        self.call = OneCall(projected, tuple(Linear(Place(table, name)) for name in table))
        self.x = torch.randint(-2, 3, (24, 32), device=device).bfloat16()  # sums are exact
        self.gradient = self.x.sum(0).expand(16, 32).to(dtype)
        self.loss().backward()

    def loss(self):
        return self.call.run(self.weights, self.x)[0].sum()

    def assert_sums(self, *counts):
        for weight, count in zip(self.weights, counts, strict=True):
            assert torch.equal(weight.grad, count * self.gradient)


@pytest.fixture(autouse=True)
def added(monkeypatch):
    """An entry for each backward that has added in a GEMM."""
    calls, plan = [], accumulation.Accumulation.plan
    monkeypatch.setattr(accumulation, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(accumulation.Accumulation, "plan", lambda *x: calls.append(1) or plan(*x))
    return calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_micro_batches_add_up_in_the_same_tensors(kernel_device, added, dtype):
    block, seen = Block(kernel_device, dtype), []
    block.weights[0].register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    grads = [weight.grad for weight in block.weights]
    block.loss().backward()
    (loss := block.loss() + block.loss()).backward()
    block.assert_sums(4, 4)
    assert all(weight.grad is grad for weight, grad in zip(block.weights, grads, strict=True))
    assert torch.equal(torch.stack(seen), torch.stack([2 * block.gradient, 4 * block.gradient]))
    for weight in block.weights:  # the next step, while the last loss keeps the weights' nodes
        weight.grad = None
    for _ in range(2):
        block.loss().backward()
    block.assert_sums(2, 2)
    assert len(added) == 4 and loss.grad_fn


def test_a_tied_weight_gets_both_its_gradients(kernel_device, added):
    block = Block(kernel_device)
    (
        block.weights[0].sum() * 0 + block.loss() + (block.weights[1] * block.gradient).sum()
    ).backward()
    block.assert_sums(2, 3)
    assert added


@pytest.mark.parametrize("where", ["tensor", "before its node", "after its node"])
def test_a_hook_sees_the_gradient_of_its_own_backward(kernel_device, added, where):
    block, seen = Block(kernel_device), []
    node = torch.autograd.graph.get_gradient_edge(block.weights[1]).node
    if where == "tensor":
        block.weights[1].register_hook(seen.append)
    elif where == "before its node":
        node.register_prehook(seen.extend)
    else:
        node.register_hook(lambda _, grads: seen.extend(grads))
    block.loss().backward()
    block.assert_sums(2, 2)
    assert torch.equal(*seen, block.gradient) and not added


def test_gradients_that_are_asked_for_leave_the_others_alone(kernel_device):
    block = Block(kernel_device)
    for wanted in (block.weights, block.weights[1:]):
        assert torch.equal(torch.autograd.grad(block.loss(), wanted)[-1], block.gradient)
    block.loss().backward(inputs=block.weights[:1])
    block.assert_sums(2, 1)


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_gradients_that_the_user_has_laid_out_stay_right(kernel_device):
    block = Block(kernel_device)
    flat = block.gradient.new_zeros(2 * 512 + 1)
    for grads in (flat[1:].view(2, 16, 32), flat[:-1].view(2, 32, 16).mT, [None, flat[:512]]):
        flat.zero_()
        for weight, grad in zip(block.weights, grads, strict=True):
            weight.grad = None if grad is None else grad.view(16, 32)
        block.loss().backward()
        block.assert_sums(1, 1)


def test_a_single_linear_layer_adds_too(kernel_device, added):
    block = Block(kernel_device)
    for _ in range(3):
        torch_hopper.linear(block.x, block.weights[0]).sum().backward()
    block.assert_sums(4, 1)
    assert len(added) == 2
