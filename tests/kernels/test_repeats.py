"""Many launches of one call agree bitwise. A race between a load and TMA spoils only a few."""

from functools import partial

import pytest
import torch

import torch_hopper
from tests.support.accuracy import randn

pytestmark = pytest.mark.gpu
LAUNCHES = 500
on_gpu = partial(randn, device="cuda")


def count_differing(call):
    first = call()
    return sum((call() != first).any() for _ in range(LAUNCHES)).item()


@pytest.mark.parametrize("k", [512, 8192])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gemm_with_an_addend(k, dtype):
    a, b, c = on_gpu(8192, k), on_gpu(k, 2048), on_gpu(8192, 2048, dtype=dtype)
    assert count_differing(partial(torch_hopper.gemm, a, b, None, c, out_dtype=dtype)) == 0


@pytest.mark.parametrize("is_bool", [False, True])
def test_attention_with_a_streamed_bias(is_bool):
    qkv, bias = on_gpu(3, 4, 2048, 16, 128), on_gpu(1, 16, 2048, 2048)
    call = partial(torch_hopper.fmha, *qkv, bias=bias > 0 if is_bool else bias)
    assert count_differing(call) == 0
