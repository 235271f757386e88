"""Differentiates an expert's activation, and gives the router's gradient on the way.

The gradient of a route's weight is `grad_out . (activation @ weight_out.T)`. The accumulators are
`grad_out @ weight_out`, so it is their dot product with the activation, and no output is needed.
"""

import operator

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, Var, when
from ...common.wgmma import Registers
from ..activations import differentiate
from ..work import Work
from .activation_backward import ActivationBackward


class RoutedActivationBackward(ActivationBackward[parts.RoutedActivationBackward]):
    def _routes(self, work: Work, first_row: Value) -> list[tuple[Value, Value]]:
        """Of this thread's two rows of a strip, each with whether it exists."""
        first = first_row + (ptx.lane_index() >> 2)
        address = ptx.advanced(self.part.routes, (first, 4))
        exist = [first + row < work.group_end for row in (0, 8)]
        return [
            (ptx.load("global", address, Int32, 1, e, 32 * i)[0], e) for i, e in enumerate(exist)
        ]

    def begin(self, work: Work) -> None:
        super().begin(work)
        routes = [x for row in self.consumer.rows for x, _ in self._routes(work, work.row + row)]
        addresses = (ptx.advanced(self.part.weights, (route, 4)) for route in routes)
        self._weights = Registers(len(routes), Float32(0))
        """Those of the current strip come first."""
        self._weights.set(ptx.load("global", address, Float32)[0] for address in addresses)
        self._dots = [Var(Float32(0)) for _ in range(2)]

    def results(self, row: int, grad: Value, *inputs: Value) -> list[Value]:
        weight, dot = self._weights.get()[row], self._dots[row]
        *gradients, activation = differentiate(self.part.name, grad * weight, *inputs)
        dot.set(ptx.fma(grad, activation, dot.get()))
        return [*gradients, activation * weight]

    def end_panel(self, work: Work, panel: Value) -> None:
        with when(ptx.unsigned_divmod(panel + 1, self.panels_per_strip)[1] == 0):
            shares = ptx.ceil_div(self.spec.problem.n, parts.DOT_COLUMNS)
            share = ptx.unsigned_divmod(work.column, parts.DOT_COLUMNS)[0]
            routes = self._routes(work, self.corner(work, panel)[0])
            for (route, exists), dot in zip(routes, self._dots, strict=True):
                address = ptx.advanced(self.part.dots, (route, 4 * shares), (share, 4))
                total = ptx.lanes_reduce(operator.add, dot.get(), 4)
                ptx.store("global", address, [total], exists & (ptx.lane_index() & 3 == 0))
                dot.set(0.0)
            weights = self._weights.get()
            self._weights.set(weights[2:] + weights[:2])
