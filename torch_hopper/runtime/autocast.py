"""Autocast rules. `torch.library.register_autocast` rejects keyword-only arguments."""

from typing import Any, NamedTuple

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from .. import _torch_internals as internals

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


class Autocast(NamedTuple):
    """Which positional arguments take autocast's dtype, as those of `F.linear` do."""

    casts: tuple[str, ...]
    master_weight: str | None = None
    """Where this one is fp32, it stays the input of the autograd node, which has `ctx.has_master`
    set, so that its gradient needs no cast. The narrow copy is what is multiplied and saved. It
    keeps its own history, for a double backward."""
    keeps_float32: str | None = None
    """The op casts this one itself, where it is fp32."""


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


def register_autocast(op_type: Any, rule: Autocast, library: torch.library.Library) -> None:
    op, position_of = op_type.op, internals.positional_names(op_type.op).index
    casts = tuple(map(position_of, rule.casts))
    master = None if rule.master_weight is None else position_of(rule.master_weight)
    kept = None if rule.keeps_float32 is None else position_of(rule.keeps_float32)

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
            for i in casts:
                # The dispatcher leaves out the last arguments where they have their default.
                if i < len(args) and not (i == kept and args[i].dtype == torch.float32):
                    converted[i] = convert(args[i], dtype)
            with internals.excluding(keyset):
                if master is not None and _is_master(args[master], converted[master]):
                    narrow, converted[master] = tuple(converted), args[master]
                    return op_type.record(keys - keyset, narrow, options, converted)
                return op(*converted, **options)

        library.impl(op, kernel, key.name, with_keyset=True)

    register("cuda", DispatchKey.AutocastCUDA)
    register("cpu", DispatchKey.AutocastCPU)


def _is_master(weight: Tensor, narrow: Tensor) -> bool:
    is_recorded = narrow.requires_grad and torch.is_grad_enabled() and not internals.in_dual_level()
    return is_recorded and weight.dtype == torch.float32 != narrow.dtype
