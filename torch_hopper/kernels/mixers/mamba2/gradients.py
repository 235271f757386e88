"""The gradient of c, or of b, for one chunk of one group, summed over its strips.

Two neighbouring CTAs have the same chunk, so they read x and dY from memory once between them.

                  rows   columns   matrix   opposite   state
    for c         dY     X         C        B          S
    for b         X      dY        B        C          dS'      "reversed"

    producer warps   one for each stage: a strip's rows, columns and state, and its factors
    consumers        a warpgroup for each 64 tokens, with their gradient and Z in its registers
    shared memory    the matrix; C B^T; three stages, whose first and last loads are the opposite

A decay's gradient is the sum over all pairs of tokens that it separates. The CTA for c sums each
token's pairs with earlier ones, and the CTA for b those with later ones. Both round alike, so
the difference is good to fp32. A token's pair with itself stays out, as it would swamp the others
under strong decay. The warpgroup that has fewer pairs takes half of the sum of S * dS'.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ....specs.mixers.mamba2 import (
    AS_EARLIER,
    AS_LATER,
    BLOCK,
    CHUNK,
    GRADIENT_COLUMNS,
    OF_STATES,
    STRIP,
    Mamba2Gradients,
)
from ...common import ptx, tma, wgmma
from ...common.dsl import Int32, Value, cta_index, either, loop, minimum, select, when
from ...common.kernel import Kernel, Launch, Maps
from ...common.mma import Accumulator, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerRow, RegisterTile, elementwise
from ...common.roles import specialised_launch
from ...common.shared import Arena, Tile
from ...common.wgmma import Registers
from .. import staging
from ..sequences import Slots, Span, sequence_map
from ..staging import Target
from . import work
from .factors import Factor, Factors, load_steps, log2_rate
from .work import Loads, Producer, Strip

_STAGES, _PANEL_BYTES = 3, 2 * 64 * 64
_STAGE_BYTES = 7 * _PANEL_BYTES
_BLOCKS = range(CHUNK // BLOCK)


class Job(NamedTuple):
    span: Span
    position: Value
    slot: Value
    group: Value
    split: Value
    part: Value
    """Which `GRADIENT_COLUMNS` of the state."""
    first_strip: Value
    strips: Value
    is_reversed: bool


class Stage(NamedTuple):
    """Each list has a matrix for each block. `opposite` takes the place of rows and columns."""

    rows: list[SharedMatrix]
    columns: list[SharedMatrix]
    opposite: list[SharedMatrix]
    state: SharedMatrix
    other_state: SharedMatrix
    """Half of it: the second if reversed."""
    factors: Factors


class Gradients(Kernel[Mamba2Gradients]):
    def tensor_maps(self) -> Maps:
        spec, problem = self.spec, self.spec.problem
        heads = dict.fromkeys(("x", "grad_out"), problem.heads)
        heads |= dict.fromkeys(("b", "c"), problem.groups)
        heads |= dict.fromkeys(("grad_b", "grad_c"), problem.groups * spec.splits)
        maps = {
            name: sequence_map(getattr(spec, name), problem.sequences, count, BLOCK, 64)
            for name, count in heads.items()
        }
        for name in ("states", "grad_states"):
            maps[name] = work.states_map(problem, getattr(spec, name), spec.chunk_slots)
        return maps

    def launch(self) -> Launch:
        spec, problem = self.spec, self.spec.problem
        ctas = 2 * work.state_parts(problem) * spec.splits * problem.groups * spec.chunk_slots
        return specialised_launch(ctas, len(_BLOCKS))

    def run(self, maps: Maps) -> None:
        self.maps, arena = maps, Arena()
        tiles = arena.tiles(BLOCK, GRADIENT_COLUMNS, len(_BLOCKS))
        self.matrix = [SharedMatrix(tiles.stage(block), self.spec.dtype) for block in _BLOCKS]
        self.scores = [SharedMatrix(arena.tiles(BLOCK, BLOCK), self.spec.dtype) for _ in _BLOCKS]
        self._stages = arena.take(_STAGES * _STAGE_BYTES, 1024)
        self._factors = Factors(arena.take(_STAGES * Factors(0, CHUNK).size), CHUNK)
        self.pipeline = Pipeline(arena, _STAGES).add_producers(2).add_consumers(4 * len(_BLOCKS))
        initialise_pipelines(arena)
        work.run_warps(partial(self._on_job, True), partial(self._on_job, False), len(_BLOCKS))

    def stage(self, index: Value) -> Stage:
        def matrix(panel: int, columns: int = 64) -> SharedMatrix:
            address = self._stages + index * _STAGE_BYTES + panel * _PANEL_BYTES
            return SharedMatrix(Tile(address, 64, columns), self.spec.dtype)

        return Stage(
            rows=[matrix(0), matrix(1)],
            columns=[matrix(2), matrix(3)],
            opposite=[matrix(0, GRADIENT_COLUMNS), matrix(2, GRADIENT_COLUMNS)],
            state=matrix(4, GRADIENT_COLUMNS),
            other_state=matrix(6),
            factors=self._factors.stage(index),
        )

    def _on_job(self, produces: bool, warp: Value) -> None:
        spec, problem = self.spec, self.spec.problem
        rest, part = ptx.unsigned_divmod(cta_index() >> 1, work.state_parts(problem))
        rest, split = ptx.unsigned_divmod(rest, spec.splits)
        slot, group = ptx.unsigned_divmod(rest, problem.groups)
        span, index = Slots(problem.sequences, CHUNK).locate(slot)
        strips = work.group_strips(problem)
        share = ptx.ceil_div(strips, spec.splits)
        mine = group * strips + split * share, minimum(strips - split * share, share)

        def run(is_reversed: bool) -> None:
            job = Job(span, CHUNK * index, slot, group, split, part, *mine, is_reversed)
            if produces:
                self._produce(job, warp)
            else:
                either(warp < 4, *(partial(_consume, self, job, block, warp) for block in _BLOCKS))

        with when((index >= 0) & (index < ptx.ceil_div(span.length, CHUNK))):
            either(cta_index() & 1 == 0, partial(run, False), partial(run, True))

    def _produce(self, job: Job, warp: Value) -> None:
        problem, maps, first_column = self.spec.problem, self.maps, GRADIENT_COLUMNS * job.part
        order = -1 if job.is_reversed else 1
        (rows, columns), (matrix, opposite) = ("grad_out", "x")[::order], ("c", "b")[::order]
        state, other_state = ("states", "grad_states")[::order]
        producer = Producer(self.pipeline, warp)
        stage = self.stage(producer.stage)

        def tokens(matrices: list[SharedMatrix], name: str, head: Value, column: Value) -> Loads:
            places = (job.span.coordinates(job.position + BLOCK * i, head) for i in _BLOCKS)
            pairs = zip(matrices, places, strict=True)
            return [(block.tile, Target(maps[name], place, column)) for block, place in pairs]

        def load_strip(index: Value) -> None:
            head, channel = Strip.numbered(problem, job.first_strip + index)
            steps = load_steps(problem, job.span, job.position, head, CHUNK)
            rate, place = log2_rate(problem, head), [channel, job.slot * problem.heads + head]
            half = first_column + 64 * job.is_reversed
            loads = [
                *tokens(stage.rows, rows, head, channel),
                *tokens(stage.columns, columns, head, channel),
                (stage.state.tile, Target(maps[state], place, first_column)),
                (stage.other_state.tile, Target(maps[other_state], place, half)),
            ]
            with producer.filling(loads):
                stage.factors.write(steps, rate, job.is_reversed)

        def load_group(*loads: tuple[Tile, Target]) -> None:
            with producer.filling(
                [*loads, *tokens(stage.opposite, opposite, job.group, first_column)]
            ):
                pass

        for step in producer.steps(job.strips + 2):
            with when(step == 0):
                load_group(*tokens(self.matrix, matrix, job.group, first_column))
            with when((step > 0) & (step <= job.strips)):
                load_strip(step - 1)
            with when(step > job.strips):
                load_group()


def _consume(kernel: Gradients, job: Job, block: int, warp: Value) -> None:
    spec, reader = kernel.spec, PipelineState(kernel.pipeline)
    matrix = kernel.matrix[block]
    sums = _Sums(kernel, job, block, warp & 3, kernel.stage(reader.wait_full()))
    reader.release()
    for strip in loop(job.first_strip, job.first_strip + job.strips):
        terms = work.terms_address(spec.problem, spec.terms, job.slot, strip, job.part)
        sums.add_strip(kernel.stage(reader.wait_full()), terms)
        ptx.finish_shared_accesses()
        reader.release()
    gradient = sums.finish(kernel.stage(reader.wait_full()).opposite)
    place = job.span.coordinates(job.position + BLOCK * block, job.group * spec.splits + job.split)
    descriptor = kernel.maps["grad_b" if job.is_reversed else "grad_c"]
    staging.write(warp, (gradient, matrix, Target(descriptor, place, GRADIENT_COLUMNS * job.part)))
    tma.wait_sources_read()


def _diagonal(tile: RegisterTile, warp: Value) -> PerRow:
    """Of a square tile. Row r of a warp's 16 meets its column in lane `r % 8 // 2` of its four."""
    lane, found = ptx.lane_index(), []
    for half in range(2):
        firsts = range(6 * half, 32, 8)
        value, *others = (select(lane & 4 == 0, *tile.values[at : at + 2]) for at in firsts)
        for index, other in enumerate(others, 1):
            value = select(warp == index, other, value)
        found.append(ptx.shuffle(value, lane & 28 | lane >> 3))
    return PerRow(found)


class _Sums:
    """Those of one warpgroup's 64 tokens over the strips."""

    def __init__(self, kernel: Gradients, job: Job, block: int, warp: Value, stage: Stage) -> None:
        self._is_reversed, self._block, self._warp = job.is_reversed, block, warp
        self._matrix, self._total = kernel.matrix[block], Accumulator(GRADIENT_COLUMNS)
        seen = _BLOCKS[block:] if job.is_reversed else _BLOCKS[block::-1]
        self._pairs = {other: Accumulator(BLOCK) for other in seen}
        """Z, without its diagonal."""
        self._diagonal_pairs = Registers(2, 0.0)
        self._scores: dict[int, Callable[[], RegisterTile]] = {}
        """C B^T, or its transpose, in 16 bits. Two blocks would not fit the registers."""
        for other in seen:
            scores = self._matrix @ stage.opposite[other].T
            if other == block:
                self._diagonal_scores = _diagonal(scores, warp)
            if len(seen) == 1:
                rounded = ptx.unpack(scores.packed(kernel.spec.dtype), kernel.spec.dtype)
                self._scores[other] = partial(RegisterTile, rounded)
            else:
                kernel.scores[other].store(scores, warp)
                self._scores[other] = partial(kernel.scores[other].load, warp)
        ptx.sync_warp()

    def _rows(self, factors: Factors, factor: Factor) -> PerRow:
        return factors.rows(factor, self._warp, BLOCK * self._block)

    def add_strip(self, stage: Stage, terms: Value) -> None:
        """It also writes the strip's terms for `step_gradients.py`."""
        through_state, of_pairs = self._add_state(stage), PerRow([0.0, 0.0])
        for other in self._pairs:
            products = stage.rows[self._block] @ stage.columns[other].T
            if other == self._block:
                diagonal = _diagonal(products, self._warp)
            of_pairs += self._add_pairs(stage.factors, other, products)
        if self._is_reversed:
            step, first = self._rows(stage.factors, Factor.ROW_STEP), AS_EARLIER
            vectors = [through_state, of_pairs, diagonal * self._diagonal_scores, diagonal]
        else:
            step, first = self._rows(stage.factors, Factor.COLUMN_STEP), AS_LATER
            vectors = [through_state + of_pairs]
        self._diagonal_pairs.set(diagonal * step + PerRow(self._diagonal_pairs.get()))
        tokens = PerRow.indices(self._warp) + BLOCK * self._block
        for token, *values in zip(tokens, *vectors, strict=True):
            address = ptx.advanced(terms, (token, 4 * len(values)))
            ptx.store("global", address, values, ptx.lane_index() & 3 == 0, first)
        if len(self._pairs) == 1:
            address = ptx.advanced(terms, (4 * self._is_reversed + self._warp, 4))
            ptx.store("global", address, [self._of_states(stage)], ptx.lane_index() == 0, OF_STATES)

    def _add_state(self, stage: Stage) -> PerRow:
        """Returns the sum of each token's pairs with those outside the chunk."""
        rows, read = stage.rows[self._block], self._rows(stage.factors, Factor.READ)
        scale = read * self._rows(stage.factors, Factor.ROW_STEP) if self._is_reversed else read
        answers = Accumulator(STRIP)
        answers.start(self._matrix, stage.state.T, accumulate=False)
        self._total.start(rows.load(self._warp) * scale, stage.state, accumulate=True)
        wgmma.finish(answers, self._total)
        return (answers.tile * rows.load(self._warp)).reduce_rows() * read

    def _add_pairs(self, factors: Factors, other: int, products: RegisterTile) -> PerRow:
        """Returns the sum of each token's pairs with the other block. If reversed, it lacks dt."""
        logs = self._rows(factors, Factor.LOG) - factors.columns(Factor.LOG, BLOCK * other)
        pairs = products * elementwise(ptx.exp2, logs)
        if not self._is_reversed:
            pairs *= factors.columns(Factor.COLUMN_STEP, BLOCK * other)
        if other == self._block:
            pairs = pairs.triu(self._warp, 1) if self._is_reversed else pairs.tril(self._warp, -1)
        stepped = pairs * self._rows(factors, Factor.ROW_STEP) if self._is_reversed else pairs
        self._pairs[other].set(self._pairs[other].tile + stepped)
        return (pairs * self._scores[other]()).reduce_rows()

    def _of_states(self, stage: Stage) -> Value:
        """This warp's part of the sum of decay * S * dS'. Both panels have the same swizzle."""
        offset, products = 16 * (32 * self._warp + ptx.lane_index()), list[Value]()
        panels = stage.state.tile.from_panel(int(self._is_reversed)), stage.other_state.tile
        for first in range(0, _PANEL_BYTES, 16 * 128):
            words = (ptx.load("shared", x.address + offset, Int32, 4, offset=first) for x in panels)
            products += map(operator.mul, *(ptx.unpack(x, self._matrix.dtype) for x in words))
        total = ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, products), 32)
        return total * stage.factors.decay()

    def finish(self, opposite: list[SharedMatrix]) -> RegisterTile:
        for other, pairs in self._pairs.items():
            self._total.start(pairs.tile, opposite[other], accumulate=True)
        wgmma.finish(self._total)
        diagonal = PerRow(self._diagonal_pairs.get())
        return self._total.tile + opposite[self._block].load(self._warp) * diagonal
