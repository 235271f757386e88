"""`nn.MultiheadAttention`, which Dynamo leaves whole."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ..._torch_internals import on_fakes, tree_leaves, tree_map_only
from ...graphs.multi_head import multi_head_attention, suitable_call
from ...runtime.checks import HALVES
from .effects import can_merge
from .graph import constant, insert, is_call, may_redraw, takes_ours


class _Spelling(TorchFunctionMode):
    """Writes each call on fake tensors into the graph, before a node."""

    def __init__(self, before: fx.Node) -> None:
        super().__init__()
        self._before, self._alive = before, []  # type: ignore[var-annotated]
        self.names = {id(x.meta["example_value"]): x for x in before.all_input_nodes}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(tree_leaves(result)[0], Tensor):
            args, kwargs = tree_map_only(Tensor, lambda x: self.names[id(x)], (args, kwargs or {}))
            is_method = getattr(Tensor, function.__name__, None) is function
            target = function.__name__ if is_method else function
            name = insert(self._before, result, target, *args, **kwargs)  # type: ignore[arg-type]
            self._alive.append(result)
            self.names[id(result)] = name
            for at, part in enumerate(result if isinstance(result, tuple) else ()):
                self.names[id(part)] = insert(self._before, part, operator.getitem, name, at)
        return result


def spell_out_multi_head_attention(node: fx.Node) -> None:
    if not is_call(node, F.multi_head_attention_forward) or not takes_ours(node):
        return
    out = node.meta["example_value"][0]
    reads_weights = any(
        not is_call(user, operator.getitem) or (user.args[1] != 0 and user.users)
        for user in node.users
    )
    given = fx.map_arg((node.args, node.kwargs), constant)
    args, keywords = fx.map_arg(given, lambda source: source.meta["example_value"])
    call = suitable_call(args, keywords, reads_weights) if out.dtype in HALVES else None
    if call is None or (call.dropout_p and may_redraw(node)) or not can_merge([node]):
        return
    with on_fakes(out), torch.autocast(out.device.type, out.dtype), _Spelling(node) as spelling:
        result, _ = multi_head_attention(call)
    for user in list(node.users):
        user.replace_all_uses_with(spelling.names[id(result)])
        node.graph.erase_node(user)
    node.graph.erase_node(node)
