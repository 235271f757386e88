"""The gradient of c, or of b, for one chunk of one group, summed over its strips.

Two neighbouring CTAs walk the same chunks, so they read x and dY from memory once between them.

                  rows   columns   matrix   opposite   state
    for c         dY     X         C        B          S
    for b         X      dY        B        C          dS'      "reversed"

    producer warps   one for each stage: a strip's rows, columns and state, and its factors
    consumers        a warpgroup for each 64 tokens, with their gradient and Z in its registers
    shared memory    the matrix; C B^T; three stages, which bring a chunk's matrix, its opposite,
                     its strips, and its opposite again

A decay's gradient is the sum over all pairs of tokens that it separates. The CTA for c sums each
token's pairs with earlier ones, and the CTA for b those with later ones. Both round alike, so
the difference is good to fp32. A token's pair with itself stays out, as it would swamp the others
under strong decay. The warpgroup that has fewer pairs takes half of the sum of S * dS'.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    WITH_ITSELF,
    Mamba2Gradients,
)
from ...common import ptx, tma, wgmma
from ...common.dsl import (
    Int32,
    Value,
    cta_count,
    cta_index,
    either,
    loop,
    minimum,
    select,
    set_register_limit,
    when,
)
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.mma import Accumulator, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import PerRow, RegisterTile, elementwise
from ...common.roles import specialised_launch
from ...common.shared import Arena, Tile
from .. import staging
from ..sequences import Slots, Span, sequence_map
from ..staging import Target
from . import work
from .factors import Factor, Factors, load_steps, log2_rate
from .scaled import ScaledTile
from .work import SAVED_DTYPE, Producer, Strip

_STAGES, _PANEL_BYTES = 3, 2 * 64 * 64
_STAGE_BYTES = 7 * _PANEL_BYTES
_BLOCKS = range(CHUNK // BLOCK)
_MOST_LOG = 32.0
"""Keeps the decays of pairs in the wrong order finite, so that a score of 0 drops them."""
_Loads = list[tuple[Tile, Target]]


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
    """Each list has a matrix for each block. `of_group` takes the place of rows and columns."""

    rows: list[SharedMatrix]
    columns: list[SharedMatrix]
    of_group: list[SharedMatrix]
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
        return specialised_launch(self.spec.ctas, len(_BLOCKS))

    def run(self, maps: Maps) -> None:
        self.maps, arena = maps, Arena()
        self.matrices = arena.tiles(BLOCK, GRADIENT_COLUMNS, len(_BLOCKS))
        self.scores = [SharedMatrix(arena.tiles(BLOCK, BLOCK), SAVED_DTYPE) for _ in _BLOCKS]
        self._stages = arena.take(_STAGES * _STAGE_BYTES, 1024)
        self._factors = Factors(arena.take(_STAGES * Factors(0, CHUNK).size), CHUNK)
        self.pipeline = Pipeline(arena, _STAGES).add_producers(2).add_consumers(4 * len(_BLOCKS))
        initialise_pipelines(arena)
        await_earlier_kernels()
        warp = ptx.warp_index()

        def consume(is_reversed: bool) -> None:
            either(warp < 8, *(partial(self._consume, is_reversed, x, warp - 4) for x in _BLOCKS))

        def run(role: Callable[[bool], None], registers: int) -> None:
            set_register_limit(registers, rises=role is consume)
            either(cta_index() & 1 == 0, partial(role, False), partial(role, True))

        either(warp < 4, partial(run, partial(self._produce, warp), 40), partial(run, consume, 232))

    def stage(self, index: Value) -> Stage:
        def matrix(panel: int, columns: int = 64, dtype: str = self.spec.dtype) -> SharedMatrix:
            address = self._stages + index * _STAGE_BYTES + panel * _PANEL_BYTES
            return SharedMatrix(Tile(address, 64, columns), dtype)

        return Stage(
            rows=[matrix(0), matrix(1)],
            columns=[matrix(2), matrix(3)],
            of_group=[matrix(0, GRADIENT_COLUMNS), matrix(2, GRADIENT_COLUMNS)],
            state=matrix(4, GRADIENT_COLUMNS, SAVED_DTYPE),
            other_state=matrix(6, dtype=SAVED_DTYPE),
            factors=self._factors.stage(index),
        )

    def _jobs(self, is_reversed: bool) -> Iterator[Job]:
        """The schedule is static, which keeps the two neighbours together."""
        spec, problem = self.spec, self.spec.problem
        parts, strips = work.state_parts(problem), work.group_strips(problem)
        count = spec.chunk_slots * problem.groups * spec.splits * parts
        share = ptx.ceil_div(strips, spec.splits)
        for number in loop(cta_index() >> 1, count, cta_count() >> 1):
            rest, part = ptx.unsigned_divmod(number, parts)
            rest, split = ptx.unsigned_divmod(rest, spec.splits)
            slot, group = ptx.unsigned_divmod(rest, problem.groups)
            span, index = Slots(problem.sequences, CHUNK).locate(slot)
            mine = group * strips + split * share, minimum(strips - split * share, share)
            with when((index >= 0) & (index < ptx.ceil_div(span.length, CHUNK))):
                yield Job(span, CHUNK * index, slot, group, split, part, *mine, is_reversed)

    def _produce(self, warp: Value, is_reversed: bool) -> None:
        producer = Producer(self.pipeline, warp)
        for job in self._jobs(is_reversed):
            self._load(job, producer)

    def _load(self, job: Job, producer: Producer) -> None:
        problem, maps, first_column = self.spec.problem, self.maps, GRADIENT_COLUMNS * job.part
        order = -1 if job.is_reversed else 1
        (rows, columns), (matrix, opposite) = ("grad_out", "x")[::order], ("c", "b")[::order]
        state, other_state = ("states", "grad_states")[::order]
        stage = self.stage(producer.stage)

        def tokens(matrices: list[SharedMatrix], name: str, head: Value, column: Value) -> _Loads:
            places = (job.span.coordinates(job.position + BLOCK * i, head) for i in _BLOCKS)
            pairs = zip(matrices, places, strict=True)
            return [(block.tile, Target(maps[name], place, column)) for block, place in pairs]

        def start(loads: _Loads) -> None:
            producer.position.wait_empty()
            full = producer.position.full
            with when(ptx.elected()):
                full.arrive_expecting(sum(tile.size for tile, _ in loads))
                for tile, (descriptor, outer, column) in loads:
                    tma.load_tile(descriptor, tile, outer, full, column)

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
            start(loads)
            stage.factors.write(steps, rate, job.is_reversed)

        for step in producer.steps(job.strips + 3):
            for name, is_due in (
                (matrix, step == 0),
                (opposite, (step == 1) | (step > job.strips + 1)),
            ):
                with when(is_due):
                    start(tokens(stage.of_group, name, job.group, first_column))
            with when((step > 1) & (step <= job.strips + 1)):
                load_strip(step - 2)
            producer.finish_filling()

    def _consume(self, is_reversed: bool, block: int, warp: Value) -> None:
        spec, reader = self.spec, PipelineState(self.pipeline)
        descriptor = self.maps["grad_b" if is_reversed else "grad_c"]

        @contextmanager
        def next_stage() -> Iterator[Stage]:
            yield self.stage(reader.wait_full())
            ptx.finish_shared_accesses()
            reader.release()

        for job in self._jobs(is_reversed):
            with next_stage() as stage:
                matrix = stage.of_group[block].load(warp & 3)
            sums = _Sums(self, is_reversed, block, warp & 3)
            with next_stage() as stage:
                sums.start(matrix, stage.of_group)
            with staging.filling(warp):
                sums.matrix.store(matrix, warp & 3)
            for strip in loop(job.first_strip, job.first_strip + job.strips):
                terms = work.terms_address(spec.problem, spec.terms, job.slot, strip, job.part)
                with next_stage() as stage:
                    sums.add_strip(stage, terms)
            with next_stage() as stage:
                gradient = sums.finish(stage.of_group)
            head, column = job.group * spec.splits + job.split, GRADIENT_COLUMNS * job.part
            place = job.span.coordinates(job.position + BLOCK * block, head)
            staged = SharedMatrix(sums.matrix.tile, spec.dtype)
            staging.write(warp, (gradient, staged, Target(descriptor, place, column)))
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

    def __init__(self, kernel: Gradients, is_reversed: bool, block: int, warp: Value) -> None:
        self._kernel, self._is_reversed, self._block, self._warp = kernel, is_reversed, block, warp
        self.matrix = SharedMatrix(kernel.matrices.stage(block), SAVED_DTYPE)
        self._total = Accumulator(GRADIENT_COLUMNS)
        seen = _BLOCKS[block:] if is_reversed else _BLOCKS[block::-1]
        self._pairs = {other: Accumulator(BLOCK) for other in seen}
        """Z. The block's own is masked only at the end."""
        self._scores: dict[int, Callable[[], RegisterTile]] = {}
        """C B^T, or its transpose, masked and in 16 bits. Two would not fit the registers."""

    def _triangle(self, tile: RegisterTile, distance: int) -> RegisterTile:
        """The pairs that are in order, and at least so far apart."""
        return (
            tile.triu(self._warp, distance)
            if self._is_reversed
            else tile.tril(self._warp, -distance)
        )

    def start(self, matrix: RegisterTile, opposite: list[SharedMatrix]) -> None:
        for other in self._pairs:
            scores = matrix @ opposite[other].T
            if other == self._block:
                self._diagonal_scores, scores = (
                    _diagonal(scores, self._warp),
                    self._triangle(scores, 1),
                )
            if len(self._pairs) == 1:
                rounded = ptx.unpack(scores.packed(SAVED_DTYPE), SAVED_DTYPE)
                self._scores[other] = partial(RegisterTile, rounded)
            else:
                self._kernel.scores[other].store(scores, self._warp)
                self._scores[other] = partial(self._kernel.scores[other].load, self._warp)

    def _rows(self, factors: Factors, factor: Factor) -> PerRow:
        return factors.rows(factor, self._warp, BLOCK * self._block)

    def add_strip(self, stage: Stage, terms: Value) -> None:
        """It also writes the strip's terms for `step_gradients.py`.

        The two products with the state run beside the arithmetic on the pairs.
        """
        rows, read = stage.rows[self._block], self._rows(stage.factors, Factor.READ)
        products, answers, of_pairs = Accumulator(BLOCK), Accumulator(STRIP), PerRow([0.0, 0.0])
        for count, other in enumerate(self._pairs, 1):
            is_first, is_last = count == 1, count == len(self._pairs)
            products.start(rows, stage.columns[other].T, accumulate=False)
            if is_first:
                scale = read * self._rows(stage.factors, Factor.STEP) if self._is_reversed else read
                self._total.start(rows.load(self._warp) * scale, stage.state, accumulate=True)
            if is_last:
                answers.start(self.matrix, stage.state.T, accumulate=False)
            wgmma.finish(products, pending=is_first + is_last)
            if is_first and self._is_reversed:
                diagonal = _diagonal(products.tile, self._warp)
                self._store(terms, WITH_ITSELF, diagonal * self._diagonal_scores, diagonal)
            of_pairs += self._add_pairs(stage.factors, other, products.tile)
        if len(self._pairs) == 1:
            address = ptx.advanced(terms, (4 * self._is_reversed + self._warp, 4))
            ptx.store("global", address, [self._of_states(stage)], ptx.lane_index() == 0, OF_STATES)
        wgmma.finish(answers, self._total)
        through_state = (answers.tile * rows.load(self._warp)).reduce_rows() * read
        if self._is_reversed:
            self._store(terms, AS_EARLIER, through_state, of_pairs)
        else:
            self._store(terms, AS_LATER, through_state + of_pairs)

    def _store(self, terms: Value, first: int, *vectors: PerRow) -> None:
        """Lanes 0 and 1 of each four take one of their two rows each."""
        lane = ptx.lane_index()
        token = BLOCK * self._block + 16 * self._warp + (lane >> 2) + 8 * (lane & 1)
        values = [select(lane & 1 == 0, *vector) for vector in vectors]
        ptx.store(
            "global", ptx.advanced(terms, (token, 4 * len(values))), values, lane & 2 == 0, first
        )

    def _add_pairs(self, factors: Factors, other: int, products: RegisterTile) -> PerRow:
        """Returns the sum of each token's pairs with the other block. If reversed, it lacks dt."""
        logs = self._rows(factors, Factor.LOG) - factors.columns(Factor.LOG, BLOCK * other)
        if other == self._block:
            logs = elementwise(ptx.fmin_nan, logs, _MOST_LOG)
        pairs = products * elementwise(ptx.exp2, logs)
        if not self._is_reversed:
            pairs *= factors.columns(Factor.STEP, BLOCK * other)
        stepped = pairs * self._rows(factors, Factor.STEP) if self._is_reversed else pairs
        self._pairs[other].set(self._pairs[other].tile + stepped)
        self._pairs[other].pin()
        return (pairs * self._scores[other]()).reduce_rows()

    def _of_states(self, stage: Stage) -> Value:
        """This warp's part of the sum of decay * S * dS'. Both panels have the same swizzle."""
        offset, products = 16 * (32 * self._warp + ptx.lane_index()), list[Value]()
        panels = stage.state.tile.from_panel(int(self._is_reversed)), stage.other_state.tile
        for first in range(0, _PANEL_BYTES, 16 * 128):
            words = (ptx.load("shared", x.address + offset, Int32, 4, offset=first) for x in panels)
            products += map(operator.mul, *(ptx.unpack(x, SAVED_DTYPE) for x in words))
        total = ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, products), 32)
        return total * stage.factors.decay()

    def finish(self, opposite: list[SharedMatrix]) -> RegisterTile:
        for other, pairs in self._pairs.items():
            masked = self._triangle(pairs.tile, 0) if other == self._block else pairs.tile
            scaled = ScaledTile(masked, opposite[other].dtype)
            self._total.set(self._total.tile * scaled.inverse)
            self._total.start(scaled, opposite[other], accumulate=True)
            wgmma.finish(self._total)
            self._total.set(self._total.tile * scaled.scale)
        return self._total.tile
