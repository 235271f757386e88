"""The operations of `specs/attention/programs.py`, on traced scalars."""

import operator
from collections.abc import Callable
from functools import partial

from ..common import ptx
from ..common.dsl import Float32, Int32, Int64, Uint32, Value, instruction, select

ELEMENT_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}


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


_SHARED = {name: getattr(operator, name) for name in ("add", "sub", "lt", "le", "eq")}
_BITWISE: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
OPERATIONS: dict[str, dict[str, Callable[..., Value]]] = {
    "bool": _BITWISE,
    "int": {
        **_SHARED,
        **_BITWISE,
        "mul": operator.mul,
        "floordiv": _floor_divide,
        "min": lambda a, b: select(a < b, a, b),
        "max": lambda a, b: select(a < b, b, a),
        "abs": lambda x: select(x < 0, -x, x),
        "shl": _shift_left,
        "shr": _shift_right,
        "to_float": Float32,
        "index": index_into,
    },
    "float": {
        **_SHARED,
        "mul": ptx.rounded_mul,
        "div": operator.truediv,
        "min": ptx.fmin_nan,
        "max": ptx.fmax_nan,
        "abs": ptx.fabs,
        "exp2": ptx.exp2,
        "log2": ptx.log2,
        "tanh": ptx.tanh,
        **{x: partial(ptx.compute, f"{x}.approx.f32", Float32) for x in ("rsqrt", "sin", "cos")},
    },
}
"""By the kind of their operands. All integers of a program have one type, which is `to_int`."""


def joined(low: Value, high: Value) -> Value:
    return instruction("mov.b64 $0, {$1, $2};", low, high, outputs=[Int64], pure=True)[0]


def load_element(address: Value, dtype: str) -> Value:
    """A float, or else an integer."""
    if dtype == "int64":
        return joined(*ptx.load("global", address, Int32, 2))
    text = f"ld.global.nc.u{8 * ELEMENT_BYTES[dtype]} $0, [$1];"
    bits = instruction(text, address, outputs=[Int32])[0]
    return ptx.unpack([bits], dtype)[0] if "float" in dtype else bits
