"""Autocast rules. `torch.library.register_autocast` rejects keyword-only arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from .. import _torch_internals as internals
from ..runtime.op import LIBRARY
from .registry import RECORDERS

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def _cached(weight: Tensor) -> Tensor | None:
    """Autocast's own copy of a parameter, which lasts as long as its region.

    That cache has no Python interface. But on a GPU `einsum` uses it, and here gives a view.
    """
    is_kept = weight.requires_grad and weight.is_leaf and weight.dtype == torch.float32
    if not (is_kept and type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cuda):
        return None
    if torch.is_inference_mode_enabled() or internals.are_transforms_active():
        return None
    copy = internals.base_of(internals.einsum("...->...", (weight,)))
    # One that was made without gradients would cut the graph.
    return copy if copy.requires_grad or not torch.is_grad_enabled() else None


def register_autocast(
    op: Any, cast: Sequence[int], takes_master: bool = False, keeps_float32: Sequence[int] = ()
) -> None:
    """Under autocast, the positional arguments at `cast` take its dtype, as those of `F.linear`.

    With `takes_master`, an fp32 weight in second place stays the input of the autograd node, which
    sets `ctx.has_master`, so that its gradient needs no cast. The narrow copy is what is multiplied
    and saved. It keeps its own history, for a double backward. An op that casts an fp32 argument
    itself lists it in `keeps_float32`.
    """

    def register(device: str, key: DispatchKey) -> None:
        keyset = DispatchKeySet(key)

        def convert(value: Any, dtype: torch.dtype) -> Any:
            if isinstance(value, list):
                return [convert(item, dtype) for item in value]
            if value is None or value.dtype == dtype or value.dtype not in _CASTABLE:
                return value
            if not (value.is_cuda if device == "cuda" else value.is_cpu):
                return value
            copy = _cached(value)
            return copy if copy is not None and copy.dtype == dtype else value.to(dtype)

        def kernel(keys: DispatchKeySet, *args: Any, **options: Any) -> Any:
            converted, dtype = list(args), torch.get_autocast_dtype(device)
            for i in cast:
                if not (i in keeps_float32 and args[i].dtype == torch.float32):
                    converted[i] = convert(args[i], dtype)
            with internals.excluding(keyset):
                if takes_master and _is_master(args[1], converted[1]):
                    narrow, converted[1] = converted[1], args[1]
                    return RECORDERS[op](keys - keyset, tuple(converted), options, narrow)
                return op(*converted, **options)

        LIBRARY.impl(op, kernel, key.name, with_keyset=True)

    register("cuda", DispatchKey.AutocastCUDA)
    register("cpu", DispatchKey.AutocastCPU)


def _is_master(weight: Tensor, narrow: Tensor) -> bool:
    is_recorded = narrow.requires_grad and torch.is_grad_enabled() and not internals.in_dual_level()
    return is_recorded and weight.dtype == torch.float32 != narrow.dtype
