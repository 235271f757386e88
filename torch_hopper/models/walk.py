"""Finds what can be fused in a model."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..nn import conversion
from ..nn.adoption import Unsuitable, adopt, adopted, change_class, check_forward
from ..nn.modules import Linear
from ..runtime.checks import refuse
from . import linears, mlp, probing
from .linears import FusedLinear, FusedLora
from .logits import Head

_MLP_NAME = re.compile(r"(?i)mlp|feed_?forward|ffn|swiglu")


@dataclass
class OptimizationReport:
    """What `optimize` did, by module name. `print(report)` says it in words."""

    fused: dict[str, str] = field(default_factory=dict)
    """The modules that now run our kernels, and as what."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Those that keep their own forward, and why. Their children may still be fused."""
    without_fp8: dict[str, str] = field(default_factory=dict)
    """The linear layers that stay in 16 bits at any size although fp8 was asked for, and why."""

    def __str__(self) -> str:
        lines = [f"Fused {names}: {kind}." for names, kind in _folded(self.fused)]
        lines += [f"Kept {names} in 16 bits: {why}." for names, why in _folded(self.without_fp8)]
        lines += [f"Left {names} alone: {why}." for names, why in _folded(self.skipped)]
        return "\n".join(lines) or "Found nothing to fuse."


def _folded(entries: dict[str, str]) -> list[tuple[str, str]]:
    """Names that differ only in their numbers become one pattern."""
    groups = defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"\b\d+\b", "*", name), text].append(name or "the model")
    return [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", text)
        for (pattern, text), names in groups.items()
    ]


def optimize(
    model: nn.Module, *, fp8: bool = False, skip: Iterable[str] = ()
) -> OptimizationReport:
    """Makes a model run our kernels, fused over whole blocks where it has the usual ones.

    Every module stays the same object, with the same parameters, hooks and state dict. A block is
    tried on sample inputs first, and left alone if it computes anything unexpected.

    Args:
        model: is changed in place. It may be on the meta device. On a GPU, fp32
            attention needs autocast.
        fp8: makes linear layers and experts multiply in fp8 in the calls where that is faster. The
            output head, routers and layers with adapters never do.
        skip: glob patterns of module names. These modules, and all in them, are left alone.

    Returns:
        What was fused, and what was left and why.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 256))
        >>> print(torch_hopper.optimize(model, skip=["0"]))
        Fused 1: linear layer.
        Left 0 alone: it is in skip.
    """
    if not isinstance(model, nn.Module):
        refuse("model", f"a {type(model).__name__}", "a torch.nn.Module")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        refuse("skip", patterns, "glob patterns of module names")
    walk = Walk(model, patterns)
    walk.fuse_leaves(fp8)
    walk.fuse_mlps()
    if "transformers" in sys.modules:
        from .transformers.walk import fuse_models

        fuse_models(walk, fp8)
    return walk.report


class Walk:
    def __init__(self, model: nn.Module, patterns: list[str]) -> None:
        self.model, self.report = model, OptimizationReport()
        left: set[nn.Module] = set()
        for name, module in model.named_modules(remove_duplicate=False):
            if module not in left and any(fnmatchcase(name, pattern) for pattern in patterns):
                self.report.skipped[name] = "it is in skip"
                left.update(module.modules())
        self.modules = {
            name: module for name, module in model.named_modules() if module not in left
        }
        """Those that may be changed."""

    def fuse(self, name: str, kind: str, mixin: type, plan: Callable[[Any], Any]) -> None:
        module: Any = self.modules[name]
        try:
            if not isinstance(module, mixin):
                module.hopper_plan = plan(module)
                adopt(module, mixin)
        except Unsuitable as reason:
            self.report.skipped[name] = str(reason)
        else:
            self.report.fused[name] = kind

    def fuse_leaves(self, fp8: bool) -> None:
        heads = {conversion.output_head(module) for module in self.model.modules()}
        heads = {part for head in heads if head is not None for part in head.modules()}
        leaves = []
        for name, module in self.modules.items():
            if linears.is_lora(module):
                self.fuse(name, "linear layer with adapters", FusedLora, check_forward)
            elif self._is_router(name, module):
                self.report.skipped[name] = "it is a router"
            elif not conversion.is_adapter(name):
                leaves.append((name, module))
        for name, leaf in conversion.convert_each(self.model, leaves, self.report.skipped):
            self.report.fused[name] = "linear layer" if isinstance(leaf, Linear) else "norm"
            if not isinstance(leaf, Linear):
                continue
            _specialise(leaf, Head if leaf in heads else FusedLinear)
            if fp8 and leaf in heads:
                self.report.without_fp8[name] = "it is the output head"
            elif fp8 and name.endswith(".base_layer"):
                self.report.without_fp8[name] = "it has adapters, beside which fp8 is slower"
            elif fp8:
                leaf.fp8_recipe = leaf.fp8_recipe or "tile"

    def _is_router(self, name: str, module: nn.Module) -> bool:
        parent, _, own = name.rpartition(".")
        has_experts = hasattr(self.model.get_submodule(parent), "experts")
        is_named = "router" in name or (has_experts and "gate" in own)
        return is_named and isinstance(module, nn.Linear)

    def fuse_mlps(self) -> None:
        for name, module in self.modules.items():
            has_layers = any(map(probing.is_linear, module.children()))
            if has_layers and _MLP_NAME.search(type(module).__name__):
                self.fuse(name, "gated MLP", mlp.FusedMlp, mlp.plan)


def _specialise(layer: Any, kind: type) -> None:
    """Changes the class that `convert` gave it."""
    if not isinstance(layer, kind):
        original: Any = getattr(layer, "_original", type(layer))
        is_plain = original in (Linear, FusedLinear)
        change_class(layer, kind if is_plain else adopted(original, kind))
