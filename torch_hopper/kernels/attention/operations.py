"""The operations of `specs/attention/nodes.py`, on traced scalars."""

import math
import operator
from collections.abc import Callable
from functools import partial

from ...specs.attention.nodes import CLAMPS, COMPARISONS, FUNCTIONS
from ...specs.attention.ranges import INTEGERS
from ..common import ptx
from ..common.dsl import (
    Float32,
    Float64,
    Int32,
    Int64,
    Uint32,
    Value,
    instruction,
    math_function,
    select,
)

ELEMENT_BYTES = {
    "bool": 1,
    **{"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8},
}
Operations = dict[str, Callable[..., Value]]


def _unsigned_min(a: Value, b: Value) -> Value:
    return select(Uint32(a) < Uint32(b), a, b)


def index_into(index: Value, size: Value) -> Value:
    """A negative one counts from the end. Any that is still outside gives the last element."""
    if isinstance(index, Int64):
        return select((index >= -size) & (index < size), index + (size & index >> 63), size - 1)
    return _unsigned_min(_unsigned_min(index + size, index), size - 1)


def _floor_divide(a: Value, b: Value) -> Value:
    return a // select(b == 0, 1, b)


def _bits(integer: Value) -> int:
    return 64 if isinstance(integer, Int64) else 32


def _shift_left(x: Value, places: Value) -> Value:
    return select((places >= 0) & (places < _bits(x)), x << (places & _bits(x) - 1), 0)


def _shift_right(x: Value, places: Value) -> Value:
    return x >> select((places >= 0) & (places < _bits(x)), places, _bits(x) - 1)


def wrapping_abs(x: Value) -> Value:
    """The least integer is its own `abs`, but ptxas takes what `abs` gives for non-negative."""
    return ptx.compute(f"mul.lo.s{_bits(x)}", type(x), x, x >> _bits(x) - 1 | 1)


def narrowed(x: Value, dtype: str) -> Value:
    if dtype not in INTEGERS:
        return ptx.unpack(ptx.pack([x, x], dtype), dtype)[0]
    low, high = INTEGERS[dtype]
    return Int32(x) if dtype == "int32" else (Int32(x) - low & high - low) + low


def _of_floats(opcode: str, *operands: Value, result: type | None = None) -> Value:
    """An instruction that names its rounding is never fused with another."""
    suffix = "f64" if isinstance(operands[0], Float64) else "f32"
    return ptx.compute(f"{opcode}.{suffix}", result or type(operands[0]), *operands)


def _inverse(x: Value) -> Value:
    return _of_floats("div.rn", type(x)(1), x)


def _fast_exp(x: Value) -> Value:
    return _of_floats("ex2.approx", ptx.rounded_mul(x, ptx.LOG2_E))


def _fast_power(x: Value, y: Value) -> Value:
    """The hardware's logarithm would be too coarse near 1, as in `0.999 ** distance`."""
    size = ptx.fabs(x)
    magnitude = _of_floats("ex2.approx", ptx.rounded_mul(y, math_function("log2", size)))
    is_whole, half_is_whole = (math_function("floor", z) == z for z in (y, y * 0.5))
    signed = select(is_whole & ~half_is_whole & (ptx.as_bits(x) < 0), -magnitude, magnitude)
    real = select(~is_whole & (x < 0) & (x > -math.inf), math.nan, signed)
    return select((y == 0) | (x == 1) | (size == 1) & (ptx.fabs(y) == math.inf), 1.0, real)


_COMPARISONS = {name: getattr(operator, name) for name in COMPARISONS}
_BITWISE: Operations = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_OF_FLOATS: Operations = {
    **_COMPARISONS,
    **{name: partial(math_function, name) for name in (*FUNCTIONS, "floor")},
    **{name: partial(_of_floats, f"{name}.rn") for name in ("add", "sub", "mul", "div", "sqrt")},
    "abs": partial(_of_floats, "abs"),
    "round": partial(math_function, "roundeven"),
    "fmod": partial(math_function, "remf"),
    "pow": partial(math_function, "powf"),
    "rsqrt": lambda x: _inverse(_of_floats("sqrt.rn", x)),
    "sigmoid": lambda x: _inverse(_of_floats("add.rn", math_function("exp", -x), type(x)(1))),
    "detach": lambda x: x,
    "to_int": partial(_of_floats, "cvt.rzi.s64", result=Int64),  # it saturates, where a cast is UB
}
_OPERATIONS: dict[str, Operations] = {
    "bool": _BITWISE,
    "int": {
        **_COMPARISONS,
        **_BITWISE,
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        "floordiv": _floor_divide,
        "mod": lambda a, b: a - _floor_divide(a, b) * b,
        "min": lambda a, b: select(a < b, a, b),
        "max": lambda a, b: select(a < b, b, a),
        "abs": lambda x: select(x < 0, -x, x),
        "shl": _shift_left,
        "shr": _shift_right,
        "to_float": Float32,
        "to_double": Float64,
        "index": index_into,
    },
    "float": {**_OF_FLOATS, "min": ptx.fmin_nan, "max": ptx.fmax_nan, "to_double": Float64},
    "double": {
        **_OF_FLOATS,
        "min": lambda a, b: select((a <= b) | ~(a == a), a, b),
        "max": lambda a, b: select((b <= a) | ~(a == a), a, b),
        "to_float": Float32,
    },
}
"""By the kind of their operands, which have one type. They round as PyTorch's do."""
_APPROXIMATIONS: Operations = {
    "div": partial(_of_floats, "div.full"),
    "exp": _fast_exp,
    "pow": _fast_power,
    "sigmoid": lambda x: ptx.reciprocal(_fast_exp(-x) + 1.0),
    **{name: partial(_of_floats, f"{name}.approx") for name in ("sqrt", "rsqrt", "tanh")},
}
"""Of floats, for the nodes that need not be exact."""


def operation_of(kind: str, name: str, is_exact: bool = True) -> Callable[..., Value]:
    if kind == "float" and not is_exact and name in _APPROXIMATIONS:
        return _APPROXIMATIONS[name]
    return _OPERATIONS[kind][CLAMPS.get(name, name)]


def joined(low: Value, high: Value) -> Value:
    return instruction("mov.b64 $0, {$1, $2};", low, high, outputs=[Int64], pure=True)[0]


def from_bits(bits: Value, kind: str) -> Value:
    if kind == "double":
        return ptx.compute("mov.b64", Float64, bits)
    return ptx.as_float(Int32(bits)) if kind == "float" else bits


def to_bits(value: Value) -> Value:
    if isinstance(value, Float64):
        return ptx.compute("mov.b64", Int64, value)
    return ptx.as_bits(value) if isinstance(value, Float32) else value


def load_element(address: Value, dtype: str, is_fixed: bool = False) -> Value:
    """A float or a double, or else an integer.

    The compiler could move a read-only load from a fixed address above `await_earlier_kernels`.
    """
    if ELEMENT_BYTES[dtype] == 8:
        bits = joined(*ptx.load("global", address, Int32, 2))
        return from_bits(bits, "double") if dtype == "float64" else bits
    text = f"ld.global{'' if is_fixed else '.nc'}.u{8 * ELEMENT_BYTES[dtype]} $0, [$1];"
    bits = instruction(text, address, outputs=[Int32])[0]
    return ptx.unpack([bits], dtype)[0] if "float" in dtype else bits
