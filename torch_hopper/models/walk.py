"""Finds what can be fused in a model."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..nn import conversion
from ..nn.adoption import add_attribute, adopt, adopted, change_class, check_forward
from ..nn.image_layers import CONVOLUTIONS
from ..nn.modules import Linear
from ..recognition.attributes import IS_BARE
from ..recognition.guards import Guard
from ..recognition.verdicts import Unsuitable
from ..runtime.checks import refuse
from . import linears, lora, mlp, quantized_linears, transposed_linears, ungated_mlp
from .linears import FusedLinear, FusedLora
from .logits import Head
from .report import OptimizationReport

MLP_NAME = re.compile(r"(?i)mlp|feed_?forward|ffn|swiglu")


class Walk:
    def __init__(self, model: nn.Module, patterns: list[str]) -> None:
        self.model, self.report = model, OptimizationReport()
        named = dict(model.named_modules(remove_duplicate=False))
        for pattern in patterns:
            _check_pattern(pattern, list(named))
        left: set[nn.Module] = set()
        for name, module in named.items():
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
            self._retract(name, "in {}, {}".format(*reasons.popitem()))

    def fuse_while_suitable(self, name: str, kind: str, mixin: type, check: Callable) -> None:
        """For a mixin that asks `check(module, guard)` at every call."""
        self.report.skipped.pop(name, None)
        self.fuse(name, kind, mixin, check_forward)
        try:
            if name in self.report.fused:
                check(self.modules[name], Guard())
        except Unsuitable as reason:
            self._retract(name, str(reason))

    def _retract(self, name: str, reason: str) -> None:
        """It keeps the mixin, which serves as soon as the reason is gone."""
        del self.report.fused[name]
        self.report.skipped[name] = reason

    def fuse_leaves(self, fp8: bool) -> None:
        heads, leaves = conversion.output_heads(self.model), []
        for name, module in self.modules.items():
            if lora.is_lora(module):
                self.fuse(name, "linear layer with adapters", FusedLora, check_forward)
            elif self._is_router(name, module):
                self.report.skipped[name] = "it is a router"
            elif isinstance(self._parent(name), nn.MultiheadAttention):
                self.report.skipped[name] = "its parent reads its weight, and never calls it"
            elif quantized_linears.is_candidate(module):
                fused = quantized_linears.FusedQuantizedLinear, quantized_linears.layout_of
                self.fuse_while_suitable(name, "linear layer", *fused)
                if fp8 and name in self.report.fused:
                    self.report.without_fp8[name] = "its weight is quantised"
            elif not conversion.is_adapter(name):
                leaves.append((name, module))
        for name, leaf in conversion.convert_each(self.model, leaves, self.report.skipped):
            other = "convolution" if isinstance(leaf, CONVOLUTIONS) else "norm"
            self.report.fused[name] = "linear layer" if isinstance(leaf, Linear) else other
            if not isinstance(leaf, Linear):
                continue
            _specialise(leaf, Head if leaf in heads else FusedLinear)
            if fp8 and leaf in heads:
                self.report.without_fp8[name] = "it is the output head"
            elif fp8 and name.endswith(".base_layer"):
                self.report.without_fp8[name] = "it has adapters, beside which fp8 is slower"
            elif fp8 and leaf.fp8_recipe is None:
                add_attribute(leaf, "fp8_recipe", "tile")
        for name in [x for x in self.report.fused if isinstance(self.modules[x], FusedLora)]:
            if not linears.adapters_are_fused(self.modules[name]):
                self._retract(name, "it is more than one plain adapter on a layer of ours")

    def _parent(self, name: str) -> nn.Module | None:
        return self.model.get_submodule(name.rpartition(".")[0]) if name else None

    def _is_router(self, name: str, module: nn.Module) -> bool:
        has_experts = hasattr(self._parent(name), "experts")
        is_named = "router" in name or (has_experts and "gate" in name.rpartition(".")[2])
        return is_named and isinstance(module, nn.Linear)

    def fuse_transposed_linears(self, fp8: bool) -> None:
        mixin, plan_of = transposed_linears.FusedTransposedLinear, transposed_linears.plan_of
        for name, module in self.modules.items():
            if transposed_linears.is_candidate(module):
                self.report.skipped.pop(name, None)
                self.fuse_block(name, "linear layer", mixin, plan_of)
                if fp8 and name in self.report.fused:
                    self.report.without_fp8[name] = "its weight is transposed"

    def fuse_mlps(self) -> None:
        """Any module is tried. Its name only says whether a refusal is worth reporting."""
        for name, module in self.modules.items():
            layers = sum(map(mlp.is_linear, module.children()))
            is_named = MLP_NAME.search(type(module).__name__) is not None
            if layers in (2, 3) or (layers and is_named):
                self._fuse_mlp(name, "gated MLP", mlp.FusedMlp, mlp, is_named)
            if ungated_mlp.is_candidate(module) and not isinstance(module, mlp.FusedMlp):
                self._fuse_mlp(name, "MLP", ungated_mlp.FusedUngatedMlp, ungated_mlp, is_named)

    def _fuse_mlp(self, name: str, kind: str, mixin: type, block: Any, is_named: bool) -> None:
        module = self.modules[name]
        self.report.skipped.pop(name, None)
        self.fuse_block(name, kind, mixin, block.plan_of)
        if name in self.report.fused and (reason := block.why_not_one_op(module)):
            self._retract(name, reason)
        if not (is_named or isinstance(module, mixin)):
            del self.report.skipped[name]


def _check_pattern(pattern: str, names: list[str]) -> None:
    if not any(fnmatchcase(name, pattern) for name in names):
        is_suffix = any(fnmatchcase(name, f"*.{pattern}") for name in names)
        hint = f", such as '*.{pattern}'" if is_suffix else ""
        accepted = f"one that matches a whole name in model.named_modules(){hint}"
        refuse("a pattern in skip", repr(pattern), accepted)


def _specialise(layer: Any, kind: type) -> None:
    """Changes the class that `convert` gave it."""
    if not isinstance(layer, kind):
        original: Any = vars(type(layer)).get("_original", type(layer))
        is_plain = original in (nn.Linear, FusedLinear)
        change_class(layer, kind if is_plain else adopted(original, kind))
