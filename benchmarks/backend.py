"""A training step under `backend="hopper"` beside Inductor's, in ms.

Weights are fp32 under bf16 autocast, and the optimizer is fused AdamW.
"""

import argparse
import copy

import torch
from muon import in_turns
from plain_models import Gpt, Vit

from torch_hopper.integrations.backend import compile_graph


def gpt2(layers):
    return Gpt(layers), list(torch.randint(50257, (2, 16, 1024)))


def gpt2_with_logits(layers):
    """As nanoGPT returns them, so that the loss stays with Inductor."""
    model, inputs = gpt2(layers)
    return model, [*inputs, True]


def vit(layers):
    return Vit(layers), [torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))]


def stepping(model, inputs, backend):
    """A call that gives the gradient of the first block's first weight."""
    model = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(*inputs)[0]
        loss.backward()
        optimizer.step()
        return next(model.blocks.parameters()).grad

    return step


MODELS = {build.__name__: build for build in (gpt2, gpt2_with_logits, vit)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=12)
    arguments = parser.parse_args()
    for name in arguments.only:
        with torch.device("cuda"):
            case = MODELS[name](arguments.layers)
        steps = [stepping(*case, backend) for backend in ("inductor", compile_graph)]
        expected, actual = (step() for step in steps)
        error = (actual - expected).norm() / expected.norm()
        assert error < 5e-2, f"the gradients of {name} differ by {error}"
        theirs, ours = in_turns(*steps)
        print(
            name, f"inductor={theirs:.4g} hopper={ours:.4g} ratio={theirs / ours:.3f}", flush=True
        )
