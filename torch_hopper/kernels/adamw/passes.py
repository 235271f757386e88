"""The gradients' norm, and the update. A CTA streams one tile of one weight through its registers.

A thread has four vectors in flight. What fills no vector, and all of a tile
whose tensors are not aligned, goes element by element.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ...specs.adamw.kernels import TILE, AdamWSquares, AdamWUpdate, TilePass
from ...specs.base import ITEM_BYTES
from ..common import ptx
from ..common.dsl import (
    Float32,
    Int32,
    Int64,
    Value,
    Var,
    cta_index,
    loop,
    select,
    thread_index,
    when,
)
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.philox import philox
from ..common.shared import Arena
from .table import Entry, scalar

_THREADS = 256
_Spec = TypeVar("_Spec", bound=TilePass)


class _Piece(NamedTuple):
    """A vector or a single element, at the same place in each tensor. It reads as 0 if absent."""

    dtype: str
    first: Value
    is_vector: bool
    exists: Value

    def _address(self, tensor: Value) -> Value:
        return ptx.advanced(tensor, (self.first, ITEM_BYTES[self.dtype]))

    def load(self, tensor: Value) -> list[Value]:
        address, size = self._address(tensor), ITEM_BYTES[self.dtype]
        if self.is_vector:
            return ptx.unpack(ptx.load("global", address, Int32, 4, self.exists), self.dtype)
        return ptx.unpack([ptx.load_element("global", address, size, self.exists)], self.dtype)[:1]

    def store(self, tensor: Value, values: Sequence[Value]) -> None:
        address, size = self._address(tensor), ITEM_BYTES[self.dtype]
        if self.is_vector:
            ptx.store("global", address, ptx.pack(values, self.dtype), self.exists)
        else:
            ptx.store_element(address, ptx.pack([*values] * 2, self.dtype)[0], size, self.exists)


class _Pass(Kernel[_Spec]):
    in_flight: int
    """Pieces of each tensor, in each thread."""

    def stream(self, entry: Entry, tile: Value, tensors: Sequence[Value]) -> None:
        dtype = self.spec.dtype
        start, vector = Int64(tile - entry.first_tile) * TILE, 16 // ITEM_BYTES[dtype]
        size = Int32(select(entry.size - start < TILE, entry.size - start, TILE))
        is_aligned = Int32(ptx.tree_reduce(operator.or_, tensors)) & 15 == 0
        in_vectors = select(is_aligned, size & -vector, 0)
        for first, end, width in ((0, in_vectors, vector), (in_vectors, size, 1)):
            stride = _THREADS * width
            for place in loop(first + width * thread_index(), end, self.in_flight * stride):
                places = [place + index * stride for index in range(self.in_flight)]
                pieces = [_Piece(dtype, start + Int64(at), width > 1, at < end) for at in places]
                loaded = [list(map(piece.load, tensors)) for piece in pieces]
                for piece, values in zip(pieces, loaded, strict=True):
                    self.take(piece, values)

    def take(self, piece: _Piece, values: list[list[Value]]) -> None:
        """`values` has a list for each tensor."""
        raise NotImplementedError


def _divide(dividend: Value, divisor: Value) -> Value:
    return ptx.compute("div.full.f32", Float32, Float32(dividend), divisor)


def _root(value: Value) -> Value:
    return ptx.compute("sqrt.approx.f32", Float32, value)


class Squares(_Pass[AdamWSquares]):
    """It runs backwards, so that the update starts on gradients that are still in the L2."""

    in_flight = 4
    _SHARED_BYTES = 4 * _THREADS // 32

    def launch(self) -> Launch:
        return Launch(self.spec.table.tiles, _THREADS, self._SHARED_BYTES)

    def run(self, maps: Maps) -> None:
        spec, thread = self.spec, thread_index()
        of_warps = Arena(size=self._SHARED_BYTES).take(self._SHARED_BYTES)
        await_earlier_kernels()
        tile = spec.table.tiles - 1 - cta_index()
        self._total, self._scale = Var(Float32(0)), _divide(1, scalar(spec.grad_scale, 1))
        entry = Entry.of_tile(spec.table, tile)
        self.stream(entry, tile, [entry.grad])
        total = ptx.lanes_reduce(operator.add, self._total.get(), 32)
        ptx.store("shared", of_warps + 4 * (thread >> 5), [total], ptx.lane_index() == 0)
        ptx.sync_threads()
        with when(thread == 0):
            offsets = range(0, self._SHARED_BYTES, 16)
            totals = [x for at in offsets for x in ptx.load("shared", of_warps + at, Float32, 4)]
            total = ptx.tree_reduce(operator.add, totals)
            ptx.store("global", ptx.advanced(spec.sums, (tile, 4)), [total])

    def take(self, piece: _Piece, values: list[list[Value]]) -> None:
        grads = [grad * self._scale for grad in values[0]]
        self._total.add(ptx.tree_reduce(operator.add, [grad * grad for grad in grads]))


def _rounded_stochastically(value: Value, noise: Value, dtype: str) -> Value:
    """`noise` has 16 bits. The scale lines fp16's subnormal numbers up with those of fp32."""
    dropped, scale = (16, 1.0) if dtype == "bfloat16" else (13, 2.0**112)
    bits = ptx.as_bits(value * (1 / scale)) + (noise & (1 << dropped) - 1) & -(1 << dropped)
    return select(ptx.fabs(value) <= ptx.FLOAT_MAX, ptx.as_float(bits) * scale, value)


class Update(_Pass[AdamWUpdate]):
    in_flight = 1

    def launch(self) -> Launch:
        return Launch(self.spec.table.tiles, _THREADS, ctas_per_sm=4)

    def run(self, maps: Maps) -> None:
        spec = self.spec
        await_earlier_kernels()
        lr, norm = scalar(spec.lr_on_device, spec.lr), scalar(spec.grad_norm, 0)
        grad_scale, is_skipped = scalar(spec.grad_scale, 1), scalar(spec.found_inf, 0) != 0.0
        entry = self._entry = Entry.of_tile(spec.table, cta_index())
        clip = ptx.fmin_nan(_divide(spec.max_grad_norm, norm + 1e-6), 1)
        self._scale = _divide(spec.sign * clip, grad_scale)
        self._step_size, self._decay = _divide(lr, entry.correction1), lr * spec.weight_decay
        self._unbiasing = _divide(1, _root(entry.correction2))
        with when(~is_skipped):
            self.stream(entry, cta_index(), entry[:4])

    def take(self, piece: _Piece, values: list[list[Value]]) -> None:
        elements = enumerate(zip(*values, strict=True))
        results = [self._updated(piece.first + index, *element) for index, element in elements]
        targets = self._entry.weight, self._entry.exp_avg, self._entry.exp_avg_sq
        for target, vector in zip(targets, zip(*results, strict=True), strict=True):
            piece.store(target, vector)

    def _updated(self, place: Value, *element: Value) -> list[Value]:
        spec, (weight, grad, mean, square) = self.spec, element
        grad *= self._scale
        mean = ptx.fma(spec.rate1, grad, ptx.fma(-spec.rate1, mean, mean))
        square = ptx.fma(spec.rate2 * grad, grad, square * (1.0 - spec.rate2))
        direction = _divide(mean, ptx.fma(_root(square), self._unbiasing, spec.eps))
        weight = ptx.fma(-self._step_size, direction, ptx.fma(-self._decay, weight, weight))
        if not spec.stochastic:
            return [weight, mean, square]
        salt = ptx.as_bits(self._entry.step) ^ Int32(place >> 32)
        first, second = philox(Int32(place), salt, self._entry.key)
        pairs = zip((weight, mean, square), (first, first >> 16, second), strict=True)
        return [_rounded_stochastically(value, noise, spec.dtype) for value, noise in pairs]
