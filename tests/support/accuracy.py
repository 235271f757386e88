"""The accuracy rule: against fp64, at most twice plain PyTorch's error, plus one rounding.

It also holds row by row, or a few small rows could be wholly wrong.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def large(size):
    return pytest.param(size, marks=pytest.mark.large)


def randn(*shape, device, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape).to(device, dtype).requires_grad_(grad)


def assert_accurate(actual, exact, plain, factor=2, name="result", floor=0.0):
    assert actual.shape == exact.shape, name
    finite = exact.isfinite()
    assert torch.equal(actual[~finite].double(), exact[~finite]), f"{name}: infinities differ"
    if not finite.any():
        return
    error, plain_error = ((x.double() - exact)[finite].abs() for x in (actual, plain))
    rounding = torch.finfo(actual.dtype).eps * exact[finite].abs().max()
    limit = factor * plain_error.nan_to_num(0, 0, 0).max() + rounding + floor
    assert error.max() <= limit, f"{name}: error {error.max():.3g}, limit {limit:.3g}"

    def row_norms(values):
        return values.masked_fill(~finite, 0).norm(dim=-1)

    sizes, errors = row_norms(exact), row_norms(actual.double() - exact)
    limits = 2 * factor * row_norms((plain.double() - exact).nan_to_num(0, 0, 0))
    limits += 4 * torch.finfo(actual.dtype).eps * (sizes + sizes.mean())
    worst = (errors / (limits + floor * exact.shape[-1] ** 0.5)).nan_to_num(0).max()
    assert worst <= 1, f"{name}: a row's error is {worst:.3g} times its limit"


def run_with_gradients(function, args, grads=None):
    """The outputs, the gradients of the arguments that require one, and the incoming gradients."""
    args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
    outputs = [out for out in tree_leaves(function(*args)) if out is not None]
    leaves = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.requires_grad]
    tracked = [out for out in outputs if out.requires_grad]
    if not tracked:
        return outputs, [], []
    grads = grads or [randn(*out.shape, device=out.device, dtype=out.dtype) for out in tracked]
    incoming = [grad.to(out.dtype) for grad, out in zip(grads, tracked, strict=True)]
    gradients = torch.autograd.grad(tracked, leaves, incoming, materialize_grads=True)
    return [out.detach() for out in outputs], gradients, grads


def widened(args):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)


def assert_follows(function, plain, *args, floor=lambda result: 0.0):
    """Holds the outputs and the gradients of `function` to the rule."""
    outputs, gradients, grads = run_with_gradients(function, args)
    exact = run_with_gradients(plain, widened(args), grads)
    same_dtype = run_with_gradients(plain, args, grads)
    for side, (name, factor, ours) in enumerate(
        [("output", 2, outputs), ("gradient", 3, gradients)]
    ):
        for index, triple in enumerate(zip(ours, exact[side], same_dtype[side], strict=True)):
            assert_accurate(*triple, factor, f"{name} {index}", floor(triple[0]))
