"""From which size it pays to fuse a block's operations, which costs the host time.

    python benchmarks/small_blocks.py

Prints the milliseconds of six layers: plain, with only our linear layers, norms and MLPs, and with
fused blocks. A star marks the one of the last two that `optimize` chooses.
"""

import copy
from functools import partial
from unittest import mock

import torch
import transformers
from timing import elapsed_ms

import torch_hopper
from torch_hopper.models import any_block

LAYERS, STEPS, ROUNDS = 6, 2, 3
TOKENS = {"training": (8192, 16384, 24576, 32768), "evaluation": (16384, 32768, 49152, 65536)}


def encoder(kind, length):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=LAYERS)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    return model, lambda tokens: torch.randint(999, (tokens // length, length))


def vit():
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=LAYERS)).bfloat16()
    return model, lambda tokens: torch.randn(tokens // 197, 3, 224, 224).bfloat16()


MODELS = {
    "bert": partial(encoder, "bert", 128),
    "modernbert": partial(encoder, "modernbert", 512),
    "vit": vit,
}


def steps(model, batch, is_training, least_work):
    model.train(is_training)
    with (
        mock.patch.object(any_block, "LEAST_WORK", least_work),
        torch.set_grad_enabled(is_training),
    ):
        for _ in range(STEPS):
            out = model(batch).last_hidden_state
            if is_training:
                model.zero_grad()
                out.backward(out.detach())


def cases(device="cuda"):
    """A label, and the three ways to run."""
    for name, make in MODELS.items():
        with torch.device(device):
            plain, batch_of = make()
        torch_hopper.optimize(ours := copy.deepcopy(plain))
        ways = {"plain": (plain, 0), "parts": (ours, torch.inf), "fused": (ours, 0)}
        for mode, sizes in TOKENS.items():
            for tokens in sizes:
                with torch.device(device):
                    batch = batch_of(tokens)
                runs = {
                    way: partial(steps, model, batch, mode == "training", least_work)
                    for way, (model, least_work) in ways.items()
                }
                yield f"{name}, {mode}, {tokens} tokens", runs


def choice(run):
    with mock.patch.object(any_block, "run_deferred", wraps=any_block.run_deferred) as spy:
        steps(*run.args[:-1], any_block.LEAST_WORK)
    return "fused" if spy.call_count >= STEPS * LAYERS else "parts"


def report(label, runs):
    chosen, times = choice(runs["fused"]), {}
    for way, run in runs.items():
        times[way] = min(elapsed_ms(run) for _ in range(ROUNDS)) / STEPS
    figures = (f"{way} {ms:6.2f}{'*' if way == chosen else ' '}" for way, ms in times.items())
    print(f"{label:40}", *figures, flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for label, runs in cases():
        for run in runs.values():
            run()
        report(label, runs)
