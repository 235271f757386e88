"""Turns the PyTorch calls that a traced function made into a program of `specs/attention`.

Each call promotes its operands, computes and rounds as eager PyTorch does on tensors of one shape.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import torch

from ..specs.attention.nodes import BITWISE, COMPARISONS, FLOATS, FUNCTIONS, Graph, Node
from ..specs.attention.ranges import INTEGERS, wrapped

Call = tuple[str, tuple[Any, ...], tuple[str, ...]]
"""A name, its arguments, and the keywords of the last of them. An `int` argument is the result of
that call, a `str` is a Python number, and a tuple holds anything else."""
_HALVES = torch.float16, torch.bfloat16
_DTYPES = torch.bool, *(getattr(torch, name) for name in INTEGERS), *_HALVES, torch.float32


class _Value(NamedTuple):
    number: int
    dtype: torch.dtype
    is_number: bool = False
    """Whether it promotes as a Python number does."""


_Operand = _Value | bool | int | float


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "double" if dtype == torch.float64 else "float"
    return "bool" if dtype == torch.bool else "int"


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _is_number(x: _Operand) -> bool:
    return not isinstance(x, _Value) or x.is_number


class _Lowering:
    """Its public methods are PyTorch's operations, with their keywords."""

    def __init__(self, default_dtype: torch.dtype) -> None:
        self._graph, self._default = Graph(), default_dtype
        self._values: list[_Value] = []

    def _run(self, call: Call) -> None:
        name, tokens, keywords = call
        args = list(map(self._argument, tokens))
        given = len(args) - len(keywords)
        named = dict(zip(keywords, args[given:], strict=True))
        self._values.append(OPERATIONS[name](self, *args[:given], **named))

    def _argument(self, token: Any) -> Any:
        if not isinstance(token, str):
            return self._values[token] if isinstance(token, int) else token[0]
        if token in ("True", "False"):
            return token == "True"
        return int(token) if token.lstrip("-").isdigit() else float.fromhex(token)

    def _dtype_of(self, x: _Operand) -> torch.dtype:
        if isinstance(x, _Value):
            return x.dtype
        if not isinstance(x, int | float):
            raise TypeError(x)
        return {bool: torch.bool, int: torch.int64, float: self._default}[type(x)]

    def _promoted(self, *operands: _Operand, to_float: bool = False) -> torch.dtype:
        """A Python number counts only if it is of a higher category than all tensors."""
        tensors, numbers = (
            [self._dtype_of(x) for x in operands if _is_number(x) == side] for side in (False, True)
        )
        dtype = reduce(torch.promote_types, tensors or [torch.bool])
        dtype = max([dtype, *numbers], key=_category)
        return self._default if to_float and not dtype.is_floating_point else dtype

    def _node(self, kind: str, operation: str, *operands: int, detail: str = "") -> int:
        if not self._graph.is_valid(Node(kind, operation, operands, detail)):
            raise TypeError(operation)
        return self._graph.add(kind, operation, *operands, detail=detail)

    def _rounded(self, number: int, dtype: torch.dtype) -> _Value:
        if dtype in _HALVES or _kind(dtype) == "int":
            number = self._node(_kind(dtype), "narrow", number, detail=_name(dtype))
        return _Value(number, dtype)

    def _apply(
        self, name: str, *operands: _Operand, to_float: bool = False, detail: str = ""
    ) -> _Value:
        """A primitive, on promoted operands."""
        dtype = self._promoted(*operands, to_float=to_float)
        numbers = [self.to(x, dtype).number for x in operands]
        if name in COMPARISONS:
            return _Value(self._node("bool", name, *numbers), torch.bool)
        return self._rounded(self._node(_kind(dtype), name, *numbers, detail=detail), dtype)

    def _widely(
        self, compute: Callable[..., _Value], *operands: _Operand, to_float: bool = False
    ) -> _Value:
        """On 16-bit floats it computes in fp32, where a Python number stays, and rounds once."""
        dtype = self._promoted(*operands, to_float=to_float)
        wide = torch.float32 if dtype in _HALVES else dtype
        rounded = (x if _is_number(x) else self.to(x, dtype) for x in operands)
        return self.to(compute(*(self.to(x, wide) for x in rounded)), dtype)

    def _unless_flags(self, name: str, of_flags: str, *operands: _Operand) -> _Value:
        return self._apply(of_flags if self._promoted(*operands) == torch.bool else name, *operands)

    def _detached(self, x: _Value) -> _Value:
        kind = _kind(x.dtype)
        return x._replace(number=self._node(kind, "detach", x.number)) if kind in FLOATS else x

    def _leaf(self, name: str, dtype: torch.dtype) -> _Value:
        return _Value(self._node(_kind(dtype), name), dtype)

    def _load(self, slot: int, stored: torch.dtype, dtype: Any, *indices: _Operand) -> _Value:
        """Without a `dtype`, the tensor stands for a Python number."""
        if any(self._dtype_of(index) not in (torch.int32, torch.int64) for index in indices):
            raise TypeError("index")
        numbers = (self.to(index, torch.int64).number for index in indices)
        number = self._node(_kind(stored), "load", *numbers, detail=f"{slot}.{_name(stored)}")
        return _Value(number, dtype or torch.int64, is_number=dtype is None)

    def _store(self, target: _Value, result: _Value) -> _Value:
        """The end of an operation in place."""
        if _category(result.dtype) > _category(target.dtype):
            raise TypeError("in place")
        return self.to(result, target.dtype)

    def to(self, x: _Operand, dtype: torch.dtype) -> _Value:
        kind, source = _kind(dtype), self._dtype_of(x)
        if isinstance(x, _Value) and source == dtype:
            return _Value(x.number, dtype)
        if dtype not in (*_DTYPES, torch.float64):
            raise TypeError(dtype)
        if not isinstance(x, _Value):
            value = (
                wrapped(int(x), _name(dtype)) if kind == "int" else x if kind in FLOATS else x != 0
            )
            return self._rounded(self._graph.constant(value, kind), dtype)
        if kind == "bool":
            return self.ne(x, 0)
        if source == torch.bool:
            ends = (self._graph.constant(value, kind) for value in (1, 0))
            return _Value(self._node(kind, "where", x.number, *ends), dtype)
        is_same = kind == _kind(source)
        return self._rounded(
            x.number if is_same else self._node(kind, f"to_{kind}", x.number), dtype
        )

    def full_like(self, input: _Value, fill_value: _Operand, dtype: Any = None) -> _Value:
        return self.to(fill_value, dtype or self._dtype_of(input))

    def add(self, input: _Operand, other: _Operand, *, alpha: _Operand = 1) -> _Value:
        if self._promoted(input, other) == torch.bool:
            return self._apply("or", input, self.mul(other, alpha != 0))
        return self._widely(lambda a, b: self._apply("add", a, self.mul(b, alpha)), input, other)

    def sub(self, input: _Operand, other: _Operand, *, alpha: _Operand = 1) -> _Value:
        return self._widely(lambda a, b: self._apply("sub", a, self.mul(b, alpha)), input, other)

    def mul(self, input: _Operand, other: _Operand) -> _Value:
        return self._widely(partial(self._unless_flags, "mul", "and"), input, other)

    def div(self, input: _Operand, other: _Operand, *, rounding_mode: Any = None) -> _Value:
        if rounding_mode is None:
            return self._widely(partial(self._apply, "div"), input, other, to_float=True)
        if rounding_mode not in ("floor", "trunc"):
            raise TypeError(rounding_mode)
        if self._promoted(input, other).is_floating_point:
            if rounding_mode == "trunc" and _is_number(other):
                return self._widely(lambda a, b: self.trunc(self.div(a, b)), input, other)
            if rounding_mode == "trunc":
                return self.trunc(self.div(input, other))
            return self._detached(self._widely(self._floor_divided, input, other))
        floor = self._apply("floordiv", input, other)
        if rounding_mode == "floor":
            return floor
        return self.add(floor, self._is_opposed(self._apply("mod", input, other), input))

    def _is_opposed(self, rest: _Value, x: _Operand) -> _Value:
        """Whether it is not 0, and has another sign than `x`."""
        signs = (self._apply("lt", self.to(y, rest.dtype), 0) for y in (rest, x))
        return self._apply("and", self.ne(rest, 0), self._apply("xor", *signs))

    def _floor_divided(self, a: _Value, b: _Value) -> _Value:
        """From the exact remainder, as the floor of a rounded quotient may be 1 too large."""
        rest = self._apply("fmod", a, b)
        near = self.sub(self.div(self.sub(a, rest), b), self.to(self._is_opposed(rest, b), a.dtype))
        floor = self.floor(near)
        whole = self.add(floor, self._apply("lt", 0.5, self.sub(near, floor)))
        return self.where(self._apply("eq", b, 0), self.div(a, b), whole)

    def remainder(self, input: _Operand, other: _Operand) -> _Value:
        if not self._promoted(input, other).is_floating_point:
            return self._apply("mod", input, other)
        rest = self._apply("fmod", input, other)
        divisor = self.to(other, rest.dtype)
        return self.where(self._is_opposed(rest, divisor), self.add(rest, divisor), rest)

    def fmod(self, input: _Operand, other: _Operand) -> _Value:
        if self._promoted(input, other).is_floating_point:
            return self._apply("fmod", input, other)
        rest = self._apply("mod", input, other)
        return self.where(self._is_opposed(rest, input), self.sub(rest, other), rest)

    def pow(self, input: _Operand, exponent: _Operand) -> _Value:
        dtype = self._promoted(input, exponent)
        if isinstance(exponent, _Value):
            if input == 2 and dtype.is_floating_point:
                return self._apply("exp2", self.to(exponent, dtype))
            if input == 2:
                return self._apply("shl", 1, exponent)
            return self._apply("pow", input, exponent)
        base = self.to(input, dtype)
        if exponent >= 0 and (exponent in range(9) or not dtype.is_floating_point):
            return self._widely(partial(self._whole_power, exponent=int(exponent)), base)
        if exponent == -1 and dtype.is_floating_point:
            return self.div(1, base)
        if abs(exponent) == 0.5:
            return self._apply("sqrt" if exponent > 0 else "rsqrt", base)
        return self._apply("pow", base, exponent)

    def _whole_power(self, base: _Value, exponent: int) -> _Value:
        if exponent == 0:
            return self.to(1, base.dtype)
        root = self._whole_power(base, exponent // 2)
        return self.mul(self.mul(root, root), base) if exponent % 2 else self.mul(root, root)

    def neg(self, input: _Value) -> _Value:
        return self._apply("mul", input, -1)

    def sign(self, input: _Value) -> _Value:
        above, below = self._apply("lt", 0, input), self._apply("lt", input, 0)
        return self.to(self.sub(self.to(above, torch.int64), below), input.dtype)

    def floor(self, input: _Value) -> _Value:
        return self._apply("floor", input) if input.dtype.is_floating_point else input

    def ceil(self, input: _Value) -> _Value:
        return self.neg(self.floor(self.neg(input))) if input.dtype.is_floating_point else input

    def trunc(self, input: _Value) -> _Value:
        return self.where(self._apply("lt", input, 0), self.ceil(input), self.floor(input))

    def round(self, input: _Value) -> _Value:
        return self._apply("round", input) if input.dtype.is_floating_point else input

    def ne(self, input: _Operand, other: _Operand) -> _Value:
        return self.bitwise_not(self._compare("eq", input, other))

    def _compare(self, name: str, input: _Operand, other: _Operand) -> _Value:
        if self._promoted(input, other) == torch.bool:
            input = self.to(input, torch.int64)
        return self._apply(name, input, other)

    def bitwise_not(self, input: _Value) -> _Value:
        return self._apply("xor", input, True if input.dtype == torch.bool else -1)

    def where(self, condition: _Operand, input: _Operand, other: _Operand) -> _Value:
        dtype = self._promoted(input, other)
        operands = self.to(condition, torch.bool), self.to(input, dtype), self.to(other, dtype)
        return _Value(self._node(_kind(dtype), "where", *(x.number for x in operands)), dtype)

    def masked_fill(self, input: _Value, mask: _Value, value: _Operand) -> _Value:
        return self.where(mask, self.to(value, input.dtype), input)

    def relu(self, input: _Value) -> _Value:
        return self.where(self._compare("le", input, 0), self.to(0, input.dtype), input)

    def clamp(self, input: _Value, min: Any = None, max: Any = None) -> _Value:
        x = self.to(input, self._promoted(input, *(b for b in (min, max) if b is not None)))
        x = x if min is None else self._bounded("clamp_min", self.maximum, x, min)
        return x if max is None else self._bounded("clamp_max", self.minimum, x, max)

    def _bounded(self, name: str, if_whole: Callable, x: _Value, bound: _Operand) -> _Value:
        if not x.dtype.is_floating_point:
            return if_whole(x, bound)
        detail = "" if _is_number(bound) else "tensor"
        return self._apply(name, x, self.to(bound, x.dtype), detail=detail)

    def minimum(self, input: _Value, other: _Operand) -> _Value:
        return self._unless_flags("min", "and", input, other)

    def maximum(self, input: _Value, other: _Operand) -> _Value:
        return self._unless_flags("max", "or", input, other)

    def _against_infinity(self, name: str, x: _Value) -> _Value:
        return self._apply(name, self._apply("abs", x, to_float=True), math.inf)


def _binary(method: Callable[..., _Value], *leading: str) -> Callable[..., _Value]:
    return lambda self, input, other: method(self, *leading, input, other)


def _logical(name: str) -> Callable[..., _Value]:
    return lambda self, input, other: self._apply(
        name, self.to(input, torch.bool), self.to(other, torch.bool)
    )


def _function(name: str) -> Callable[..., _Value]:
    return lambda self, input: self._apply(name, input, to_float=True)


def _cast(dtype: torch.dtype) -> Callable[..., _Value]:
    return lambda self, input: self.to(input, dtype)


def _reflected(operation: Callable[..., _Value]) -> Callable[..., _Value]:
    return lambda self, input, other: operation(self, other, input)


_CASTS = {
    **{"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16},
    **{"int": torch.int32, "long": torch.int64, "half": torch.float16},
    **{"bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64},
}
OPERATIONS: dict[str, Callable[..., _Value]] = {
    **{name: method for name, method in vars(_Lowering).items() if not name.startswith("_")},
    **{"(leaf)": _Lowering._leaf, "(load)": _Lowering._load, "(store)": _Lowering._store},
    **{name: _function(name) for name in FUNCTIONS},
    **{name: _cast(dtype) for name, dtype in _CASTS.items()},
    **{name: _binary(_Lowering._compare, name) for name in COMPARISONS},
    "gt": _reflected(_binary(_Lowering._compare, "lt")),
    "ge": _reflected(_binary(_Lowering._compare, "le")),
    **{f"bitwise_{name}": _binary(_Lowering._apply, name) for name in BITWISE},
    **{f"logical_{name}": _logical(name) for name in BITWISE},
    "logical_not": lambda self, input: self.bitwise_not(self.to(input, torch.bool)),
    "bitwise_left_shift": _binary(_Lowering._apply, "shl"),
    "bitwise_right_shift": _binary(_Lowering._apply, "shr"),
    "clamp_min": lambda self, input, min: self.clamp(input, min),
    "clamp_max": lambda self, input, max: self.clamp(input, None, max),
    "floor_divide": lambda self, input, other: self.div(input, other, rounding_mode="floor"),
    "abs": lambda self, input: self._apply("abs", input),
    "square": lambda self, input: self.pow(input, 2),
    "reciprocal": lambda self, input: self.div(1, input),
    "isnan": lambda self, input: self.ne(input, input),
    "isinf": lambda self, input: self._against_infinity("eq", input),
    "isfinite": lambda self, input: self._against_infinity("lt", input),
    "clone": lambda self, input: input,
    "detach": _Lowering._detached,
    "ones_like": lambda self, input, dtype=None: self.full_like(input, 1, dtype),
    "zeros_like": lambda self, input, dtype=None: self.full_like(input, 0, dtype),
    "new_full": lambda self, x, size, fill_value, dtype=None: self.full_like(x, fill_value, dtype),
    "new_ones": lambda self, x, size, dtype=None: self.full_like(x, 1, dtype),
    "new_zeros": lambda self, x, size, dtype=None: self.full_like(x, 0, dtype),
}
OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow")},
    **{name: f"bitwise_{name}" for name in BITWISE},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
"""Python's binary ones."""
_ALIASES = {
    **OPERATORS,
    **dict.fromkeys(("true_divide", "divide"), "div"),
    **dict.fromkeys(("pos", "positive", "contiguous", "squeeze"), "clone"),
    **{"invert": "bitwise_not", "min": "minimum", "max": "maximum", "clip": "clamp"},
    **{
        "multiply": "mul",
        "subtract": "sub",
        "negative": "neg",
        "absolute": "abs",
        "expit": "sigmoid",
    },
}
OPERATIONS |= {alias: OPERATIONS[name] for alias, name in _ALIASES.items()}
OPERATIONS |= {f"r{name}": _reflected(OPERATIONS[name]) for name in OPERATORS}
# PyTorch divides a Python number by a tensor with two roundings.
OPERATIONS["rdiv"] = OPERATIONS["rtruediv"] = lambda self, x, y: (
    self.mul(self.div(1, x), y) if _is_number(y) else self.div(y, x)
)


class Lowered(NamedTuple):
    text: str = ""
    tensors: tuple[int, ...] = ()
    """Which of those that the calls load are needed."""
    dtype: str = ""
    error: str = ""
    """What has no program. It is not raised here, where `torch.compile` could not catch that."""


@lru_cache(maxsize=256)
def lowered(calls: Sequence[Call], default_dtype: torch.dtype) -> Lowered:
    """Of the last call's result."""
    lowering = _Lowering(default_dtype)
    for call in calls:
        try:
            lowering._run(call)
        except (TypeError, AttributeError, ValueError, OverflowError, RuntimeError):
            return Lowered(error=_described(call, lowering))
    number, dtype, _ = lowering._values[-1]
    return Lowered(*lowering._graph.text_of(number), _name(dtype))


def _described(call: Call, lowering: _Lowering) -> str:
    name, tokens, keywords = call
    values = map(lowering._argument, tokens[3:] if name == "(load)" else tokens)
    texts = [_name(x.dtype) if isinstance(x, _Value) else repr(x) for x in values]
    for place, keyword in enumerate(keywords, len(texts) - len(keywords)):
        texts[place] = f"{keyword}={texts[place]}"
    what = {"(load)": "an index", "(store)": "an operation in place"}.get(name, f"`{name}`")
    return f"{what} with the arguments ({', '.join(texts)})"
