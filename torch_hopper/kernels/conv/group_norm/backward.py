"""With g the gradient before the activation, and y the input normalised without its weight w:

    dx = rstd * (w g - mean(w g) - y * mean(w g y))

Both means follow from each channel's sums of g and of g y, which are the parameters' gradients too.
"""

from collections.abc import Iterator
from typing import TypeVar

from ....specs.conv.group_norm import (
    VECTOR,
    Corrections,
    GradientSums,
    GroupNormStep,
    InputGradient,
)
from ...common import ptx
from ...common.dsl import Float32, Value
from ...common.wgmma import Registers
from ...gemm.activations import derivative
from .combine import CombineKernel
from .sweep import Pixel, SweepKernel

_Spec = TypeVar("_Spec", GradientSums, InputGradient)


def _sum_addresses(spec: GroupNormStep, part: Value, channel: Value) -> list[Value]:
    pitch = 4 * ((spec.sweep.channels + 7) & -8)
    return [ptx.advanced(spec.sums, (2 * part + i, pitch), (channel, 4)) for i in range(2)]


class _GradientKernel(SweepKernel[_Spec]):
    def gradients(self) -> Iterator[tuple[Pixel, list[Value], list[Value]]]:
        """For each of this thread's pixels: that, `x - mean`, and g."""
        spec = self.spec
        mean, scale, shift = map(self.coefficient, ("mean", "scale", "shift"))
        self.scale = scale
        for pixels in self.batches():
            loaded = [(self.load(spec.source, at), self.load(spec.grad, at)) for at in pixels]
            for pixel, words in zip(pixels, loaded, strict=True):
                values, grads = map(self.floats, words)
                deviations = [x - centre for x, centre in zip(values, mean, strict=True)]
                if spec.activation != "none":
                    preacts = zip(grads, map(ptx.fma, deviations, scale, shift), strict=True)
                    grads = [g * derivative(spec.activation, preact) for g, preact in preacts]
                yield pixel, deviations, grads


class GradientSumsKernel(_GradientKernel[GradientSums]):
    sums_per_channel = 2

    def compute(self) -> None:
        products, sums = (Registers(VECTOR, Float32(0)) for _ in range(2))
        for _, deviations, grads in self.gradients():
            products.set(map(ptx.fma, grads, deviations, products.get()))
            sums.set([total + g for total, g in zip(sums.get(), grads, strict=True)])
        terms = products.get(), sums.get(), *map(self.coefficient, ("rstd", "mean_error"))
        of_weight = [(p - error * s) * rstd for p, s, rstd, error in zip(*terms, strict=True)]
        with self.totals(of_weight, sums.get()) as (channel, totals):
            addresses = _sum_addresses(self.spec, self.part, channel)
            for address, total in zip(addresses, totals, strict=True):
                ptx.store("global", address, [total])


class CorrectionsKernel(CombineKernel[Corrections]):
    def _coefficient(self, name: str, channel: Value) -> Value:
        return ptx.load("global", self.coefficient_address(name, channel), Float32)[0]

    def _scaled_sums(self, part: Value, channel: Value) -> list[Value]:
        scale, addresses = (
            self._coefficient("scale", channel),
            _sum_addresses(self.spec, part, channel),
        )
        return [scale * ptx.load("global", address, Float32)[0] for address in addresses]

    def compute(self) -> None:
        rstd, error = (self._coefficient(x, self.first_channel) for x in ("rstd", "mean_error"))
        projection, mean_gradient = self.means(2, self._scaled_sums)
        slope = -rstd * projection
        for channel in self.channels():
            for row, value in enumerate((slope, -error * slope - mean_gradient)):
                address = self.entry(self.spec.corrections, 2 * self.image + row, channel)
                ptx.store("global", address, [value])


class InputGradientKernel(_GradientKernel[InputGradient]):
    def compute(self) -> None:
        spec = self.spec
        slope, offset = (self.per_channel(spec.corrections, 2 * self.image + i) for i in range(2))
        for pixel, deviations, grads in self.gradients():
            corrections = map(ptx.fma, deviations, slope, offset)
            self.store(spec.out, pixel, list(map(ptx.fma, grads, self.scale, corrections)))
