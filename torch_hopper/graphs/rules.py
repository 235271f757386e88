"""The rules, each with the kinds of node at which it starts."""

from collections.abc import Callable
from functools import partial

from . import attention, heads, images, linears, norms, residuals, rope, spelt_attention, views
from .nodes import Graph, Node
from .widened import replace_widened

_RULES: tuple[tuple[tuple[str, ...], Callable[[Graph, Node], None]], ...] = (
    (("conv", "group_norm"), images.fuse_image),
    (("add",), linears.fuse_adapter),
    (("sdpa",), attention.replace_sdpa),
    (("varlen",), attention.replace_varlen),
    (("matmul",), spelt_attention.replace_spelt_attention),
    (("mul", "div"), norms.fuse_spelt_norm),
    (("norm",), norms.fuse_casts),
    (("mul", "add"), norms.fuse_parameter),
    (("add",), norms.fuse_modulation),
    (("mul",), norms.fuse_modulation),
    (("add",), rope.fuse_rotated_half),
    (("cat", "stack", "put"), rope.fuse_rotated_pairs),
    (("real",), rope.fuse_complex_product),
    (("cat",), rope.fuse_partial),
    (("attention",), attention.fold_scale),
    (("attention",), heads.fuse_heads),
    (("grouped",), linears.replace_grouped),
    (("linear",), replace_widened),
    (("linear",), linears.fuse_mlp),
    (("mul", "pow"), linears.fuse_activation),
    (("activation",), linears.fuse_activation),
    (("add",), partial(residuals.fuse_sum_and_norm, is_last_chance=False)),
    (("add",), residuals.fuse_residual),
    (("add",), partial(residuals.fuse_sum_and_norm, is_last_chance=True)),
    (("linear",), linears.replace_lone_layer),
    (("mul",), residuals.replace_rescaling),
)


def fuse(graph: Graph) -> None:
    """After all that is held outside it has been marked as kept."""
    graph.sweep()
    for kinds, rule in _RULES:
        for node in [node for node in graph.nodes if node.kind in kinds]:
            if node.is_needed and node.kind in kinds:
                rule(graph, node)
                graph.sweep()
    for node in graph.nodes if graph.is_changed else ():
        if node.call.function in views.RESHAPES and not views.is_shown(node):
            node.call = node.call._replace(function=views.RESHAPES[node.call.function])
