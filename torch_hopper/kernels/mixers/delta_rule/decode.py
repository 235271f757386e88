"""The recurrence token by token, which reads and writes each state once.

A CTA holds 32 value channels of one head's state, and a thread 8 key channels of 4 of them. All
sums over the keys meet in one exchange through shared memory, as the output is the decayed state's
answer plus (q . k) times the update.
"""

import operator
from collections.abc import Sequence

from ....specs.mixers.delta_rule import DeltaDecode
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, cta_index, loop
from ...common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ...common.shared import Arena
from ...common.wgmma import Registers
from ..sequences import Span
from . import chunks

_KEYS, _VALUES, _LANES = 8, 4, 8
_WARP_BYTES = 48 * _LANES


class Decode(Kernel[DeltaDecode]):
    @property
    def _warps(self) -> int:
        return self.spec.key_tile // 32

    @property
    def _parts(self) -> Value:
        return ptx.ceil_div(self.spec.problem.value_width, _VALUES * _LANES)

    def launch(self) -> Launch:
        ctas = self.spec.problem.sequences.count * self.spec.problem.heads * self._parts
        return Launch(ctas, 32 * self._warps, self._warps * _WARP_BYTES)

    def run(self, maps: Maps) -> None:
        spec, problem, size = self.spec, self.spec.problem, self._warps * _WARP_BYTES
        self._shared, self._warp = Arena(size=size).take(size), ptx.warp_index()
        lane = ptx.lane_index()
        rest, part = ptx.unsigned_divmod(cta_index(), self._parts)
        sequence, self._head = ptx.unsigned_divmod(rest, problem.heads)
        self._key = 32 * self._warp + _KEYS * (lane >> 3)
        self._value = _VALUES * (_LANES * part + (lane & _LANES - 1))
        self._has_keys = self._key < problem.key_width
        self._has_values = self._value < problem.value_width

        def places(states: Value) -> list[tuple[Value, Value]]:
            first = chunks.state_address(problem, states, sequence, self._head)
            exists = self._has_keys & self._has_values & (states != 0)
            offsets = [(self._key + i) * problem.value_width + self._value for i in range(_KEYS)]
            return [(ptx.advanced(first, (offset, 4)), exists) for offset in offsets]

        await_earlier_kernels()
        state = [Registers(_VALUES, Float32(0)) for _ in range(_KEYS)]
        for row, (address, exists) in zip(state, places(spec.states.first), strict=True):
            row.set(ptx.load("global", address, Float32, _VALUES, exists))
        span = Span.of(problem.sequences, sequence)
        for token in loop(0, span.length):
            self._step(state, span, token)
        for row, (address, exists) in zip(state, places(spec.states.last), strict=True):
            ptx.store("global", address, row.get(), exists)

    def _step(self, state: list[Registers], span: Span, token: Value) -> None:
        spec, problem, inputs, head = self.spec, self.spec.problem, self.spec.inputs, self._head
        key_head = chunks.key_head_of(problem, head)

        def halves(address: Value, first: Value, count: int, exists: Value) -> list[Value]:
            words = ptx.load("global", ptx.advanced(address, (first, 2)), Int32, count // 2, exists)
            return ptx.unpack(words, spec.dtype)

        q, k = (
            halves(span.address(tensor, token, key_head), self._key, _KEYS, self._has_keys)
            for tensor in (inputs.q, inputs.k)
        )
        v = halves(span.address(inputs.v, token, head), self._value, _VALUES, self._has_values)
        beta = chunks.load_beta(problem, span.address(inputs.beta, token, head), True)
        for row, gate in zip(state, self._gates(span.address(inputs.g, token, head)), strict=True):
            row.set([value * ptx.exp2(gate * ptx.LOG2_E) for value in row.get()])

        columns = list(zip(*(row.get() for row in state), strict=True))
        factors = [(x, column) for x in (k, q) for column in columns] + [(q, q), (k, k), (q, k)]
        *sums, q_square, k_square, score = self._over_keys([_dot(*pair) for pair in factors])
        q_norm, k_norm = (chunks.inverse_norm(problem, square) for square in (q_square, k_square))
        updates = [(v[i] - sums[i] * k_norm) * beta * k_norm for i in range(_VALUES)]
        for row, key in zip(state, k, strict=True):
            row.set(list(map(ptx.fma, [key] * _VALUES, updates, row.get())))
        out = [(sums[_VALUES + i] + score * updates[i]) * q_norm for i in range(_VALUES)]
        words = ptx.pack([value * problem.scale for value in out], spec.dtype)
        address = ptx.advanced(span.address(spec.out, token, head), (self._value, 2))
        ptx.store("global", address, words, self._has_values & (self._key == 0))

    def _gates(self, address: Value) -> list[Value]:
        if not self.spec.gates_channels:
            return ptx.load("global", address, Float32) * _KEYS
        address = ptx.advanced(address, (self._key, 4))
        vectors = (ptx.load("global", address, Float32, 4, self._has_keys, at) for at in (0, 16))
        return [gate for vector in vectors for gate in vector]

    def _over_keys(self, parts: list[Value]) -> list[Value]:
        """The sums of eleven values over all threads that have the same value channels."""
        lane = ptx.lane_index()
        parts = [ptx.lanes_reduce(operator.add, part, 32, _LANES) for part in parts]
        address, firsts = self._shared + 48 * (lane & _LANES - 1), (0, 4, 8)
        ptx.sync_threads()
        for first in firsts:
            vector = [*parts, Float32(0)][first : first + 4]
            ptx.store(
                "shared", address + self._warp * _WARP_BYTES, vector, lane < _LANES, 4 * first
            )
        ptx.sync_threads()
        of_warps = (
            [x for first in firsts for x in ptx.load("shared", at, Float32, 4, offset=4 * first)]
            for at in (address + warp * _WARP_BYTES for warp in range(self._warps))
        )
        return [sum(rest, first) for first, *rest in zip(*of_warps, strict=True)][: len(parts)]


def _dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    first, *rest = map(operator.mul, left, right)
    return sum(rest, first)
