"""Pins what a release offers and stores: `python tests/released/snapshot.py COMMIT [STEP...]`.

Put that release first on PYTHONPATH, and this repository second. Use the oldest torch that is
supported, as newer ones read its files. The pickles of transformers' own classes run only with the
version that wrote them, so repeat the steps `converted` and `optimized` with each that is tested.
"""

import importlib
import inspect
import json
import os
import re
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

import torch_hopper
from tests.released import models

INTEGRATIONS = (
    "backend checkpoint context_parallel dtensor expert_parallel flash_attn flash_attn_3 flops"
    " sdpa transformers"
)
MODULES = ["torch_hopper", "torch_hopper.nn", "torch_hopper.optim"]
MODULES += [f"torch_hopper.integrations.{name}" for name in INTEGRATIONS.split()]


def offered(module):
    """Its `__all__`, or else what it defines and the manual names."""
    pages = (Path(torch_hopper.__file__).parents[1] / "docs").glob("*.md")
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    for name, value in vars(module).items():
        is_here = getattr(value, "__module__", None) == module.__name__ or isinstance(value, list)
        if name in getattr(module, "__all__", words if is_here else ()):
            yield name, value
            if inspect.isclass(value) and "forward" in vars(value):
                yield f"{name}.forward", value.forward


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


def write_interface(folder):
    interface = {
        f"{module}:{name}": parameters(value)
        for module in MODULES
        for name, value in offered(importlib.import_module(module))
    }
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface.items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.txt").write_text("".join(sorted(f"{s}\n" for s in schemas().values())))


def write_pickles(folder, made):
    tokens = torch.randint(3, 32, (2, 8))
    for name, model in made():
        path = folder / "pickles" / f"{name}.pt"
        if hasattr(model, "config"):
            path = path.parent / metadata.version("transformers") / path.name
        elif path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"model": model, "tokens": tokens, "results": models.results(model, tokens)}
        torch.save(stored, path)


def write_programs(folder):
    tokens = torch.randint(3, 32, (2, 8))
    made, expected = dict(models.optimized_models()), {}
    (folder / "programs").mkdir(exist_ok=True)
    for name in ("optimized_qwen3", "optimized_llama_lora", "optimized_qwen3_moe"):
        model = models.Outputs(made[name]).train()
        program = torch.export.export(model, (tokens,))
        forms = {name: program}
        if name == "optimized_qwen3":
            forms[f"{name}_decomposed"] = program.run_decompositions()
        for file, form in forms.items():
            for module in form.graph_module.modules():
                for node in module.graph.nodes:
                    node.meta.pop("stack_trace", None)  # it holds paths
            torch.export.save(form, folder / "programs" / f"{file}.pt2")
            expected[file] = [out.detach() for out in model(tokens)]
    torch.save({"tokens": tokens, "results": expected}, folder / "programs" / "results.pt")


def write_muon(folder):
    """A checkpoint, and the weights after the next step with its gradients."""
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 16), (2, 16, 8))]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.05, "nesterov": False}]
    optimizer = torch_hopper.optim.Muon(groups, lr=0.02, momentum=0.9)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    gradients = [torch.randn_like(weight) for weight in weights]
    stored = {"weights": weights, "gradients": gradients, "state": optimizer.state_dict()}
    torch.save(stored | {"optimizer": optimizer}, folder / "muon.pt")
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    optimizer.step()
    torch.save([weight.detach() for weight in weights], folder / "muon_stepped.pt")


def run_samples(folder):
    """Those that the release had, for `TORCH_HOPPER_RECORD`."""
    from tests.support import accuracy, samples

    for name in (folder / "samples.txt").read_text().split():
        op, args, options = getattr(samples, name)("cpu", torch.bfloat16, 72)
        accuracy.run_with_gradients(partial(op, **options), args)
    x = torch.ones(8, 512, dtype=torch.bfloat16)
    torch_hopper.fp8_linear(x.half(), x, recipe="tensor")
    torch_hopper.fp8_linear(x.requires_grad_(), x, recipe="block").sum().backward()
    models.Model()(x.view(16, 16, 16)).sum().backward()


def run_score_functions():
    q = torch.ones(1, 2, 8, 8, dtype=torch.bfloat16, requires_grad=True)
    table, times = torch.ones(2, 8, requires_grad=True), torch.arange(8)
    for score_mod in (
        lambda s, b, h, i, j: s + table[h, (i - j).clamp(0, 7)],
        lambda s, b, h, i, j: torch.tanh(s / 30) * 30 - abs(i - j) ** table[h, 0],
        lambda s, b, h, i, j: torch.where((times[i] >= times[j]) | ~(b == 0), s, -torch.inf),
        lambda s, b, h, i, j: s.relu() ** 2 + j.float() % 41 + (i // 4 ^ j << 1) + s.floor(),
        lambda s, b, h, i, j: s.exp().log1p().sqrt().sigmoid() + s.sin().maximum(s.cos()).sign(),
    ):
        torch_hopper.flex_attention(q, q, q, score_mod).sum().backward()


def features(entry, owner=None):
    """Each kind and part, with each value of each of its fields."""
    if isinstance(entry, list):
        return set().union(*(features(member, owner) for member in entry))
    if not isinstance(entry, dict):
        return {(owner, entry)}
    name = entry.get("kind") or entry["part"]
    return set().union(*(features(value, (name, field)) for field, value in entry.items()))


def write_kernel_lists(folder):
    """One of a run, and one with all that a list can hold."""
    from tests.support.samples import SAMPLES
    from torch_hopper.aot.kernel_list import encode
    from torch_hopper.specs.sets import everything

    (folder / "samples.txt").write_text("".join(f"{sample.__name__}\n" for sample in SAMPLES))
    of_run, of_parts = folder / "kernels.jsonl", folder / "every_part.jsonl"
    for path, run in ((of_run, partial(run_samples, folder)), (of_parts, run_score_functions)):
        path.unlink(missing_ok=True)
        os.environ["TORCH_HOPPER_RECORD"] = str(path)
        run()
    del os.environ["TORCH_HOPPER_RECORD"]
    seen = set()
    with of_parts.open("a") as file:
        for entry in map(encode, everything()):
            if not features(entry) <= seen:
                seen |= features(entry)
                print(json.dumps(entry), file=file)


def write_converted(folder):
    write_pickles(folder, models.converted_models)


def write_optimized(folder):
    write_pickles(folder, models.optimized_models)


STEPS = [write_interface, write_converted, write_optimized, write_programs, write_muon]
STEPS += [write_kernel_lists]

if __name__ == "__main__":
    release, *chosen = sys.argv[1:]
    target = Path(__file__).parent / release
    target.mkdir(exist_ok=True)
    for step in STEPS:
        if not chosen or step.__name__.removeprefix("write_") in chosen:
            torch.manual_seed(0)
            step(target)
