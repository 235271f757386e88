"""diffusers' Flux VAE in bf16, with its channels last: a decode, and a training step.

    python benchmarks/vae.py [--side 1024] [--only inductor backend ...] [--tasks decode train]

`eager` is `optimize`, and `backend` is our compile back end. The encoder and the decoder are each
compiled whole, which takes minutes for a training step. Weights are random.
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
# Against fp32, PyTorch's own gradient in bf16 is 0.09 off, so two right ones differ by 0.1 or more.
TOLERANCE = 0.2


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
    elif contender != "plain":
        for half in (model.encoder, model.decoder):
            half.compile(
                backend=compile_graph if contender == "backend" else "inductor", dynamic=False
            )
    return model


def images(channels, side):
    values = torch.randn(1, channels, side, side, device="cuda")
    return values.to(torch.bfloat16, memory_format=torch.channels_last)


def decode(model, side):
    model, latents = model.eval(), images(16, side // 8)
    return torch.no_grad()(lambda: model.decode(latents).sample)


def train(model, side):
    """Its result is the first layer's gradient. With no learning rate, each step gives the same."""
    optimizer, pixels = torch.optim.AdamW(model.parameters(), lr=0, fused=True), images(3, side)

    def step():
        optimizer.zero_grad()
        (model(pixels).sample - pixels).float().square().mean().backward()
        optimizer.step()
        return model.encoder.conv_in.weight.grad

    return step


TASKS = {"decode": decode, "train": train}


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
        first, *results = (step().float() for step in steps.values())
        for result in results:
            assert (result - first).norm() < TOLERANCE * first.norm(), "the results differ"
        times = {name: [] for name in steps}
        for _ in range(9):
            for name, step in steps.items():
                times[name].append(elapsed_ms(lambda step=step: (step(), step())) / 2)
        medians = {name: statistics.median(values) for name, values in times.items()}
        for name, ms in medians.items():
            ratio = medians[arguments.only[0]] / ms
            print(f"{task} {name}: {ms:.1f} ms, {ratio:.3f} of {arguments.only[0]}", flush=True)
            longest = kernel_times(steps[name]).most_common(arguments.kernels)
            print(*(f"{time:8.2f} {kernel}\n" for kernel, time in longest), end="")


if __name__ == "__main__":
    main()
