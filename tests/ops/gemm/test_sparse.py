"""2:4 sparse weights."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_hopper
from tests.ops.gemm.test_gemm import every_plan
from tests.support.accuracy import assert_follows, randn


def pruned(weight):
    """Of each four, those that fewer than two others beat. The first wins a tie."""
    groups = F.pad(weight, (0, -weight.shape[1] % 4)).unflatten(1, (-1, 4))
    sizes, is_earlier = groups.abs(), torch.ones(4, 4, device=weight.device).tril(-1).bool()
    own, others = sizes[..., :, None], sizes[..., None, :]
    beaten = ((others > own) | (others == own) & is_earlier).sum(-1)
    return groups.masked_fill(beaten >= 2, 0).flatten(1)[:, : weight.shape[1]]


def check_layout(device, rows, columns):
    """As the manual describes it. Users store it."""
    weight = randn(rows, columns, device=device).mul(2).round()
    values, metadata = torch_hopper.sparsify(weight)
    row, index = (
        torch.arange(rows, device=device)[:, None],
        torch.arange(values.shape[1], device=device),
    )
    word = metadata[row // 16, index // 32, 4 * (row % 8) + index % 32 // 8]
    column = index // 2 * 4 + (word >> 16 * (row % 16 // 8) + 2 * (index % 8) & 3)
    dense = values.new_zeros(rows, 2 * values.shape[1]).scatter(1, column, values)
    assert torch.equal(dense[:, :columns], pruned(weight))
    assert torch.equal(dense, torch.ops.hopper._densify(values, metadata))
    return weight, values, metadata


@pytest.mark.parametrize("sizes", [(32, 128), (19, 77)], ids=str)
def test_the_stored_layout(kernel_device, sizes):
    check_layout(kernel_device, *sizes)


def test_the_reference_stores_the_same(kernel_device):
    weight, *stored = check_layout(kernel_device, 21, 70)
    expected = torch_hopper.reference.sparse.sparsify(weight)
    assert all(map(torch.equal, stored, expected))


def test_nan_and_infinities_are_kept(kernel_device):
    weight = torch.tensor([[1, math.nan, 2, -math.inf]], device=kernel_device).half()
    values, _ = torch_hopper.sparsify(weight)
    torch.testing.assert_close(values, weight[:, 1::2], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (16, 1000, 2048), (197, 72, 12), (520, 777, 1001)], ids=str
)
def test_sizes(device, dtype, sizes):
    (m, n, k), make = sizes, partial(randn, device=device, dtype=dtype)
    weight = make(n, k)
    stored, dense = torch_hopper.sparsify(weight), pruned(weight)
    assert_follows(
        lambda x, bias: torch_hopper.sparse_linear(x, *stored, bias),
        lambda x, bias: F.linear(x, dense.to(x.dtype), bias),
        make(m, k, grad=True),
        make(n, grad=True),
    )


@pytest.mark.parametrize("is_long", [False, True])
def test_every_plan(kernel_device, monkeypatch, is_long):
    """Small integers make every sum exact."""
    on_gpu, emulated = (
        ((392, 520, 1000), (5, 72, 200)) if is_long else ((2600, 2824, 136), (70, 136, 72))
    )
    m, n, k = on_gpu if kernel_device == "cuda" else emulated
    x, weight, bias = (
        randn(*shape, device=kernel_device).round() for shape in ((m, k), (n, k), (n,))
    )
    expected = F.linear(x.float(), pruned(weight).float(), bias.float()).bfloat16()
    run = partial(torch_hopper.sparse_linear, x, *torch_hopper.sparsify(weight), bias)
    assert all(torch.equal(out, expected) for out in every_plan(monkeypatch, run))


def test_the_weight_is_frozen(device):
    x, weight = (randn(8, 16, device=device, grad=True) for _ in range(2))
    values, metadata = torch_hopper.sparsify(weight)
    torch_hopper.sparse_linear(x, values, metadata).sum().backward()
    assert weight.grad is None and x.grad is not None
    with pytest.raises(NotImplementedError, match=r"values\.detach"):
        torch_hopper.sparse_linear(x, values.requires_grad_(), metadata).sum().backward()


def test_what_does_not_fit_is_refused(device):
    x, weight = randn(8, 16, device=device), randn(40, 16, device=device)
    values, metadata = torch_hopper.sparsify(weight)
    for name, args in {
        "shape of values": (weight, metadata),
        "shape of metadata": (values, metadata[:2]),
        "dtype of metadata": (values, metadata.long()),
        "shape of bias": (values, metadata, x[0]),
    }.items():
        with pytest.raises(ValueError, match=name):
            torch_hopper.sparse_linear(x, *args)
    with pytest.raises(ValueError, match="shape of weight"):
        torch_hopper.sparsify(weight[0])
