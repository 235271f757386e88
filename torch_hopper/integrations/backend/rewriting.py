"""Puts our ops into Dynamo's graph: all of it for the back end, its blocks for `optimize`."""

from collections.abc import Callable

from torch import fx

from . import attention, loss
from .graph import drop_idle_dropout, is_under_transform
from .runs import fuse_runs

_RULES = (
    drop_idle_dropout,
    attention.spell_out_multi_head_attention,
    loss.fuse_head,
)
"""They edit Dynamo's graph itself, before the rules of `graphs` get it."""


def rewrite(root: fx.GraphModule, is_wanted: Callable[[fx.Node], bool] = bool) -> None:
    """Also the graphs within it, such as those of `checkpoint`."""
    modules = [module for module in root.modules() if isinstance(module, fx.GraphModule)]
    if any(is_under_transform(module.graph) for module in modules):
        return
    for module in modules:
        for rule in _RULES:
            for node in filter(is_wanted, module.graph.nodes):
                rule(node)
        fuse_runs(module.graph, is_wanted)
        module.graph.lint()
        module.recompile()
