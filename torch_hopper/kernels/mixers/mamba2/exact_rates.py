"""The gradient of `a` once more, in fp32, where it has cancelled too far for 16-bit products.

It is one sum for each head, whose terms have either sign. `step_gradients.py` estimates their
spread, of which the error is about 0.2%. Mostly the gradient's norm is not much smaller, and this
kernel only hands the sums on. If it is, the heads with the largest spread run the recurrence, with
the state's derivative by `a` beside it. A warp takes two rows of the state, of 128 columns.
"""

import operator

from ....specs.mixers.mamba2 import GRADIENT_COLUMNS, Mamba2ExactRates
from ....specs.mixers.tensors import Rows
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, Var, cta_index, either, loop, when
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.wgmma import Registers
from ..sequences import Span
from . import work
from .factors import load_floats, log2_rate

_WARPS, _ROWS, _COLUMNS, _TOKENS = 8, 2, GRADIENT_COLUMNS // 32, 8
_MOST_SPREAD = 2.5
"""Of the gradient's norm. An error of 2% is then four times the expected one."""


class ExactRates(Kernel[Mamba2ExactRates]):
    def launch(self) -> Launch:
        return Launch(
            ptx.ceil_div(self.spec.problem.heads * self.spec.head_warps, _WARPS), 32 * _WARPS
        )

    def run(self, maps: Maps) -> None:
        spec, heads = self.spec, self.spec.problem.heads
        head, part = ptx.unsigned_divmod(_WARPS * cta_index() + ptx.warp_index(), spec.head_warps)
        self._pitch, self._total = 4 * (heads + 7 & -8), Var(Float32(0))
        await_earlier_kernels()
        with when(head < heads):
            of_rate, of_skip, variance = (
                ptx.load("global", self._address(spec.totals, row, head), Float32, 1, guard)[0]
                for row, guard in enumerate((part == 0, part == 0, None))
            )
            squared_norm, all_variances = self._over_heads()
            most = _MOST_SPREAD**2 * squared_norm
            is_inexact = (all_variances > most) & (variance * Float32(heads) > most)
            either(is_inexact, lambda: self._add_up(head, part), lambda: self._total.set(of_rate))
            for row, value in enumerate((self._total.get(), of_skip)):
                address = self._address(spec.sums, 2 * part + row, head)
                ptx.store("global", address, [value], ptx.lane_index() == 0)

    def _address(self, table: Value, row: Value, head: Value) -> Value:
        return ptx.advanced(table, (row, self._pitch), (head, 4))

    def _over_heads(self) -> list[Value]:
        """The gradient's squared norm, and the sum of the variances."""
        squares, variances = Var(Float32(0)), Var(Float32(0))
        for head in loop(ptx.lane_index(), self.spec.problem.heads, 32):
            addresses = (self._address(self.spec.totals, row, head) for row in (0, 2))
            (of_rate,), (variance,) = (ptx.load("global", at, Float32) for at in addresses)
            squares.add(of_rate * of_rate)
            variances.add(variance)
        return [ptx.lanes_reduce(operator.add, x.get(), 32) for x in (squares, variances)]

    def _add_up(self, head: Value, part: Value) -> None:
        problem = self.spec.problem
        pairs, panels = ptx.ceil_div(problem.head_width, _ROWS), work.state_parts(problem)
        for piece in loop(part, problem.sequences.count * pairs * panels, self.spec.head_warps):
            rest, pair = ptx.unsigned_divmod(piece, pairs)
            sequence, panel = ptx.unsigned_divmod(rest, panels)
            column = GRADIENT_COLUMNS * panel + _COLUMNS * ptx.lane_index()
            self._walk(Span.of(problem.sequences, sequence), head, _ROWS * pair, column)
        self._total.set(ptx.lanes_reduce(operator.add, self._total.get(), 32))

    def _walk(self, span: Span, head: Value, row: Value, column: Value) -> None:
        spec, problem = self.spec, self.spec.problem
        group = ptx.unsigned_divmod(head, ptx.unsigned_divmod(problem.heads, problem.groups)[0])[0]
        rate, has_columns = log2_rate(problem, head), column < problem.state_width

        def of_states(states: Value) -> list[Value]:
            pitch, exists = 4 * problem.state_width, has_columns & (states != 0)
            entry = span.index * problem.heads + head, pitch * problem.head_width
            rows = (
                ptx.advanced(states, entry, (row + i, pitch), (column, 4)) for i in range(_ROWS)
            )
            return [x for at in rows for x in ptx.load("global", at, Float32, _COLUMNS, exists)]

        def of_token(token: Value) -> list[list[Value]]:
            """dt, x, dY, b and c."""

            def load(tensor: Rows, index: Value, first: Value, count: int) -> list[Value]:
                address = ptx.advanced(span.address(tensor, token, index), (first, 2))
                exists = (token < span.length) & has_columns
                return ptx.unpack(
                    ptx.load("global", address, Int32, count // 2, exists), spec.dtype
                )

            place = span.address(problem.dt, token, head), token < span.length
            return [
                load_floats([place], problem.dt_dtype),
                *(load(tensor, head, row, _ROWS) for tensor in (spec.x, spec.grad_out)),
                *(load(tensor, group, column, _COLUMNS) for tensor in (spec.b, spec.c)),
            ]

        def outer(rows: list[Value], columns: list[Value]) -> list[Value]:
            return [first * second for first in rows for second in columns]

        def add_product(gradient: list[Value]) -> None:
            products = list(map(operator.mul, gradient, derivative.get()))
            self._total.add(ptx.tree_reduce(operator.add, products))

        state, derivative = (Registers(_ROWS * _COLUMNS, Float32(0)) for _ in range(2))
        state.set(of_states(spec.first_state))
        for first in loop(0, span.length, _TOKENS):
            for (step,), x, grad, b, c in [of_token(first + i) for i in range(_TOKENS)]:
                decay, written = ptx.exp2(step * rate), outer([value * step for value in x], b)
                kept = [value * decay for value in state.get()]
                pairs = zip(kept, derivative.get(), strict=True)
                derivative.set([value * step + old * decay for value, old in pairs])
                state.set(map(operator.add, kept, written))
                add_product(outer(grad, c))
        add_product(of_states(spec.grad_last_state))
