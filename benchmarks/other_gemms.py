"""Contests of the other kinds of GEMM: fp32, 2:4 sparse, back to back, and in a green context."""

from functools import partial

import torch
import torch.nn.functional as F
from attention import sdpa
from contest import Contest, randn
from products import flops
from torch.cuda.green_contexts import GreenContext
from torch.nn.attention import SDPBackend

import torch_hopper

# (m, n, k). The second fp32 case is a router's backward.
FP32 = [(4096, 4096, 4096), (16384, 7168, 256)]
SPARSE = [(8192, 8192, 8192), (4096, 14336, 4096), (16, 28672, 8192)]
MLP_ROWS, MLP_WIDTHS = 10**6, (64, 128, 256)
GREEN_SMS = 16, 64, 112
GREEN_GEMMS = [(4096, 4096, 4096), (1024, 2048, 2048)]


def fp32(_peers):
    for m, n, k in FP32:
        a, b = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda").T
        calls, ours = {"cublas": [partial(torch.mm, a, b)]}, partial(torch_hopper.gemm, a, b)
        yield Contest("fp32", f"{m}x{n}x{k}", flops(m, n, k), calls, [ours], 1e-5)


def _cusparselt(packed, x, algorithm):
    return torch._cslt_sparse_mm(packed, x.T, alg_id=algorithm).T


def sparse(_peers):
    """cuSPARSELt runs both its first algorithm and the one that its search finds."""
    patterns = torch.tensor([3, 5, 6, 9, 10, 12], device="cuda", dtype=torch.uint8)
    for m, n, k in SPARSE:
        chosen = patterns[torch.randint(6, (n, k // 4), device="cuda")]
        kept = torch.stack([chosen >> bit & 1 for bit in range(4)], 2).flatten(1)
        x, weight = randn(m, k), randn(n, k) * kept * k**-0.5
        packed = torch._cslt_compress(weight)
        calls = {
            "cublas": [partial(F.linear, x, weight)],
            "cusparselt": [partial(_cusparselt, packed, x, 0)],
            "searched": [
                partial(_cusparselt, packed, x, torch._cslt_sparse_mm_search(packed, x.T))
            ],
        }
        ours = partial(torch_hopper.sparse_linear, x, *torch_hopper.sparsify(weight))
        yield Contest("bf16", f"{m}x{n}x{k}", flops(m, n, k), calls, [ours])


def _mlp(activate, x, weight_in, weight_out, bias_in, bias_out):
    return F.linear(activate(F.linear(x, weight_in, bias_in)), weight_out, bias_out)


def back_to_back(_peers):
    for width in MLP_WIDTHS:
        weights = randn(2, width, width) * width**-0.5
        args = randn(MLP_ROWS, width), *weights, randn(width), randn(width)
        for name, activate in (("relu", F.relu), ("gelu", F.gelu)):
            calls = {"inductor": [partial(torch.compile(_mlp, dynamic=False), activate, *args)]}
            ours = partial(torch_hopper.mlp, *args, activation=name)
            work = 2 * flops(MLP_ROWS, width, width)
            yield Contest(name, f"{MLP_ROWS}x{width}", work, calls, [ours])


def green(_peers):
    qkv = randn(3, 2, 4096, 16, 128)
    cudnn = partial(sdpa, SDPBackend.CUDNN_ATTENTION, *qkv, is_causal=True)
    for sms in GREEN_SMS:
        context = GreenContext.create(num_sms=sms)
        torch.cuda.synchronize()
        with torch.cuda.stream(context.Stream()):
            for m, n, k in GREEN_GEMMS:
                a, b = randn(m, k), randn(n, k).T
                calls, ours = (
                    {"cublas": [partial(torch.mm, a, b)]},
                    partial(torch_hopper.gemm, a, b),
                )
                yield Contest("gemm", f"{m}x{n}x{k} on {sms} SMs", flops(m, n, k), calls, [ours])
            ours = partial(torch_hopper.fmha, *qkv, causal=True)
            work = 2 * qkv[0].numel() * qkv.shape[2]
            yield Contest("attention", f"causal on {sms} SMs", work, {"cudnn": [cudnn]}, [ours])
        torch.cuda.synchronize()
