"""Which chunks are precise. In all others, operands in one part put no result much over 1% off.

Here beta is a token's own times the squared length of its key, as the recurrence sees them.
"""

import operator
from typing import NamedTuple

from ...common import ptx
from ...common.dsl import Value
from ...common.register_tiles import PerColumn, PerRow, RegisterTile, elementwise, where
from ...common.wgmma import row_values
from .sums import is_local_diagonal

_SMALLEST_SQUARE = 2.0**-120
_MOST_REPETITION = 4.0
"""Of a key's squared overlaps with later ones, times its beta's square."""
_LEAST_BETA = 0.5
"""In that measure. Whatever their beta, repeated keys leave a state that is nearly orthogonal to
its gradient, and the rounding of either then spoils the gate's gradient."""
_MOST_ERASURE = 0.7
"""Of what a token's neighbours have written. Under a strong decay, a gate's gradient is only what
they leave."""
_STEADY_BETA, _DECAY_WEIGHT = 1.2, 32.0
"""A token adds roundings as beta^2, and takes beta (2 - beta) of the older ones along its key away.
Above this beta, the first is over 1.5 times the second. The decay acts along all keys at once."""


class Keys(NamedTuple):
    """What a warp knows of its keys without their decay."""

    squares: PerRow
    """Their squared lengths, as the recurrence sees them."""
    second_powers: PerRow
    """Of the cosines with their neighbours: this thread's share of the sum."""
    fourth_powers: PerRow

    @classmethod
    def of(cls, products: RegisterTile, squares: PerRow, norms: PerRow) -> "Keys":
        """From the `local_products` of the keys as given, and their diagonal."""
        inverse = PerRow(ptx.reciprocal(ptx.fmax(x, _SMALLEST_SQUARE)) for x in squares)
        lanes = [4 * column for column in PerColumn.indices(8)]
        of_columns = RegisterTile(ptx.shuffle(x, lane) for x in inverse for lane in lanes)
        second = where(is_local_diagonal(), 0.0, (products * inverse) * (products * of_columns))
        sums = (
            PerRow(sum(row_values(x.values, i)) for i in (0, 1)) for x in (second, second * second)
        )
        return cls(squares * norms * norms, *sums)

    def excesses(self, overlaps: RegisterTile, beta: PerRow) -> list[Value]:
        """The warp's, for `is_precise`. `overlaps` is A^T."""
        least = PerRow(ptx.reciprocal(ptx.fmax(x, _SMALLEST_SQUARE)) for x in self.squares)
        weight, beta = elementwise(ptx.fmax, beta, least * _LEAST_BETA), beta * self.squares
        repetition = (overlaps * overlaps).reduce_rows() * weight * weight
        erasure = beta * self.fourth_powers - self.second_powers * _MOST_ERASURE
        return [
            ptx.lanes_reduce(ptx.fmax, ptx.fmax(*repetition), 32, 4) - _MOST_REPETITION,
            ptx.lanes_reduce(operator.add, sum(erasure), 32),
            ptx.lanes_reduce(operator.add, sum(beta * (beta - _STEADY_BETA)), 32, 4),
        ]


def is_precise(excesses: list[list[Value]], log_decay: Value) -> Value:
    """Given those of all warps, and the base-2 logarithm of the chunk's weakest decay."""
    repetition, erasure, drift = zip(*excesses, strict=True)
    measures = [*repetition, sum(erasure), sum(drift, log_decay * _DECAY_WEIGHT)]
    return ptx.any_lane(ptx.tree_reduce(ptx.fmax, measures) > 0.0)
