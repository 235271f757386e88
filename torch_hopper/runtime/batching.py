"""`torch.vmap` of an op: one call where a batch is only more rows, or else one for each sample."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import positional_names, tree_leaves, tree_map


def register_batching(op: Any, rows: tuple[str, ...], library: torch.library.Library) -> None:
    torch.library.register_vmap(op, partial(_batched, op, rows), lib=library)


def _batched(
    op: Any, rows: tuple[str, ...], info: Any, dims: tuple, *args: Any, **options: Any
) -> tuple[Any, Any]:
    given = zip(positional_names(op), args, dims, strict=False)
    if rows and all((name in rows) == (d is not None) for name, x, d in given if x is not None):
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
    return [_sample(item, item_dim, index) for item, item_dim in zip(value, dim, strict=True)]
