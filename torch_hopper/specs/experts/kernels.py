"""The kernels around the GEMMs of a mixture of experts.

A *slot* is one of a token's choices, and a *route* is its index among all slots. Sorted by expert,
each route has a *place*: its row in the GEMMs. Dropped routes come last. A *tile* is up to 128
places of one expert, which has at least one.
"""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import HALVES, Address, Spec, runtime
from ..gemm.parts import GATED, UNGATED, Matrix, Scales

MAX_EXPERTS = 2048
SORT_WARPS = 16
TILE = 128
ROW_RECIPES = ("none", "row", "1x128")


def copies_rows(slots: int, experts: int, inner: int) -> bool:
    """Whether tokens are copied to their places, and not gathered by the GEMMs.

    Gathering slows a GEMM by up to a quarter, unless the weights' bytes bound it. From this width
    of the first layer on, the copy costs less.
    """
    return inner >= 1280 and slots >= 128 * experts


def prefers_fp8(slots: int, experts: int, width: int, hidden: int) -> bool:
    """In training. The GEMMs must gain more than the passes over activations and weights cost."""
    return hidden >= 512 and width >= 1024 and slots >= 1024 * experts


def most_tiles(slots: int, experts: int) -> int:
    return slots // TILE + experts


class Routing(NamedTuple):
    """Vectors of int32."""

    ends: Address = 0
    """Of each expert's places."""
    places: Address = 0
    """Of each route; -1 for a dropped one."""
    routes: Address = 0
    """Of each place. Likewise `tokens`."""
    tokens: Address = 0
    experts: int = 0
    slots: int = 0
    """Of all tokens."""
    top: int = 1


@dataclass(frozen=True)
class Routed(Spec):
    family = "experts"

    _: KW_ONLY
    routing: Routing = runtime(Routing())


@dataclass(frozen=True)
class SortRoutes(Routed):
    """A stable sort, which fills `routing`. Each warp takes `span` routes."""

    kind = "moe_sort"
    kernel = "sort_routes:SortRoutesKernel"

    indices: Address = runtime(0)
    is_long: int = runtime(0)
    ctas: int = runtime(1)
    span: int = runtime(0)
    counts: Address = runtime(0)
    """[ctas, experts + 1]. Several CTAs need an earlier launch that `only_counts`."""
    only_counts: int = runtime(0)


@dataclass(frozen=True)
class CombineRoutes(Routed):
    """Adds up each token's rows, times their fp32 `weights` if there are any."""

    kind = "moe_combine"
    kernel = "combine_routes:CombineRoutesKernel"
    choices = MappingProxyType({"dtype": HALVES})

    dtype: str
    width: int = runtime(0)
    source: Matrix = runtime(Matrix())
    weights: Address = runtime(0)
    out: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class Pass(Routed):
    """Gives a row of `width` for each place. `quantized` and `scales` take it in e4m3."""

    choices = MappingProxyType(
        {"dtype": HALVES, "recipe": ROW_RECIPES, "activation": (*UNGATED, *GATED)}
    )

    dtype: str
    _: KW_ONLY
    width: int = runtime(0)
    source: Matrix = runtime(Matrix())
    out: Matrix = runtime(Matrix())
    quantized: Matrix = runtime(Matrix())
    scales: Scales = runtime(Scales())


@dataclass(frozen=True)
class DispatchRows(Pass):
    """Reads each token's row once, and writes it to all its places."""

    kind = "moe_dispatch"
    kernel = "rows:DispatchRowsKernel"

    recipe: str


class Swiglu(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + offset)`, where g is at most `limit`, and so is |u|."""

    limit: float = float("inf")
    alpha: float = 1.0
    offset: float = 0.0
    gradient_limit: float = float("inf")
    """Above it, g and |u| get no gradient. It is `limit`, or just below."""


@dataclass(frozen=True)
class Activating(Pass):
    """`source` is the activation's input. A backward also takes the other three arguments."""

    activation: str
    interleaved: bool = False
    swiglu: Swiglu = runtime(Swiglu())
    grad: Matrix = runtime(Matrix())
    weights: Address = runtime(0)
    dots: Address = runtime(0)


@dataclass(frozen=True)
class ActivateRows(Activating):
    """For activations that no epilogue has."""

    kind = "moe_activation"
    kernel = "rows:ActivateRowsKernel"


@dataclass(frozen=True)
class ActivateRowsBackward(Activating):
    """As `RoutedActivationBackward`, with one share of `dots`. `width` is the activation's."""

    kind = "moe_activation_backward"
    kernel = "rows:ActivateRowsBackwardKernel"


class Tiling(NamedTuple):
    spans: Address = 0
    """Of each tile, its first place and the end of its expert's."""
    ends: Address = 0
    """Of each expert, as if all tiles were full."""
    tiles: int = 0
    """At most."""


@dataclass(frozen=True)
class CutTiles(Routed):
    """Fills `tiling`."""

    kind = "moe_cut_tiles"
    kernel = "tiles:CutTilesKernel"

    tiling: Tiling = runtime(Tiling())


@dataclass(frozen=True)
class Tiles(Pass):
    """Also gives each tile's transpose in e4m3, if it has an address. 128 lines share a scale."""

    _: KW_ONLY
    tiling: Tiling = runtime(Tiling())
    transposed: Address = runtime(0)
    transposed_scales: Address = runtime(0)


@dataclass(frozen=True)
class TransposeTokens(Tiles):
    """Gives only the transposes, of each place's token times any `weights[route]`."""

    kind = "moe_transpose"
    kernel = "tiles:TransposeTokensKernel"

    weights: Address = runtime(0)


@dataclass(frozen=True)
class ActivateTiles(Activating, Tiles):
    kind = "moe_quantize_activation"
    kernel = "tiles:ActivateTilesKernel"


@dataclass(frozen=True)
class ActivateTilesBackward(ActivateTiles):
    """Of the weighted gradient of `source`. Each strip of 128 columns has a share of `dots`."""

    kind = "moe_quantize_activation_backward"
    kernel = "tiles:ActivateTilesBackwardKernel"
