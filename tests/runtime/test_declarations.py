"""What an op states about itself reaches PyTorch's features."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_hopper
from tests.integrations.test_pytorch_features import Calls, counted
from tests.support import samples
from tests.support.accuracy import randn
from torch_hopper.runtime.declarations import Composite, Op


def test_every_op_with_kernels_says_whether_it_has_a_gradient():
    for declared in Op.registered:
        has_kernel = declared.op.has_kernel_for_dispatch_key(torch.DispatchKey.Autograd)
        assert has_kernel != issubclass(declared, Composite), declared


@pytest.mark.parametrize("sample", [samples.rope, samples.normalised_rope, samples.rms_norm])
def test_vmap_over_rows_is_one_call(sample):
    op, (first, *rest), options = sample("cpu", torch.bfloat16, 4)
    with Calls() as calls:
        torch.vmap(lambda x: op(x, *rest, **options))(torch.stack([first] * 3))
    assert calls.ops.count(op.default) == 1


@pytest.mark.parametrize(
    ("sample", "forward", "backward"),
    [
        (samples.flex_attention, 2 * 4 * 20 * 23 * 8, 5 * 4 * 20 * 23 * 8),
        (samples.fp8_linear, 40 * 48 * 40, 2 * 40 * 48 * 40),
        (samples.linear_cross_entropy, 3 * 40 * 24 * 203, 0),
        (samples.linear_log_probs, 40 * 24 * 203, 3 * 40 * 24 * 203),
        (samples.moe, 40 * 24 * 48, 2 * 40 * 24 * 48),  # padded to whole vectors
        (samples.newton_schulz, 2 * 2 * 20 * 20 * 68, 0),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_flops_both_ways(sample, forward, backward):
    op, args, options = sample("cpu", torch.bfloat16, 20)
    assert counted(op, *args, **options) == 2 * forward
    loss = tree_leaves(op(*args, **options))[0].sum()
    assert not loss.requires_grad or counted(loss.backward) == 2 * backward


@pytest.mark.parametrize(
    "sample",
    [
        *(samples.gemm, samples.linear, samples.grouped_rows, samples.fmha, samples.moe),
        *(samples.conv, samples.upsampled_conv, samples.group_norm),
    ],
)
def test_each_argument_alone_gets_its_gradient(sample):
    op, args, options = sample("cpu", torch.bfloat16, 8)
    leaves = [t for t in args if torch.is_tensor(t) and t.requires_grad]
    together = torch.autograd.grad(tree_leaves(op(*args, **options))[0].sum(), leaves)
    for leaf, expected in zip(leaves, together, strict=True):
        alone = tree_map_only(torch.Tensor, lambda t, x=leaf: t if t is x else t.detach(), args)
        loss = tree_leaves(op(*alone, **options))[0].sum()
        assert torch.equal(torch.autograd.grad(loss, leaf)[0], expected)


def test_compiled_autograd_takes_our_nodes():
    x, weight = (randn(8, 8, device="cpu", grad=True) for _ in range(2))
    expected = torch.autograd.grad(torch_hopper.linear(x, weight).sum(), weight)[0]
    loss = torch_hopper.linear(x, weight).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert torch.equal(weight.grad, expected)
