"""What `optimize` tells its user."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from ..recognition.attributes import original_class

LEAVES = "linear layer", "linear layer with adapters", "norm", "convolution"
_MODELS = "hybrid decoder", "loss without logits"
_WHOLES = "decoder layer", *_MODELS
"""They call whichever of their parts are not fused."""
_NAMES_IN_A_LINE = 3
_ATTENTION_NAME = re.compile(r"(Attention|Attn)(Block)?$")
_SEEN_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward", "varlen_attn"}
_SEEN_ATTENTION |= {"processor"}
"""The names by which a module comes to attention that a block replaces. The last is diffusers'."""
_PRODUCTS = "matrix products in {}"
_SPELT_OUT = "attention in {}, where it has dropout or an unusual formula"
"""A block fuses the usual one, and only a call tells which it is."""
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclass
class OptimizationReport:
    """What `optimize` did, by module name. `print(report)` says it in words."""

    fused: dict[str, str] = field(default_factory=dict)
    """The modules that now run our kernels, and as what."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Those that keep their own forward, and why. Their children may still be fused."""
    without_fp8: dict[str, str] = field(default_factory=dict)
    """The linear layers that stay in 16 bits at any size although fp8 was asked for, and why."""
    largest_costs: tuple[str, ...] = ()
    """The attention, convolutions and matrix products that are not ours, each with its modules."""
    blocks: list[str] = field(default_factory=list)
    """Those that keep their own forward, and whose operations are fused as it performs them."""

    def __str__(self) -> str:
        shown = {name: kind for name, kind in self.fused.items() if not self._is_a_part(name)}
        lines = [f"Fused {names}: {kind}." for kind, names in _by_text(shown)]
        lines += [f"Fused {_listed(self.blocks)}: the operations of a block."] * bool(self.blocks)
        lines += [f"Kept {names} in 16 bits: {why}." for why, names in _by_text(self.without_fp8)]
        left = {name: why for name, why in self.skipped.items() if not self.is_in_block(name)}
        lines += [f"Left {names} alone: {why}." for why, names in _by_text(left)]
        lines = lines or ["Found nothing to fuse."]
        if self.largest_costs:
            lines.append(f"Still not ours: {'; '.join(self.largest_costs)}.")
        return "\n".join(lines)

    def include(self, name: str, part: "OptimizationReport") -> None:
        """Adds the report of a trainer's model, which has this name."""
        for table in ("fused", "skipped", "without_fp8"):
            for inner, text in getattr(part, table).items():
                getattr(self, table)[".".join(filter(None, (name, inner)))] = text
        self.blocks += [".".join(filter(None, (name, inner))) for inner in part.blocks]
        costs = [f"{cost} of {name}" if name else cost for cost in part.largest_costs]
        self.largest_costs = tuple(dict.fromkeys([*self.largest_costs, *costs]))

    def is_in_block(self, name: str) -> bool:
        """Or one of the `blocks` itself."""
        return not {name, *_ancestors(name)}.isdisjoint(self.blocks)

    def _is_a_part(self, name: str) -> bool:
        """Whether it is a leaf for which the line of a block around it speaks."""
        around = {self.fused.get(outer) for outer in _ancestors(name)}
        is_leaf = self.fused[name] in LEAVES
        return self.is_in_block(name) or (is_leaf and bool(around - {None, *_MODELS}))


def pattern_of(name: str) -> str:
    """The same for names that differ only in their numbers."""
    return re.sub(r"\b\d+\b", "*", name) or "the model"


def _listed(names: Iterable[str]) -> str:
    groups = defaultdict(list)
    for name in names:
        groups[pattern_of(name)].append(name or "the model")
    ranked = sorted(groups.items(), key=lambda item: -len(item[1]))
    first = [x[0] if len(x) == 1 else f"{key} ({len(x)})" for key, x in ranked[:_NAMES_IN_A_LINE]]
    others = sum(len(x) for _, x in ranked[_NAMES_IN_A_LINE:])
    return ", ".join(first) + (f" and {others} more" if others else "")


def _by_text(entries: dict[str, str]) -> list[tuple[str, str]]:
    return [
        (text, _listed(name for name in entries if entries[name] == text))
        for text in dict.fromkeys(entries.values())
    ]


def _ancestors(name: str) -> Iterator[str]:
    while name:
        yield (name := name.rpartition(".")[0])


def largest_costs(model: nn.Module, report: OptimizationReport) -> tuple[str, ...]:
    """By the structure of the model. Products with under 1% of all weights are not worth a word."""
    left: dict[str, str] = {}
    sizes: Counter[str] = Counter()
    for name, module in model.named_modules():
        size = _size_of_matrices(module)
        sizes["all"] += size
        around = {report.fused.get(outer) for outer in _ancestors(name)} - {None, *_WHOLES}
        is_weight = isinstance(module, ParametrizationList) and name.rsplit(".", 2)[0] in left
        if is_weight or name in report.fused or (around and name not in report.skipped):
            continue
        if _is_attention(module) and not any(map(_is_attention, list(module.modules())[1:])):
            names = _names_used_by(module) if report.is_in_block(name) else set()
            if _SEEN_ATTENTION.isdisjoint(names) and not _calls_our_attention(module):
                left[name] = _SPELT_OUT if "softmax" in map(str.lower, names) else "attention in {}"
        elif isinstance(module, _CONVOLUTIONS):
            left[name] = "convolutions in {}"
        elif size:
            left[name] = _PRODUCTS
            sizes["left"] += size
    if 100 * sizes["left"] < sizes["all"]:
        left = {name: kind for name, kind in left.items() if kind != _PRODUCTS}
    return tuple(kind.format(names) for kind, names in sorted(_by_text(left)))


def _size_of_matrices(module: nn.Module) -> int:
    """Tables are only looked up. A module that has layers too holds such things as positions."""
    has_layers = any(True for child in module.children() for _ in child.parameters())
    if has_layers or "Embed" in type(module).__name__ or isinstance(module, nn.Embedding):
        return 0
    weights = (x for x in module.parameters() if not nn.parameter.is_lazy(x))
    return sum(weight.numel() for weight in weights if weight.dim() > 1)


def _names_used_by(module: nn.Module) -> set[str]:
    """The globals and attributes that its class's methods mention."""
    kinds = [kind for kind in original_class(module).__mro__ if kind is not nn.Module]
    methods = [x for kind in kinds for x in vars(kind).values() if inspect.isfunction(x)]
    codes = [getattr(inspect.unwrap(method), "__code__", method.__code__) for method in methods]
    return {name for code in codes for name in code.co_names}


def _is_attention(module: nn.Module) -> bool:
    forward = getattr(inspect.unwrap(original_class(module).forward), "__code__", None)
    calls_sdpa = forward is not None and "scaled_dot_product_attention" in forward.co_names
    return calls_sdpa or bool(_ATTENTION_NAME.search(type(module).__name__))


def _calls_our_attention(module: nn.Module) -> bool:
    names = _names_used_by(module)
    is_chosen = getattr(getattr(module, "config", None), "_attn_implementation", None) == "hopper"
    is_direct = any(name == "torch_hopper" or name.startswith("fmha") for name in names)
    return is_direct or (is_chosen and "ALL_ATTENTION_FUNCTIONS" in names)
