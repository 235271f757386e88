"""Blocks of any library or of none: whatever holds linear layers, and no stack of such blocks."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_internals import Tracing, while_tracing
from ..graphs.deferral import device_of
from ..graphs.watch import is_scripted
from ..integrations.backend.rewriting import rewrite
from ..nn.adoption import adopt, check_forward
from ..recognition.verdicts import Unsuitable
from .attention_weights import are_unwanted, place_of_flag, without_weights
from .block_replay import BlockCall, run_block
from .report import LEAVES
from .walk import Walk

_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_PARTS = *LEAVES, "MLP", "gated MLP", "packed attention"
_NORM_NAME = re.compile("(RMS|Layer)Norm")
LEAST_WORK = 4.8e11
"""The multiply-adds that take Hopper as long as a deferred layer takes the host, about 2 ms.
benchmarks/small_blocks.py measures it."""
_PARTS_OF_A_LAYER = 8
"""Its linear layers and norms. A block with fewer takes the host less."""
_PER_ELEMENT = 2000
"""A few passes over the stream take as long as so many for each of its elements."""
_MARK = "hopper_is_in_block"


def _matrices(module: nn.Module) -> int:
    """How many linear layers it holds, with their adapters."""
    if hasattr(module, "in_features"):
        return 1
    if isinstance(module, nn.Embedding):
        return 0
    own = module.parameters(recurse=False)
    count = sum(not nn.parameter.is_lazy(x) and x.dim() == 2 for x in own)
    return count + sum(map(_matrices, module.children()))


def is_stack(module: nn.Module) -> bool:
    """A list of layers. One of the steps of a single branch is none."""
    if not isinstance(module, _LISTS):
        return False
    if isinstance(module, nn.ModuleDict) and not re.search(r"\d", "".join(module.keys())):
        return False  # a choice by name, as of an adapter for each language
    counts = [count for count in map(_matrices, module.children()) if count > 1]
    return len(counts) > 1 or (
        bool(counts) and (counts[0] > 2 or not isinstance(module, nn.Sequential))
    )


def _is_norm(module: nn.Module) -> bool:
    return _NORM_NAME.search(type(module).__name__) is not None


def _may_widen_its_product(module: nn.Module) -> bool:
    """As many routers do. PyTorch's fp32 GEMM takes ten times as long as ours."""
    code = getattr(type(module).forward, "__code__", None)
    names = set(code.co_names if code and not hasattr(module, "in_features") else ())
    return "linear" in names and not names.isdisjoint(("float", "float32"))


def _outermost(module: nn.Module, name: str, free: set[nn.Module]) -> Iterator[str]:
    """It is worth a graph with two layers, or with a norm that may be spelt out or joined."""
    has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    has_norm = not isinstance(module, _LISTS) and any(map(_is_norm, module.children()))
    is_large = _is_norm(module) or _matrices(module) + has_norm > 1
    is_large = is_large or _may_widen_its_product(module)
    if has_forward and is_large and all(x in free and not is_stack(x) for x in module.modules()):
        yield name
        return
    for child_name, child in module.named_children():
        yield from _outermost(child, f"{name}.{child_name}" if name else child_name, free)


def unfused_modules(walk: Walk) -> set[nn.Module]:
    """A block holds nothing that is skipped or scripted, and nothing fused but MLPs."""
    fused = walk.report.fused
    free = {x for name, x in walk.modules.items() if fused.get(name, "MLP") in _PARTS}
    free = {x for x in free if not any(map(is_scripted, (x, *vars(x).values())))}
    return {x for x in free if not hasattr(x, "get_output_embeddings")}


def _share_of_a_layer(block: nn.Module) -> float:
    parts = _matrices(block) + sum(map(_is_norm, block.modules()))
    return min(parts / _PARTS_OF_A_LAYER, 1.0)


def describe_block(module: nn.Module) -> None:
    """Notes what a `FusedBlock` needs to know of itself at each call."""
    weights = (x for x in module.parameters() if not nn.parameter.is_lazy(x))
    vars(module)["hopper_weights"] = sum(x.numel() for x in weights)
    vars(module)["hopper_share"] = _share_of_a_layer(module)
    vars(module)["hopper_flag_at"] = place_of_flag(module)


def fuse_blocks(walk: Walk) -> None:
    """After all others."""
    fused, free = walk.report.fused, unfused_modules(walk)
    for name in _outermost(walk.model, "", free):
        module = walk.modules.get(name)  # a shared module has one name
        if module is not None and name not in fused:
            with suppress(Unsuitable):
                check_forward(module)
                adopt(module, FusedBlock)
                walk.report.blocks.append(name)
                describe_block(module)


def _mark(context: Any, is_in_block: bool) -> None:
    """Dynamo runs this untraced. It marks the calls that were traced since it last ran."""
    frame = Tracing(context)
    for node in reversed(frame.graph().nodes):
        if _MARK in node.meta and node.op != "placeholder":
            break
        node.meta[_MARK] = is_in_block
    frame.before_compiling(_rewrite_blocks)


def _rewrite_blocks(module: torch.fx.GraphModule) -> None:
    rewrite(module, lambda node: node.meta.get(_MARK, False))


def _enter(context: Any) -> None:
    _mark(context, False)


def _leave(context: Any) -> None:
    _mark(context, True)


def _is_small(block: nn.Module, arguments: tuple) -> bool:
    """Whether the GPU would be done with the block before the host has deferred it."""
    streams = [x for x in arguments if type(x) is Tensor and x.is_cuda and x.dim() > 1]
    weights = vars(block).get("hopper_weights")
    if weights is None or not streams:
        return False
    x = max((x for x in streams if x.dim() <= streams[0].dim()), key=Tensor.numel)
    width, length = max(x.shape[-1], 1), x.shape[1] if x.dim() == 3 else 0
    work = x.numel() * (weights / width + 2 * length + _PER_ELEMENT)
    # Not by the gradients' mode: a checkpoint must draw the same dropout in both its runs.
    return work * (3 if block.training else 1) < LEAST_WORK * vars(block)["hopper_share"]


class FusedBlock(nn.Module):
    """Its own `forward` runs, and the rules of `graphs` get the calls that it makes."""

    keeps_signature = True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            forward, place = super().forward, vars(self).get("hopper_flag_at")
            if (device := device_of(args, keywords)) is None:
                return forward(*args, **keywords)
            drops = place is not None and are_unwanted(self, place, args, keywords)
            forward = partial(without_weights, forward) if drops else forward
            call = BlockCall(self, forward, args, keywords, drops)
            return run_block(call, device, _is_small(self, (*args, *keywords.values())))
        if not torch.compiler.is_dynamo_compiling():
            return super().forward(*args, **keywords)
        while_tracing()(_enter)
        result = super().forward(*args, **keywords)
        while_tracing()(_leave)
        return result
