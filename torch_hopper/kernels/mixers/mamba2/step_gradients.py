"""The gradient of dt, and a chunk's parts of those of a and d. A warp takes a chunk of a head.

The gradient of a token's log decay is the sum of all pairs of tokens that it separates:

    those of tokens from it on with earlier ones, less those that lie wholly from it on,
    those of tokens before it with later chunks, and those of earlier chunks with later ones.

A token's heads lie side by side. So dt and its gradient pass through shared memory, and the CTA's
threads move them with the heads innermost.
"""

import operator
from functools import partial

from ....specs.mixers.mamba2 import (
    AS_EARLIER,
    AS_LATER,
    CHUNK,
    OF_STATES,
    WITH_ITSELF,
    Mamba2StepGradients,
)
from ....specs.mixers.tensors import Rows
from ...common import ptx
from ...common.dsl import Float32, Value, Var, cta_index, loop, minimum, select, thread_index, when
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.shared import Arena
from ...common.wgmma import Registers
from ..sequences import Slots, Span
from . import work
from .factors import RESET, load_floats, log2_rate, running_sums

_WARPS, _TOKENS = 8, CHUNK // 32
_PITCH = 4 * CHUNK + 16
"""Of a head's fp32 in shared memory, so that eight heads meet in no bank."""
_Places = list[tuple[Value, Value, Value]]
"""Of the elements that a thread moves: in shared and in global memory, and whether they exist."""


def _sums_from(values: list[Value]) -> list[Value]:
    """Over a warp's tokens, from each one on."""

    def mirrored(values: list[Value]) -> list[Value]:
        return [ptx.shuffle(value, 31, "bfly") for value in reversed(values)]

    return mirrored(running_sums(mirrored(values))[1:])


def _memory(steps: list[Value], rate: Value, length: Value) -> Value:
    """For about how many tokens the terms of the gradient of `a` are alike, as they share pairs."""
    log = ptx.lanes_reduce(operator.add, sum(steps[1:], steps[0]), 32) * rate
    tokens = Float32(minimum(length, CHUNK)) * ptx.LOG2_E * ptx.reciprocal(ptx.fabs(log))
    return ptx.fmax(ptx.fmin(tokens, 0.5 * Float32(length)), 1)


class StepGradients(Kernel[Mamba2StepGradients]):
    @property
    def _chunk_ctas(self) -> Value:
        return ptx.ceil_div(self.spec.problem.heads, _WARPS)

    def launch(self) -> Launch:
        return Launch(self.spec.chunk_slots * self._chunk_ctas, 32 * _WARPS, _WARPS * _PITCH)

    def run(self, maps: Maps) -> None:
        spec, problem = self.spec, self.spec.problem
        slot, part = ptx.unsigned_divmod(cta_index(), self._chunk_ctas)
        head, sums = _WARPS * part + ptx.warp_index(), Registers(3, Float32(0))
        self._shared = Arena(size=_WARPS * _PITCH).take(_WARPS * _PITCH)
        await_earlier_kernels()
        span, index = Slots(problem.sequences, CHUNK).locate(slot)
        with when((index >= 0) & (index < ptx.ceil_div(span.length, CHUNK))):
            self._load_steps(self._places(problem.dt, span, CHUNK * index, _WARPS * part))
            with when(head < problem.heads):
                of_lane = self._differentiate(span, slot, head)
                sums.set(ptx.lanes_reduce(operator.add, value, 32) for value in of_lane)
            self._store_gradients(self._places(spec.grad_dt, span, CHUNK * index, _WARPS * part))
        for row, value in enumerate(sums.get()):
            steps = (3 * slot + row, 4 * _WARPS * self._chunk_ctas), (head, 4)
            ptx.store("global", ptx.advanced(spec.sums, *steps), [value], ptx.lane_index() == 0)

    def _places(self, tensor: Rows, span: Span, position: Value, first_head: Value) -> _Places:
        token, head = ptx.unsigned_divmod(thread_index(), _WARPS)
        shared, head = self._shared + head * _PITCH + 4 * token, first_head + head
        first = span.address(tensor, position + token, head)
        tokens = select(head < self.spec.problem.heads, span.length - position - token, 0)
        return [
            (shared + 4 * later, ptx.advanced(first, (later, tensor.row_stride)), later < tokens)
            for later in range(0, CHUNK, 32)
        ]

    def _load_steps(self, places: _Places) -> None:
        steps = load_floats([place[1:] for place in places], self.spec.problem.dt_dtype)
        for (shared, *_), step in zip(places, steps, strict=True):
            ptx.store("shared", shared, [step])
        ptx.sync_threads()

    def _store_gradients(self, places: _Places) -> None:
        ptx.sync_threads()
        for shared, address, exists in places:
            (gradient,) = ptx.load("shared", shared, Float32)
            dtype = select(exists, self.spec.problem.dt_dtype, -1)
            ptx.store_rounded(address, 0, gradient, dtype)

    def _terms(self, slot: Value, head: Value) -> tuple[list[list[Value]], Value]:
        """Summed over the head's strips and the parts of their states: five for each token."""
        problem, lane = self.spec.problem, ptx.lane_index()
        strips, parts = work.head_strips(problem), work.state_parts(problem)
        totals, of_states = [Registers(_TOKENS, Float32(0)) for _ in range(5)], Var(Float32(0))
        for strip in loop(head * strips, (head + 1) * strips):
            for part in loop(0, parts):
                first = work.terms_address(problem, self.spec.terms, slot, strip, part)
                terms: list[list[Value]] = []
                for start, count in ((AS_LATER, 1), (AS_EARLIER, 2), (WITH_ITSELF, 2)):
                    load = partial(ptx.load, "global", ptx.advanced(first, (lane, 16 * count)))
                    words = [
                        x for i in range(count) for x in load(Float32, 4, None, start + 16 * i)
                    ]
                    terms += (words[i::count] for i in range(count))
                terms[-1] = [select(part == 0, x, 0.0) for x in terms[-1]]  # x . dY is in each part
                for total, values in zip(totals, terms, strict=True):
                    total.set(list(map(operator.add, total.get(), values)))
                of_warp = ptx.advanced(first, (lane, 4))
                of_states.add(ptx.load("global", of_warp, Float32, 1, lane < 8, OF_STATES)[0])
        return [x.get() for x in totals], ptx.lanes_reduce(operator.add, of_states.get(), 32)

    def _differentiate(self, span: Span, slot: Value, head: Value) -> list[Value]:
        """Replaces the head's dt with its gradient. Returns this lane's parts of `sums`."""
        shared = self._shared + ptx.warp_index() * _PITCH + 4 * _TOKENS * ptx.lane_index()
        steps, rate = (
            ptx.load("shared", shared, Float32, _TOKENS),
            log2_rate(self.spec.problem, head),
        )
        (as_later, through_state, of_pairs, diagonal, of_skip), of_states = self._terms(slot, head)
        from_here = _sums_from([as_later[i] - of_pairs[i] * steps[i] for i in range(_TOKENS)])
        before = running_sums(list(map(operator.mul, through_state, steps)))
        of_rate, gradients = [], []
        for i, step in enumerate(steps):
            # A reset separates only pairs that are 0, and its size would magnify their rounding.
            of_log = select(step * rate <= RESET, 0.0, from_here[i] + before[i] + of_states)
            of_rate.append(of_log * step)
            gradients.append(
                of_log * (rate * (1 / ptx.LOG2_E)) + through_state[i] + of_pairs[i] + diagonal[i]
            )
        ptx.store("shared", shared, gradients)
        memory = _memory(steps, rate, span.length)
        variances = [term * term * memory for term in of_rate]
        return [ptx.tree_reduce(operator.add, values) for values in (of_rate, of_skip, variances)]
