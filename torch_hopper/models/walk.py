"""Finds what can be fused in a model."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..nn import conversion
from ..nn.adoption import adopt, adopted, change_class, check_forward
from ..nn.modules import Linear
from ..recognition.attributes import IS_BARE
from ..recognition.guards import Guard
from ..recognition.verdicts import Unsuitable
from . import lora, mlp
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

    def fuse(self, name: str, kind: str, mixin: type, check: Callable[[Any], None]) -> None:
        module: Any = self.modules[name]
        try:
            if not isinstance(module, mixin):
                check(module)
                adopt(module, mixin)
        except Unsuitable as reason:
            self.report.skipped[name] = str(reason)
        else:
            self.report.fused[name] = kind

    def fuse_block(self, name: str, kind: str, mixin: type, plan_of: Callable[..., Any]) -> None:
        """It gets the mixin if that serves in training or in evaluation. Hooks may yet go."""
        reasons = {}
        for mode in ("training", "evaluation"):
            try:
                assumed = {"training": mode == "training", IS_BARE: True}
                plan_of(self.modules[name], Guard(), **assumed)
            except Unsuitable as reason:
                reasons[mode] = str(reason)
        if len(reasons) == 2:
            self.report.skipped[name] = reasons["training"]
            return
        self.fuse(name, kind, mixin, check_forward)
        if reasons and name in self.report.fused:
            del self.report.fused[name]
            self.report.skipped[name] = "in {}, {}".format(*reasons.popitem())

    def fuse_leaves(self, fp8: bool) -> None:
        heads, leaves = conversion.output_heads(self.model), []
        for name, module in self.modules.items():
            if lora.is_lora(module):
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
        parent, _, child = name.rpartition(".")
        has_experts = hasattr(self.model.get_submodule(parent), "experts")
        is_named = "router" in name or (has_experts and "gate" in child)
        return is_named and isinstance(module, nn.Linear)

    def fuse_mlps(self) -> None:
        for name, module in self.modules.items():
            has_layers = any(map(mlp.is_linear, module.children()))
            if has_layers and _MLP_NAME.search(type(module).__name__):
                self.fuse_block(name, "gated MLP", mlp.FusedMlp, mlp.plan_of)


def _specialise(layer: Any, kind: type) -> None:
    """Changes the class that `convert` gave it."""
    if not isinstance(layer, kind):
        original: Any = vars(type(layer)).get("_original", type(layer))
        is_plain = original in (nn.Linear, FusedLinear)
        change_class(layer, kind if is_plain else adopted(original, kind))
