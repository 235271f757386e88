"""Tracing under `torch.compile`, where a mode sends the function's operations to the tape.

Before 2.14, the compiler follows only some of Python's operators on our symbols, and all on
tensors. So there the function gets empty tensors that stand in for the symbols, and the compiler
then drops them as unused. From 2.14 on, `abs` and `pow` of a tensor would bypass the mode.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._tracing import Symbol, Tape, Traced, name_of, untraceable

_FOLLOWS_SYMBOLS = torch.__version__ >= "2.14"
_RANK = 9
"""Of a stand-in. It gives away a tensor that was computed from one behind the mode's back."""


class _StandIns(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self._pairs: list[tuple[Tensor, Traced]] = []

    def stand_in(self, traced: Traced) -> Any:
        if _FOLLOWS_SYMBOLS:
            return traced
        tensor = torch.empty((1,) * _RANK, dtype=traced.dtype, device=self._tape.like.device)
        self._pairs.append((tensor, traced))
        return tensor

    def traced(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(self.traced(item) for item in value)
        if isinstance(value, Tensor):
            for tensor, traced in self._pairs:
                if tensor is value:
                    return traced
            if value.dim() == _RANK:
                raise untraceable("a Python builtin or an attribute that torch.compile hides")
        return value

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        given = self.traced(args)
        named = {key: self.traced(x) for key, x in (kwargs or {}).items()}
        if not Traced.among(given, named):
            return function(*args, **(kwargs or {}))
        if name_of(function) == "get":
            attribute = function(*args)
            return Symbol.shape if isinstance(attribute, torch.Size) else attribute
        result = Traced.__torch_function__(function, types, given, named)
        return self.stand_in(result) if isinstance(result, Traced) else result


def call_on(function: Callable[..., Any], symbols: list[Symbol]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return function(*symbols)
    mode = _StandIns(symbols[0].tape)
    arguments = [mode.stand_in(symbol) for symbol in symbols]
    with mode:
        result = function(*arguments)
    return mode.traced(result)
