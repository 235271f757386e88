"""A scan's rates, and attention's output gate. No thread needs another."""

import operator
from collections.abc import Iterator
from typing import TypeVar

from ...specs.base import FLOATS
from ...specs.mixers import gates as specs
from ...specs.mixers.gates import RATE_ROWS, RATE_WARPS
from ...specs.mixers.tensors import Rows
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    cta_index,
    math_function,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from .mamba2.factors import load_floats, of_head

_Spec = TypeVar("_Spec", specs.Rates, specs.RatesBackward)
_GATE_THREADS, _VECTOR = 256, 8


def _sigmoid(value: Value) -> Value:
    return ptx.reciprocal(ptx.exp2(value * -ptx.LOG2_E) + 1.0)


class _Rates(Kernel[_Spec]):
    def launch(self) -> Launch:
        down = ptx.ceil_div(self.spec.rows, RATE_WARPS * RATE_ROWS)
        return Launch((down, ptx.ceil_div(self.spec.width, 32)), 32 * RATE_WARPS)

    def run(self, maps: Maps) -> None:
        self.part = RATE_WARPS * cta_index() + (thread_index() >> 5)
        self.column = 32 * cta_index(1) + ptx.lane_index()
        self.rows = [RATE_ROWS * self.part + index for index in range(RATE_ROWS)]
        await_earlier_kernels()
        with when((self.column < self.spec.width) & (self.rows[0] < self.spec.rows)):
            self.compute(-math_function("exp", of_head(self.spec.log_rate, self.column)))

    def compute(self, rate: Value) -> None:
        raise NotImplementedError

    def place(self, row: Value) -> Value:
        """In a dense tensor."""
        return ptx.advanced(Int64(self.column), (row, self.spec.width))

    def steps(self) -> Iterator[tuple[Value, Value, Value]]:
        """For each row: the softplus's input, its output, and that within the limits."""
        spec, bias = self.spec, of_head(self.spec.bias, self.column)
        size = select(spec.x.dtype == FLOATS.index("float32"), Int64(4), 2)
        first = ptx.advanced(spec.x.address, (self.column, size))
        places = [
            (ptx.advanced(first, (r, spec.row_stride * size)), r < spec.rows) for r in self.rows
        ]
        for value in load_floats(places, spec.x.dtype):
            value += bias
            step = select(value > 20.0, value, math_function("log1p", math_function("exp", value)))
            yield value, step, ptx.fmin_nan(ptx.fmax_nan(step, spec.low), spec.high)


class RatesForward(_Rates[specs.Rates]):
    def compute(self, rate: Value) -> None:
        spec = self.spec
        ptx.store("global", ptx.advanced(spec.rates, (self.column, 4)), [rate], self.part == 0)
        for row, (_, _, step) in zip(self.rows, self.steps(), strict=True):
            out = select(spec.multiplies != 0, step * rate, step)
            ptx.store("global", spec.out + 4 * self.place(row), [out], row < spec.rows)


class RatesBackward(_Rates[specs.RatesBackward]):
    def compute(self, rate: Value) -> None:
        spec, of_bias = self.spec, []
        has_own = (self.part == 0) & (spec.grad_rates != 0)
        of_rate = ptx.load(
            "global", ptx.advanced(spec.grad_rates, (self.column, 4)), Float32, 1, has_own
        )
        grads = [
            ptx.load("global", spec.grad_out + 4 * self.place(row), Float32, 1, row < spec.rows)[0]
            for row in self.rows
        ]
        for row, grad, (value, free, step) in zip(self.rows, grads, self.steps(), strict=True):
            of_rate.append(select(spec.multiplies != 0, grad * step, 0.0))
            of_step = select(spec.multiplies != 0, grad * rate, grad)
            is_limited = (free < spec.low) | (free > spec.high)
            of_bias.append(select(is_limited, 0.0, of_step) * _sigmoid(value))
            with when(row < spec.rows):
                ptx.store_rounded(spec.grad_x, self.place(row), of_bias[-1], spec.x.dtype)
        totals = (
            ptx.tree_reduce(operator.add, of_bias),
            ptx.tree_reduce(operator.add, of_rate) * rate,
        )
        for index, total in enumerate(totals):
            steps = (2 * self.part + index, 4 * (spec.width + 7 & -8)), (self.column, 4)
            ptx.store("global", ptx.advanced(spec.sums, *steps), [total])


class OutputGateKernel(Kernel[specs.OutputGate]):
    @property
    def _vectors(self) -> Value:
        """Of a token."""
        return self.spec.heads * (self.spec.x.width >> 3)

    def launch(self) -> Launch:
        spec = self.spec
        return Launch(
            (spec.batch * spec.length, ptx.ceil_div(self._vectors, _GATE_THREADS)), _GATE_THREADS
        )

    def run(self, maps: Maps) -> None:
        spec, vector = self.spec, _GATE_THREADS * cta_index(1) + thread_index()
        sample, row = ptx.unsigned_divmod(cta_index(), spec.length)
        head, piece = ptx.unsigned_divmod(vector, spec.x.width >> 3)

        def load(tensor: Rows) -> list[Value]:
            steps = zip((sample, row, head, piece), (*tensor[1:4], 2 * _VECTOR), strict=True)
            words = ptx.load("global", ptx.advanced(tensor.address, *steps), Int32, 4)
            return ptx.unpack(words, spec.dtype)

        def store(address: Value, values: list[Value]) -> None:
            steps = (cta_index(), Int64(self._vectors) * (2 * _VECTOR)), (vector, 2 * _VECTOR)
            ptx.store("global", ptx.advanced(address, *steps), ptx.pack(values, spec.dtype))

        await_earlier_kernels()
        with when(vector < self._vectors):
            x, gates = load(spec.x), load(spec.gate)
            scaled = load(spec.grad_out) if spec.is_backward else x
            out = [value * _sigmoid(gate) for value, gate in zip(scaled, gates, strict=True)]
            store(spec.out, out)
            if spec.is_backward:
                terms = zip(out, x, gates, strict=True)
                store(
                    spec.grad_gate, [of_x * value * _sigmoid(-gate) for of_x, value, gate in terms]
                )
