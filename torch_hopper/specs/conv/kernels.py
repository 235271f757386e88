"""The implicit GEMM of a convolution, and of its gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..base import Spec, runtime
from ..gemm.kernels import CopyRows, Gemm, SplitSum
from ..gemm.parts import Activation
from ..gemm.tilings import TILINGS, Tiling
from .geometry import Boxes, Window
from .parts import Im2colLoader, ImageAddend

_TILINGS = TILINGS | {
    "192x128p": Tiling(2, 3, 128, ping_pong=True),
    "256x64p": Tiling(2, 4, 64, ping_pong=True),
    "64x192p": Tiling(2, 1, 192, ping_pong=True),
}
_OF_WEIGHTS = "128x192p", "192x192", "128x128p", "64x192p"
_OF_PIXELS = "128x128p", "192x128p", "128x192p", "256x64p"
_WITH_ADDEND = "128x128p", "192x192", "256x64p"
"""Beside an addend, 192 accumulators cost the main loop its uniform registers, and a tenth."""


@dataclass(frozen=True)
class ImplicitGemm(Gemm):
    """The pixels are its M, or else its K: then it gives a weight's gradient."""

    kind = "conv"
    family = "conv"
    kernel = "implicit_gemm:ImplicitGemmKernel"

    boxes: Boxes = runtime(Boxes())
    window: Window = runtime(Window())

    @property
    def sums_pixels(self) -> bool:
        return self.a.transposed

    def _telling_words(self) -> Iterator[str]:
        yield "wgrad" if self.sums_pixels else "dgrad" if self.b.transposed else "fprop"
        yield from (self.a.dtype, self.out_dtype, self.tile)
        yield from (step.name for step in self.epilogue if isinstance(step, Activation))

    @property
    def tiling(self) -> Tiling:
        return _TILINGS[self.tile]

    @property
    def tiles(self) -> tuple[str, ...]:
        if self.sums_pixels:
            return _OF_WEIGHTS
        return _WITH_ADDEND if ImageAddend() in self.epilogue else _OF_PIXELS

    def variants(self) -> list[Spec]:
        forms, others = list[Gemm]([self]), list[Spec]([CopyRows()])
        if self.can_split:
            forms.append(self.with_output(dtype=self.partial_dtype))
            others.append(SplitSum(self.out_dtype))
        tiled = [replace(form, tile=tile) for form in forms for tile in self.tiles]
        return list(dict.fromkeys([*tiled, *others]))

    def validate(self) -> None:
        super().validate()
        windowed = self.b if self.sums_pixels else self.a
        self.require(isinstance(windowed, Im2colLoader), "the input goes through im2col")
