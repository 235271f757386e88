"""`torch.compile(model, backend="hopper")`: our ops where they win, and Inductor for the rest."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ..._torch_internals import inductor
from . import attention, loss
from .graph import drop_idle_dropout, is_under_transform
from .runs import fuse_runs

__all__ = ["compile_graph"]

_RULES = (
    drop_idle_dropout,
    attention.spell_out_multi_head_attention,
    loss.fuse_head,
)
"""They edit Dynamo's graph itself, before the rules of `graphs` get it."""


def compile_graph(
    module: fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The back end. `mode` and `options` of `torch.compile` go to Inductor."""
    _rewrite(module)
    return inductor(mode, options)(module, example_inputs)


def _rewrite(root: fx.GraphModule, is_wanted: Callable[[fx.Node], bool] = bool) -> None:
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
