"""Looks for cliffs: each op on seeded random shapes, layouts and options, beside eager PyTorch.

A ratio is our rate over PyTorch's, in GPU time.
"""

import argparse
import math
import random
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from contest import Contest, randn
from norms import layer_norm, rms_norm
from rough import DIRECTIONS

import torch_hopper

ROUNDS, WORST = 3, 15


class Draw(random.Random):
    def size(self, low, high, multiple=None):
        """Even in its logarithm. Most real sizes are round, and some are not."""
        multiple = multiple or self.choice((1, 8, 8, 64, 64, 64))
        size = math.exp(self.uniform(math.log(low), math.log(high)))
        return max(round(size / multiple), 1) * multiple

    def sizes(self, least, most, *ranges):
        """Whose product lies between the two."""
        while True:
            sizes = [self.size(*bounds) for bounds in ranges]
            if least <= math.prod(sizes) <= most:
                return sizes

    def direction(self):
        return self.choice(list(DIRECTIONS))


def contest(case, direction, theirs, ours, *inputs):
    calls = [[DIRECTIONS[direction](function, *inputs)] for function in (theirs, ours)]
    return Contest("", f"{case} {direction}", 1.0, {"torch": calls[0]}, calls[1], 5e-2)


def matrix(layout, *shape):
    return randn(*shape) if layout == "n" else randn(*shape[:-2], shape[-1], shape[-2]).mT


def layer_sizes(draw, multiple=None):
    widths = (128, 16384, multiple), (128, 16384, multiple)
    return draw.sizes(2**22, 2**38, (1, 32768, 1), *widths)


def gemm(draw):
    sides = [(16, 16384)] * 3
    batch, m, n, k = draw.sizes(2**24, 2**37, (1, draw.choice((1, 512)), 1), *sides)
    lead, layout = [batch] * (batch > 1), draw.choice(("nt", "nn", "tn", "tt"))
    operands = matrix(layout[0], *lead, m, k), matrix(layout[1], *lead, k, n)
    return contest(
        f"{batch}x{m}x{n}x{k} {layout}", "fwd", torch.matmul, torch_hopper.gemm, *operands
    )


def linear(draw):
    (m, n, k), has_bias = layer_sizes(draw), draw.random() < 0.5
    inputs = *[randn(n)] * has_bias, randn(m, k), randn(n, k)
    functions = (lambda *x, op=op: op(*x[-2:], *x[:-2]) for op in (F.linear, torch_hopper.linear))
    return contest(f"{m}x{n}x{k}{' bias' * has_bias}", draw.direction(), *functions, *inputs)


def linear_act(draw):
    (m, n, k), activation = layer_sizes(draw), draw.choice(("gelu", "swiglu"))
    n += n % 2

    def plain(x, weight):
        y = F.linear(x, weight)
        return F.gelu(y) if activation == "gelu" else F.silu(y[:, : n // 2]) * y[:, n // 2 :]

    ours, inputs = (
        partial(torch_hopper.linear_act, activation=activation),
        (randn(m, k), randn(n, k) / k**0.5),
    )
    return contest(f"{m}x{n}x{k} {activation}", draw.direction(), plain, ours, *inputs)


def scaled_gemm(draw):
    (m, n, k), recipe = layer_sizes(draw, 16), draw.choice(("tensor", "row"))
    a, b = (randn(size, k, dtype=torch.float8_e4m3fn) for size in (m, n))
    shapes = [(m, 1), (1, n)] if recipe == "row" else [(), ()]
    scales = [torch.ones(shape, device="cuda") for shape in shapes]
    theirs = partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    ours = partial(torch_hopper.scaled_gemm, recipe_a=recipe, recipe_b=recipe)
    return contest(f"{m}x{n}x{k} {recipe}", "fwd", theirs, ours, a, b.T, *scales)


def grouped_gemm(draw):
    (rows, n, k), groups = layer_sizes(draw, 8), draw.size(2, 32, 1)
    ends = sorted(draw.randint(0, rows) for _ in range(groups - 1))
    offsets = torch.tensor([*ends, rows], dtype=torch.int32, device="cuda")
    operands = randn(rows, k), matrix(draw.choice("nt"), groups, k, n), offsets
    ops = torch._grouped_mm, torch_hopper.grouped_gemm
    return contest(f"{groups} groups {rows}x{n}x{k}", "fwd", *ops, *operands)


def norm(draw):
    (rows, width), theirs = (
        draw.sizes(2**18, 2**27, (16, 2**20, 1), (32, 32768)),
        draw.choice((rms_norm, layer_norm)),
    )
    parameters = [randn(width) for _ in range(1 + (theirs is layer_norm))]
    ours, case = getattr(torch_hopper, theirs.__name__), f"{theirs.__name__} {rows}x{width}"
    return contest(case, draw.direction(), theirs, ours, randn(rows, width), *parameters)


def fmha(draw):
    dim, group = (
        draw.choice((32, 40, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256)),
        draw.choice((1, 1, 4)),
    )
    mask, direction = (
        draw.choice(("none", "causal", "causal", "padding", "bool", "additive")),
        draw.direction(),
    )
    lengths = (1, 8192, 1), (64, 16384, None)
    batch, kv_heads, queries, keys = draw.sizes(
        2**18, 2**28 / group, (1, 64, 1), (1, 32, 1), *lengths
    )
    if mask == "causal" or draw.random() < 0.4:
        queries = keys = max(round((queries * keys) ** 0.5), 16)
    heads, is_causal = kv_heads * group, mask == "causal"
    shape = {"padding": (batch, 1, 1), "bool": (batch, 1, queries), "additive": (1, heads, queries)}
    bias = randn(*shape[mask], keys) if mask in shape else None
    bias = bias > -1 if mask in ("padding", "bool") else bias

    def theirs(*qkv):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        out = F.scaled_dot_product_attention(
            *heads_first, bias, 0.0, is_causal, enable_gqa=group > 1
        )
        return out.transpose(1, 2)

    ours = partial(torch_hopper.fmha, bias=bias, causal=is_causal)
    qkv = randn(batch, queries, heads, dim), *randn(2, batch, keys, kv_heads, dim)
    case = f"b{batch} {queries}x{keys} h{heads}:{kv_heads} d{dim} {mask}"
    return contest(case, direction, theirs, ours, *qkv)


OPS = {op.__name__: op for op in (gemm, linear, linear_act, scaled_gemm, grouped_gemm, norm, fmha)}


def summary(ratios):
    fifth = statistics.quantiles(ratios, n=20, method="inclusive")[0]
    median = statistics.median(ratios)
    return f"median {median:.2f}, 5th percentile {fifth:.2f}, worst {min(ratios):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--cases", type=int, default=40, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    arguments, results = parser.parse_args(), []
    for name in arguments.only:
        draw, own = Draw(f"{name} {arguments.seed}"), []
        for _ in range(arguments.cases):
            drawn = OPS[name](draw)
            own.append((drawn.measure(ROUNDS)["ratio"], f"{name} {drawn.case}"))
        print(f"{name}: {summary([ratio for ratio, _ in own])}", flush=True)
        results += own
    print(f"all: {summary([ratio for ratio, _ in results])}")
    for ratio, case in sorted(results)[:WORST]:
        print(f"  {ratio:.2f} {case}")


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):
        main()
