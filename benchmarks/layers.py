"""Whole layers, forward plus backward, beside their peers and their limit, in TFLOP/s.

`limit` is no peer: it is cuBLAS on the layer's GEMMs alone. Liger-Kernel joins where installed.
"""

import argparse
import importlib.util
import statistics
from functools import partial

import torch
import torch.nn.functional as F
from contest import randn
from muon import NEWTON_SCHULZ, plain_newton_schulz
from timing import elapsed_ms
from torch.nn.attention import flex_attention as flex

import torch_hopper

ROUNDS = 9
CALLS = 3  # in a turn, so that the host runs ahead of the GPU
# (tokens, width, vocabulary)
LOSS = [(8192, 2048, 128256), (16384, 1024, 151936), (8192, 4096, 131072), (16384, 768, 50257)]
# (tokens, width, an expert's hidden width, experts, experts a token)
MOE = [
    (24576, 1536, 256, 128, 8),
    (32768, 2048, 768, 128, 8),
    (32768, 4096, 512, 128, 8),
    (16384, 2880, 2880, 32, 4),
]
MASKED = 2, 16, 8192, 128  # batch, heads, length, head size


def both_ways(function, *inputs, **options):
    """A call that gives the first input's gradient. Each output is its own incoming gradient."""
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]

    def call():
        outputs = function(*inputs, **options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs])[0]

    return call


def three_gemms(x, weight):
    x, weight = x.detach(), weight.detach()
    out = x @ weight.mT
    return out @ weight, out.mT @ x


def plain_loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target)


def loss(with_peers):
    for tokens, width, vocabulary in LOSS:
        x, weight = randn(tokens, width), randn(vocabulary, width) * (2 * width**-0.5)
        inputs = x, weight, torch.randint(vocabulary, (tokens,), device="cuda")
        ours, peers = partial(both_ways, torch_hopper.linear_cross_entropy), {}
        if with_peers:
            peers["inductor"] = both_ways(torch.compile(plain_loss, dynamic=False), *inputs)
        if with_peers and importlib.util.find_spec("liger_kernel"):
            liger = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
            apply = liger.LigerFusedLinearCrossEntropyFunction.apply
            peers["liger"] = both_ways(lambda *args, apply=apply: apply(*args)[0], *inputs)
        mostly_ignored = inputs[2].where(torch.rand(tokens, device="cuda") < 0.25, -100)
        others = {
            "limit": partial(three_gemms, x, weight[: vocabulary // 8 * 8]),
            "none": ours(*inputs, reduction="none"),
            "none_frozen": both_ways(
                partial(
                    torch_hopper.linear_cross_entropy, weight=weight.detach(), target=inputs[2]
                ),
                x,
                reduction="none",
            ),
            "log_probs": both_ways(torch_hopper.linear_log_probs, *inputs),
            "quarter_counts": ours(x, weight, mostly_ignored),
        }
        case, flops = f"{tokens}x{width}x{vocabulary}", 6 * tokens * width * vocabulary
        yield case, flops, ours(*inputs), peers, others


def plain_moe(x, weight_in, weight_out, indices, weights):
    experts, order = indices.flatten().sort()
    every = torch.arange(len(weight_in), device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // indices.shape[1]], weight_in.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, weight_out.mT, ends)
    rows = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, indices.shape)
    return (rows * weights[..., None]).sum(1).to(x.dtype)


def moe_inputs(tokens, width, hidden, experts, top):
    weight_in = randn(experts, 2 * hidden, width) * width**-0.5
    weight_out = randn(experts, width, hidden) * hidden**-0.5
    favour = 0.2 * torch.randn(experts, device="cuda")  # uneven, as real routers are
    scores, indices = (torch.randn(tokens, experts, device="cuda") + favour).topk(top)
    return randn(tokens, width), weight_in, weight_out, indices, scores.softmax(-1)


def moe(with_peers):
    for tokens, width, hidden, experts, top in MOE:
        inputs, peers = moe_inputs(tokens, width, hidden, experts, top), {}
        if with_peers:
            peers["inductor"] = both_ways(torch.compile(plain_moe, dynamic=False), *inputs)
        ours = partial(both_ways, torch_hopper.moe, *inputs, activation="swiglu")
        even = [randn(experts, tokens * top // experts, size) for size in (width, hidden)]
        others = {
            "limit": lambda rows=even, weights=inputs[1:3]: list(map(three_gemms, rows, weights)),
            "gpt_oss": ours(interleaved=True, swiglu_limit=7.0),
            **{f"fp8_{recipe}": ours(fp8_recipe=recipe) for recipe in ("row", "block")},
        }
        case = f"{tokens}x{width}x{hidden}-{top}of{experts}"
        yield case, 18 * tokens * top * width * hidden, ours(), peers, others


def mask_functions(length):
    starts = torch.tensor([2391, 2488, 3698, 6448, 6481, 7121], device="cuda")
    document = torch.bucketize(torch.arange(length, device="cuda"), starts, right=True)
    chosen = torch.rand(length // 128, length // 128, device="cuda") < 0.2
    chosen.fill_diagonal_(True)

    def neighbours(b, h, i, j):
        return ((i // 128 - j // 128).abs() < 8) & ((i % 128 - j % 128).abs() < 32)

    return {
        "prefix": lambda b, h, i, j: (j <= i) | (j < 1500),
        "documents": lambda b, h, i, j: (j <= i) & (document[i] == document[j]),
        "neighbours": neighbours,
        "blocks": lambda b, h, i, j: chosen[i // 128, j // 128],
    }


def flex_cases(cases, with_peers):
    """Each case is a mask function and a score function."""
    batch, heads, length, dim = MASKED
    qkv = [randn(batch, length, heads, dim).transpose(1, 2) for _ in "qkv"]
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    for case, (mask, score) in cases.items():
        grid = mask, None, None, length, length
        attend = partial(both_ways, block_mask=flex.create_block_mask(*grid), score_mod=score)
        peers = {"flex": attend(compiled, *qkv)} if with_peers else {}
        flops = 14 * batch * heads * dim * flex.create_mask(*grid).sum().item()
        yield case, flops, attend(torch_hopper.flex_attention, *qkv), peers, {}


def masks(with_peers):
    return flex_cases({k: (f, None) for k, f in mask_functions(MASKED[2]).items()}, with_peers)


def scores(with_peers):
    heads = MASKED[1]
    slopes, table = 2 ** -torch.linspace(0.5, 8, heads, device="cuda"), randn(heads, 257).float()
    functions = {
        "alibi": lambda s, b, h, i, j: s + slopes[h] * (j - i),
        "relative": lambda s, b, h, i, j: s + table[h, (i - j).clamp(-128, 128) + 128],
    }
    return flex_cases({k: (lambda b, h, i, j: j <= i, f) for k, f in functions.items()}, with_peers)


def fifteen_gemms(x):
    return [(gram := x @ x.mT) @ gram @ x for _ in range(5)]


def newton_schulz(_with_peers):
    for count, rows, columns in NEWTON_SCHULZ:
        x, flops = randn(count, rows, columns), 10 * count * rows * rows * (2 * columns + rows)
        ours, plain = (partial(f, x) for f in (torch_hopper.newton_schulz, plain_newton_schulz))
        limit = partial(fifteen_gemms, x)
        yield f"{count}x{rows}x{columns}", flops, ours, {"cublas": plain}, {"limit": limit}


def peak_gib(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def measure(flops, ours, peers, others):
    actual = ours().float()
    for name, peer in peers.items():
        error = (peer() - actual).norm() / actual.norm()
        assert error < 8e-2, f"{name} differs by {error}"
    contenders = {"hopper": ours, **peers, **others}
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            times[name].append(elapsed_ms(lambda f=call: [f() is None for _ in range(CALLS)]))
    rates = {name: CALLS * flops / statistics.median(ms) / 1e9 for name, ms in times.items()}
    if "limit" in rates:
        rates["of_limit"] = rates["hopper"] / rates["limit"]
    if peers:
        rates["ratio"] = rates["hopper"] / max(rates[name] for name in peers)
    return rates | {f"{name}_gib": peak_gib(contenders[name]) for name in ("hopper", *peers)}


def main(families, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=families, default=list(families))
    parser.add_argument("--no-peers", action="store_true", help="spares Inductor's compiles")
    arguments = parser.parse_args()
    for family in arguments.only:
        for case, *contest in families[family](not arguments.no_peers):
            rates = measure(*contest)
            print(family, case, *(f"{name}={rate:.4g}" for name, rate in rates.items()), flush=True)


FAMILIES = {family.__name__: family for family in (loss, moe, masks, scores, newton_schulz)}

if __name__ == "__main__":
    main(FAMILIES, __doc__)
