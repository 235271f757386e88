"""One chunk of a scan, by one warpgroup.

All tiles are transposed, with 64 value channels as their rows. So each result is the next MMA's
left operand as it lies in the registers, and warps exchange nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....specs.mixers.delta_rule import CHUNK, Factor
from ...common import wgmma
from ...common.dsl import Value
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.register_tiles import RegisterTile
from ..staging import columns_of
from .chunks import Factors
from .precision import in_parts, start_product, transposed, widened

_WIDEST_WHOLE = 128
Parts = Sequence[SharedMatrix]
StateResult = Callable[[int, list[PackedTile]], None]
"""Takes a first key channel, and the parts of the state from there, while the first MMAs run."""
Result = Callable[[RegisterTile], None]
"""Takes a tile while the last MMAs of a step run."""


class Stage(NamedTuple):
    """Under a gate for each head, q and k are as given, and their decay is in the factors."""

    factors: Factors
    values: SharedMatrix
    """Or the gradient of the output."""
    keys: Parts
    end_keys: Parts
    corrections: Parts
    """C."""
    queries: Parts = ()
    scores: Parts = ()
    """P."""

    @property
    def is_precise(self) -> bool:
        return len(self.corrections) == 2


class State:
    """S^T or its gradient. A wide one comes in pieces, of which one at a time is packed."""

    def __init__(self, width: int) -> None:
        self._width = width if width <= _WIDEST_WHOLE else 64
        self._pieces = [Accumulator(self._width) for _ in range(width // self._width)]

    @property
    def tile(self) -> RegisterTile:
        return RegisterTile(value for piece in self._pieces for value in piece.get())

    def set(self, tile: RegisterTile) -> None:
        for index, piece in enumerate(self._pieces):
            piece.set(tile.values[index * len(piece) :][: len(piece)])

    def _columns(self, parts: Parts, index: int) -> list[SharedMatrix]:
        return [columns_of(part, index, self._width) for part in parts]

    def start_reading(
        self, stage: Stage, result: StateResult, *products: tuple[Accumulator, Parts]
    ) -> int:
        """Starts `self @ keys.T` for each. Returns the last one's groups of MMAs."""
        for index, piece in enumerate(self._pieces):
            if index:
                wgmma.finish(*(total for total, _ in products))
            parts, first = in_parts(piece.tile, stage.is_precise), index * self._width
            for total, keys in products:
                right = transposed(self._columns(keys, index))
                groups = start_product(total, parts, right, accumulate=index > 0)
            result(first, parts)
        return groups

    def decay(self, factors: Factors) -> None:
        for index, piece in enumerate(self._pieces):
            piece.set(piece.tile * factors.decay(index * self._width, self._width))
            piece.pin()

    def start_adding(self, left: list[PackedTile], right: Parts) -> int:
        """Returns the number of groups of MMAs."""
        pieces = enumerate(self._pieces)
        return sum(start_product(piece, left, self._columns(right, i)) for i, piece in pieces)

    def finish(self) -> None:
        wgmma.finish(*self._pieces)


def _make_room(is_precise: bool, *running: Accumulator) -> None:
    """Beside operands in two parts, the registers hold nothing that could be done meanwhile."""
    if is_precise:
        wgmma.finish(*running)


def forward(
    state: State, stage: Stage, warp: Value, state_result: StateResult, result: Result
) -> None:
    """`result` gets the output if there are queries, and else the errors."""
    factors, is_precise, has_output = stage.factors, stage.is_precise, bool(stage.queries)
    errors, out = Accumulator(CHUNK), Accumulator(CHUNK)
    products = [(errors, stage.keys), (out, stage.queries)][: 1 + has_output]
    pending = state.start_reading(stage, state_result, *products)
    _make_room(is_precise, errors, out)
    values, k_scale = stage.values.T.load(warp), factors.columns(Factor.K_SCALE)
    wgmma.finish(errors, pending=pending * has_output)
    errors.set(values - errors.tile * k_scale)
    beta = factors.columns(Factor.BETA)
    updates = in_parts(errors.tile * beta, is_precise)
    if has_output:
        wgmma.finish(out)
    start_product(errors, updates, transposed(stage.corrections))
    state.decay(factors)
    if has_output:
        out.set(out.tile * factors.columns(Factor.Q_SCALE))
        out.pin()
    to_end = factors.columns(Factor.END) * beta
    wgmma.finish(errors)
    if has_output:
        start_product(out, in_parts(errors.tile * beta, is_precise), transposed(stage.scores))
        _make_room(is_precise, out)
    pending = state.start_adding(in_parts(errors.tile * to_end, is_precise), stage.end_keys)
    if has_output:
        wgmma.finish(out, pending=pending)
    result((out if has_output else errors).tile)
    state.finish()


def backward(
    grad_state: State, stage: Stage, warp: Value, state_result: StateResult, result: Result
) -> None:
    """`result` gets the gradient of the updates."""
    factors, is_precise = stage.factors, stage.is_precise
    later, grad_updates = Accumulator(CHUNK), Accumulator(CHUNK)
    grad_state.start_reading(stage, state_result, (later, stage.end_keys))
    _make_room(is_precise, later)
    grad_out = in_parts(stage.values.T.load(warp), False)
    start_product(grad_updates, grad_out, stage.scores, accumulate=False)
    to_end = factors.columns(Factor.END)
    wgmma.finish(later, grad_updates)
    grad_updates.set(grad_updates.tile + later.tile * to_end)
    beta = factors.columns(Factor.BETA)
    start_product(grad_updates, in_parts(grad_updates.tile * beta, is_precise), stage.corrections)
    _make_room(is_precise, grad_updates)
    grad_state.decay(factors)
    of_queries = stage.values.T.load(warp) if is_precise else widened(grad_out)
    of_queries *= factors.columns(Factor.Q_SCALE)
    pending = grad_state.start_adding(in_parts(of_queries, is_precise), stage.queries)
    if is_precise:
        grad_state.finish()
    of_keys = -(factors.columns(Factor.K_SCALE) * beta)
    wgmma.finish(grad_updates, pending=pending)
    grad_state.start_adding(in_parts(grad_updates.tile * of_keys, is_precise), stage.keys)
    if is_precise:
        grad_state.finish()
    result(grad_updates.tile)
    grad_state.finish()
