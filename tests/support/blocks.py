"""A block of a user's own, whose `forward` is any function of its parts."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_hopper import optimize

WIDTH, HEADS, DIM, LENGTH = 64, 2, 32, 12


class Own(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.qkv, self.wide = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.weight, self.head_weight = (nn.Parameter(torch.randn(n)) for n in (WIDTH, DIM))
        # No table repeats itself, and no row of one is a rotation.
        self.cos, self.sin = (nn.Buffer(torch.randn(LENGTH, DIM)) for _ in range(2))

    def forward(self, x):
        return self.function(self, x)


def pair(function, device="cpu", dtype=torch.float32):
    """Ours and the plain one."""
    plain = Own(function).to(device, dtype)
    report = optimize(ours := copy.deepcopy(plain))
    assert report.blocks == [""]
    return ours, plain


def sample(length=LENGTH):
    return torch.randn(2, length, WIDTH, generator=torch.Generator().manual_seed(0))


def results(block, x, run=None):
    """The outputs, and the gradients of the input and of all parameters that count."""
    torch.manual_seed(1)
    leaves = [x.detach().to(block.weight).requires_grad_(), *block.parameters()]
    outputs = tree_leaves((block if run is None else run)(leaves[0]))
    signs = [torch.arange(out.numel(), device=out.device).cos().view_as(out) for out in outputs]
    loss = sum((out * sign).sum() for out, sign in zip(outputs, signs, strict=True))
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_alike(ours, plain, x=None, run=None):
    x = sample() if x is None else x
    torch.testing.assert_close(results(ours, x, run), results(plain, x), rtol=1e-4, atol=2e-4)
