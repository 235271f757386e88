"""A bool bias that all queries share, whose hidden blocks the kernels skip."""

import math

import pytest
import torch

from tests.support.accuracy import randn
from tests.support.attention_cases import MASKS, check, hopper, qkv
from torch_hopper.specs.attention import rules


def shown(keys, *ranges, device):
    """A row for each list of ranges. An odd number of keys puts the rows off alignment."""
    mask = torch.zeros(len(ranges), 1, 1, keys, dtype=torch.bool)
    for row, bounds in zip(mask, ranges, strict=True):
        for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
            row[..., start:stop] = True
    return mask.to(device)


@pytest.mark.parametrize(("tall", "mask"), [(False, "full"), (True, "window")])
def test_the_forward(kernel_device, force, tall, mask):
    force(prefers_tall=tall, prefers_split_kv=False)
    ranges = (0, 531), (131, 531), (0, 140), (128, 384), (260, 500, 501, 531), (), (530, 531)
    inputs = qkv(kernel_device, 20, 531, (1, 1), batch=(len(ranges),), grad=False)
    check(*inputs, None, shown(531, *ranges, device=kernel_device), **MASKS[mask])


@pytest.mark.parametrize(("one_pass", "dim"), [(False, 64), (True, 64), (True, 128)])
def test_the_backward_with_padded_queries(kernel_device, force, one_pass, dim):
    force(prefers_one_pass=one_pass)
    mask = shown(271, (135, 271), (0, 128, 140, 150), device=kernel_device)
    check(*qkv(kernel_device, 160, 271, (1, 1), (dim, dim)), None, mask, causal=True)


@pytest.mark.parametrize("layout", ["for each head", "strided", "one key for all"])
def test_masks_that_the_scheduler_does_not_read(kernel_device, layout):
    mask = torch.rand(2, 2, 1, 80).to(kernel_device) < 0.6
    forms = {"for each head": mask[..., :40], "strided": mask[:, :1, :, ::2]}
    check(*qkv(kernel_device, 20, 40, (2, 1)), None, forms.get(layout, mask[:, :1, :, :1]))


def test_with_other_options(kernel_device):
    slopes, seed = torch.rand(2).to(kernel_device), torch.tensor(3, device=kernel_device)
    inputs, mask = qkv(kernel_device, 30, 200, (2, 1), batch=(1,)), (140, 190)
    sinks, mask = randn(2, device=kernel_device), shown(200, mask, device=kernel_device)
    check(*inputs, sinks, mask, slopes, seed, softcap=2.0, dropout_p=0.25)


@pytest.mark.parametrize("one_pass", [False, True])
def test_skipped_keys_stay_out_of_a_coarse_log_sum_exp(kernel_device, force, one_pass):
    force(prefers_one_pass=one_pass)
    q, k, v = qkv(kernel_device, 16, 256, (1, 1), batch=(1,))
    q.detach()[..., 0], k.detach()[..., 0] = 512, 512
    mask = shown(256, (128, 256), device=kernel_device)
    out = hopper.fmha(q, k, v, None, mask)[0]
    (grad_v,) = torch.autograd.grad(out.sum(), v)
    assert grad_v[0, :128].count_nonzero() == 0
    torch.testing.assert_close(
        grad_v.float().sum(1).cpu(), torch.full((1, 1, 64), 16.0), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("one_pass", [False, True])
def test_hidden_blocks_are_never_read(kernel_device, force, one_pass):
    force(prefers_one_pass=one_pass)
    q, k, v = qkv(kernel_device, 20, 384, (1, 1), batch=(1,))
    mask = shown(384, (128, 256), device=kernel_device)
    k.detach()[~mask[:, 0, 0]] = v.detach()[~mask[:, 0, 0]] = math.nan
    results = []
    for inputs in ((q, k, v, None, mask), (q, k[:, 128:256], v[:, 128:256])):
        out = hopper.fmha(*inputs)[0]
        results.append((out, *torch.autograd.grad(out.sum(), (q, k, v))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("splits", "has_sinks"), [(1, False), (1, True), (3, False)])
def test_a_decoding_step(kernel_device, force, splits, has_sinks):
    force(prefers_split_kv=True, cache_splits=splits)
    mask = shown(391, (0, 391), (140, 391), (3, 9, 200, 260), (), device=kernel_device)
    inputs = qkv(kernel_device, 1, 391, (6, 2), batch=(4,), grad=False)
    check(*inputs, randn(6, device=kernel_device) if has_sinks else None, mask, causal=True)


@pytest.mark.parametrize("keys", [20, 200, 2000])
def test_a_batch_of_single_queries_takes_the_cache_kernel(keys):
    problem = rules.Problem(batches=32, sequences=32, queries=1, keys=keys, heads=32, kv_heads=8)
    assert rules.prefers_split_kv(problem, rules.Band(right=0), 132)
