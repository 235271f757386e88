"""The kernels around the GEMMs of a mixture of experts.

A *slot* is one of a token's choices, and a *route* is its index among all slots. Sorted by expert,
each route has a *place*: its row in the GEMMs. Dropped routes come last.
"""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import NamedTuple

from .base import HALVES, Address, Spec, runtime
from .gemm_parts import GATED, UNGATED, Matrix, Scales

MAX_EXPERTS = 2048
SORT_WARPS = 16
ROW_RECIPES = ("none", "row", "1x128")


def copies_rows(slots: int, experts: int, inner: int) -> bool:
    """Whether tokens are copied to their places, and not gathered by the GEMMs.

    Gathering slows a GEMM by up to a quarter, unless the weights' bytes bound it. From this width
    of the first layer on, the copy costs less.
    """
    return inner >= 1280 and slots >= 128 * experts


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
class Rows(Routed):
    """Gives a row for each place. With a `recipe`, `quantized` and `scales` take it in e4m3."""

    choices = MappingProxyType(
        {"dtype": HALVES, "recipe": ROW_RECIPES, "activation": (*UNGATED, *GATED)}
    )

    dtype: str
    recipe: str
    _: KW_ONLY
    width: int = runtime(0)
    source: Matrix = runtime(Matrix())
    out: Matrix = runtime(Matrix())
    quantized: Matrix = runtime(Matrix())
    scales: Scales = runtime(Scales())


@dataclass(frozen=True)
class DispatchRows(Rows):
    """Reads each token's row once, and writes it to all its places."""

    kind = "moe_dispatch"
    kernel = "rows:DispatchRowsKernel"


class Swiglu(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + offset)`, where g is at most `limit`, and so is |u|."""

    limit: float = float("inf")
    alpha: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class ActivateRows(Rows):
    """For activations that no epilogue has. `width` is that of the result."""

    kind = "moe_activation"
    kernel = "rows:ActivateRowsKernel"

    activation: str
    interleaved: bool = False
    swiglu: Swiglu = runtime(Swiglu())


@dataclass(frozen=True)
class ActivateRowsBackward(ActivateRows):
    """As `RoutedActivationBackward`, with one share of `dots`. It quantises the gradient."""

    kind = "moe_activation_backward"
    kernel = "rows:ActivateRowsBackwardKernel"

    grad: Matrix = runtime(Matrix())
    weights: Address = runtime(0)
    dots: Address = runtime(0)
