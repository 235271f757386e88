"""The GEMMs of a gated MLP in fp8 whose epilogues quantise for the GEMMs that follow."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar

from ..base import HALVES, runtime
from ..gemm.kernels import Gemm
from ..gemm.parts import GATED, Batched, BlockScaledLoop, Composition, Output
from .kernels import Side

PIECE = 16
"""The bytes of one store. The rows of both sides are padded to that."""


@dataclass(frozen=True)
class QuantizingOutput(Output):
    """Gives e4m3 as it lies, by "1x128", and transposed. `matrix` is the activation's input."""

    is_abstract = True
    choices = MappingProxyType({"dtype": HALVES, "name": GATED})
    halves: ClassVar[int]
    """Of its GEMM's B."""

    name: str
    plain: Side = runtime(Side())
    transposed: Side = runtime(Side())

    def check(self, gemm: Composition) -> None:
        is_dense = gemm.scheduler == Batched() and gemm.b.halves == self.halves
        gemm.require(is_dense, f"it takes one GEMM, whose B has {self.halves} halves")


@dataclass(frozen=True)
class QuantizedActivation(QuantizingOutput):
    """Stores the activation's input, and quantises its output: transposed, by "128x128"."""

    only_tiles, halves = ("128x256",), 2

    @property
    def joins_halves(self) -> bool:
        return True


@dataclass(frozen=True)
class QuantizedActivationBackward(QuantizingOutput):
    """From the gradient of the activation's output, that of its input: transposed, by "1x128"."""

    only_tiles, halves = ("256x128",), 1


@dataclass(frozen=True)
class QuantizingGemm(Gemm):
    """Its N is the activation's width, in whole scale blocks."""

    kind = "gemm_quantize"
    family = "quantize"
    kernel = "gemm:QuantizingGemmKernel"

    def _telling_words(self) -> Iterator[str]:
        assert isinstance(self.output, QuantizingOutput)
        yield from (self.out_dtype, self.output.name, *["backward"] * (self.b.halves == 1))

    @property
    def tiles(self) -> tuple[str, ...]:
        return self.output.only_tiles or ()

    def validate(self) -> None:
        super().validate()
        is_quantizing = isinstance(self.output, QuantizingOutput)
        self.require(is_quantizing and self.main_loop == BlockScaledLoop(), "it has block scales")
