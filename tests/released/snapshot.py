"""What a release offers and stores. Run with that release on PYTHONPATH, it writes this folder.

Use the oldest torch that is supported, as newer ones read its exported programs.
"""

import importlib
import inspect
import json
import os
from pathlib import Path

import torch

import torch_hopper

FOLDER = Path(__file__).parent
INTEGRATIONS = "checkpoint context_parallel dtensor flash_attn flops sdpa transformers"
MODULES = ["torch_hopper", "torch_hopper.nn"]
MODULES += [f"torch_hopper.integrations.{name}" for name in INTEGRATIONS.split()]


def offered(module):
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__ or isinstance(value, list)
        if not name.startswith("_") and name in getattr(module, "__all__", [name] * is_own):
            yield name, value


def parameters(value):
    """Each as its name, its kind and its default."""
    if not callable(value):
        return None
    listed = inspect.signature(value).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed
    ]


def schemas():
    return {s.name: s for s in torch._C._jit_get_all_schemas() if s.name.startswith("hopper::")}


class Model(torch.nn.Module):
    """Its graph holds every private op of a forward."""

    def __init__(self):
        super().__init__()
        self.norm = torch_hopper.nn.RMSNorm(16, weight_offset=1.0)
        self.qkv = torch_hopper.nn.Linear(16, 48, fp8_recipe="row")
        self.up, self.down = torch.nn.Linear(16, 32), torch.nn.Linear(16, 16)
        self.last = torch.nn.LayerNorm(16)
        torch_hopper.convert(self.bfloat16())

    def forward(self, x):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).unbind(2)
        x = torch_hopper.fmha(*qkv, causal=True, softcap=9.0).flatten(2)
        weights = self.up.weight, self.down.weight, self.up.bias
        return self.last(torch_hopper.mlp(x, *weights, activation="swiglu"))


def run_samples():
    """For `TORCH_HOPPER_RECORD`."""
    from tests.support.accuracy import run_with_gradients
    from tests.support.samples import SAMPLES, WITH_NEW_OPTIONS

    for sample in (sample for sample in SAMPLES if sample not in WITH_NEW_OPTIONS):
        op, args, options = sample("cpu", torch.bfloat16, 72)
        if f"{op.default.name()}(" in (FOLDER / "schemas.txt").read_text():
            run_with_gradients(lambda *args: op(*args, **options), args)  # noqa: B023
    x = torch.ones(8, 512, dtype=torch.bfloat16)
    torch_hopper.fp8_linear(x.half(), x, recipe="tensor")
    torch_hopper.fp8_linear(x.requires_grad_(), x, recipe="block").sum().backward()
    Model()(x.view(16, 16, 16)).sum().backward()


def main():
    interface = {
        f"{module}:{name}": parameters(value)
        for module in MODULES
        for name, value in offered(importlib.import_module(module))
    }
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface.items())
    (FOLDER / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (FOLDER / "schemas.txt").write_text("".join(sorted(f"{s}\n" for s in schemas().values())))

    torch.manual_seed(0)
    model, x = Model(), torch.randn(2, 5, 16, dtype=torch.bfloat16)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    torch.save({"state": model.state_dict(), "x": x, "out": model(x)}, FOLDER / "model.pt")
    program = torch.export.export(model, (x,))
    for name, form in (("program", program), ("decomposed", program.run_decompositions())):
        for node in form.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(form, FOLDER / f"{name}.pt2")

    (FOLDER / "kernels.jsonl").unlink(missing_ok=True)
    os.environ["TORCH_HOPPER_RECORD"] = str(FOLDER / "kernels.jsonl")
    run_samples()


if __name__ == "__main__":
    main()
