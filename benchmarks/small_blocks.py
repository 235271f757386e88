"""Encoders on small batches, where the host's time decides.

    python benchmarks/small_blocks.py

Prints the milliseconds of twelve layers, forward and backward:

    plain      without us
    ours       from tapes, as `optimize` runs these models
    parts      only our linear layers, norms and MLPs: a small call of a block without tapes
    deferred   a large call of such a block; `LEAST_WORK` lies where this overtakes `parts`

With changing lengths, the first pass meets each length for the first time.
"""

import copy
from functools import partial
from unittest import mock

import torch
import transformers
from timing import elapsed_ms

import torch_hopper
from torch_hopper.graphs.deferral import run_deferred
from torch_hopper.models import any_block

STEPS, ROUNDS = 2, 3
TOKENS = 1024, 4096, 16384, 32768
LENGTHS, BATCH = range(96, 128), 32
WAYS = {
    "ours": any_block.run_block,
    "parts": lambda call, *_: call.forward(*call.args, **call.keywords),
    "deferred": lambda call, *_: run_deferred(type(call.block), *call[1:4]),
}


def text(batch, length):
    """Padded on the right."""
    is_text = torch.arange(length) < torch.linspace(length // 2, length, batch)[:, None]
    return {"input_ids": torch.randint(999, (batch, length)), "attention_mask": is_text.long()}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 224, 224).bfloat16()}


MODELS = {"bert": (text, 128), "modernbert": (text, 512), "vit": (images, 197)}


def milliseconds(model, batches):
    def steps():
        for batch in batches:
            model.zero_grad()
            out = model(**batch).last_hidden_state
            out.backward(out.detach())

    return elapsed_ms(steps) / len(batches)


def best(model, batch):
    return min(milliseconds(model, [batch] * STEPS) for _ in range(1 + ROUNDS))


def report(label, times):
    print(f"{label:36}", *(f"{way} {ms:6.2f} " for way, ms in times.items()), flush=True)


def measure(name, batch_of, length):
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=12)
    on_gpu = torch.device("cuda")
    with on_gpu:
        plain = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).train()
        batches = {tokens: batch_of(tokens // length, length) for tokens in TOKENS}
        changing = list(map(partial(text, BATCH), LENGTHS))
    torch_hopper.optimize(ours := copy.deepcopy(plain))
    for tokens, batch in batches.items():
        times = {"plain": best(plain, batch)}
        for way, run_block in WAYS.items():
            with mock.patch.object(any_block, "run_block", run_block):
                times[way] = best(ours, batch)
        report(f"{name}, {tokens} tokens", times)
    for label in ("first pass", "second pass") if batch_of is text else ():
        times = {"plain": milliseconds(plain, changing), "ours": milliseconds(ours, changing)}
        report(f"{name}, changing lengths, {label}", times)


def main():
    print(torch.cuda.get_device_name())
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    for name, (batch_of, length) in MODELS.items():
        measure(name, batch_of, length)


if __name__ == "__main__":
    main()
