"""Attention on sizes that only a GPU can take."""

from functools import partial

import pytest
import torch

from tests.support.accuracy import run_with_gradients
from tests.support.attention_cases import hopper, qkv

pytestmark = pytest.mark.gpu


def random_qkv(batch, length, heads, dim):
    shapes = [(batch, length, count, dim) for count in (heads[0], heads[1], heads[1])]
    return [torch.randn(s, device="cuda", dtype=torch.bfloat16, requires_grad=True) for s in shapes]


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = function()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return results, peak - before - sum(result.nbytes for result in results)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [(4, 4), (8, 1)], ids=str)
@pytest.mark.parametrize("length", [16_384, 163_840])
def test_workspace(length, heads, deterministic):
    inputs = [t.detach() for t in random_qkv(1, length, heads, 128)]
    options = {"causal": True, "deterministic": deterministic}
    (out, lse), workspace = peak_bytes(lambda: hopper.fmha(*inputs, **options))
    assert workspace == 0
    _, workspace = peak_bytes(lambda: hopper.fmha_backward(out, *inputs, out, lse, **options))
    assert workspace <= 2 * sum(t.nbytes for t in inputs) + 3 * lse.nbytes


@pytest.mark.parametrize(
    ("batch", "length", "heads", "dim"),
    [
        (70_000, 3, (1, 1), 64),
        (1, 5, (70_000, 70_000), 32),
        pytest.param(1030, 2048, (8, 1), 128, marks=pytest.mark.huge),
    ],
)
def test_the_last_head_of_many(batch, length, heads, dim):
    inputs, function = random_qkv(batch, length, heads, dim), partial(hopper.fmha, causal=True)
    grads = [torch.randn_like(inputs[0]), torch.zeros(batch, heads[0], length, device="cuda")]
    (out, _), gradients, _ = run_with_gradients(function, inputs, grads)
    last = [t[-1:, :, -8:] for t in (*inputs, grads[0], out, *gradients)]
    (alone, _), own_gradients, _ = run_with_gradients(
        function, last[:3], [last[3], grads[1][-1:, -8:]]
    )
    torch.testing.assert_close(last[4:], [alone, *own_gradients], atol=0.06, rtol=0.02)


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 192, 256])
def test_the_global_flag_makes_gradients_repeat(dim):
    inputs = qkv("cuda", 3000, 3000, dims=(dim, min(dim, 128) if dim < 256 else dim))
    torch.use_deterministic_algorithms(True)
    try:
        _, first, grads = run_with_gradients(hopper.fmha, inputs)
        for _ in range(5):
            assert all(map(torch.equal, first, run_with_gradients(hopper.fmha, inputs, grads)[1]))
    finally:
        torch.use_deterministic_algorithms(False)
