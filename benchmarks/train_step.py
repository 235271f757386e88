"""A compiled, sustained training step of the example's model, on each set of ops in turn."""

import argparse
import gc
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
from timing import elapsed_ms

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from llama import OPS, SIZES, Llama
from train import train_step

KINDS = {
    "attention": ("fmha", "sdpa", "flash"),
    "products": ("gemm", "nvjet"),
    "quantisation": ("quantize",),
    "our norms": ("norm_forward", "norm_backward", "norm_parameter"),
    "optimizer": ("multi_tensor",),
    "other": ("",),
}


def breakdown(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    milliseconds, busy_until = dict.fromkeys(KINDS, 0.0), 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        kind = next(
            kind for kind, words in KINDS.items() if any(word in kernel.name for word in words)
        )
        # Our kernels start early, and wait for the one before.
        start, end = (
            max(kernel.time_range.start, busy_until),
            max(kernel.time_range.end, busy_until),
        )
        milliseconds[kind], busy_until = milliseconds[kind] + (end - start) / 1e3, end
    return milliseconds


def stepping(config, ops):
    with torch.device("cuda"):
        model, tokens = (
            Llama(config, ops),
            torch.randint(config.vocabulary, (config.batch, config.length + 1)),
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    return model, partial(train_step, model, optimizer, tokens)


def measure(config, ops, steps):
    gc.collect()  # the model before is part of a reference cycle
    torch.cuda.reset_peak_memory_stats()
    model, step = stepping(config, ops)
    model.compile_parts()
    median = statistics.median([elapsed_ms(step) for _ in range(steps + 5)][5:])
    parts = ", ".join(f"{kind} {ms:.1f}" for kind, ms in breakdown(step).items())
    print(
        f"{ops}: {median:.1f} ms, peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB;",
        parts,
        flush=True,
    )


def eager(config, names, rounds):
    """A small model is bound by the host, whose speed drifts. So the sets of ops take turns."""
    steps = {name: stepping(config, name)[1] for name in names}

    def milliseconds(step):
        return elapsed_ms(lambda: [step() for _ in range(5)]) / 5

    turns = [list(map(milliseconds, steps.values())) for _ in range(rounds + 2)][2:]
    for name, times in zip(steps, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--eager", action="store_true", help="without the compiler")
    arguments = parser.parse_args()
    if arguments.eager:
        eager(SIZES[arguments.size], arguments.ops, arguments.steps)
    for name in [] if arguments.eager else arguments.ops:
        torch.compiler.reset()
        measure(SIZES[arguments.size], name, arguments.steps)
