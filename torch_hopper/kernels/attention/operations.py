"""The operations of `specs/attention_programs.py`, on traced scalars."""

import operator
from collections.abc import Callable
from functools import partial

from ..common import ptx
from ..common.dsl import Float32, Int32, Uint32, Value, instruction, maximum, minimum, select

ELEMENT_BYTES = {"bool": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}


def _unsigned_min(a: Value, b: Value) -> Value:
    return select(Uint32(a) < Uint32(b), a, b)


def index_into(index: Value, size: Value) -> Value:
    """A negative one counts from the end. Any that is still outside gives the last element."""
    return _unsigned_min(_unsigned_min(index + size, index), size - 1)


def _floor_divide(a: Value, b: Value) -> Value:
    return a // select(b == 0, 1, b)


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
        "min": minimum,
        "max": maximum,
        "abs": lambda x: maximum(x, -x),
        "shl": ptx.shift_left,
        "shr": lambda x, places: x >> _unsigned_min(places, Int32(31)),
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
        "to_int": Int32,
    },
}
"""By the kind of their operands."""


def load_element(address: Value, dtype: str) -> Value:
    """A float, or else an integer."""
    if dtype == "int64":
        # One that does not fit keeps its sign and its low bits, and stays far from 0.
        low, high = ptx.load("global", address, Int32, 2)
        far = (low ^ high) & 0x3FFFFFFF | select(high < 0, Int32(-(2**31)), 2**30)
        return select(high == low >> 31, low, far)
    text = f"ld.global.nc.u{8 * ELEMENT_BYTES[dtype]} $0, [$1];"
    bits = instruction(text, address, outputs=[Int32])[0]
    return ptx.unpack([bits], dtype)[0] if "float" in dtype else bits
