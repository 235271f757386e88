"""Matrix products: their variants, tilings and run-time arguments."""

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from .base import FLOAT8, FLOATS, HALVES, INT8, ITEM_BYTES, SHARED_BYTES, Long, Spec

MAX_SIZE = 2**30 - 2**20
BLOCK_BYTES = 128
"""How much of K a stage holds. For 8-bit operands, that is also one block of scales."""
LIST_CAPACITY = 64
"""The products of one launch of `gemm_list`."""
LIST_WORKSPACE_BYTES = 4 * 3 * 128
"""For each block: three TMA descriptors for each slot of its work queue."""
UNGATED = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
GATED = {"swiglu": "silu", "geglu": "gelu_tanh"}
"""Each with the function of its gate."""


class Matrix(NamedTuple):
    """A batch of matrices with one dense dimension.

    Strides are in bytes; address 0 means absent.
    """

    address: Long = 0
    stride: Long = 0
    batch_stride: Long = 0


class Problem(NamedTuple):
    m: int
    n: int
    """Under a gate, the width of each half."""
    k: int
    batches: int
    """Or groups, or products of a list."""


class Raster(NamedTuple):
    """How tiles are dealt to blocks."""

    clusters: int
    cluster_rows: int
    """Tiles of a cluster, one above the other. They share B."""
    cluster_columns: int
    band: int
    """Clusters sweep the output in bands of this many of their tiles, to reuse the L2."""
    bands_of_columns: int
    splits: int
    """The parts of K, each of which gives one batch of the output."""
    streams_a: int = 0
    """Whether the L2 gives up A first, as nothing reads it again. Likewise for B."""
    streams_b: int = 0
    prefetches_b: int = 0
    """Whether B's first blocks go to the L2 while the kernel before still runs."""


class Fusion(NamedTuple):
    alpha: float = 1.0
    beta: float = 0.0
    addend_is_float32: int = 0
    bias_is_float32: int = 0
    offsets: Long = 0
    """The ends of the groups, or the workspace of a list."""


class Scales(NamedTuple):
    """fp32 factors of one 8-bit operand.

    Strides count elements, and are 0 where it does not vary. Where each block of K has a factor for
    each row or column, those are dense, aligned, and padded to whole vectors.
    """

    address: Long = 0
    stride: int = 0
    depth_stride: int = 0


class Tiling(NamedTuple):
    """Each warpgroup sums `strips` products of 64 rows by `columns`."""

    groups: int
    strips: int
    columns: int
    ping_pong: bool = False
    """Warpgroups take whole tiles in turns, which hides their epilogues, and do not share one."""

    @property
    def sharing_groups(self) -> int:
        return 1 if self.ping_pong else self.groups

    @property
    def rows(self) -> int:
        return 64 * self.strips * self.sharing_groups


TILINGS = {
    "128x256": Tiling(2, 1, 256),
    "192x192": Tiling(3, 1, 192),
    "256x128": Tiling(2, 2, 128),
    "128x128": Tiling(2, 1, 128),
    "128x64": Tiling(2, 1, 64),
    "128x192p": Tiling(2, 2, 192, ping_pong=True),
    "128x128p": Tiling(2, 2, 128, ping_pong=True),
    "64x128p": Tiling(2, 1, 128, ping_pong=True),
    "64x64p": Tiling(2, 1, 64, ping_pong=True),
}
_OPERAND_DTYPES = (*HALVES, *FLOAT8, *INT8)


@dataclass(frozen=True)
class Gemm(Spec):
    kind = "gemm"
    family = "gemm"
    kernel = "product:Product"
    choices = MappingProxyType(
        {
            "a_dtype": _OPERAND_DTYPES,
            "b_dtype": _OPERAND_DTYPES,
            "out_dtype": (*FLOATS, "int32"),
            "tile": TILINGS,
            "grouping": ("none", "rows", "depth", "list"),
            "activation": ("none", *UNGATED, *GATED),
            "gradient_of": ("none", *UNGATED, *GATED),
            "scaling": ("none", "fast", "promoted", "blocks", "columns"),
        }
    )

    a_dtype: str
    b_dtype: str
    out_dtype: str
    a_transposed: bool = False
    """Its dense dimension is M, and not K."""
    b_transposed: bool = False
    """Its dense dimension is N, and not K."""
    grouping: str = "none"
    activation: str = "none"
    scaling: str = "none"
    """"fast" and "promoted" scale the finished sums. "blocks" scales each block of K, with one
    factor for 128 columns, and "columns" with one for each."""
    gradient_of: str = "none"
    """The activation of whose output the sums are the gradient. The product then reads that
    activation's input, and writes the input's gradient and the output as its batches."""
    tile: str = "128x128"

    @property
    def tiling(self) -> Tiling:
        return TILINGS[self.tile]

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED

    @property
    def is_fused(self) -> bool:
        """Whether the epilogue runs an activation, forward or backward."""
        return self.activation != "none" or self.gradient_of != "none"

    @property
    def gradient_parts(self) -> int:
        """With `gradient_of`: one for each half of the activation's input, and its output."""
        return 2 + (self.gradient_of in GATED)

    @property
    def promotes(self) -> bool:
        """Whether each block of K is added to a second accumulator."""
        return self.scaling not in ("none", "fast")

    @property
    def scales_blocks(self) -> bool:
        return self.scaling in ("blocks", "columns")

    @property
    def scale_bytes(self) -> int:
        """In each stage: the factors of the rows, and then those of the columns."""
        columns = self.tiling.columns if self.scaling == "columns" else 4
        return 4 * (self.tiling.rows + columns) * self.scales_blocks

    @property
    def block_depth(self) -> int:
        return BLOCK_BYTES // ITEM_BYTES[self.a_dtype]

    @property
    def stages(self) -> int:
        """As many as leave each warp two slots for its results, or one where stages are scarce."""
        tiling = self.tiling
        stage = BLOCK_BYTES * (tiling.rows + tiling.columns) + self.scale_bytes
        room = SHARED_BYTES - (6144 if self.grouping == "list" else 1024)
        needed = (1, 2) if self.gradient_of == "none" else (3, 3)
        most, fewest = ((room - slots * 8192 * tiling.groups) // stage for slots in needed)
        # Taking turns hides the wait for a slot, while the stores delay the other's loads.
        # Groups of rows measure faster with the slots.
        enough = 5 if tiling.ping_pong and self.grouping != "rows" else 4
        return min(fewest if fewest >= enough else most, 8)

    @property
    def tiles(self) -> tuple[str, ...]:
        """The tilings among which this product chooses."""
        if self.grouping == "list":
            return ("128x128",)
        if self.gradient_of != "none":
            return "128x192p", "128x128p", "64x128p"
        if self.promotes:
            return "256x128", "128x128", "64x128p"
        if self.grouping != "none" or self.activation != "none" or self.a_dtype not in HALVES:
            return "128x256", "128x192p", "128x128p", "64x128p"
        return "128x256", "192x192", "128x64", "128x192p", "128x128p", "64x128p", "64x64p"

    @property
    def can_split(self) -> bool:
        return self.grouping == "none" and not self.is_fused

    def for_partial_sums(self) -> "Gemm":
        return replace(self, out_dtype="int32" if self.out_dtype == "int32" else "float32")

    def relatives(self) -> list[Spec]:
        forms = [self, self.for_partial_sums()] if self.can_split else [self]
        products = [replace(form, tile=tile) for form in forms for tile in self.tiles]
        sums = [SplitSum(self.out_dtype)] * self.can_split
        return list(dict.fromkeys([self, *products, *sums]))


@dataclass(frozen=True)
class SplitSum(Spec):
    """Adds the parts of a product whose K was split, in a fixed order."""

    kind = "gemm_split_sum"
    family = "gemm"
    kernel = "elementwise:SplitSumKernel"
    choices = Gemm.choices

    out_dtype: str


@dataclass(frozen=True)
class ActivationGradient(Spec):
    kind = "activation_gradient"
    family = "gemm"
    kernel = "elementwise:ActivationGradientKernel"
    choices = MappingProxyType({"dtype": HALVES, "activation": (*UNGATED, *GATED)})

    dtype: str
    activation: str
