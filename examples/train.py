"""Trains a Llama-style model on the bytes of Python's own manual. It also runs under torchrun."""

import argparse
import os
import time
from pydoc_data.topics import topics

import torch
from llama import OPS, SIZES, Llama
from torch import Tensor, distributed
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR

import torch_hopper

REPORT_STEPS = 10
MUONS = {"muon": torch_hopper.optim.Muon, "torch-muon": torch.optim.Muon}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    has_gpu = torch.cuda.is_available()
    parser.add_argument("--ops", choices=OPS, default="hopper")
    parser.add_argument("--size", choices=SIZES, default="small" if has_gpu else "tiny")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--optimizer", choices=["adamw", *MUONS], default="adamw")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def optimizers_for(model: Llama, name: str) -> list[Optimizer]:
    """Muon takes the blocks' matrices, and leaves the rest to AdamW."""
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2 and name in MUONS]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    adamw = torch.optim.AdamW(rest, lr=5e-4, betas=(0.9, 0.95), fused=True)
    if not matrices:
        return [adamw]
    return [adamw, MUONS[name](matrices, lr=5e-4, adjust_lr_fn="match_rms_adamw")]


def train_step(model: Llama, optimizer: Optimizer, tokens: Tensor, *others: Optimizer) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = model(tokens)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for each in (optimizer, *others):
        each.step()
        each.zero_grad()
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
    optimizers = optimizers_for(model, arguments.optimizer)
    schedules = [LinearLR(optimizer, start_factor=0.02, total_iters=50) for optimizer in optimizers]

    text = torch.tensor(list("".join(sorted(topics.values())).encode()), device=arguments.device)
    windows, generator = text.unfold(0, config.length + 1, 1), torch.Generator().manual_seed(rank)
    starts = torch.randint(len(windows), (arguments.steps, config.batch), generator=generator)
    losses, started = [], time.perf_counter()
    for step, batch in enumerate(starts.to(arguments.device), 1):
        losses.append(train_step(model, optimizers[0], windows[batch], *optimizers[1:]))
        for schedule in schedules:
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
