"""Tracing under `torch.compile`, which follows only some of Python's operators on our symbols.

It follows them all on tensors. So the function gets empty tensors that stand in for the symbols,
and a mode sends their operations to the tape. The compiler then drops them as unused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._tracing import Symbol, Tape, Traced, name_of


class _StandIns(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._pairs: list[tuple[Tensor, Traced]] = []

    def tensor_for(self, traced: Traced) -> Tensor:
        tensor = torch.empty((), dtype=traced.dtype, device=self._tape.like.device)
        self._pairs.append((tensor, traced))
        return tensor

    def traced(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(self.traced(item) for item in value)
        if isinstance(value, Tensor):
            for tensor, traced in self._pairs:
                if tensor is value:
                    return traced
        return value

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        given = self.traced(args)
        named = {key: self.traced(x) for key, x in (kwargs or {}).items()}
        if not Traced.among(given, named) or name_of(function) == "get":
            return function(*args, **(kwargs or {}))
        result = Traced.__torch_function__(function, types, given, named)
        return self.tensor_for(result) if isinstance(result, Traced) else result


def call_on_stand_ins(function: Callable[..., Any], symbols: list[Symbol]) -> Any:
    mode = _StandIns(symbols[0].tape)
    arguments = [mode.tensor_for(symbol) for symbol in symbols]
    with mode:
        result = function(*arguments)
    return mode.traced(result)
