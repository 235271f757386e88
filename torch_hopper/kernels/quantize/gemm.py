"""A block-scaled GEMM whose epilogue quantises, so that no 16-bit result passes through memory.

    consumers   accumulators -> activation -> bf16 in the pipeline's stages -> barrier
                -> each quad of lanes takes a row, and then a column -> e4m3, to global memory

The epilogue is not hidden behind MMAs, but it is shorter than a kernel that reads the result again.
"""

from ...specs.gemm.parts import GemmPart
from ...specs.quantize.gemms import QuantizingOutput
from ..gemm.gemm import GemmKernel


class QuantizingGemmKernel(GemmKernel):
    def package_of(self, part: GemmPart) -> str:
        return __package__ if isinstance(part, QuantizingOutput) else super().package_of(part)
