"""Packed sequences."""

import math
import random
from functools import partial

import pytest
import torch

from tests.support.accuracy import large, randn, run_with_gradients
from tests.support.attention_cases import boundaries, check, hopper, packed, qkv

QUERIES, KEYS = [197, 0, 1, 300, 40, 0, 129], [197, 5, 60, 140, 0, 0, 400]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (30, 10)}], ids=str)
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_ragged_sequences_with_spare_rows(device, dim, mask, deterministic):
    inputs = packed(device, QUERIES, KEYS, spare=150, heads=(6, 2), dims=(dim, dim))
    check(*inputs, **mask, deterministic=deterministic)


def test_options(device):
    sinks = randn(4, device=device, dtype=torch.float32, grad=True)
    slopes, seed = torch.rand(7, 4, device=device) / 4, torch.tensor([3], device=device)
    inputs = packed(device, QUERIES, KEYS, spare=9)
    check(*inputs, sinks, slopes, seed, causal=True, softcap=9.0, dropout_p=0.1)


@pytest.mark.parametrize("causal", [False, True])
def test_hundreds_of_sequences(device, causal):
    lengths = torch.randint(0, 40, (300,)).tolist()
    check(*packed(device, lengths, lengths, heads=(3, 3)), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_long_documents(dim, causal):
    lengths = [4391, 97, 1210, 33, 3001]
    check(*packed("cuda", lengths, lengths, heads=(6, 3), dims=(dim, dim)), causal=causal)


@pytest.mark.parametrize(("queries", "keys"), [([3, 4], [0, 0]), ([1], [1])], ids=str)
def test_hardly_any_keys(device, queries, keys):
    check(*packed(device, queries, keys), randn(4, device=device, dtype=torch.float32, grad=True))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("lengths", [[70, 50, 200], large([2070, 50, 2200])], ids=str)
def test_a_nan_stays_in_its_sequence(device, lengths, dim, deterministic):
    inputs = packed(device, lengths, lengths, spare=30, dims=(dim, dim))
    function = partial(hopper.fmha_varlen, deterministic=deterministic)
    outputs, gradients, grads = run_with_gradients(function, inputs)
    poisoned = torch.zeros(len(inputs[0]), dtype=torch.bool, device=device)
    poisoned[lengths[0] : lengths[0] + 50] = poisoned[-30:] = True
    for tensor in (*inputs[:3], grads[0], grads[1].T):
        tensor.detach()[poisoned] = math.nan
    (out, _), after, _ = run_with_gradients(function, inputs, grads)
    for actual, expected in zip((out, *after), (outputs[0], *gradients), strict=True):
        torch.testing.assert_close(actual[~poisoned], expected[~poisoned])
        assert not actual[-30:].any()


@pytest.mark.parametrize("dim", [64, 128])
def test_boundaries_are_clamped(device, dim):
    inputs = qkv(device, 300, 300, batch=(), dims=(dim, dim))

    def run(ends):
        ends = torch.tensor(ends, dtype=torch.int32, device=device)
        torch.manual_seed(0)
        function = partial(hopper.fmha_varlen, causal=True)
        return run_with_gradients(function, [*inputs, ends, ends, 300, 300])[:2]

    torch.testing.assert_close(run([-(2**31), 100, 900, 2**31 - 1]), run([0, 100, 300, 300]))
    assert run([250, 10, 290, 0, 40])[0][0].isfinite().all()


def test_rows_before_the_first_boundary(device):
    ends = boundaries([100, 50], device, first=20)
    check(*qkv(device, 170, 170, batch=()), ends, ends, 100, 100)


@pytest.mark.parametrize("seed", range(32))
def test_any_combination(device, seed):
    generator = random.Random(seed)

    def draw(*choices):
        return generator.choice(choices)

    def maybe(value):
        return draw(None, None, value)

    queries, keys = ([draw(*range(1, 300)) for _ in range(3)] for _ in "qk")
    heads = draw((1, 1), (3, 3), (4, 2), (5, 1))
    shape = {
        "heads": heads,
        "dims": draw((13, 24), (64, 64), (80, 96), (128, 40), (160, 128), (256, 256)),
    }
    sinks = maybe(randn(heads[0], device=device, dtype=torch.float32, grad=True))
    rest = maybe(torch.rand(heads[0], device=device) / 8), torch.tensor(7, device=device)
    if draw(False, True):
        inputs = [*packed(device, queries, keys, draw(0, 21), **shape), sinks, *rest]
    else:
        bias = maybe(torch.randn(*draw((3, 1, 1), (heads[0], queries[0])), keys[0]).to(device))
        inputs = [*qkv(device, queries[0], keys[0], batch=(3,), **shape), sinks, bias, *rest]
    if draw(False, True):
        inputs[:3] = (torch.cat([t, t], -2)[..., 1 : 1 + t.shape[-2], :] for t in inputs[:3])
    check(
        *inputs,
        causal=draw(False, True),
        window_size=(draw(-1, 9, 50, 200), draw(-1, 0, 70)),
        align=draw("bottom_right", "top_left"),
        softcap=draw(0.0, 0.0, 10.0),
        dropout_p=draw(0.0, 0.0, 0.2),
        deterministic=draw(False, True),
    )
