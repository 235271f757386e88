"""Adds an embedding's gradient only to the rows that were looked up.

Those are rows of `.grad`, or of the gradient of a head that shares the table. PyTorch would fill a
whole table with zeros, and then add all of it. With neither, the rows still reach the zeros sooner.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch_internals as internals
from ..autograd.accumulation import add_to_gradient
from ..ops.loss.table_rows import AddRows
from ..runtime.checks import FLOATS
from . import linears
from .logits import Head

_LEAST_ELEMENTS = 2**26
"""A smaller table is added sooner than the further kernels are launched."""
_LEAST_ROWS_PER_TOKEN = 4
_LEAST_TOKENS = 4096
"""With fewer and no accumulation, the host limits a step, and further launches would slow it."""
_dense_gradient = torch.ops.aten.embedding_dense_backward.default


def _add_rows(total: Tensor, grad: Tensor, tokens: Tensor, padding: int) -> None:
    AddRows.op(total, grad.reshape(tokens.numel(), -1), tokens.flatten(), padding)


class _Lookup(torch.autograd.Function):
    """Gives the rows, and an alias of the table for a head that shares it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int, out: list[Tensor]) -> tuple:
        # A checkpoint may run the lookup again without this node, which so must save nothing.
        ctx.tokens, ctx.rows, ctx.padding = tokens.to(torch.int32, copy=True), len(weight), padding
        ctx.set_materialize_grads(False)
        return out[0].detach(), weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_head: Tensor | None) -> Any:
        return of_head if grad is None else _with_rows(ctx, grad, of_head), None, None, None


def _with_rows(ctx: Any, grad: Tensor, of_head: Tensor | None) -> Tensor:
    def add(total: Tensor) -> Tensor:
        _add_rows(total, grad, ctx.tokens, ctx.padding)
        return total

    if of_head is None and internals.is_last_backward(grad):
        if (found := add_to_gradient(ctx.next_functions[0][0], grad.dtype, add)) is not None:
            return found
        return add(grad.new_zeros(ctx.rows, grad.shape[-1]))
    if of_head is not None and internals.is_last_backward(grad, of_head):
        return add(of_head)
    whole = _dense_gradient(grad, ctx.tokens, ctx.rows, ctx.padding, False)
    return whole if of_head is None else whole + of_head


class _Rerouting(TorchFunctionMode):
    """Around the table's own `forward`, which may go on to scale the rows."""

    def __init__(self, weight: Tensor, head: Head | None) -> None:
        super().__init__()
        self._weight, self._head = weight, head

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        out, weight = function(*args, **(options := kwargs or {})), self._weight
        if not (function is F.embedding and args[1] is weight and type(out) is Tensor):
            return out
        is_usual = out.requires_grad and not (options["sparse"] or options["scale_grad_by_freq"])
        if not (is_usual and 0 < _LEAST_ROWS_PER_TOKEN * args[0].numel() <= len(weight)):
            return out
        padding = -1 if options["padding_idx"] is None else options["padding_idx"] % len(weight)
        out, alias = _Lookup.apply(weight, args[0], padding, [out])
        if self._head is not None:
            self._head.tied = weight, alias
        return out


@contextmanager
def _rerouted(table: nn.Embedding, head: Head | None) -> Iterator[None]:
    mode, forward = _Rerouting(table.weight, head), table.forward

    def watched(*args: Any, **keywords: Any) -> Any:
        with nullcontext() if torch.compiler.is_compiling() else mode:
            return forward(*args, **keywords)

    vars(table)["forward"] = watched
    try:
        yield
    finally:
        del vars(table)["forward"]
        if head is not None:
            head.tied = None


def _is_large_table(table: Any) -> bool:
    if not (isinstance(table, nn.Embedding) and linears.is_bare(table)):
        return False
    if type(weight := table.weight) is not nn.Parameter or weight.numel() < _LEAST_ELEMENTS:
        return False
    return weight.requires_grad and weight.dtype in FLOATS and weight.shape[1] % 8 == 0


def _large_tables(model: Any) -> Iterable[Any]:
    """That of its tokens, and those beside it, as of inputs for each layer. One for each weight."""
    try:
        first = model.get_input_embeddings()
    except NotImplementedError:
        return ()
    base = model.base_model
    found = *(getattr(base, "language_model", None) or base).children(), first
    return {table.weight: table for table in found if _is_large_table(table)}.values()


def adding_rows(model: Any, head: Head, labels: Any) -> AbstractContextManager:
    """Around one forward of a transformers model."""
    if torch.compiler.is_compiling() or internals.is_watched():
        return nullcontext()
    is_long = isinstance(labels, Tensor) and labels.numel() >= _LEAST_TOKENS
    return _all_rerouted(_large_tables(model), head, is_long)


@contextmanager
def _all_rerouted(tables: Iterable[Any], head: Head, is_long: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for table in tables:
            if table.weight.grad is not None:
                stack.enter_context(_rerouted(table, None))
            elif is_long:
                stack.enter_context(_rerouted(table, head if head.weight is table.weight else None))
        yield
