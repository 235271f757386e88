"""With a `.grad`, the head's gradient is added to it inside its GEMM, in the backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_hopper
from tests.support.accuracy import randn
from torch_hopper.ops.loss.postponed import HeadGradient, PostponedLoss


class Head:
    def __init__(self, device, dtype=torch.bfloat16):
        tokens, width, words = (1100, 264, 5001) if device == "cuda" else (20, 16, 75)
        self.x, self.bias = (
            randn(tokens, width, device=device, grad=True),
            randn(words, device=device, grad=True),
        )
        self.weight = torch.nn.Parameter(randn(words, width, device=device).to(dtype) / width**0.5)
        self.target = torch.randint(words, (tokens,), device=device)
        self.target[1::3] = -100
        self.tensors = self.x, self.weight, self.bias
        wide = [t.detach().double().requires_grad_() for t in self.tensors]
        self.exact = torch.autograd.grad(F.cross_entropy(F.linear(*wide), self.target), wide)
        self.earlier = (torch.randn_like(self.exact[1]) * self.exact[1].std()).to(dtype)
        self.weight.grad = self.earlier.clone()

    def loss(self):
        return torch_hopper.linear_cross_entropy(self.x, self.weight, self.target, self.bias)


def assert_near(actual, exact):
    assert (actual - exact).norm() <= 0.008 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_scaled_gradient_is_added_in_place(kernel_device, monkeypatch, dtype):
    monkeypatch.setattr(HeadGradient, "launch", None)
    head = Head(kernel_device, dtype)
    total, loss = head.weight.grad, head.loss()
    assert torch.equal(total, head.earlier) and "PostponedLoss" in loss.grad_fn.name()
    (loss * -0.7).backward()
    assert head.weight.grad is total
    assert_near(total, head.earlier - 0.7 * head.exact[1])
    assert_near(head.x.grad, -0.7 * head.exact[0])
    assert_near(head.bias.grad, -0.7 * head.exact[2])


def test_whoever_asks_sees_the_gradient_by_itself(kernel_device):
    head, seen = Head(kernel_device), []
    loss = head.loss()
    assert_near(torch.autograd.grad(loss, head.weight, retain_graph=True)[0], head.exact[1])
    assert torch.equal(head.weight.grad, head.earlier)
    head.weight.register_hook(seen.append)
    loss.backward()
    assert_near(*seen, head.exact[1])
    assert torch.equal(head.weight.grad, head.earlier + seen[0])


def test_a_checkpoint_may_find_a_gradient_only_in_its_second_run(kernel_device):
    head = Head(kernel_device)
    head.weight.grad = None
    loss = checkpoint(head.loss, use_reentrant=False)
    head.weight.grad = head.earlier.clone()
    loss.backward()
    assert_near(head.weight.grad, head.earlier + head.exact[1])


def test_the_reference_gives_the_same_gradient():
    head = Head("cpu")
    PostponedLoss.op(*head.tensors[:2], head.target, head.bias, True, True, mean=True)[0].backward()
    assert_near(head.weight.grad, head.earlier + head.exact[1])
    assert_near(head.x.grad, head.exact[0])
