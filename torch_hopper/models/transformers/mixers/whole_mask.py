"""Hybrid models ask whether `torch.all(attention_mask == 1)`, which would wait for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._torch_internals import version_of, without_torch_function


class _Ones(Tensor):
    """Answers that question on the host. All other results are plain tensors."""

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with without_torch_function():
            is_unary = len(args) == 1 and not kwargs
            if function is torch.all and is_unary and version_of(args[0]) == 0:
                return torch.ones((), dtype=torch.bool, device="cpu")
            result = function(*args, **kwargs or {})
            is_comparison = function in (Tensor.__eq__, Tensor.eq) and type(args[1]) is int
            if is_comparison and args[1] == 1 and version_of(args[0]) == 0:
                return result.as_subclass(cls)
        return result


def answering(mask_of_ones: Tensor) -> Tensor:
    """The same mask, with the mark by which attention knows it."""
    if mask_of_ones.is_inference():  # no version would show an edit
        return mask_of_ones
    mask = mask_of_ones.as_subclass(_Ones)
    vars(mask).update(vars(mask_of_ones))
    return mask
