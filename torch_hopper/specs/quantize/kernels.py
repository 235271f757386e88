"""Quantisation kernels."""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOAT8, FLOATS, HALVES, Address, Long, Spec, ceil_div, runtime
from ..gemm.parts import GATED, UNGATED, Matrix

LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
SMALLEST_SCALE = 2.0**-60
"""For blocks of zeros. The product of two is still a normal number."""

TILE, THREADS = 128, 256
DIGEST_BYTES = 16
"""Of each warp's part of a tile."""


class Side(NamedTuple):
    """The data as it lies, or transposed, with one scale for each of its rows or blocks."""

    data: Address = 0
    stride: Long = 0
    scales: Address = 0
    scale_stride: int = 0
    scale_block_stride: int = 0
    amax: Address = 0
    """The largest magnitudes, for scales that span more than a tile."""
    batch_stride: Long = 0
    scale_batch_stride: int = 0
    amax_batch_stride: int = 0
    rows_share_scale: int = 0


class Continuation(NamedTuple):
    """A matrix with the source's stride, whose rows come from `first_row` on, a multiple of 32."""

    address: Address = 0
    first_row: int = 0


class Normalisation(NamedTuple):
    """What RMSNorm multiplies by. The weight has the source's dtype."""

    row_scales: Address = 0
    weight: Address = 0
    weight_offset: float = 0.0


@dataclass(frozen=True)
class Quantize(Spec):
    kind = "quantize"
    family = "quantize"
    kernel = "tiles:Tiles"
    choices = MappingProxyType({"dtype": FLOATS, "out_dtype": (*FLOAT8, "int8", "none")})

    dtype: str
    out_dtype: str
    """"none" only finds the amax."""
    has_amax: bool = False
    """Whether an earlier launch has found it."""
    ahead: int = runtime(0)
    """A CTA brings the tile of so many CTAs later into the L2."""
    source: Address = runtime(0)
    """A matrix whose rows are padded to a multiple of 8."""
    source_stride: Long = runtime(0)
    source_batch_stride: Long = runtime(0)
    batches: int = runtime(1)
    rows: int = runtime(0)
    columns: int = runtime(0)
    plain: Side = runtime(Side())
    transposed: Side = runtime(Side())
    second: Continuation = runtime(Continuation())
    third: Continuation = runtime(Continuation())
    digests: Address = runtime(0)
    """Of the tiles that the results hold already, or zeros. Those are not written again."""

    normalisation: Normalisation = runtime(Normalisation())

    @property
    def is_one_pass(self) -> bool:
        """Of a stored matrix. Only then does it take `digests` and a `normalisation`."""
        return type(self) is Quantize and self.out_dtype != "none" and not self.has_amax

    @property
    def digest_bytes(self) -> int:
        tiles = ceil_div(self.rows, TILE) * ceil_div(self.columns, TILE)
        return tiles * THREADS // 32 * DIGEST_BYTES


@dataclass(frozen=True)
class QuantizeActivation(Quantize):
    """Quantises the activation of `source`, or its gradient. A gate's halves are whole vectors."""

    kind = "quantize_activation"
    kernel = "activation:ActivationTiles"
    choices = MappingProxyType(
        {"dtype": HALVES, "out_dtype": (*FLOAT8, "none"), "activation": (*UNGATED, *GATED)}
    )

    _: KW_ONLY
    activation: str
    is_gradient: bool = False
    takes_both_halves: bool = False
    """Whether a CTA gives a tile of a gate's gradient, and then the other half's."""
    grad: Matrix = runtime(Matrix())
    """The gradient of the activation's output."""
    hidden: int = runtime(0)

    def validate(self) -> None:
        super().validate()
        is_gated = self.is_gradient and self.activation in GATED
        is_alone = self.out_dtype != "none" and not self.has_amax
        self.require(
            not self.takes_both_halves or (is_gated and is_alone),
            "that needs a gate's gradient in one launch",
        )
