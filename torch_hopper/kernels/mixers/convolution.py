"""The short causal convolution, and its gradients.

    every thread    walks down one piece of a sequence with 4 or 8 channels, a row at a time
    shared memory   a ring of the next rows, which each thread copies for itself: no barrier

The taps and the last rows stay in registers. A piece starts from the rows before it, or from the
state. The backward computes the activation's input again. A row's gradient is whole `taps - 1`
rows later, so it walks that much further. Each piece writes its own sums for the parameters.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from ...specs.base import ITEM_BYTES
from ...specs.mixers.convolution import (
    THREADS,
    Convolution,
    ConvolutionBackward,
    ConvolutionForward,
    Parts,
)
from ...specs.mixers.tensors import Rows
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    Var,
    cta_index,
    either,
    instruction,
    loop,
    minimum,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from ..common.wgmma import Registers
from ..gemm.activations import activate, derivative
from .sequences import Slots

_Spec = TypeVar("_Spec", bound=Convolution)
_STAGES = 6
_RING_BYTES = 16 * THREADS * _STAGES
Vector = Sequence[Value]
"""A float for each of the thread's channels."""


def _load(address: Value, count: int, dtype: str, guard: Value) -> list[Value]:
    """So many consecutive elements, in the widest accesses that their size allows."""
    size = count * ITEM_BYTES[dtype]
    step = math.gcd(size, 16)
    parts = (ptx.load("global", address, Int32, step // 4, guard, x) for x in range(0, size, step))
    return ptx.unpack([word for part in parts for word in part], dtype)


def _store(address: Value, values: Sequence[Value], dtype: str, guard: Value = None) -> None:
    words = ptx.pack(values, dtype)
    step = math.gcd(len(words), 4)
    for first in range(0, len(words), step):
        ptx.store("global", address, words[first : first + step], guard, 4 * first)


def _times(left: Vector, right: Vector) -> Vector:
    return [a * b for a, b in zip(left, right, strict=True)]


def _activated(activation: str, values: Vector) -> Vector:
    return values if activation == "none" else [activate(activation, value) for value in values]


def _by_channel(vectors: Sequence[Vector]) -> list[Value]:
    return [value for channel in zip(*vectors, strict=True) for value in channel]


class _Vectors:
    """Some vectors that a loop carries."""

    def __init__(self, count: int, channels: int) -> None:
        self._registers = [Registers(channels, Float32(0)) for _ in range(count)]

    def get(self) -> list[Vector]:
        return [registers.get() for registers in self._registers]

    def set(self, vectors: Sequence[Vector]) -> None:
        for registers, vector in zip(self._registers, vectors, strict=True):
            registers.set(vector)

    def load(self, address: Value, dtype: str, guard: Value) -> None:
        """From [channel, vector]."""
        if count := len(self._registers):
            values = _load(address, count * len(self._registers[0]), dtype, guard)
            self.set([values[index::count] for index in range(count)])


class _Piece:
    """The rows and the channels of one thread."""

    def __init__(self, spec: Convolution) -> None:
        self.spec, self.item_bytes = spec, ITEM_BYTES[spec.dtype]
        self.slot, block = ptx.unsigned_divmod(cta_index(), _blocks(spec))
        self.channel = (block * THREADS + thread_index()) * spec.vector
        self.span, index = Slots(spec.sequences, spec.piece_rows).locate(self.slot)
        self.start, self.is_first = index * spec.piece_rows, index == 0
        self.remaining = self.span.length - self.start
        self.rows = minimum(self.remaining, spec.piece_rows)
        self.has_channels = self.channel < spec.x.width
        self.exists = self.has_channels & (self.is_first | (index > 0) & (self.remaining > 0))

    def address(self, tensor: Rows, row: Value = 0) -> Value:
        first = self.span.address(tensor, self.start + row, 0)
        return ptx.advanced(first, (self.channel, self.item_bytes))

    def part(self, parts: Parts) -> Rows:
        """The one that has this thread's channels, as if it began at channel 0."""
        found, start = parts[0], parts[0].width
        for part in parts[1:]:
            shifted = part._replace(address=part.address - Int64(start) * self.item_bytes)
            pairs = zip(shifted, found, strict=True)
            found = Rows._make(select(self.channel >= start, *pair) for pair in pairs)
            start += part.width
        return found

    def state_address(self, states: Value) -> Value:
        size = (self.spec.taps - 1) * self.item_bytes
        return ptx.advanced(
            states, (self.span.index, self.spec.x.width * size), (self.channel, size)
        )


class _Ring:
    """Streams a piece's next `rows` rows of some tensors, and then zeros."""

    def __init__(self, piece: _Piece, memory: Value, tensors: Sequence[Rows], rows: Value) -> None:
        self._spec, self._size = piece.spec, piece.spec.vector * piece.item_bytes
        self._sources = [(Var(piece.address(tensor)), tensor.row_stride) for tensor in tensors]
        self._first, self._left = memory + self._size * thread_index(), Var(rows)
        self._stage = Var(Int32(0))
        for _ in range(_STAGES):
            self.advance()

    @property
    def _place(self) -> Value:
        return self._first + self._stage.get() * (self._size * THREADS)

    def read(self) -> list[Vector]:
        instruction(f"cp.async.wait_group {_STAGES - 1};")
        offsets = range(0, len(self._sources) * _RING_BYTES, _RING_BYTES)
        load = partial(ptx.load, "volatile.shared", self._place, Int32, self._size // 4)
        return [ptx.unpack(load(offset=offset), self._spec.dtype) for offset in offsets]

    def advance(self) -> None:
        opcode = f"cp.async.{'cg' if self._size == 16 else 'ca'}.shared.global"
        for index, (address, stride) in enumerate(self._sources):
            text = f"{opcode} [$0+{index * _RING_BYTES}], [$1], {self._size}, $2;"
            instruction(text, self._place, address.get(), self._left.get() <= 0)
            address.add(stride)
        instruction("cp.async.commit_group;")
        self._left.add(-1)
        self._stage.set(select(self._stage.get() == _STAGES - 1, 0, self._stage.get() + 1))

    def close(self) -> None:
        instruction("cp.async.wait_all;")


class _Filter:
    """The parameters, and the rows before the current one."""

    def __init__(self, piece: _Piece) -> None:
        spec = piece.spec
        taps, bias = _Vectors(spec.taps, spec.vector), _Vectors(1, spec.vector)
        self.history = _Vectors(spec.taps - 1, spec.vector)

        def load_parameters(dtype: str) -> None:
            size = ITEM_BYTES[dtype]
            taps.load(ptx.advanced(spec.weight, (piece.channel, spec.taps * size)), dtype, None)
            bias.load(ptx.advanced(spec.bias, (piece.channel, size)), dtype, spec.bias != 0)

        def load_state() -> None:
            self.history.load(piece.state_address(spec.state), spec.dtype, spec.state != 0)

        def load_rows() -> None:
            def of(tensor: Rows) -> list[Vector]:
                addresses = [piece.address(tensor, row) for row in range(1 - spec.taps, 0)]
                return [_load(at, spec.vector, spec.dtype, None) for at in addresses]

            rows = of(spec.x)
            self.history.set(list(map(_times, rows, of(spec.before))) if spec.is_gated else rows)

        either(piece.is_first, load_state, load_rows)
        wide, narrow = (partial(load_parameters, dtype) for dtype in ("float32", spec.dtype))
        either(spec.has_float32_parameters != 0, wide, narrow)
        self.taps, (self._bias,) = taps.get(), bias.get()

    def take(self, row: Vector) -> tuple[list[Vector], Vector]:
        """The rows under the taps, and their weighted sum."""
        window, total = [*self.history.get(), row], self._bias
        self.history.set(window[1:])
        for tap, values in zip(self.taps, window, strict=True):
            total = list(map(ptx.fma, tap, values, total))
        return window, total


def _blocks(spec: Convolution) -> Value:
    return ptx.ceil_div(spec.x.width, THREADS * spec.vector)


class _Convolution(Kernel[_Spec]):
    ctas_per_sm: int

    def inputs(self) -> list[Rows]:
        spec = self.spec
        return [spec.x, spec.before, spec.gate] if spec.is_gated else [spec.x]

    @property
    def shared_bytes(self) -> int:
        return _RING_BYTES * (len(self.inputs()) + isinstance(self.spec, ConvolutionBackward))

    def launch(self) -> Launch:
        ctas = self.spec.slots * _blocks(self.spec)
        return Launch(ctas, THREADS, self.shared_bytes, ctas_per_sm=self.ctas_per_sm)

    def run(self, maps: Maps) -> None:
        self._memory = Arena(size=self.shared_bytes).take(self.shared_bytes)
        await_earlier_kernels()
        self.take(_Piece(self.spec))

    def take(self, piece: _Piece) -> None:
        raise NotImplementedError


class Forward(_Convolution[ConvolutionForward]):
    ctas_per_sm = 4

    def take(self, piece: _Piece) -> None:
        spec = self.spec
        with when(piece.exists):
            ring = _Ring(piece, self._memory, self.inputs(), piece.rows)
            window, target = _Filter(piece), Var(piece.address(spec.out))
            for _ in loop(0, piece.rows):
                x, *gates = ring.read()
                out = _activated(
                    spec.activation, window.take(_times(x, gates[0]) if gates else x)[1]
                )
                _store(target.get(), _times(out, gates[1]) if gates else out, spec.dtype)
                target.add(spec.out.row_stride)
                ring.advance()
            with when((piece.rows == piece.remaining) & (spec.final_state != 0)):
                state = _by_channel(window.history.get())
                _store(piece.state_address(spec.final_state), state, spec.dtype)
            ring.close()


class Backward(_Convolution[ConvolutionBackward]):
    @property
    def ctas_per_sm(self) -> int:  # type: ignore[override]
        return 2 if self.spec.is_gated else 3

    def take(self, piece: _Piece) -> None:
        spec = self.spec
        of_taps, of_bias = _Vectors(spec.taps, spec.vector), _Vectors(1, spec.vector)
        with when(piece.exists):
            self._walk(piece, of_taps, of_bias)
        for sums, totals in ((spec.weight_sums, of_taps.get()), (spec.bias_sums, of_bias.get())):
            size = 4 * len(totals)
            target = ptx.advanced(sums, (piece.slot, spec.x.width * size), (piece.channel, size))
            _store(target, _by_channel(totals), "float32", piece.has_channels & (sums != 0))

    def _walk(self, piece: _Piece, of_taps: _Vectors, of_bias: _Vectors) -> None:
        spec, lag = self.spec, self.spec.taps - 1
        steps = piece.rows + lag
        tensors = piece.part(spec.grad_out), *self.inputs()
        ring = _Ring(piece, self._memory, tensors, minimum(steps, piece.remaining))
        window, target = _Filter(piece), Var(piece.address(spec.grad_x, -lag))
        unfinished, factors = (
            _Vectors(lag, spec.vector),
            _Vectors(2 * lag * spec.is_gated, spec.vector),
        )
        for step in loop(0, steps):
            grad, x, *gates = ring.read()
            rows, preact = window.take(_times(x, gates[0]) if gates else x)
            if gates:
                of_gate = _times(grad, _activated(spec.activation, preact))
                _store(piece.address(spec.grad_gate, step), of_gate, spec.dtype, step < piece.rows)
                grad = _times(grad, gates[1])
            if spec.activation != "none":
                pairs = zip(grad, preact, strict=True)
                grad = [incoming * derivative(spec.activation, value) for incoming, value in pairs]
            with when(step < piece.rows):
                sums = zip(rows, of_taps.get(), strict=True)
                of_taps.set([list(map(ptx.fma, grad, row, total)) for row, total in sums])
                of_bias.set([[a + b for a, b in zip(grad, *of_bias.get(), strict=True)]])
            sums = zip(window.taps, [*unfinished.get(), [0.0] * spec.vector], strict=True)
            finished, *others = (list(map(ptx.fma, grad, tap, total)) for tap, total in sums)
            unfinished.set(others)
            if gates:
                earlier_x, earlier_before, *later = *factors.get(), x, gates[0]
                factors.set(later)
                of_x, of_before = _times(finished, earlier_before), _times(finished, earlier_x)
                _store(
                    piece.address(spec.grad_before, step - lag), of_before, spec.dtype, step >= lag
                )
            else:
                of_x = self._through_states(piece, step, finished)
            _store(target.get(), of_x, spec.dtype, step >= lag)
            target.add(spec.grad_x.row_stride)
            ring.advance()
        ring.close()

    def _through_states(self, piece: _Piece, step: Value, gradient: Vector) -> Vector:
        """A sequence's last rows are also its final state, and those before it its first one."""
        spec, size, lag = self.spec, piece.item_bytes, self.spec.taps - 1
        offsets = [channel * lag * size for channel in range(spec.vector)]
        total = Registers(spec.vector, Float32(0))
        total.set(gradient)
        with when((step >= piece.remaining) & (spec.grad_final_state != 0)):
            address = piece.state_address(spec.grad_final_state)
            address = ptx.advanced(address, (step - piece.remaining, size))
            words = (ptx.load_element("global", address, size, offset=at) for at in offsets)
            terms = zip(gradient, words, strict=True)
            total.set([value + ptx.unpack([word], spec.dtype)[0] for value, word in terms])
        with when((step < lag) & piece.is_first & (spec.grad_state != 0)):
            address = ptx.advanced(piece.state_address(spec.grad_state), (step, size))
            for value, offset in zip(total.get(), offsets, strict=True):
                bits = ptx.pack([value, value], spec.dtype)[0]
                ptx.store_element(address, bits, size, True, offset)
        return total.get()
