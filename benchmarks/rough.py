"""Contests beside PyTorch where conditions are not ideal: held SMs, and awkward inputs."""

import ctypes
import itertools
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from attention import sdpa
from contest import Contest, randn
from norms import rms_norm
from products import flops
from torch.nn.attention import SDPBackend

import torch_hopper

HELD_SMS = (1, 8, 16, 32)
CROWDED_GEMMS = [(8192, 14336, 4096), (8192, 4096, 4096)]
# (batch, queries, keys, heads, key heads, head size)
FEW_QUERIES = [(1, 1, 32768, 32, 8, 128), (32, 1, 4096, 32, 8, 128), (1, 128, 16384, 8, 8, 64)]
HEAD_SIZES = (72, 160)
LOGIT_SPREADS = (8, 16, 50)
# (batch, m, n, k)
GEMMS = [(1, 1, 4096, 4096), (1, 16, 4096, 4100), (1, 10**6, 32, 32), (384, 197, 197, 64)]
FP8_ROWS = (1, 16, 128)
NORMS = [(16384, 4100), (262144, 100), (32768, 1001)]

SQUATTER = r"""
__global__ void squat(volatile int *stop) {
  if (threadIdx.x == 0)
    for (int i = 0; i < 2000000 && !*stop; i++) __nanosleep(4000);
  __syncthreads();
}
extern "C" int launch(int blocks, int *stop, cudaStream_t stream) {
  cudaFuncSetAttribute(squat, cudaFuncAttributeMaxDynamicSharedMemorySize, 120 << 10);
  squat<<<blocks, 512, 120 << 10, stream>>>(stop);
  return cudaGetLastError();
}
"""


@cache
def squatter():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "s.cu").write_text(SQUATTER)
        command = "nvcc -arch=sm_90 -shared -Xcompiler -fPIC -o s.so s.cu"
        subprocess.run(command.split(), cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/s.so")


@contextmanager
def holding(count):
    """Another stream holds so many SMs, as NCCL does during FSDP or DDP training."""
    stop, side = torch.ones(1, dtype=torch.int32, device="cuda").fill_(0), torch.cuda.Stream()
    launch = squatter().launch
    torch.cuda.synchronize()
    assert launch(count, *map(ctypes.c_void_p, (stop.data_ptr(), side.cuda_stream))) == 0
    time.sleep(0.003)
    yield
    assert not side.query(), "the SMs were not held to the end"
    stop.fill_(1)
    torch.cuda.synchronize()


def both_ways(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]

    def call():
        out = function(*inputs)
        return torch.autograd.grad(out, inputs, out.detach())[-1]

    return call


DIRECTIONS = {"fwd": partial, "both": both_ways}


def attend(case, shape, direction="fwd", causal=False, bias=None, spread=1):
    (batch, queries, keys, heads, key_heads, dim), wrap = shape, DIRECTIONS[direction]
    qkv = randn(batch, queries, heads, dim) * spread, *randn(2, batch, keys, key_heads, dim)
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION}
    if bias is None:
        backends["flash"] = SDPBackend.FLASH_ATTENTION
    peers = {
        name: [wrap(partial(sdpa, backend, attn_mask=bias, is_causal=causal), *qkv)]
        for name, backend in backends.items()
    }
    work = 4 * batch * queries * keys * heads * dim / (1 + causal) * (1 if wrap is partial else 3.5)
    ours = wrap(partial(torch_hopper.fmha, bias=bias, causal=causal), *qkv)
    return Contest("all", case, work, peers, [ours])


def _crowded_contests():
    for m, n, k in CROWDED_GEMMS:
        inputs = randn(m, k), randn(n, k)
        peers, ours = (
            {"cublas": [partial(F.linear, *inputs)]},
            partial(torch_hopper.linear, *inputs),
        )
        yield Contest("all", f"linear-{m}x{n}x{k}", flops(m, n, k), peers, [ours])
    for direction in DIRECTIONS:
        yield attend(f"fmha-{direction}", (2, 8192, 8192, 32, 8, 128), direction, causal=True)


def crowded(_peers):
    for contest, count in itertools.product(_crowded_contests(), HELD_SMS):
        yield contest._replace(case=f"{contest.case}-held{count}", during=partial(holding, count))


def attention(_peers):
    for shape in FEW_QUERIES:
        yield attend("queries-" + "x".join(map(str, shape)), shape)
    for dim in HEAD_SIZES:
        yield attend(f"head-{dim}", (4, 2048, 2048, 16, 16, dim))
    for spread in LOGIT_SPREADS:
        yield attend(f"spread-{spread}", (4, 4096, 4096, 16, 16, 128), spread=spread)
    biases = {"additive": randn(1, 16, 2048, 2048), "bool": randn(4, 1, 2048, 2048) > 0}
    for kind, dim, direction in itertools.product(biases, (64, 128), DIRECTIONS):
        shape = 4, 2048, 2048, 16, 16, dim
        yield attend(f"bias-{kind}-d{dim}-{direction}", shape, direction, bias=biases[kind])


def sizes(_peers):
    def contest(case, work, theirs, ours, x, shape, *rest):
        # Enough weights to defeat the L2, where one is most of the work.
        weights = [randn(*shape, dtype=x.dtype).mT for _ in range(8)]
        calls = [[partial(op, x, weight, *rest) for weight in weights] for op in (theirs, ours)]
        return Contest("all", case, work, {"cublas": calls[0]}, calls[1])

    for batch, m, n, k in GEMMS:
        lead, work = [batch] * (batch > 1), batch * flops(m, n, k)
        operands = randn(*lead, m, k), (*lead, n, k)
        yield contest(f"gemm-{batch}x{m}x{n}x{k}", work, torch.matmul, torch_hopper.gemm, *operands)
    one = torch.ones((), device="cuda")
    ops = partial(torch._scaled_mm, out_dtype=torch.bfloat16), torch_hopper.scaled_gemm
    for m in FP8_ROWS:
        operands = randn(m, 4096, dtype=torch.float8_e4m3fn), (8192, 4096), one, one
        yield contest(f"fp8-{m}x8192x4096", flops(m, 8192, 4096), *ops, *operands)
    for (rows, width), (direction, wrap) in itertools.product(NORMS, DIRECTIONS.items()):
        inputs, case = (randn(rows, width), randn(width)), f"rms_norm-{rows}x{width}-{direction}"
        peers, ours = {"eager": [wrap(rms_norm, *inputs)]}, wrap(torch_hopper.rms_norm, *inputs)
        yield Contest("all", case, inputs[0].nbytes * (2 if wrap is partial else 5), peers, [ours])
