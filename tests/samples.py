"""One typical call of each op. `test_every_op.py` holds all of them to the same promises.

A sample takes a device, a dtype and a size, and returns the op, its arguments and its options.
"""

import torch
from accuracy import randn
from attention_cases import packed, qkv

hopper = torch.ops.hopper


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def fmha(device, dtype, size):
    inputs = qkv(device, size, size + 3, dims=(16, 16) if size < 16 else (64, 64), dtype=dtype)
    sinks = randn(4, device=device, dtype=wide(dtype), grad=True)
    return hopper.fmha, [*inputs, sinks], {"causal": True, "deterministic": True}


def fmha_with_options(device, dtype, size):
    inputs = qkv(device, size, size, (2, 1), (5, 7), dtype=dtype)
    bias, seed = randn(size, size, device=device, dtype=dtype), torch.tensor(5, device=device)
    options = {"softcap": 4.0, "dropout_p": 0.25, "window_size": (3, 2), "deterministic": True}
    return hopper.fmha, [*inputs, None, bias, torch.rand(2, device=device), seed], options


def fmha_varlen(device, dtype, size):
    inputs = packed(device, [size, 0, 2], [size, 1, 5], dims=(8, 8), dtype=dtype)
    return hopper.fmha_varlen, inputs, {"causal": True, "deterministic": True}


def _backward_sample(op, inputs, options):
    forward = hopper.fmha if inputs[0].dim() == 4 else hopper.fmha_varlen
    inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    out, lse = forward(*inputs, **options)
    args = [torch.randn_like(out), *inputs[:3], out, lse, *inputs[3:], torch.randn_like(lse)]
    return op, args, options


def fmha_backward(device, dtype, size):
    _, inputs, options = fmha(device, dtype, size)
    return _backward_sample(hopper.fmha_backward, inputs[:3], options)


def fmha_varlen_backward(device, dtype, size):
    return _backward_sample(hopper.fmha_varlen_backward, *fmha_varlen(device, dtype, size)[1:])


DIFFERENTIABLE = [fmha, fmha_with_options, fmha_varlen]
SAMPLES = [*DIFFERENTIABLE, fmha_backward, fmha_varlen_backward]
