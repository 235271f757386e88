"""Stands in for `torch_hopper.kernels.common.dsl`, with the same names and the same promotions."""

from contextlib import contextmanager
from typing import Any

import numpy as np

from . import assembler, tma
from .program import Program

Value = Any


def _define(kind, expression):
    value = object.__new__(kind)
    value.name = Program.current.fresh()
    Program.current.emit(f"{value.name} = {expression}", only_defines=(value.name,))
    return value


def parameter(kind):
    value = object.__new__(kind)
    value.name = Program.current.fresh("p")
    return value


def _operator(symbol, compares=False, is_bitwise=False):
    def apply(a, b):
        a, b = as_numeric(a), as_numeric(b)
        kind = max(type(a), type(b), key=_RANKS.index)
        if kind is Boolean and not (compares or is_bitwise):
            kind = Int32
        return _define(Boolean if compares else kind, f"{kind(a).name} {symbol} {kind(b).name}")

    return apply, lambda a, b: apply(b, a)


class _Scalar:
    dtype: type

    def __init__(self, value):
        if isinstance(value, type(self)):
            self.name = value.name
        elif isinstance(value, _Scalar):
            self.name = _define(type(self), f"{value.name}.astype(np.{self.dtype.__name__})").name
        else:
            self.name = Program.current.name_of(np.array(value).astype(self.dtype)[()])

    def __bool__(self):
        raise TypeError("a traced value is not known at compile time")

    def __neg__(self):
        return _define(type(self), f"-{self.name}")

    def __invert__(self):
        return _define(type(self), f"~{self.name}")

    __add__, __radd__ = _operator("+")
    __sub__, __rsub__ = _operator("-")
    __mul__, __rmul__ = _operator("*")
    __truediv__, __rtruediv__ = _operator("/")
    __floordiv__, __rfloordiv__ = _operator("//")
    __lshift__, __rlshift__ = _operator("<<")
    __rshift__, __rrshift__ = _operator(">>")
    __and__, __rand__ = _operator("&", is_bitwise=True)
    __or__, __ror__ = _operator("|", is_bitwise=True)
    __xor__, __rxor__ = _operator("^", is_bitwise=True)
    __lt__, __gt__ = _operator("<", compares=True)
    __le__, __ge__ = _operator("<=", compares=True)
    __eq__, __ne__ = _operator("==", compares=True)[0], _operator("!=", compares=True)[0]


class Boolean(_Scalar):
    dtype = np.bool_


class Int32(_Scalar):
    dtype = np.int32


class Uint32(_Scalar):
    dtype = np.uint32


class Int64(_Scalar):
    dtype = np.int64


class Float32(_Scalar):
    dtype = np.float32


class Float64(_Scalar):
    dtype = np.float64


TensorMap = Int64
_RANKS = [Boolean, Int32, Uint32, Int64, Float32, Float64]


def as_numeric(value):
    if isinstance(value, _Scalar):
        return value
    if type(value) is int:
        return (Int32 if -(2**31) <= value < 2**31 else Int64)(value)
    return {bool: Boolean, float: Float32}[type(value)](value)


class Var:
    def __init__(self, initial):
        program, initial = Program.current, as_numeric(initial)
        self._type, self._name, self._mask = type(initial), program.fresh("x"), program.mask
        self.set(initial)

    def get(self):
        if self._block != Program.current.block:
            self._value, self._block = _define(self._type, self._name), Program.current.block
        return self._value

    def set(self, value):
        program, value = Program.current, self._type(value)
        new, mask = value.name, program.mask
        if mask != self._mask:
            new = f"{new} if {mask} is {self._mask} else blend({mask}, {new}, {self._name})"
        program.emit(f"{self._name} = {new}")
        self._value, self._block = value, program.block

    def add(self, amount):
        self.set(self.get() + amount)


def when(condition):
    program, mask = Program.current, Program.current.fresh("m")
    header = f"if ({mask} := narrow({program.mask}, {Boolean(condition).name})) is not None:"
    return program.nested(header, mask)


def either(condition, then, otherwise):
    for taken, body in ((Boolean(condition), then), (~Boolean(condition), otherwise)):
        with when(taken):
            body()


@contextmanager
def repeat_while(condition):
    program, mask = Program.current, Program.current.fresh("m")
    program.emit(f"{mask} = {program.mask}")
    with program.nested("while True:", mask):
        program.emit(f"if ({mask} := narrow({mask}, {Boolean(condition()).name})) is None: break")
        yield


def loop(start, stop, step=1):
    index, stop, step = Var(Int32(start)), Int32(stop), Int32(step)
    with repeat_while(lambda: index.get() < stop):
        yield index.get()
        index.add(step)


def select(condition, if_true, if_false):
    kind = type(as_numeric(if_false if isinstance(if_true, int | float) else if_true))
    names = Boolean(condition).name, kind(if_true).name, kind(if_false).name
    return _define(kind, f"select({', '.join(names)})")


def minimum(a, b):
    return _define(Int32, f"np.minimum({Int32(a).name}, {Int32(b).name})")


def maximum(a, b):
    return _define(Int32, f"np.maximum({Int32(a).name}, {Int32(b).name})")


def math_function(name, *operands):
    name, kind = {"remf": "fmod", "powf": "power", "roundeven": "rint"}.get(name, name), operands[0]
    wide = ", ".join(Float64(operand).name for operand in operands)
    return type(kind)(_define(Float64, f"np.{name}({wide})"))


def instruction(text, *inputs, outputs=(), updated=(), pure=False):
    tied, results = list(map(as_numeric, updated)), []
    for kind in (*outputs, *map(type, tied)):
        results.append(object.__new__(kind))
        results[-1].name = Program.current.fresh()
    assembler.emit(text, results, tied, list(map(as_numeric, inputs)), pure)
    return results


def thread_index(axis=0):
    return _define(Int32, f"warp.thread_index[{axis}]")


def cta_index(axis=0):
    return _define(Int32, f"warp.cta.index[{axis}]")


def cta_count():
    return _define(Int32, "warp.cta.grid[0]")


def shared_base():
    return _define(Int32, "warp.cta.shared_base")


def set_register_limit(count, rises):
    pass


def tensor_map(address, extents, strides, box, steps=None):
    def listed(values):
        return f"[{', '.join(f'int({Int64(value).name})' for value in values)}]"

    encode = Program.current.name_of(tma.encode)
    lists = map(listed, ([address], extents, strides, box, steps or [1] * len(box)))
    return _define(TensorMap, f"{encode}(*{', '.join(lists)})")


def map_address(descriptor):
    return descriptor
