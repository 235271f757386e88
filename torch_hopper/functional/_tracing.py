"""Records the PyTorch calls of a score function or a mask function.

The function runs on symbols at each call, so it sees the present values of all that it captures.
That must be quick, so the work is left to `_lowering.py`, which remembers its results.
"""

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import constant_result
from ..specs.attention.nodes import COMPARISONS, LOAD_KINDS, MAX_TENSORS
from ..specs.attention.ranges import POSITIONS
from ._lowering import OPERATIONS, OPERATORS, Call, lowered

_LOADED = {getattr(torch, name) for name in LOAD_KINDS}
_WIDENED = {
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    torch.uint32: torch.int64,
}
_POSITIONS: list[Call] = [("(leaf)", ((name,), (torch.int64,)), ()) for name in POSITIONS]
_INTEGERS: Any = int, torch.SymInt, Integral
_CASTS = "to", "type", "type_as"


class Untraceable(ValueError):
    pass


def untraceable(what: str) -> Untraceable:
    return Untraceable(f"torch_hopper: score_mod uses {what}, which cannot be traced")


@constant_result
def _lowered(calls: tuple[Call, ...], default_dtype: torch.dtype) -> tuple:
    return tuple(lowered(calls, default_dtype))


class Tape:
    def __init__(self, like: Tensor) -> None:
        self.like = like
        self._calls = list(_POSITIONS)
        self._tensors: list[Tensor] = []
        self._sources: list[Tensor] = []

    def arguments(self, dtype: torch.dtype) -> list["Symbol"]:
        """Of a mask function if the result's `dtype` is bool, and else of a score function."""
        positions = [Symbol(self, number) for number in range(len(POSITIONS))]
        if dtype == torch.bool:
            return positions
        return [self.add("(leaf)", (("score",), (dtype,))), *positions]

    def program(self, result: Any, dtype: torch.dtype) -> tuple[str, list[Tensor]]:
        """Its text, and the tensors that it reads."""
        text, slots, _ = self.lower(self.add("to", (self.token(result), (dtype,))).number)
        return text, [self._tensors[slot] for slot in slots]

    def lower(self, number: int) -> tuple[str, tuple[int, ...], str]:
        calls = tuple(self._calls[: number + 1])
        text, slots, dtype, error = _lowered(calls, torch.get_default_dtype())
        if error:
            raise untraceable(error)
        return text, slots, dtype

    def add(self, name: str, tokens: tuple, keywords: tuple[str, ...] = ()) -> "Symbol":
        self._calls.append((name, tokens, keywords))
        return Symbol(self, len(self._calls) - 1)

    def token(self, value: Any) -> Any:
        """An argument of a `Call`."""
        if type(value) is Symbol:
            return value.number
        if isinstance(value, bool):
            return "True" if value else "False"
        if isinstance(value, _INTEGERS):
            has_room = len(self._tensors) < MAX_TENSORS // 2
            if has_room and _is_symbolic(value) and -(2**31) <= value < 2**31:
                return self.load(self.like.new_full((), value, dtype=torch.int32), (), True).number
            # `index` and `hex` also make the compiler take a symbolic number as a constant.
            return str(operator.index(value))
        if isinstance(value, (float, Real)):
            return float(value).hex()
        if isinstance(value, Indexed):
            return value.element().number
        if isinstance(value, Tensor):
            return self._whole(value).number
        if value is None or isinstance(value, (str, torch.dtype)):
            return (value,)
        if isinstance(value, (tuple, list)) and all(type(x) is int and x == 1 for x in value):
            return (None,)  # the size of one element
        raise untraceable(f"a value of type {type(value).__name__}")

    def _whole(self, tensor: Tensor) -> "Symbol":
        if tensor.numel() != 1:
            raise untraceable(f"a whole tensor of shape {list(tensor.shape)}")
        if tensor.device != self.like.device and tensor.is_cpu and not tensor.requires_grad:
            return self.add("to", (self.token(tensor.item()), (tensor.dtype,)))
        return self.load(tensor.reshape(()) if tensor.dim() else tensor, ())

    def load(self, tensor: Tensor, indices: tuple, is_number: bool = False) -> "Symbol":
        slots = [slot for slot, source in enumerate(self._sources) if source is tensor]
        slot, dtype = slots[0] if slots else len(self._tensors), tensor.dtype
        stored = _WIDENED.get(dtype, dtype)
        if not slots:
            if slot == MAX_TENSORS:
                raise untraceable(f"more than {MAX_TENSORS} tensors")
            if stored not in _LOADED:
                raise untraceable(f"a tensor of {dtype}")
            self._sources.append(tensor)
            self._tensors.append(tensor if stored == dtype else tensor.to(stored))
        return self.add("(load)", ((slot,), (stored,), (None if is_number else dtype,), *indices))

    def call(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """`name` ends in an underscore if the operation is in place."""
        if name == "getitem":
            return _index(self, *args)
        if name in _CASTS:
            return self._cast(args[0], [*args[1:], *kwargs.values()])
        named = {key: x for key, x in kwargs.items() if key not in ("device", "inplace")}
        operation = name.removesuffix("_")
        if operation not in OPERATIONS:
            raise untraceable(f"the operation `{name}`")
        tokens = tuple([self.token(x) for x in (*args, *named.values())])
        result = self.add(operation, tokens, tuple(named))
        is_in_place = operation != name or kwargs.get("inplace")
        if not is_in_place or isinstance(args[0], (int, float)):
            return result
        if type(args[0]) is not Symbol:
            raise untraceable(f"`{name}` in place on a tensor that it captures")
        args[0].number = self.add("(store)", (args[0].number, result.number)).number
        return args[0]

    def _cast(self, value: Any, targets: list[Any]) -> Any:
        dtypes = [x.dtype if isinstance(x, (Traced, Tensor)) else x for x in targets]
        dtypes = [dtype for dtype in dtypes if isinstance(dtype, torch.dtype)]
        if isinstance(value, Tensor):
            return value.to(dtypes[0])
        if not dtypes and any(isinstance(x, type) or "Tensor" in str(x) for x in targets):
            raise untraceable("the operation `type` without a dtype")
        return self.add("to", (self.token(value), (dtypes[0],))) if dtypes else value


def _is_symbolic(value: Any) -> bool:
    """Whether it is an integer that the compiler has not fixed, such as a length."""
    if isinstance(value, torch.SymInt):
        return True
    if not (torch.compiler.is_compiling() and isinstance(value, int)):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


@constant_result
def name_of(function: Any) -> str:
    """`__iadd__` and `operator.iadd` give `add_`. `__and__` and `operator.and_` give `and`."""
    name = function.__name__.removeprefix("special_")
    name = name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name
    return f"{name[1:]}_" if name[0] == "i" and name[1:] in (*OPERATORS, "div") else name


class Traced:
    """Takes part in PyTorch's functions and in Python's operators."""

    tape: Tape

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @staticmethod
    def among(args: tuple, kwargs: dict[str, Any]) -> list["Traced"]:
        given = [*args, *kwargs.values()]
        given += [x for group in given if isinstance(group, (tuple, list)) for x in group]
        return [x for x in given if isinstance(x, Traced)]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tape = cls.among(args, kwargs)[0].tape
        if function is Tensor.where:
            return Traced._where(tape, *args, **kwargs)
        return tape.call(name_of(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.tape.call(name, (self, *args), kwargs)

    @staticmethod
    def _where(tape: Tape, input: Any, condition: Any, other: Any) -> "Symbol":
        return tape.call("where", (condition, input, other), {})

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self._where(self.tape, self, condition, other)

    def __bool__(self) -> bool:
        raise untraceable("a branch on a score or a position (torch.where can take its place)")

    def __index__(self) -> int:
        raise untraceable("a position as a Python number (a tensor can take a list's place)")

    def __float__(self) -> float:
        raise untraceable("a score or a position as a Python number, as in `math`")

    def __hash__(self) -> int:
        raise untraceable("a position as a key (a tensor can take a dict's or a set's place)")

    @property
    def device(self) -> torch.device:
        return self.tape.like.device


class Symbol(Traced):
    """The result of one of a tape's calls."""

    shape, ndim = torch.Size(), 0

    def __init__(self, tape: Tape, number: int) -> None:
        self.tape, self.number = tape, number

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.tape.lower(self.number)[2])


class Indexed(Traced):
    """A tensor of which only the first dimensions have their index yet."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: tuple) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def element(self) -> Symbol:
        rest = self.tensor.shape[len(self.indices) :]
        if any(size != 1 for size in rest):
            raise untraceable(f"a part of shape {list(rest)} of a tensor")
        return self.tape.load(self.tensor, self.indices + ("0",) * len(rest))

    def __getitem__(self, index: Any) -> Any:
        return _index(self.tape, self, index)


def _index(tape: Tape, source: Any, index: Any) -> Any:
    if type(source) is Symbol:
        raise untraceable("an index into a score or a position")
    tensor, indices = (
        (source, ()) if isinstance(source, Tensor) else (source.tensor, source.indices)
    )
    indices += tuple(
        [tape.token(x) for x in (index if isinstance(index, tuple | list) else [index])]
    )
    if len(indices) > tensor.dim():
        raise untraceable(f"an index too many for {list(tensor.shape)}")
    return (
        tape.load(tensor, indices)
        if len(indices) == tensor.dim()
        else Indexed(tape, tensor, indices)
    )


def _operator(name: str) -> Callable[..., Symbol]:
    def method(self: Traced, other: Any) -> Symbol:
        tape = self.tape
        return tape.add(name, (tape.token(self), tape.token(other)))

    return method


def _method(name: str) -> Callable[..., Symbol]:
    return lambda self, *others: self.tape.call(name, (self, *others), {})


for _name in (*OPERATORS, *(f"r{name}" for name in OPERATORS), *COMPARISONS, "gt", "ge", "ne"):
    setattr(Traced, f"__{_name}__", _operator(_name))
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _method(_name))
for _name in OPERATORS:
    setattr(Symbol, f"__i{_name}__", _method(f"{_name}_"))
