"""Differentiates an expert's activation, and gives the router's gradient on the way.

The gradient of a route's weight is `grad_out . (activation @ weight_out.T)`. The accumulators are
`grad_out @ weight_out`, so it is their dot product with the activation, and no output is needed.
"""

import operator

from ....specs.gemm import parts
from ...common import ptx
from ...common.dsl import Float32, Int32, Value
from ..activations import differentiate
from ..work import Work
from .activation_backward import ActivationBackward


class RoutedActivationBackward(ActivationBackward[parts.RoutedActivationBackward]):
    def _routes(self, work: Work, strip: int) -> list[tuple[Value, Value]]:
        """Of this thread's two rows, each with whether it exists."""
        first = work.row + self.consumer.rows[strip] + (ptx.lane_index() >> 2)
        address = ptx.advanced(self.part.routes, (first, 4))
        exist = [first + row < work.group_end for row in (0, 8)]
        return [
            (ptx.load("global", address, Int32, 1, e, 32 * i)[0], e) for i, e in enumerate(exist)
        ]

    def begin(self, work: Work) -> None:
        super().begin(work)
        routes = [self._routes(work, strip) for strip in range(len(self.consumer.rows))]
        self._weights = [
            [
                ptx.load("global", ptx.advanced(self.part.weights, (route, 4)), Float32)[0]
                for route, _ in strip_routes
            ]
            for strip_routes in routes
        ]
        self._dots = [[Float32(0)] * 2 for _ in routes]

    def results(self, strip: int, row: int, grad: Value, *inputs: Value) -> list[Value]:
        weight = self._weights[strip][row]
        *gradients, activation = differentiate(self.part.name, grad * weight, *inputs)
        self._dots[strip][row] = ptx.fma(grad, activation, self._dots[strip][row])
        return [*gradients, activation * weight]

    def end_strip(self, work: Work, strip: int) -> None:
        shares = ptx.ceil_div(self.spec.problem.n, parts.DOT_COLUMNS)
        share = ptx.unsigned_divmod(work.column, parts.DOT_COLUMNS)[0]
        for (route, exists), dot in zip(self._routes(work, strip), self._dots[strip], strict=True):
            address = ptx.advanced(self.part.dots, (route, 4 * shares), (share, 4))
            writes = exists & (ptx.lane_index() & 3 == 0)
            ptx.store("global", address, [ptx.lanes_reduce(operator.add, dot, 4)], writes)
