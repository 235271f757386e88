"""Traces a score function or a mask function into the text of `specs/attention/programs.py`.

The function runs on symbols at each call, so it sees the present values of all that it captures.
"""

import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import constant_result
from ..specs.attention.programs import COMPARISONS, LOAD_KINDS, MAX_TENSORS, POSITIONS

_RANKS = {"bool": 0, "int": 1, "float": 2}
_NUMBERS = {bool: "bool", int: "int", torch.SymInt: "int", float: "float"}
_DTYPES = {"bool": torch.bool, "int": torch.int32, "float": torch.float32}
_LOADED = {getattr(torch, name): name for name in LOAD_KINDS}
_INT_MAX = 2**63 - 1


class Untraceable(ValueError):
    pass


def _untraceable(what: str) -> Untraceable:
    return Untraceable(f"torch_hopper: score_mod uses {what}, which cannot be traced")


def _kind_of(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


class Tape:
    def __init__(self, like: Tensor) -> None:
        self.like = like
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self._sources: list[Tensor] = []

    def arguments(self, kind: str) -> list["Symbol"]:
        """Of a score function if the result's `kind` is float, and else of a mask function."""
        score = [self.add("float", "score")] if kind == "float" else []
        return score + [self.add("int", name) for name in POSITIONS]

    def text_of(self, result: Any, kind: str) -> str:
        last = self.symbol(result).cast(kind).number
        return "; ".join(self.lines[: last + 1])

    def add(self, kind: str, operation: str, *operands: "Symbol") -> "Symbol":
        self.lines.append(" ".join([kind, operation, *[str(x.number) for x in operands]]))
        return Symbol(self, len(self.lines) - 1, kind)

    def constant(self, value: Any, kind: str) -> "Symbol":
        # `index` and `hex` also make the compiler take a symbolic number as a constant.
        number = float.fromhex(value.hex()) if isinstance(value, float) else operator.index(value)
        number = float(number) if kind == "float" else max(min(int(number), _INT_MAX), ~_INT_MAX)
        return self.add(kind, f"constant={number}")

    def symbol(self, value: Any, least: str = "bool") -> "Symbol":
        """Of a kind that is at `least` that one."""
        if type(value) is Symbol:
            return value.cast(_wider(value.kind, least))
        if isinstance(value, Indexed):
            value = value.element()
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise _untraceable(f"a whole tensor of shape {list(value.shape)}")
            if value.device != self.like.device and value.is_cpu and not value.requires_grad:
                return self.symbol(value.item(), least)
            value = self.load(value.reshape(()) if value.dim() else value, [])
        if isinstance(value, Symbol):
            return value.cast(_wider(value.kind, least))
        if len(self.tensors) < MAX_TENSORS // 2 and _is_symbolic(value):
            return self.symbol(self.like.new_full((), value, dtype=torch.int32), least)
        return self.constant(value, _wider(_own_kind(value), least))

    def load(self, tensor: Tensor, indices: list["Symbol"]) -> "Symbol":
        slots = [slot for slot, source in enumerate(self._sources) if source is tensor]
        if not slots:
            if len(self.tensors) == MAX_TENSORS:
                raise _untraceable(f"more than {MAX_TENSORS} tensors")
            slots = [len(self.tensors)]
            is_too_wide = tensor.dtype == torch.float64 and self.like.dtype != torch.float64
            converts = is_too_wide or tensor.dtype not in _LOADED
            self._sources.append(tensor)
            self.tensors.append(tensor.to(_DTYPES[_kind_of(tensor.dtype)]) if converts else tensor)
        dtype = _LOADED[self.tensors[slots[0]].dtype]
        return self.add(LOAD_KINDS[dtype], f"load={slots[0]}.{dtype}", *indices)

    def apply(self, operation: str, *values: Any, least: str = "int") -> "Symbol":
        """A primitive, on operands that are promoted as in PyTorch."""
        for value in values:
            least = _wider(least, _own_kind(value))
        operands = [self.symbol(value, least) for value in values]
        return self.add("bool" if operation in COMPARISONS else least, operation, *operands)


def _is_symbolic(value: Any) -> bool:
    """Whether it is an integer that the compiler has not fixed, such as a length."""
    if isinstance(value, torch.SymInt):
        return True
    if not (torch.compiler.is_compiling() and isinstance(value, int)):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def _own_kind(value: Any) -> str:
    if type(value) is Symbol:
        return value.kind
    if type(value) in _NUMBERS:
        return _NUMBERS[type(value)]
    if isinstance(value, (Traced, Tensor)):
        return _kind_of(value.dtype)
    if not isinstance(value, (Integral, float)):
        raise _untraceable(f"a value of type {type(value).__name__}")
    return "int" if isinstance(value, Integral) else "float"


def _wider(a: str, b: str) -> str:
    return a if _RANKS[a] >= _RANKS[b] else b


@constant_result
def name_of(function: Any) -> str:
    return function.__name__.strip("_")


class Traced:
    """Takes part in PyTorch's functions and in Python's operators."""

    tape: Tape

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @staticmethod
    def among(args: tuple, kwargs: dict[str, Any]) -> list["Traced"]:
        given = [*args, *kwargs.values()]
        given += [x for own in given if isinstance(own, (tuple, list)) for x in own]
        return [x for x in given if isinstance(x, Traced)]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tape = cls.among(args, kwargs)[0].tape
        if function is Tensor.where:
            return _where(tape, args[1], args[0], *args[2:], **kwargs)
        return _call(tape, name_of(function), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _call(self.tape, name, (self, *args), kwargs)

    def where(self, condition: Any, other: Any) -> "Symbol":
        return _where(self.tape, condition, self, other)

    def __bool__(self) -> bool:
        raise _untraceable("a branch on a score or a position (torch.where can take its place)")

    def __index__(self) -> int:
        raise _untraceable("a position as a Python number (a tensor can take a list's place)")

    def __float__(self) -> float:
        raise _untraceable("a score or a position as a Python number, as in `math`")

    def __hash__(self) -> int:
        raise _untraceable("a position as a key (a tensor can take a dict's or a set's place)")

    @property
    def device(self) -> torch.device:
        return self.tape.like.device


class Symbol(Traced):
    shape, ndim = torch.Size(), 0

    def __init__(self, tape: Tape, number: int, kind: str) -> None:
        self.tape, self.number, self.kind = tape, number, kind

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.kind]

    def cast(self, kind: str) -> "Symbol":
        if kind == self.kind:
            return self
        if kind == "bool":
            return _call(self.tape, "ne", (self, 0), {})
        if self.kind == "bool":
            ends = [self.tape.constant(value, kind) for value in (1, 0)]
            return self.tape.add(kind, "where", self, *ends)
        return self.tape.add(kind, f"to_{kind}", self)


class Indexed(Traced):
    """A tensor of which only the first dimensions have their index yet."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: list[Symbol]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def element(self) -> Symbol:
        rest = self.tensor.shape[len(self.indices) :]
        if any(size != 1 for size in rest):
            raise _untraceable(f"a part of shape {list(rest)} of a tensor")
        zeros = [self.tape.constant(0, "int") for _ in rest]
        return self.tape.load(self.tensor, self.indices + zeros)

    def __getitem__(self, index: Any) -> Any:
        return _index(self.tape, self, index)


def _index(tape: Tape, source: Any, index: Any) -> Any:
    tensor, indices = (
        (source, []) if isinstance(source, Tensor) else (source.tensor, source.indices)
    )
    for own in index if isinstance(index, tuple | list) else [index]:
        symbol = tape.symbol(own)
        if symbol.kind != "int" or len(indices) == tensor.dim():
            raise _untraceable(f"an index too many, or no integer, for {list(tensor.shape)}")
        indices = [*indices, symbol]
    indexed = Indexed(tape, tensor, indices)
    return indexed.element() if len(indices) == tensor.dim() else indexed


def _call(tape: Tape, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    name = _ALIASES.get(name, name)
    if name not in _FUNCTIONS and name[0] == "r" and _ALIASES.get(name[1:], name[1:]) in _BINARY:
        return _call(tape, name[1:], (args[1], args[0]), kwargs)
    if name not in _FUNCTIONS:
        raise _untraceable(f"the operation `{name}`")
    try:
        return _FUNCTIONS[name](tape, *args, **kwargs)
    except TypeError as error:
        raise _untraceable(f"these arguments of `{name}`") from error


def _primitive(name: str, least: str = "int", swaps: bool = False) -> Callable[..., Symbol]:
    def apply(tape: Tape, *values: Any) -> Symbol:
        return tape.apply(name, *(values[::-1] if swaps else values), least=least)

    return apply


def _arithmetic(name: str, of_flags: str) -> Callable[..., Symbol]:
    def apply(tape: Tape, a: Any, other: Any) -> Symbol:
        are_flags = _own_kind(a) == _own_kind(other) == "bool"
        return tape.apply(of_flags if are_flags else name, a, other, least="bool")

    return apply


def _logical(name: str) -> Callable[..., Symbol]:
    return lambda tape, *values: tape.apply(
        name, *[tape.symbol(value).cast("bool") for value in values], least="bool"
    )


def _cast(kind: str) -> Callable[..., Symbol]:
    return lambda tape, x: tape.symbol(x).cast(kind)


def _to(tape: Tape, x: Any, *args: Any, **kwargs: Any) -> Symbol:
    targets = [getattr(own, "dtype", own) for own in (*args, *kwargs.values())]
    dtypes = [dtype for dtype in targets if isinstance(dtype, torch.dtype)]
    return tape.symbol(x).cast(_kind_of(dtypes[0])) if dtypes else tape.symbol(x)


def _full(tape: Tape, like: Any, value: Any, dtype: Any = None, device: Any = None) -> Symbol:
    return tape.symbol(value).cast(_kind_of(dtype or like.dtype))


def _where(tape: Tape, condition: Any, input: Any, other: Any) -> Symbol:
    kind = _wider(_own_kind(input), _own_kind(other))
    operands = tape.symbol(condition).cast("bool"), tape.symbol(input, kind)
    return tape.add(kind, "where", *operands, tape.symbol(other, kind))


def _rounded(tape: Tape, x: Any, direction: int) -> Symbol:
    """Down, towards zero or up."""
    x = tape.symbol(x)
    if x.kind != "float":
        return x
    whole = x.cast("int").cast("float")
    if direction:
        whole = _where(tape, (x - whole) * direction > 0, whole + direction, whole)
    return _where(tape, abs(x) < 2.0**23, whole, x)


def _divide(tape: Tape, a: Any, b: Any, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return tape.apply("div", a, b, least="float")
    a, b = tape.symbol(a, "int"), tape.symbol(b, "int")
    if "float" in (a.kind, b.kind):
        return _rounded(tape, a / b, -1 if rounding_mode == "floor" else 0)
    if rounding_mode == "floor":
        return tape.apply("floordiv", a, b)
    return abs(a) // abs(b) * _sign(tape, a) * _sign(tape, b)


def _remainder(tape: Tape, a: Any, b: Any, rounding_mode: str = "floor") -> Symbol:
    is_power = isinstance(b, int) and not _is_symbolic(b) and b > 0 and b & (b - 1) == 0
    if is_power and rounding_mode == "floor" and _own_kind(a) == "int":
        return tape.apply("and", a, b - 1)
    return tape.apply("sub", a, _divide(tape, a, b, rounding_mode) * b)


def _sign(tape: Tape, x: Any) -> Symbol:
    return ((x > 0).cast("int") - (x < 0)).cast(tape.symbol(x, "int").kind)


def _power(tape: Tape, base: Any, exponent: Any) -> Symbol:
    if isinstance(exponent, int | float) and exponent == int(exponent) and abs(exponent) <= 8:
        result = tape.symbol(1.0 if isinstance(exponent, float) else 1)
        for _ in range(abs(int(exponent))):
            result = result * base
        return _divide(tape, 1, result) if exponent < 0 else result
    if "float" not in (_own_kind(base), _own_kind(exponent)):
        if not (isinstance(base, int) and base == 2):
            raise _untraceable("`pow` of two integers")
        return tape.apply("shl", 1, exponent)
    is_number = isinstance(base, int | float)
    log = math.log2(base) if is_number else tape.apply("log2", base, least="float")
    return tape.apply("exp2", tape.apply("mul", exponent, log))


def _clamp(tape: Tape, x: Any, min: Any = None, max: Any = None) -> Symbol:
    x = x if min is None else tape.apply("max", x, min)
    return x if max is None else tape.apply("min", x, max)


def _invert(tape: Tape, x: Any) -> Symbol:
    return tape.apply("xor", x, True if x.dtype == torch.bool else -1, least="bool")


_BINARY: dict[str, Callable[..., Any]] = {
    "add": _arithmetic("add", "or"),
    "mul": _arithmetic("mul", "and"),
    "sub": _primitive("sub"),
    "div": _divide,
    "floordiv": lambda tape, a, b: _divide(tape, a, b, "floor"),
    "mod": _remainder,
    "pow": _power,
    "lshift": _primitive("shl"),
    "rshift": _primitive("shr"),
    **{name: _primitive(name, "bool") for name in ("and", "or", "xor")},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **{name: _primitive(name) for name in (*COMPARISONS, "abs")},
    "gt": _primitive("lt", swaps=True),
    "ge": _primitive("le", swaps=True),
    "ne": lambda tape, a, b: _invert(tape, tape.apply("eq", a, b)),
    "minimum": _arithmetic("min", "and"),
    "maximum": _arithmetic("max", "or"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda tape, x, max: _clamp(tape, x, None, max),
    "relu": lambda tape, x, inplace=False: _where(tape, x > 0, x, 0),
    "where": _where,
    "masked_fill": lambda tape, x, mask, value: _where(tape, mask, value, x),
    "neg": lambda tape, x: x * -1,
    "pos": lambda tape, x: x,
    "sign": _sign,
    "invert": _invert,
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "logical_not": lambda tape, x: _invert(tape, tape.symbol(x).cast("bool")),
    "fmod": lambda tape, a, b: _remainder(tape, a, b, "trunc"),
    "floor": lambda tape, x: _rounded(tape, x, -1),
    "trunc": lambda tape, x: _rounded(tape, x, 0),
    "ceil": lambda tape, x: _rounded(tape, x, 1),
    **{name: _primitive(name, "float") for name in ("exp2", "log2", "tanh", "rsqrt", "sin", "cos")},
    "exp": lambda tape, x: (x * math.log2(math.e)).exp2(),
    "log": lambda tape, x: x.log2() * math.log(2),
    "log10": lambda tape, x: x.log2() * math.log10(2),
    "log1p": lambda tape, x: (x + 1).log(),
    "sqrt": lambda tape, x: 1 / x.rsqrt(),
    "square": lambda tape, x: x * x,
    "reciprocal": lambda tape, x: 1 / x,
    "sigmoid": lambda tape, x: (x * 0.5).tanh() * 0.5 + 0.5,
    "getitem": _index,
    "to": _to,
    "bool": _cast("bool"),
    **{name: _cast("int") for name in ("int", "long")},
    **{name: _cast("float") for name in ("float", "double", "half", "bfloat16")},
    "full_like": _full,
    "ones_like": lambda tape, x, **options: _full(tape, x, 1, **options),
    "zeros_like": lambda tape, x, **options: _full(tape, x, 0, **options),
    "new_full": lambda tape, x, size, value, **options: _full(tape, x, value, **options),
    "new_ones": lambda tape, x, size, **options: _full(tape, x, 1, **options),
    "new_zeros": lambda tape, x, size, **options: _full(tape, x, 0, **options),
}
_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("type_as", "type"), "to"),
    **dict.fromkeys(("clone", "contiguous", "squeeze"), "pos"),
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{"bitwise_not": "invert", "bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift"},
    **{"floor_divide": "floordiv", "remainder": "mod", "min": "minimum", "max": "maximum"},
    **{"multiply": "mul", "subtract": "sub", "negative": "neg", "absolute": "abs", "clip": "clamp"},
}


def _method(name: str) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        return _call(self.tape, name, (self, *others), {})

    return method


_OPERATORS = ["truediv" if name == "div" else name for name in _BINARY]
_OPERATORS += [f"r{name}" for name in _OPERATORS]
for _name in (*_OPERATORS, *COMPARISONS, "gt", "ge", "ne", "neg", "pos", "abs", "invert"):
    setattr(Traced, f"__{_name}__", _method(_name))
