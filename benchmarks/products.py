"""Contests of matrix products, and of the passes around them."""

import random
from functools import partial

import cases
import torch
import torch.nn.functional as F
from contest import Contest, both_ways, randn
from replay import Peer

import torch_hopper
from torch_hopper.specs.quantized.formats import FORMATS

L2_BYTES = 60e6
WEIGHTS = 16 * ([(2048, 2048), (512, 2048), (2048,)] * 2 + [(8192, 2048)] * 3)  # 973M parameters


def operands(case, dtype=torch.bfloat16):
    """Enough (a, b) pairs that none stays in the L2."""
    size, make = (case.m + case.n) * case.k * dtype.itemsize, partial(randn, dtype=dtype)
    return [
        (
            make(case.k, case.m).T if case.layout[0] == "t" else make(case.m, case.k),
            make(case.n, case.k).T if case.layout[1] == "t" else make(case.k, case.n),
        )
        for _ in range(min(int(2 * L2_BYTES / size) + 1, 64))
    ]


def over(pairs, function, *args, **options):
    return [partial(function, a, b, *args, **options) for a, b in pairs]


def flops(m, n, k, *_):
    return 2 * m * n * k


def gemm(peers):
    for case in cases.GEMM:
        pairs = operands(case)
        calls = {"cublas": over(pairs, torch.mm)}
        for name in ("quack-pingpong", "quack-cooperative") if peers else ():
            calls[name] = [Peer(peers, f"{name}-{case.name}", "out", a=a, b=b) for a, b in pairs]
        yield Contest("bf16", case.name, flops(*case), calls, over(pairs, torch_hopper.gemm))


def one_wave(_peers):
    """Products that fill the GPU at most once. Only their input stays in the L2."""
    for case in cases.ONE_WAVE:
        (a, _), *_ = operands(case)
        pairs = [(a, weight) for _, weight in operands(case._replace(m=0))]
        calls = {"cublas": over(pairs, torch.mm)}
        yield Contest("cold", case.name, flops(*case), calls, over(pairs, torch_hopper.gemm))


def gemm_8bit(_peers):
    def scale(*shape):
        return torch.rand(shape, device="cuda") + 0.5

    for case in cases.GEMM_8BIT:
        (m, n, k, _), pairs = case, operands(case, torch.float8_e4m3fn)
        recipes = {
            ("tensor", "tensor"): (scale(), scale()),
            ("row", "row"): (scale(m, 1), scale(1, n)),
            ("1x128", "128x128"): (scale(k // 128, m).T, scale(n // 128, k // 128).T),
        }
        for (recipe_a, recipe_b), scales in recipes.items():
            for fast in (False,) if recipe_a == "1x128" else (False, True):
                options = {"out_dtype": torch.bfloat16, "use_fast_accum": fast}
                calls = {"torch": over(pairs, torch._scaled_mm, *scales, **options)}
                ours = over(
                    pairs,
                    torch_hopper.scaled_gemm,
                    *scales,
                    recipe_a=recipe_a,
                    recipe_b=recipe_b,
                    **options,
                )
                yield Contest(
                    "fp8", f"{case.name}-{recipe_a}{'-fast' * fast}", flops(*case), calls, ours
                )
        pairs = [(a.view(torch.int8), b.view(torch.int8)) for a, b in pairs]
        calls = {"torch": over(pairs, torch._int_mm)}
        yield Contest("int8", case.name, flops(*case), calls, over(pairs, torch_hopper.gemm))


def grouped(_peers):
    for groups, rows, n, k in cases.GROUPED:
        shares = torch.rand(groups, generator=torch.Generator().manual_seed(0)) + 0.25
        offsets = ((shares.cumsum(0) / shares.sum() * rows / 16).round() * 16).to(
            "cuda", torch.int32
        )
        x, weight, dout = randn(rows, k), randn(groups, n, k), randn(rows, n)
        for name, pair in {
            "fwd": (x, weight.mT),
            "dgrad": (dout, weight),
            "wgrad": (dout.T, x),
        }.items():
            calls = {"torch": over([pair], torch._grouped_mm, offsets)}
            ours = over([pair], torch_hopper.grouped_gemm, offsets)
            yield Contest(
                "bf16", f"g{groups}-{rows}x{n}x{k}-{name}", flops(rows, n, k), calls, ours
            )


def _gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def _swiglu(x, weight, _bias):
    gate, up = F.linear(x, weight).chunk(2, -1)
    return F.silu(gate) * up


def linear_act(_peers):
    for activation, plain, shapes in (
        ("gelu", _gelu, [(16384, 3072, 768), (8192, 16384, 4096)]),
        ("swiglu", _swiglu, [(16384, 11264, 2048), (8192, 28672, 4096)]),
    ):
        for m, n, k in shapes:
            args = randn(m, k), randn(n, k) / k**0.5, randn(n) if activation == "gelu" else None
            calls = {"inductor": [partial(torch.compile(plain, dynamic=False), *args)]}
            ours = partial(torch_hopper.linear_act, *args, activation=activation)
            yield Contest(activation, f"{m}x{n}x{k}", flops(m, n, k), calls, [ours])


def small_products():
    draw = partial(random.Random(0).randrange, 64, 520, 8)
    sizes = [(draw(), draw(), draw()) for _ in range(50)]
    return [randn(m, k) for m, _, k in sizes], [randn(k, n) for _, n, k in sizes]


def gemm_list(_peers):
    a, b = small_products()
    work = sum(2 * left.numel() * right.shape[1] for left, right in zip(a, b, strict=True))
    calls = {"loop": [lambda: list(map(torch.mm, a, b))[-1]]}
    yield Contest("bf16", "50 products", work, calls, [lambda: torch_hopper.gemm_list(a, b)[-1]])


def fp8_linear(_peers):
    """Forward plus backward of Llama 3 8B's layers, quantisation included."""
    for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)):
        inputs, dout = [randn(8192, k), randn(n, k)], randn(8192, n)
        for recipe in ("tensor", "row", "block", "tile"):
            ours = both_ways(partial(torch_hopper.fp8_linear, recipe=recipe), inputs, dout)
            calls = {"cublas": [both_ways(F.linear, inputs, dout)]}
            yield Contest(recipe, f"8192x{n}x{k}", 3 * flops(8192, n, k), calls, [ours], 0.1)


def quantize(_peers):
    x = randn(16384, 8192)
    for recipe in ("tensor", "row", "1x128", "128x128"):
        ours = partial(torch_hopper.quantize, x, dtype=torch.float8_e4m3fn, recipe=recipe)
        yield Contest("e4m3", recipe, 1.5 * x.nbytes, {"copy": [x[:12288].clone]}, [ours])


def stepping(kind, dtype, clip=lambda weights: None, **options):
    """A step on its own weights. It returns a first moment, which shows the clipping."""
    torch.manual_seed(0)
    weights = [randn(*shape, dtype=dtype).mul_(0.02) for shape in WEIGHTS]
    for weight in weights:
        weight.grad = randn(*weight.shape, dtype=dtype).mul_(1e-3)
    optimizer = kind(weights, lr=1e-4, **options)
    return lambda: (clip(weights), optimizer.step(), optimizer.state[weights[0]]["exp_avg"])[-1]


def adamw(_peers):
    """The gradient is read twice. The weight and both moments are read and written."""
    count = sum(torch.Size(shape).numel() for shape in WEIGHTS)
    clip = partial(torch.nn.utils.clip_grad_norm_, max_norm=1.0)
    for dtype in (torch.bfloat16, torch.float32):
        # In a graph, a copy of over 2 GiB runs at two thirds of the rate.
        pairs = torch.ones(dtype.itemsize // 2, 2, 2 * count, device="cuda", dtype=torch.uint8)
        calls = {
            "fused": [stepping(torch.optim.AdamW, dtype, clip, fused=True, capturable=True)],
            "copy": [lambda pairs=pairs: [torch.Tensor.copy_(*pair) for pair in [*pairs] * 4]],
        }
        ours = stepping(torch_hopper.optim.AdamW, dtype, max_grad_norm=1.0)
        yield Contest(
            "clipping", str(dtype).removeprefix("torch."), 4 * pairs.nbytes, calls, [ours]
        )


def _widened(data, scale, table):
    """bitsandbytes' layout. Two bf16 make an int32, so that all loads and stores are dense."""
    codes = data.view(*scale.shape, -1).int()
    halves = (table[half] * scale[..., None] for half in (codes >> 4, codes & 15))
    even, odd = (half.bfloat16().view(torch.int16).int() for half in halves)
    return (even & 0xFFFF | odd << 16).flatten(1)


def quantized(_peers):
    """`cublas` has bf16 weights, and `inductor` widens them first. Even 4 bits overflow the L2."""
    n, k = 28672, 8192
    data = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
    scale = (1 + torch.rand(n, k // 64, device="cuda")) * k**-0.5
    table = torch.tensor(FORMATS["nf4"].values, device="cuda")
    widen = partial(torch.compile(_widened, dynamic=False), data, scale, table)
    weight = widen().view(torch.bfloat16)
    for m in (16, 512, 4096):
        x = randn(m, k)
        calls = {
            "cublas": [partial(F.linear, x, weight)],
            "inductor": [lambda x=x: F.linear(x, widen().view(torch.bfloat16))],
        }
        ours = partial(torch_hopper.quantized_linear, x, data, scale, format="nf4")
        yield Contest("nf4", f"{m}x{n}x{k}", flops(m, n, k), calls, [ours])
