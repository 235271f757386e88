"""Trains a Llama-style model on the bytes of Python's own manual. It also runs under torchrun."""

import argparse
import os
import time
from pydoc_data.topics import topics

import torch
from llama import OPS, SIZES, Llama
from torch import Tensor, distributed
from torch.distributed.fsdp import fully_shard

REPORT_STEPS = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    has_gpu = torch.cuda.is_available()
    parser.add_argument("--ops", choices=OPS, default="hopper")
    parser.add_argument("--size", choices=SIZES, default="small" if has_gpu else "tiny")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def train_step(model: Llama, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = model(tokens)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main() -> None:
    arguments, ranks = parse_arguments(), int(os.environ.get("WORLD_SIZE", 1))
    config, rank = SIZES[arguments.size], int(os.environ.get("RANK", 0))
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    with torch.device(arguments.device):
        model = Llama(config, arguments.ops)
    if arguments.compile:
        model.compile_parts()
    if ranks > 1:
        mesh = distributed.init_device_mesh(arguments.device, (ranks,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.02, total_iters=50)

    text = torch.tensor(list("".join(sorted(topics.values())).encode()), device=arguments.device)
    windows, generator = text.unfold(0, config.length + 1, 1), torch.Generator().manual_seed(rank)
    starts = torch.randint(len(windows), (arguments.steps, config.batch), generator=generator)
    losses, started = [], time.perf_counter()
    for step, batch in enumerate(starts.to(arguments.device), 1):
        losses.append(train_step(model, optimizer, windows[batch]))
        schedule.step()
        if step == 1 and rank == 0:
            print(f"first loss: {losses[0].item():.4f}", flush=True)
        if step % REPORT_STEPS == 0 or step == arguments.steps:
            loss = torch.stack(losses).mean().item()
            rate = (
                len(losses) * ranks * config.batch * config.length / (time.perf_counter() - started)
            )
            if rank == 0:
                print(f"step {step:4}  loss {loss:.4f}  tokens/s {rate:,.0f}", flush=True)
            losses, started = [], time.perf_counter()
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
