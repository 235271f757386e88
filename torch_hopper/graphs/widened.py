"""Linear layers that widen both their factors to fp32."""

import torch
import torch.nn.functional as F

from ..blocks.widened_linear import widened_linear
from . import views
from .nodes import Graph, Node


def replace_widened(graph: Graph, node: Node) -> None:
    if node.dtype is not torch.float32 or node.call.function is not F.linear:
        return
    layer, x = node.operands
    factors = [views.same(graph, x), views.same(graph, layer.weight)]
    are_narrow = all(x.dtype is torch.bfloat16 and len(x.shape) > 1 for x in factors)
    if are_narrow and layer.bias is None:
        graph.replace({node: graph.call("fused", node, widened_linear, *factors)})
