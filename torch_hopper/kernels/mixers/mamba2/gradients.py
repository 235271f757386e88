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
    Float32,
    Int32,
    Value,
    cta_count,
    cta_index,
    either,
    loop,
    map_address,
    minimum,
    select,
    set_register_limit,
    thread_index,
    when,
)
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.mma import Accumulator, PackedTile, SharedMatrix
from ...common.pipeline import Pipeline, PipelineState, initialise_pipelines
from ...common.register_tiles import (
    PerRow,
    RegisterTile,
    column_offsets,
    elementwise,
    first_column,
    where,
)
from ...common.roles import specialised_launch
from ...common.shared import Arena, Tile
from ...common.wgmma import Registers
from .. import staging
from ..sequences import Slots, Span, sequence_map
from ..staging import Target
from . import work
from .factors import Factor, Factors, load_steps, log2_rate
from .scaled import ScaledTile
from .work import SAVED_DTYPE, Producer, Strip

_STAGES, _PANEL_BYTES = 3, 2 * 64 * 64
_STAGE_BYTES = 7 * _PANEL_BYTES
_OWN_SCORE_BYTES = 3 * _PANEL_BYTES // 4
"""No more fit. The rest of a block's scores with itself stays in registers."""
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
    is_reversed: Value
    """0 or 1."""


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
        self._stages = arena.take(_STAGES * _STAGE_BYTES, 1024)
        self.scores = arena.take(len(_BLOCKS) * _OWN_SCORE_BYTES + _PANEL_BYTES)
        self._factors = Factors(arena.take(_STAGES * Factors(0, CHUNK).size), CHUNK)
        self.pipeline = Pipeline(arena, _STAGES).add_producers(2).add_consumers(4 * len(_BLOCKS))
        initialise_pipelines(arena)
        await_earlier_kernels()
        warp = ptx.warp_index()

        def run(role: Callable[[Value, Value], None], first_warp: int, registers: int) -> None:
            set_register_limit(registers, rises=first_warp > 0)
            role(ptx.unsigned_divmod(cta_index(), self.spec.distance)[0] & 1, warp - first_warp)

        either(warp < 4, partial(run, self._produce, 0, 40), partial(run, self._consume, 4, 232))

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

    def _jobs(self, is_reversed: Value) -> Iterator[Job]:
        """The schedule is static, which keeps the two neighbours together."""
        spec, problem = self.spec, self.spec.problem
        parts, strips = work.state_parts(problem), work.group_strips(problem)
        count = spec.chunk_slots * problem.groups * spec.splits * parts
        share = ptx.ceil_div(strips, spec.splits)
        run, place = ptx.unsigned_divmod(cta_index(), spec.distance)
        for number in loop((run >> 1) * spec.distance + place, count, cta_count() >> 1):
            rest, part = ptx.unsigned_divmod(number, parts)
            rest, split = ptx.unsigned_divmod(rest, spec.splits)
            slot, group = ptx.unsigned_divmod(rest, problem.groups)
            span, index = Slots(problem.sequences, CHUNK).locate(slot)
            mine = group * strips + split * share, minimum(strips - split * share, share)
            with when((index >= 0) & (index < ptx.ceil_div(span.length, CHUNK))):
                yield Job(span, CHUNK * index, slot, group, split, part, *mine, is_reversed)

    def _descriptors(self, is_reversed: Value, first: str, second: str) -> list[Value]:
        """Their addresses, exchanged if reversed."""
        pair = [map_address(self.maps[name]) for name in (first, second)]
        return [select(is_reversed == 0, *order) for order in (pair, pair[::-1])]

    def _produce(self, is_reversed: Value, warp: Value) -> None:
        producer = Producer(self.pipeline, warp)
        for job in self._jobs(is_reversed):
            self._load(job, producer)

    def _load(self, job: Job, producer: Producer) -> None:
        problem, column = self.spec.problem, GRADIENT_COLUMNS * job.part
        rows, columns = self._descriptors(job.is_reversed, "grad_out", "x")
        matrix, opposite = self._descriptors(job.is_reversed, "c", "b")
        state, other_state = self._descriptors(job.is_reversed, "states", "grad_states")
        stage = self.stage(producer.stage)

        def tokens(
            matrices: list[SharedMatrix], source: Value, head: Value, first: Value
        ) -> _Loads:
            places = (job.span.coordinates(job.position + BLOCK * i, head) for i in _BLOCKS)
            pairs = zip(matrices, places, strict=True)
            return [(block.tile, Target(source, place, first)) for block, place in pairs]

        def start(loads: _Loads) -> None:
            producer.position.wait_empty()
            full = producer.position.full
            with when(ptx.elected()):
                full.arrive_expecting(sum(tile.size for tile, _ in loads))
                for tile, (descriptor, outer, first) in loads:
                    tma.load_tile(descriptor, tile, outer, full, first)

        def load_strip(index: Value) -> None:
            head, channel = Strip.numbered(problem, job.first_strip + index)
            steps = load_steps(problem, job.span, job.position, head, CHUNK)
            rate, place = log2_rate(problem, head), [channel, job.slot * problem.heads + head]
            half = column + 64 * job.is_reversed
            loads = [
                *tokens(stage.rows, rows, head, channel),
                *tokens(stage.columns, columns, head, channel),
                (stage.state.tile, Target(state, place, column)),
                (stage.other_state.tile, Target(other_state, place, half)),
            ]
            start(loads)
            stage.factors.write_for_gradients(steps, rate, job.is_reversed != 0)

        def load_group(source: Value) -> None:
            start(tokens(stage.of_group, source, job.group, column))

        for step in producer.steps(job.strips + 3):
            is_strip, source = (
                (step > 1) & (step <= job.strips + 1),
                select(step == 0, matrix, opposite),
            )
            either(is_strip, partial(load_strip, step - 2), partial(load_group, source))
            producer.finish_filling()

    def _consume(self, is_reversed: Value, warp: Value) -> None:
        spec, reader, block = self.spec, PipelineState(self.pipeline), warp >> 2
        descriptor = self._descriptors(is_reversed, "grad_c", "grad_b")[0]

        @contextmanager
        def next_stage() -> Iterator[Stage]:
            yield self.stage(reader.wait_full())
            ptx.finish_shared_accesses()
            reader.release()

        for job in self._jobs(is_reversed):
            with next_stage() as stage:
                matrix, tile = (
                    PackedTile(GRADIENT_COLUMNS, spec.dtype),
                    _of_block(stage.of_group, block).tile,
                )
                matrix.set(tile.from_row(16 * (warp & 3)).read_operand())
            sums = _Sums(self, is_reversed, block, warp & 3)
            with next_stage() as stage:
                sums.start(matrix, stage.of_group)
            with staging.filling(warp):
                widened = RegisterTile(ptx.unpack(matrix.get(), spec.dtype))
                sums.matrix.store(matrix if spec.dtype == SAVED_DTYPE else widened, warp & 3)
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


def _of_block(matrices: list[SharedMatrix], block: Value) -> SharedMatrix:
    """They lie one after the other."""
    return SharedMatrix(matrices[0].tile.stage(block), matrices[0].dtype)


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


class _Scores:
    """A square tile in 16 bits. Each thread has its own part of `size` bytes of shared memory."""

    def __init__(self, address: Value, size: int) -> None:
        self._address, self._offsets = address + 16 * (thread_index() & 127), range(0, size, 2048)
        self._rest = Registers((_PANEL_BYTES - size) // 512, Int32(0))

    def store(self, tile: RegisterTile) -> None:
        words = tile.packed(SAVED_DTYPE)
        for index, offset in enumerate(self._offsets):
            ptx.store("shared", self._address, words[4 * index : 4 * index + 4], offset=offset)
        self._rest.set(words[4 * len(self._offsets) :])

    def load(self) -> RegisterTile:
        if len(self._rest):
            self._rest.pin()  # or they would stay unpacked, in twice the registers
        load = partial(ptx.load, "shared", self._address, Int32, 4, None)
        words = [word for offset in self._offsets for word in load(offset)]
        return RegisterTile(ptx.unpack([*words, *self._rest.get()], SAVED_DTYPE))


class _Sums:
    """Those of one warpgroup's 64 tokens over the strips.

    Both warpgroups, and both directions, run the same code. Two copies of it would overflow the
    instruction cache.
    """

    def __init__(self, kernel: Gradients, is_reversed: Value, block: Value, warp: Value) -> None:
        self._is_reversed, self._block, self._warp = is_reversed != 0, block, warp
        self._other = is_reversed
        """The block that both see."""
        self._sees_both = block != self._other
        self.matrix = SharedMatrix(kernel.matrices.stage(block), SAVED_DTYPE)
        self._total = Accumulator(GRADIENT_COLUMNS)
        self._own_pairs, self._other_pairs = Accumulator(BLOCK), Accumulator(BLOCK)
        """Z. The block's own is masked only at the end."""
        self._own_scores = _Scores(kernel.scores + block * _OWN_SCORE_BYTES, _OWN_SCORE_BYTES)
        self._other_scores = _Scores(kernel.scores + len(_BLOCKS) * _OWN_SCORE_BYTES, _PANEL_BYTES)
        """C B^T, or its transpose. The block's own is masked."""

    def _triangle(self, tile: RegisterTile, distance: int) -> RegisterTile:
        """The pairs that are in order, and at least so far apart."""
        edges = PerRow.indices(self._warp) - first_column()
        edges += select(self._is_reversed, Int32(distance - 1), -distance)
        is_seen = elementwise(operator.xor, edges >= column_offsets(BLOCK), self._is_reversed)
        return where(is_seen, tile, 0.0)

    def start(self, matrix: PackedTile, opposite: list[SharedMatrix]) -> None:
        scores = matrix @ _of_block(opposite, self._block).T
        self._diagonal_scores = _diagonal(scores, self._warp)
        self._own_scores.store(self._triangle(scores, 1))
        with when(self._sees_both):
            self._other_scores.store(matrix @ _of_block(opposite, self._other).T)

    def _rows(self, factors: Factors, factor: Factor) -> PerRow:
        return factors.rows(factor, self._warp, BLOCK * self._block)

    def _row_steps(self, factors: Factors) -> PerRow:
        return where(self._is_reversed, self._rows(factors, Factor.STEP), 1.0)

    def add_strip(self, stage: Stage, terms: Value) -> None:
        """It also writes the strip's terms for `step_gradients.py`."""
        rows, factors = _of_block(stage.rows, self._block), stage.factors
        read = factors.read(self._rows(factors, Factor.LOG))
        answers, products = Accumulator(STRIP), Accumulator(BLOCK)
        answers.start(self.matrix, stage.state.T, accumulate=False)
        self._total.start(
            rows.load(self._warp) * (read * self._row_steps(factors)), stage.state, accumulate=True
        )
        wgmma.finish(answers, pending=1)
        through_state = (answers.tile * rows.load(self._warp)).reduce_rows() * read
        products.start(rows, _of_block(stage.columns, self._block).T, accumulate=False)
        wgmma.finish(products, self._total)
        diagonal = _diagonal(products.tile, self._warp)
        self._store(
            terms, WITH_ITSELF, self._is_reversed, diagonal * self._diagonal_scores, diagonal
        )
        of_pairs = Registers(2, Float32(0))
        of_pairs.set(self._add_own_pairs(factors, products.tile))

        def add_other_block() -> None:
            products = rows @ _of_block(stage.columns, self._other).T
            of_pairs.set(self._add_other_pairs(factors, products) + PerRow(of_pairs.get()))

        def store_states() -> None:
            address = ptx.advanced(terms, (4 * self._other + self._warp, 4))
            ptx.store("global", address, [self._of_states(stage)], ptx.lane_index() == 0, OF_STATES)

        either(self._sees_both, add_other_block, store_states)
        self._store(terms, AS_EARLIER, self._is_reversed, through_state, PerRow(of_pairs.get()))
        self._store(terms, AS_LATER, ~self._is_reversed, through_state + PerRow(of_pairs.get()))

    def _store(self, terms: Value, first: int, is_due: Value, *vectors: PerRow) -> None:
        """Lanes 0 and 1 of each four take one of their two rows each."""
        lane = ptx.lane_index()
        token = BLOCK * self._block + 16 * self._warp + (lane >> 2) + 8 * (lane & 1)
        values = [select(lane & 1 == 0, *vector) for vector in vectors]
        ptx.store(
            "global",
            ptx.advanced(terms, (token, 4 * len(values))),
            values,
            is_due & (lane & 2 == 0),
            first,
        )

    def _add_own_pairs(self, factors: Factors, products: RegisterTile) -> PerRow:
        """To Z. Returns their sums with the scores, but if reversed without dt."""
        first = BLOCK * self._block
        logs = self._rows(factors, Factor.LOG) - factors.columns(Factor.LOG, first)
        pairs = products * elementwise(ptx.exp2, elementwise(ptx.fmin_nan, logs, _MOST_LOG))
        pairs *= factors.columns(Factor.COLUMN_STEP, first)
        self._own_pairs.set(self._own_pairs.tile + pairs * self._row_steps(factors))
        return (pairs * self._own_scores.load()).reduce_rows()

    def _add_other_pairs(self, factors: Factors, products: RegisterTile) -> PerRow:
        """Likewise. All their decays pass the chunk's middle, so none takes an exponential."""
        pairs = products * factors.columns(Factor.ACROSS, BLOCK * self._other)
        of_rows, total = self._rows(factors, Factor.ACROSS), self._other_pairs
        total.set(total.tile + pairs * (of_rows * self._row_steps(factors)))
        return (pairs * self._other_scores.load()).reduce_rows() * of_rows

    def _of_states(self, stage: Stage) -> Value:
        """This warp's part of the sum of decay * S * dS'. Both panels have the same swizzle."""
        offset, products = 16 * (32 * self._warp + ptx.lane_index()), list[Value]()
        panels = stage.state.tile.from_panel(self._other), stage.other_state.tile
        for first in range(0, _PANEL_BYTES, 16 * 128):
            words = (ptx.load("shared", x.address + offset, Int32, 4, offset=first) for x in panels)
            products += map(operator.mul, *(ptx.unpack(x, SAVED_DTYPE) for x in words))
        total = ptx.lanes_reduce(operator.add, ptx.tree_reduce(operator.add, products), 32)
        return total * stage.factors.decay()

    def finish(self, opposite: list[SharedMatrix]) -> RegisterTile:
        def add(pairs: RegisterTile, matrix: SharedMatrix) -> None:
            scaled = ScaledTile(pairs, matrix.dtype)
            self._total.set(self._total.tile * scaled.inverse)
            self._total.start(scaled, matrix, accumulate=True)
            wgmma.finish(self._total)
            self._total.set(self._total.tile * scaled.scale)

        add(self._triangle(self._own_pairs.tile, 0), _of_block(opposite, self._block))
        with when(self._sees_both):
            add(self._other_pairs.tile, _of_block(opposite, self._other))
        return self._total.tile
