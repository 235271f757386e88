"""Grouped products, and lists of products."""

import itertools
import math
import random
from functools import partial

import pytest
import torch

import torch_hopper
from tests.ops.gemm.test_gemm import every_plan, matrix, operands
from tests.support.accuracy import assert_follows, randn

hopper = torch.ops.hopper
SIZES = [130, 0, 1, 517, 64, 0, 33]


def ends_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def plain_grouped(a, b, offs, bias=None):
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    if b.dim() == 2:
        return torch.stack([a[:, rows] @ b[rows] for rows in groups])
    triples = zip(groups, b.unbind(), [0] * len(b) if bias is None else bias.unbind(), strict=True)
    parts = [a[rows] @ weight + own for rows, weight, own in triples]
    return torch.cat([*parts, a.new_zeros(len(a) - groups[-1].stop, b.shape[2])])


@pytest.mark.parametrize("layout", ["n", "t"])
@pytest.mark.parametrize("widths", [(264, 136), (21, 12)], ids=str)
@pytest.mark.parametrize("sizes", [SIZES, [3, 0, 7] * 100], ids=["few", "many"])
def test_groups_of_rows(device, layout, widths, sizes):
    (n, k), options = widths, {"device": device, "grad": True}
    a, b = randn(sum(sizes) + 150, k, **options), matrix(len(sizes), k, n, layout=layout, **options)
    assert_follows(
        hopper.grouped_gemm,
        plain_grouped,
        a,
        b,
        ends_of(sizes, device),
        randn(len(sizes), n, **options),
    )


@pytest.mark.parametrize("layout", ["tn", "nt"])
def test_groups_of_the_summed_dimension(device, layout):
    args = operands(136, 264, sum(SIZES) + 23, layout, device=device, grad=True)
    assert_follows(hopper.grouped_gemm, plain_grouped, *args, ends_of(SIZES, device))


@pytest.mark.parametrize("by_rows", [True, False])
def test_every_plan_keeps_groups_apart(kernel_device, monkeypatch, by_rows):
    """Small integers make every sum exact. One group, and the rows past the last, hold NaN."""
    device, (times, n, k) = kernel_device, (5, 776, 520) if kernel_device == "cuda" else (1, 72, 72)
    sizes = [times * size for size in SIZES]
    x, ends = randn(sum(sizes) + 99, k, device=device).round(), ends_of(sizes, device)
    x[130 * times : 131 * times] = x[-99:] = math.nan
    args = (x, randn(7, n, k, device=device).round().mT) if by_rows else (x.T, x.flip(1))
    expected = plain_grouped(*(t.float() for t in args), ends).bfloat16()
    for out in every_plan(monkeypatch, partial(hopper.grouped_gemm, *args, ends)):
        torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("by_rows", [True, False])
def test_offsets_are_clamped(device, by_rows):
    x = randn(300, 64, device=device)
    args = (x, randn(4, 64, 64, device=device)) if by_rows else (x.T, x)

    def run(*ends):
        return hopper.grouped_gemm(*args, torch.tensor(ends, dtype=torch.int32, device=device))

    assert torch.equal(run(-(2**31), 100, 900, 2**31 - 1), run(0, 100, 300, 300))
    assert run(250, 10, 290, 40).isfinite().all()


@pytest.mark.parametrize("count", [1, 150])
def test_a_list(device, count):
    draw = partial(random.Random(0).choice, [0, 1, 12, 64, 72, 200, 264, 520])
    layouts = itertools.cycle(["nt", "nt", "nn", "nt", "tn", "tt"])
    pairs = [
        operands(draw(), draw(), draw(), next(layouts), device=device, grad=True)
        for _ in range(count)
    ]
    assert_follows(
        hopper.gemm_list,
        lambda a, b: list(map(torch.mm, a, b)),
        *map(list, zip(*pairs, strict=True)),
    )


def test_an_empty_list():
    assert torch_hopper.gemm_list([], []) == []
