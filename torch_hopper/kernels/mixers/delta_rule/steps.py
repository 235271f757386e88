"""One chunk of a scan, by one warpgroup.

All tiles are transposed, with 64 value channels as their rows. So each result is the next MMA's
left operand as it lies in the registers, and warps exchange nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, Factor
from ...common import wgmma
from ...common.dsl import Value
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.register_tiles import RegisterTile
from ..staging import columns_of
from .chunks import Factors
from .precision import ScaledProduct, in_parts, rounded, widened

_WIDEST_WHOLE = 128
Result = Callable[..., None]
"""Takes tiles while the last MMAs of a step run."""


class Stage(NamedTuple):
    """Under a gate for each head, q and k are as given, and their decay is in the factors."""

    queries: SharedMatrix
    keys: SharedMatrix
    end_keys: SharedMatrix
    end_remainder: SharedMatrix | None
    """What the rounding of decayed `end_keys` has left."""
    corrections: SharedMatrix
    """C."""
    scores: SharedMatrix
    """P."""
    values: SharedMatrix
    """Or the gradient of the output."""
    factors: Factors


class State:
    """S^T or its gradient. A wide one comes in pieces, of which one at a time is packed."""

    def __init__(self, width: int, dtype: str) -> None:
        self._width, self._dtype = width if width <= _WIDEST_WHOLE else 64, dtype
        self._pieces = [Accumulator(self._width) for _ in range(width // self._width)]

    @property
    def tile(self) -> RegisterTile:
        return RegisterTile(value for piece in self._pieces for value in piece.get())

    def set(self, tile: RegisterTile) -> None:
        for index, piece in enumerate(self._pieces):
            piece.set(tile.values[index * len(piece) :][: len(piece)])

    def times(self, *keys: SharedMatrix) -> list[RegisterTile]:
        """`self @ keys.T` for each."""
        results = [Accumulator(CHUNK) for _ in keys]
        for index, piece in enumerate(self._pieces):
            packed = rounded(piece.tile, self._dtype)
            for result, matrix in zip(results, keys, strict=True):
                result.start(packed, columns_of(matrix, index, self._width).T, accumulate=index > 0)
            wgmma.finish(*results)
        return [result.tile for result in results]

    def aside(self, tile: RegisterTile) -> Callable[[], RegisterTile]:
        """Keeps it for later. Beside a wide state, only 16 bits leave the MMAs enough registers."""
        if len(self._pieces) == 1:
            return lambda: tile
        packed = rounded(tile, self._dtype)
        packed.pin()
        return partial(widened, packed)

    def decay(self, factors: Factors) -> None:
        for index, piece in enumerate(self._pieces):
            piece.set(piece.tile * factors.decay(index * self._width, self._width))

    def start_adding(self, *products: tuple[PackedTile, SharedMatrix]) -> int:
        """Returns the number of groups of MMAs."""
        for index, piece in enumerate(self._pieces):
            for left, right in products:
                piece.start(left, columns_of(right, index, self._width), accumulate=True)
        return len(self._pieces) * len(products)

    def finish(self) -> None:
        wgmma.finish(*self._pieces)


def forward(
    state: State, stage: Stage, warp: Value, result: Result, has_output: bool = False
) -> None:
    """`result` gets the output, or else the errors."""
    factors, dtype = stage.factors, stage.keys.dtype
    recalled, *answers = state.times(stage.keys, *[stage.queries] * has_output)
    kept = [state.aside(tile * factors.columns(Factor.Q_SCALE)) for tile in answers]
    of_corrections, of_scores, *_ = factors.scalars()
    errors = stage.values.T.load(warp) - recalled * factors.columns(Factor.K_SCALE)
    beta = factors.columns(Factor.BETA)
    correction = ScaledProduct(errors * beta, stage.corrections.T, of_corrections)
    state.decay(factors)
    errors -= correction.result()
    updates = errors * beta
    within = ScaledProduct(updates, stage.scores.T, of_scores) if has_output else None
    parts = in_parts(updates * factors.columns(Factor.END), dtype)
    products = [(part, stage.end_keys) for part in parts]
    if stage.end_remainder:
        products.append((parts[0], stage.end_remainder))
    pending = state.start_adding(*products)
    if within:
        result(within.result(pending) + kept[0]())
    else:
        result(errors)
    state.finish()


def backward(grad_state: State, stage: Stage, warp: Value, result: Result) -> None:
    """`result` gets the gradients of the updates and of the values."""
    factors, dtype = stage.factors, stage.keys.dtype
    later, *remainder = grad_state.times(*filter(None, (stage.end_keys, stage.end_remainder)))
    later = sum(remainder, later)
    of_corrections, of_scores, *_ = factors.scalars()
    grad_out = stage.values.T.load(warp)
    within = ScaledProduct(grad_out, stage.scores, of_scores)
    of_queries = rounded(grad_out * factors.columns(Factor.Q_SCALE), dtype)
    grad_updates = later * factors.columns(Factor.END) + within.result()
    beta = factors.columns(Factor.BETA)
    correction = ScaledProduct(grad_updates * beta, stage.corrections, of_corrections)
    grad_state.decay(factors)
    grad_updates -= correction.result()
    grad_values = grad_updates * beta
    parts = in_parts(grad_values * -factors.columns(Factor.K_SCALE), dtype)
    grad_state.start_adding((of_queries, stage.queries), *((part, stage.keys) for part in parts))
    result(grad_updates, grad_values)
    grad_state.finish()
