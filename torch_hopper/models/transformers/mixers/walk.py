"""Finds the mixers of a model."""

import inspect

from torch import nn

from ....nn.adoption import check_forward
from ....recognition.guards import Guard
from ....recognition.verdicts import Unsuitable
from ... import gated_norms
from ...mlp import is_linear
from ...walk import Walk
from .forward import forward_of
from .mixer import FusedMixer, parts_of
from .packing import HybridDecoder


def _is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels


def fuse_mixers(walk: Walk) -> set[nn.Module]:
    """Gives all that it has found, also those that it has left."""
    found = set()
    for name, module in walk.modules.items():
        if not any(map(_is_depthwise, module.children())):
            continue
        try:
            if forward_of(module, Guard()) is None:
                continue
            _fuse_gated_norms(walk, name, module)
            walk.fuse(name, _kind_of(module), FusedMixer, check_forward)
        except Unsuitable as reason:
            walk.report.skipped[name] = str(reason)
        found.add(module)
    return found


def _fuse_gated_norms(walk: Walk, name: str, mixer: nn.Module) -> None:
    for path, child in mixer.named_modules(prefix=name):
        if path in walk.modules and gated_norms.takes_gate(child):
            walk.report.skipped.pop(path, None)
            walk.fuse_block(path, "norm", gated_norms.FusedGatedNorm, gated_norms.plan_of)


def _kind_of(mixer: nn.Module) -> str:
    try:
        parts_of(mixer, Guard())
    except Unsuitable as reason:
        return f"token mixer, around its own forward, as {reason}"
    return "token mixer"


def keep_documents_apart(walk: Walk, decoder: str, layers: nn.Module) -> None:
    """A bare convolution is a part of another block, which may not hand it the documents."""
    mixers = (module for module in layers.modules() if isinstance(module, FusedMixer))
    takes_positions = "position_ids" in inspect.signature(walk.modules[decoder].forward).parameters
    if takes_positions and any(is_linear(child) for x in mixers for child in x.children()):
        walk.fuse(decoder, "hybrid decoder", HybridDecoder, check_forward)
