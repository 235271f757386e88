"""`symmetric_gemm` and `newton_schulz` beside cuBLAS, and Muon's step beside PyTorch's, in ms."""

import argparse
import statistics
from functools import partial

import torch
from contest import randn
from timing import elapsed_ms

import torch_hopper

ROUNDS = 9
TURN_MS = 10
# (matrices, rows, columns)
SYMMETRIC = [(1, 4096, 4096), (1, 8192, 8192), (1, 4096, 14336), (32, 2048, 2048)]
NEWTON_SCHULZ = [(32, 2048, 2048), (16, 2048, 8192), (128, 768, 2048)]
LAYERS = 16
BLOCKS = {
    "example-1b": [(4096, 2048), (2048, 2048), (14336, 2048), (2048, 7168)],
    "llama-3.2-1b": [*[(2048, 2048), (512, 2048), (8192, 2048)] * 2, (2048, 8192)],
}


def plain_newton_schulz(x, a=3.4445, b=-4.775, c=2.0315):
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def symmetric_gemm():
    for shape in SYMMETRIC:
        x = randn(*shape).squeeze(0)
        calls = (partial(f, x, x.mT) for f in (torch.matmul, torch_hopper.symmetric_gemm))
        yield "x".join(map(str, shape)), *calls


def newton_schulz():
    for shape in NEWTON_SCHULZ:
        x = randn(*shape)
        calls = (partial(f, x) for f in (plain_newton_schulz, torch_hopper.newton_schulz))
        yield "x".join(map(str, shape)), *calls


def stepping(kind, grads):
    """From weights of zero, so that a weight shows its updates."""
    weights = [torch.zeros_like(grad) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    optimizer = kind(weights)
    return lambda: (optimizer.step(), weights[2])[1]


def step():
    for name, shapes in BLOCKS.items():
        for dtype in ("float32", "bfloat16"):
            grads = [randn(*shape, dtype=getattr(torch, dtype)) for shape in shapes * LAYERS]
            calls = (stepping(kind, grads) for kind in (torch.optim.Muon, torch_hopper.optim.Muon))
            yield f"{name}-{dtype}", *calls


def in_turns(*contenders, rounds=ROUNDS):
    """The median time of each. A turn has several calls, so that the host runs ahead."""
    counts = [max(int(TURN_MS / min(map(elapsed_ms, [call] * 2))), 2) for call in contenders]
    turns = [
        [
            elapsed_ms(lambda f=call, n=count: [f() is None for _ in range(n)]) / count
            for call, count in zip(contenders, counts, strict=True)
        ]
        for _ in range(rounds)
    ]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def report(family, rounds=ROUNDS):
    ratios = []
    for case, *contenders in family():
        expected, actual = (call().float() for call in contenders)
        error = (actual - expected).norm() / expected.norm()
        assert error < 5e-2, f"{case} differs by {error}"
        theirs, ours = in_turns(*contenders, rounds=rounds)
        ratios.append(theirs / ours)
        print(family.__name__, case, f"torch={theirs:.4g} hopper={ours:.4g} ratio={ratios[-1]:.3f}")
    print(family.__name__, f"score={statistics.geometric_mean(ratios):.3f}", flush=True)


FAMILIES = {family.__name__: family for family in (symmetric_gemm, newton_schulz, step)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    for name in parser.parse_args().only:
        report(FAMILIES[name])
