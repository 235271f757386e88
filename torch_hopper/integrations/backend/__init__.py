"""`torch.compile(model, backend="hopper")`: our ops where they win, and Inductor for the rest."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ..._torch_internals import inductor
from .rewriting import rewrite

__all__ = ["compile_graph"]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The back end. `mode` and `options` of `torch.compile` go to Inductor."""
    rewrite(module)
    return inductor(mode, options)(module, example_inputs)
