"""Sustained training steps of real models, with and without us.

    python benchmarks/steps.py RESULT.json [group, workload or contender ...]

The 16-bit peers are `inductor`, `plain` eager PyTorch, and `liger` where that is installed;
transformers also takes fla if it finds it. Each of our ways is held to the fastest that ran, and
our eager peak memory to the leanest. `fp8` is eager, `torchao` its compiled float8, and `backend`
our compile back end. `graphs` is Inductor's whole step as one CUDA graph, for fixed shapes.

Weights are random, and gradients are compared before a result counts. An eager contender takes
about 5 s, and a compiled one 15 to 40, so pick what you need: a later run adds to RESULT.
"""

import gc
import importlib.util
import json
import statistics
import sys
import traceback
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton.testing
from timing import elapsed_ms
from workloads import GROUPS

import torch_hopper

WARM_STEPS, ROUNDS = 3, 4
# Random models magnify rounding: bf16 runs differ by up to 0.05, and fp8 by ten times that.
BF16_ERROR, FP8_ERROR = 0.15, 0.7
PEERS, OURS = ("inductor", "plain", "liger"), ("eager", "compiled", "fp8")
NEEDS = {"liger": "liger_kernel", "torchao": "torchao"}
# It hangs, or has no patch.
WITHOUT_LIGER = "moe", "moonlight", "modernbert", "whisper", "vit", "flux", "wan"
# Its attention plans for each new length, and crashes in Flux's backward.
WITHOUT_CUDNN = "ragged", "flux"


def build(make, contender, device="cuda"):
    torch.manual_seed(0)
    with torch.device(device):
        work = make()
    base = work.base or work.model
    if contender == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(base)
    elif contender == "torchao":
        from torchao.float8 import convert_to_float8_training

        for block in work.blocks:
            convert_to_float8_training(block)
    elif contender in OURS:
        torch_hopper.optimize(base, fp8=contender == "fp8")
    if contender not in ("plain", "eager", "fp8", "liger"):
        for block in work.blocks:
            block.compile(backend="hopper" if contender == "backend" else "inductor")
        if work.base and contender not in OURS:
            base.loss_function = torch.compile(base.loss_function)
    work.model.train()
    return work


def kernel_times(step):
    """Milliseconds of each kernel. One that starts early counts from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(), torch.cuda.synchronize()
    kernels = [
        event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    times, now = Counter(), 0
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        times[event.name[:100]] += (event.time_range.end - max(now, event.time_range.start)) / 1e3
        now = event.time_range.end
    return times


def captured(step):
    # transformers makes other masks during a capture, and Inductor cannot compile in one.
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def optimizer_and_update(trained, clips, contender):
    if clips and contender in OURS and hasattr(torch_hopper.optim, "AdamW"):
        optimizer = torch_hopper.optim.AdamW(trained, lr=1e-6, max_grad_norm=1.0)
        return optimizer, optimizer.step
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True, capturable=contender == "graphs")
    return optimizer, lambda: (
        clips and torch.nn.utils.clip_grad_norm_(trained, 1.0),
        optimizer.step(),
    )


def measure(make, contender):
    """The figures of a step, and the first step's gradient of an early weight."""
    torch.compiler.reset(), gc.collect(), torch.cuda.empty_cache()
    work = build(make, contender)
    trained = [value for value in work.model.parameters() if value.requires_grad]
    optimizer, update = optimizer_and_update(trained, work.micro_batches > 1, contender)

    def step(update=update):
        optimizer.zero_grad()
        for _ in range(work.micro_batches):
            work.loss().backward()
        update()

    step(update=lambda: None)
    early = [
        value
        for value in work.blocks[0].parameters()
        if value.dim() == 2 and value.grad is not None
    ]
    gradient = max(early, key=torch.numel).grad[::8].float().cpu()
    for _ in range(WARM_STEPS):
        step()
    timed = captured(step) if contender == "graphs" else step
    torch.cuda.reset_peak_memory_stats()
    ms = statistics.median(elapsed_ms(lambda: (timed(), timed())) / 2 for _ in range(ROUNDS))
    gib, kernels = torch.cuda.max_memory_allocated() / 2**30, kernel_times(timed)
    top = {name: round(time, 2) for name, time in kernels.most_common(30)}
    return {"ms": ms, "gib": gib, "busy": kernels.total(), "kernels": top}, gradient


def ratios(runs):
    """For each group and way, the better peer's figure over ours on each workload."""
    figures = {way: (way, "ms") for way in (*OURS, "backend")} | {"memory": ("eager", "gib")}
    found = {}
    for group, workloads in GROUPS.items():
        for name in workloads.keys() & runs.keys():
            for label, (way, unit) in figures.items():
                peers = [runs[name][peer][unit] for peer in PEERS if peer in runs[name]]
                if peers and way in runs[name]:
                    ratio = min(peers) / runs[name][way][unit]
                    found.setdefault(f"{group} {label}", {})[name] = {"ratio": ratio}
    return found


def pairs(wanted):
    everything = {name: make for group in GROUPS.values() for name, make in group.items()}
    names = [
        name for group, own in GROUPS.items() for name in own if name in wanted or group in wanted
    ]
    contenders = [
        name for name in (*PEERS, "graphs", "torchao", *OURS, "backend") if name in wanted
    ]
    # Liger patches transformers, so it comes last.
    for contender in sorted(contenders or ("inductor", "liger", *OURS), key="liger".__eq__):
        for name in names or everything:
            is_barred = contender == "liger" and any(word in name for word in WITHOUT_LIGER)
            if importlib.util.find_spec(NEEDS.get(contender, "torch")) and not is_barred:
                yield name, everything[name], contender


def main(output, *wanted):
    triton.testing.do_bench = partial(triton.testing.do_bench, warmup=2, rep=10)  # fla tunes sooner
    output, gradients, failures = Path(output), Path(output).with_suffix(".pt"), 0
    expected = torch.load(gradients) if gradients.exists() else {}
    runs = json.loads(output.read_text())["runs"] if output.exists() else {}
    for name, make, contender in pairs(wanted):
        torch.backends.cuda.enable_cudnn_sdp(not any(word in name for word in WITHOUT_CUDNN))
        try:
            # A graph cannot be captured on the default stream.
            with torch.cuda.stream(torch.cuda.Stream() if contender == "graphs" else None):
                run, gradient = measure(make, contender)
            first = expected.setdefault(name, gradient)
            run["error"] = ((gradient - first).norm() / first.norm()).item()
            figures = "{ms:.1f} ms, GPU busy {busy:.1f}, {gib:.1f} GiB, gradient {error:.3f} off"
            print(name, contender, figures.format(**run), flush=True)
            assert run["error"] < (FP8_ERROR if contender in ("fp8", "torchao") else BF16_ERROR)
        except Exception:
            failures += 1
            print(name, contender, "FAILED", traceback.format_exc(-2)[-600:], flush=True)
            continue
        runs.setdefault(name, {})[contender] = run
        torch.save(expected, gradients)
        output.write_text(
            json.dumps({"device": torch.cuda.get_device_name(), "runs": runs, **ratios(runs)})
        )
    for group, cases in ratios(runs).items():
        values = [case["ratio"] for case in cases.values()]
        print(f"{group}: {statistics.geometric_mean(values):.3f}, worst {min(values):.3f}")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
