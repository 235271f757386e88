"""The table of a step's weights. Each entry is written by a CTA of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from ...specs.adamw.kernels import ENTRY_BYTES, AdamWTable, Table
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Uint32,
    Value,
    Var,
    cta_index,
    math_function,
    repeat_while,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels

_LONGS, _FIRST_TILE = 5, 40


class Entry(NamedTuple):
    """Five fields of 64 bits, two integers and three floats."""

    weight: Value
    grad: Value
    exp_avg: Value
    exp_avg_sq: Value
    size: Value
    first_tile: Value
    key: Value
    step: Value
    correction1: Value
    correction2: Value
    """1 - beta ** step."""

    def store(self, address: Value) -> None:
        words = [Int32(half) for x in self[:_LONGS] for half in (x, x >> 32)]
        words += [self.first_tile, self.key, *map(ptx.as_bits, self[-3:]), Int32(0)]
        for first in range(0, len(words), 4):
            ptx.store("global", address, words[first : first + 4], offset=4 * first)

    @classmethod
    def load(cls, address: Value) -> "Entry":
        offsets = range(0, ENTRY_BYTES, 16)
        words = [x for at in offsets for x in ptx.load("global", address, Int32, 4, offset=at)]
        longs = [Int64(Uint32(words[2 * i])) | Int64(words[2 * i + 1]) << 32 for i in range(_LONGS)]
        first_tile, key, *floats, _ = words[2 * _LONGS :]
        return cls._make([*longs, first_tile, key, *map(ptx.as_float, floats)])

    @classmethod
    def of_tile(cls, table: Table, tile: Value) -> "Entry":
        """By a whole warp. It is the last that starts no later, which passes over empty ones."""
        index, left = Var(Int32(0)), Var(table.count)
        with repeat_while(lambda: left.get() > 1):
            left.set(ptx.ceil_div(left.get(), 32))
            tried = index.get() + ptx.lane_index() * left.get()
            address, exists = ptx.advanced(table.entries, (tried, ENTRY_BYTES)), tried < table.count
            (first,) = ptx.load("global", address, Int32, 1, exists, _FIRST_TILE)
            index.add((ptx.population_count(ptx.ballot(exists & (first <= tile))) - 1) * left.get())
        return cls.load(ptx.advanced(table.entries, (index.get(), ENTRY_BYTES)))


def scalar(address: Value, default: Value) -> Value:
    """An optional fp32 in global memory."""
    return ptx.load_over("global", address, [Float32(default)], address != 0)[0]


def _item(column: Sequence[Value], index: Value) -> Value:
    """Arguments have no addresses, so each bit of the index drops half of them."""
    bit = 1
    while len(column) > 1:
        pairs = zip(column[::2], column[1::2], strict=True)
        column, bit = [select(index & bit == 0, *pair) for pair in pairs], 2 * bit
    return column[0]


class WriteTable(Kernel[AdamWTable]):
    def launch(self) -> Launch:
        return Launch(self.spec.count, 32)

    def run(self, maps: Maps) -> None:
        spec, index = self.spec, cta_index()
        columns = spec.weights, spec.grads, spec.exp_avgs, spec.exp_avg_sqs, spec.sizes
        longs = [_item(column, index) for column in columns]
        counter, first_tile = _item(spec.steps, index), Int32(_item(spec.first_tiles, index))
        await_earlier_kernels()
        with when(thread_index() == 0):
            step = ptx.load("global", counter, Float32)[0] + 1.0
            ptx.store("global", counter, [step], scalar(spec.found_inf, 0) == 0.0)
            logs = spec.log_beta1, spec.log_beta2
            corrections = [-math_function("expm1", step * log) for log in logs]
            entry = Entry._make([*longs, first_tile, spec.first_key + index, step, *corrections])
            entry.store(ptx.advanced(spec.entries, (index, ENTRY_BYTES)))
