"""A convolution as an implicit GEMM (Chetlur et al., "cuDNN", 2014), on the GEMM's own warps.

The output's pixels come in boxes of 64, whose four sides (w, h, d and the batch) are powers of 2.
One TMA load brings 64 channels of the input's pixels under one tap: the box, shifted by the tap.
TMA steps through it by the convolution's stride, and reads zeros in the padding.

                        M                N                     K
    output              pixels           output's channels     taps, input's channels
    input's gradient    pixels           input's channels      taps, output's channels
    weight's gradient   output's chan.   taps, input's chan.   pixels

The channels under each tap count as whole blocks of 64.
"""

from ...specs.conv import parts
from ...specs.gemm.parts import GemmPart
from ..gemm.gemm import GemmKernel


class ImplicitGemmKernel(GemmKernel):
    def package_of(self, part: GemmPart) -> str:
        return __package__ if type(part).__module__ == parts.__name__ else super().package_of(part)
