"""Contests of convolutions and of GroupNorm, forward plus backward."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from contest import Contest, both_ways, randn

import torch_hopper

# name: (input, output channels, filter, stride, padding). PyTorch too runs a Conv1d one row high.
CONVOLUTIONS = {
    "resnet50": ((256, 128, 28, 28), 128, (3, 3), (1, 1), (1, 1)),
    "flux-vae-128": ((1, 128, 1024, 1024), 128, (3, 3), (1, 1), (1, 1)),
    "flux-vae-512": ((4, 512, 128, 128), 512, (3, 3), (1, 1), (1, 1)),
    "whisper": ((16, 1280, 1, 3000), 1280, (1, 3), (1, 2), (0, 1)),
    "wan-vae": ((1, 192, 8, 128, 128), 192, (3, 3, 3), (1, 1, 1), (1, 1, 1)),
    "qwen3-vl-patches": ((8192, 3, 2, 16, 16), 1152, (2, 16, 16), (2, 16, 16), (0, 0, 0)),
}
GROUP_NORMS = {
    "flux-vae-128": (1, 128, 1024, 1024),
    "flux-vae-512": (4, 512, 128, 128),
    "sdxl-320": (8, 320, 128, 128),
    "sdxl-1280": (8, 1280, 32, 32),
    "resnet50": (256, 256, 14, 14),
    "hunyuan-vae": (1, 256, 17, 128, 128),
}
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
SIDE = 4096
"""N and K of the GEMM that is a convolution's limit."""


def _training(function, tensors, layout, grad, learns_input):
    x, *learned = (t.clone(memory_format=layout) if t.dim() > 1 else t for t in tensors)
    # Our results have their channels last, whatever the input's layout.
    is_ours = function.func is torch_hopper.conv
    grad = grad.clone(memory_format=LAST[grad.dim()] if is_ours else layout)
    if learns_input:
        return [both_ways(function, [x, *learned], grad)]
    return [both_ways(partial(function, x), learned, grad)]


def conv(_peers):
    torch.backends.cudnn.benchmark = True
    for name, (shape, filters, taps, stride, padding) in CONVOLUTIONS.items():
        depth, is_patches = shape[1] * math.prod(taps), taps == stride
        tensors = [randn(*shape), randn(filters, shape[1], *taps) / depth**0.5]
        tensors += [] if name == "resnet50" else [randn(filters)]
        plain, ours = (
            partial(function, stride=stride, padding=padding)
            for function in (F.conv2d if len(taps) == 2 else F.conv3d, torch_hopper.conv)
        )
        grad = randn(*plain(*(tensor.to("meta") for tensor in tensors)).shape)
        run = partial(_training, tensors=tensors, grad=grad, learns_input=not is_patches)
        flops = (4 if is_patches else 6) * grad.numel() * depth
        first, last = torch.contiguous_format, LAST[len(shape)]
        limit = partial(F.linear, randn(flops // (2 * SIDE**2), SIDE), randn(SIDE, SIDE))
        peers = {"cudnn": run(plain, layout=first), "cudnn_last": run(plain, layout=last)}
        layout = first if is_patches else last
        yield Contest("bf16", name, flops, peers | {"limit": [limit]}, run(ours, layout=layout))


def _norm_and_silu(x, weight, bias):
    # On a GPU, PyTorch's own result has its channels first. The next convolution wants them last.
    return F.silu(F.group_norm(x, 32, weight, bias)).contiguous(memory_format=LAST[x.dim()])


def group_norm(_peers):
    """Its work is the bytes of eight passes: two reads and a write, then four reads and a write."""
    for name, shape in GROUP_NORMS.items():
        x, grad = (randn(*shape).contiguous(memory_format=LAST[len(shape)]) for _ in range(2))
        inputs = [x, randn(shape[1]), randn(shape[1])]
        inductor = both_ways(torch.compile(_norm_and_silu, dynamic=False), inputs, grad)
        ours = both_ways(
            partial(torch_hopper.group_norm, groups=32, activation="silu"), inputs, grad
        )
        yield Contest("silu", name, 8 * x.nbytes, {"inductor": [inductor]}, [ours])
