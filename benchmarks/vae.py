"""diffusers' Flux VAE in bf16, with its channels last: a decode, and a training step.

    python benchmarks/vae.py [--side 1024] [--only inductor backend ...] [--tasks decode train]

`eager` is `optimize`, and `backend` is our compile back end. The encoder and the decoder are each
compiled whole, which takes minutes for a training step. Weights are random. Against fp32, the image
and each weight's gradient may have at most twice the error that the plain model has in bf16.
"""

import argparse
import statistics

import torch
from diffusers import AutoencoderKL
from steps import kernel_times
from timing import elapsed_ms

import torch_hopper
from torch_hopper.integrations.backend import compile_graph

CONTENDERS = "inductor", "plain", "eager", "backend"


def build(contender):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
    model = torch.nn.Module.to(model, torch.bfloat16, memory_format=torch.channels_last)
    if contender == "eager":
        torch_hopper.optimize(model)
    elif contender == "fp32":
        torch.nn.Module.float(model)
    elif contender != "plain":
        for half in (model.encoder, model.decoder):
            half.compile(
                backend=compile_graph if contender == "backend" else "inductor", dynamic=False
            )
    return model


def images(channels, side, dtype):
    values = torch.randn(1, channels, side, side, device="cuda").bfloat16()
    return values.to(dtype, memory_format=torch.channels_last)


def decode(model, side):
    model, latents = model.eval(), images(16, side // 8, model.dtype)
    return torch.no_grad()(lambda: {"image": model.decode(latents).sample})


def train(model, side):
    """With no learning rate, each step gives the same gradients."""
    weights, pixels = dict(model.named_parameters()), images(3, side, model.dtype)
    optimizer = torch.optim.AdamW(weights.values(), lr=0, fused=True)

    def step():
        optimizer.zero_grad()
        (model(pixels).sample - pixels).float().square().mean().backward()
        optimizer.step()
        return {name: weight.grad for name, weight in weights.items()}

    return step


TASKS = {"decode": decode, "train": train}


def check(task, side, steps):
    """A rounding of the median result is allowed too, since some gradients are zero."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        exact, plain = (TASKS[task](build(name), side)() for name in ("fp32", "plain"))

    def errors(results):
        return torch.stack([(results[name] - value).norm() for name, value in exact.items()])

    sizes = torch.stack([value.norm() for value in exact.values()])
    usual = errors(plain) + torch.finfo(torch.bfloat16).eps / 2 * sizes.median()
    for name, step in steps.items():
        worst, index = ((found := errors(step())) / usual).max(0)
        print(
            f"{task} {name}: error {found.norm() / sizes.norm():.4f},"
            f" plain {errors(plain).norm() / sizes.norm():.4f};"
            f" at worst {worst:.2f} times plain's, in {list(exact)[index]}"
        )
        assert worst < 2, "the results differ"


def measure(task, steps, kernels, rounds=9):
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(elapsed_ms(lambda step=step: (step(), step())) / 2)
    medians, first = {name: statistics.median(x) for name, x in times.items()}, next(iter(steps))
    for name, ms in medians.items():
        print(f"{task} {name}: {ms:.1f} ms, {medians[first] / ms:.3f} of {first}", flush=True)
        longest = kernel_times(steps[name]).most_common(kernels) if kernels else []
        print(*(f"{time:8.2f} {kernel}\n" for kernel, time in longest), end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--kernels", type=int, default=0, help="lists so many of the longest")
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    for task in arguments.tasks:
        torch.compiler.reset()
        steps = {name: TASKS[task](build(name), arguments.side) for name in arguments.only}
        check(task, arguments.side, steps)
        measure(task, steps, arguments.kernels)


if __name__ == "__main__":
    main()
