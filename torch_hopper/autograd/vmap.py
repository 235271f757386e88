"""`torch.vmap` of every op."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import schema_of, tree_leaves, tree_map
from ..runtime.op import LIBRARY, Call

_ROWS = ("input", "residual")
"""Where an op takes these with any leading dimensions, a batch is just one more."""
_BY_ROWS = ("linear", "linear_act", "rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm")
_COMPOSITES = ("fp8_linear", "linear_cross_entropy", "linear_log_probs", "moe")


def _batched(op: Any, info: Any, dims: tuple, *args: Any, **options: Any) -> tuple[Any, Any]:
    schema = schema_of(op)
    pairs = zip(schema.arguments, args, dims, strict=False)
    only_rows = all((a.name in _ROWS) == (dim is not None) for a, x, dim in pairs if x is not None)
    if schema.name.removeprefix("hopper::") in _BY_ROWS and only_rows:
        outputs = op(
            *(x if d is None else x.movedim(d, 0) for x, d in zip(args, dims, strict=True)),
            **options,
        )
    else:
        calls = [op(*_sample(args, dims, i), **options) for i in range(max(info.batch_size, 1))]
        outputs = tree_map(
            lambda *xs: None if xs[0] is None else torch.stack(xs)[: info.batch_size], *calls
        )
    return outputs, tree_map(lambda output: None if output is None else 0, outputs)


def _sample(value: Any, dim: Any, index: int) -> Any:
    """An empty batch gives zeros, from which the outputs still take their shapes."""
    if not any(leaf is not None for leaf in tree_leaves(dim)):
        return value
    if isinstance(value, Tensor):
        return value.select(dim, index) if value.shape[dim] else value.sum(dim, dtype=value.dtype)
    return [_sample(item, own, index) for item, own in zip(value, dim, strict=True)]


def register_vmap() -> None:
    """Once all ops are defined."""
    for op in (*(getattr(torch.ops.hopper, name).default for name in _COMPOSITES), *Call.ops):
        if not schema_of(op).is_mutable:
            torch.library.register_vmap(op, partial(_batched, op), lib=LIBRARY)
