"""The moments of each channel, the coefficients that follow from a group's, and the norm."""

from ....specs.conv.group_norm import (
    COEFFICIENTS,
    VECTOR,
    Coefficients,
    GroupNormStep,
    Moments,
    Normalise,
)
from ...common import ptx
from ...common.dsl import Float32, Int32, Value, Var, select
from ...common.wgmma import Registers
from ...gemm.activations import activate
from ...gemm.few_rows import load_element
from .combine import CombineKernel
from .sweep import Pixel, SweepKernel


def _moments_address(spec: GroupNormStep, part: Value, channel: Value) -> Value:
    return ptx.advanced(spec.sums, (part, 16 * spec.sweep.channels), (channel, 16))


class MomentsKernel(SweepKernel[Moments]):
    sums_per_channel = 4

    def compute(self) -> None:
        source, count = self.spec.source, Var(Int32(0))
        packed_pivots = self.load(source, Pixel(self.first_pixel))
        pivots = self.floats(packed_pivots)
        sums, squares = (Registers(VECTOR, Float32(0)) for _ in range(2))
        for pixels in self.batches():
            for words in [self.load(source, pixel, packed_pivots) for pixel in pixels]:
                deviations = [
                    x - pivot for x, pivot in zip(self.floats(words), pivots, strict=True)
                ]
                sums.set([s + d for s, d in zip(sums.get(), deviations, strict=True)])
                squares.set(map(ptx.fma, deviations, deviations, squares.get()))
            count.add(sum(Int32(self.exists(pixel)) for pixel in pixels))
        moments = (
            [Float32(count.get())] * VECTOR,
            self.in_first_row(pivots),
            sums.get(),
            squares.get(),
        )
        with self.totals(*moments) as (channel, totals):
            ptx.store("global", _moments_address(self.spec, self.part, channel), totals)


class CoefficientsKernel(CombineKernel[Coefficients]):
    def _about(self, centre: Value, part: Value, channel: Value) -> list[Value]:
        """A chunk's sums of the deviations from `centre`, and of their squares."""
        address = _moments_address(self.spec, part, channel)
        count, pivot, deviations, squares = ptx.load("global", address, Float32, 4)
        moved = ptx.fma(count, pivot - centre, deviations)
        return [moved, ptx.fma(pivot - centre, moved + deviations, squares)]

    def compute(self) -> None:
        spec = self.spec
        first = _moments_address(spec, self.image * spec.sweep.chunks, self.first_channel)
        (pivot,) = ptx.load("global", first, Float32, offset=4)
        mean = pivot + self.means(1, lambda *place: self._about(pivot, *place)[:1])[0]
        error, square = self.means(2, lambda *place: self._about(mean, *place))
        variance = ptx.fmax_nan(ptx.fma(-error, error, square), 0.0)
        rstd = ptx.compute("rsqrt.approx.f32", Float32, variance + spec.eps)
        for channel in self.channels():
            weight, bias = (load_element(x, channel, 0, True) for x in (spec.weight, spec.bias))
            scale = select(spec.weight.address != 0, rstd * weight, rstd)
            shift = ptx.fma(-error, scale, bias)
            for name, value in zip(COEFFICIENTS, (mean, scale, shift, rstd, error), strict=True):
                ptx.store("global", self.coefficient_address(name, channel), [value])


class NormaliseKernel(SweepKernel[Normalise]):
    def _normalised(self, x: Value, mean: Value, scale: Value, shift: Value) -> Value:
        name, normalised = self.spec.activation, ptx.fma(x - mean, scale, shift)
        return normalised if name == "none" else activate(name, normalised)

    def compute(self) -> None:
        coefficients = [self.coefficient(name) for name in ("mean", "scale", "shift")]
        for pixels in self.batches():
            loaded = [self.load(self.spec.source, pixel) for pixel in pixels]
            for pixel, words in zip(pixels, loaded, strict=True):
                values = list(map(self._normalised, self.floats(words), *coefficients))
                self.store(self.spec.out, pixel, values)
