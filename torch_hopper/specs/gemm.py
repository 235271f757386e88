"""GEMM kernels. One is a composition of the parts in `gemm_parts.py`."""

from dataclasses import KW_ONLY, dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from .base import FLOAT8, FLOATS, HALVES, INT8, ITEM_BYTES, SHARED_BYTES, Spec, runtime
from .gemm_parts import GATED, UNGATED, Batched, Loader, MainLoop, Matrix, Output, Scheduler, Step

MAX_SIZE = 2**30 - 2**20
BLOCK_BYTES = 128
"""How much of K a stage holds. For 8-bit operands, that is also one scale block."""


class Problem(NamedTuple):
    m: int = 0
    n: int = 0
    """Under a gate, the width of each half."""
    k: int = 0
    batches: int = 1
    """Or groups, or GEMMs of a list."""


class Raster(NamedTuple):
    """How tiles are dealt to CTAs."""

    clusters: int = 0
    cluster_rows: int = 1
    """Tiles of a cluster, one above the other. They share B."""
    cluster_columns: int = 1
    band: int = 8
    """Clusters sweep the output in bands of this many of their tiles, to reuse the L2."""
    bands_of_columns: int = 0
    splits: int = 1
    """The parts of K, each of which gives one batch of the output."""
    streams_a: int = 0
    """Whether the L2 gives up A first, as nothing reads it again. Likewise for B."""
    streams_b: int = 0
    prefetches_b: int = 0
    """Whether B's first blocks go to the L2 while the kernel before still runs."""


class Tiling(NamedTuple):
    """Each warpgroup accumulates `strips` MMAs of 64 rows by `columns`."""

    warpgroups: int
    strips: int
    columns: int
    ping_pong: bool = False
    """Warpgroups take whole tiles in turns, which hides their epilogues, and do not share one."""

    @property
    def sharing_warpgroups(self) -> int:
        return 1 if self.ping_pong else self.warpgroups

    @property
    def rows(self) -> int:
        return 64 * self.strips * self.sharing_warpgroups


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


@dataclass(frozen=True)
class Gemm(Spec):
    kind = "gemm"
    family = "gemm"
    kernel = "gemm:GemmKernel"

    a: Loader
    b: Loader
    epilogue: tuple[Step, ...]
    scheduler: Scheduler = Batched()
    main_loop: MainLoop = MainLoop()
    tile: str = ""
    """One of `tiles`, once `gemm_rules` has chosen."""
    problem: Problem = runtime(Problem())
    raster: Raster = runtime(Raster())

    def parts(self) -> Any:
        return self.a, self.b, *self.epilogue, self.scheduler, self.main_loop

    @property
    def output(self) -> Output:
        last = self.epilogue[-1]
        assert isinstance(last, Output)
        return last

    @property
    def out_dtype(self) -> str:
        return self.output.dtype

    @property
    def tiling(self) -> Tiling:
        return TILINGS[self.tile]

    @property
    def tile_width(self) -> int:
        """The columns of the output that a tile covers."""
        return self.tiling.columns // self.b.halves

    @property
    def block_k(self) -> int:
        return BLOCK_BYTES // ITEM_BYTES[self.a.dtype]

    @property
    def stages(self) -> int:
        """As many as leave each warp the slots that it would like, unless stages are scarce."""
        tiling = self.tiling
        stage = BLOCK_BYTES * (tiling.rows + tiling.columns) + self.main_loop.stage_bytes(tiling)
        room = SHARED_BYTES - 1024 - sum(part.shared_bytes for part in self.parts())
        most, fewest = ((room - n * 8192 * tiling.warpgroups) // stage for n in self.output.slots)
        enough = self.scheduler.ping_pong_stages if tiling.ping_pong else 4
        return min(fewest if fewest >= enough else most, 8)

    @property
    def tiles(self) -> tuple[str, ...]:
        """The tilings that all its parts can use."""
        tiles = self.main_loop.tiles(self.a.dtype)
        for part in self.parts():
            tiles = part.usable(tiles)
        return tiles

    @property
    def is_linear(self) -> bool:
        return all(step.is_linear for step in self.epilogue)

    @property
    def can_split(self) -> bool:
        return self.scheduler.can_split and self.is_linear

    @property
    def partial_dtype(self) -> str:
        """Of the parts of a split K."""
        return "int32" if self.out_dtype == "int32" else "float32"

    def with_output(self, **changes: Any) -> "Gemm":
        return replace(self, epilogue=(*self.epilogue[:-1], replace(self.output, **changes)))

    def relatives(self) -> list[Spec]:
        forms = [self, self.with_output(dtype=self.partial_dtype)] if self.can_split else [self]
        tiled = [replace(form, tile=tile) for form in forms for tile in self.tiles]
        return list(dict.fromkeys([*tiled, *[SplitSum(self.out_dtype)] * self.can_split]))

    def validate(self) -> None:
        super().validate()
        steps, dtypes = self.epilogue, {self.a.dtype, self.b.dtype}
        outputs = [isinstance(step, Output) for step in steps]
        self.require(
            outputs[-1:] == [True] and sum(outputs) == 1, "only the last step is an output"
        )
        self.require(len(set(map(type, steps))) == len(steps), "a step is listed twice")
        is_pair = len(dtypes) == 1 or dtypes <= {*FLOAT8} or dtypes <= {*INT8}
        self.require(is_pair, "the tensor cores take no such pair of operands")
        is_exact = self.a.dtype in INT8 and len(steps) == 1
        self.require(is_exact or self.out_dtype != "int32", "int32 holds only plain integer sums")
        for part in self.parts():
            part.check(self)
        self.require(self.tile in self.tiles, f"its tile must be one of {list(self.tiles)}")


@dataclass(frozen=True)
class Elementwise(Spec):
    """Over matrices of `problem.m` by `problem.n`, whose rows are padded to whole vectors."""

    family = "gemm"

    _: KW_ONLY
    problem: Problem = runtime(Problem())
    out: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class SplitSum(Elementwise):
    """Adds the parts of a GEMM whose K was split, in a fixed order."""

    kind = "gemm_split_sum"
    kernel = "elementwise:SplitSumKernel"
    choices = MappingProxyType({"out_dtype": (*FLOATS, "int32")})

    out_dtype: str
    partials: Matrix = runtime(Matrix())
    splits: int = runtime(0)


@dataclass(frozen=True)
class ActivationGradient(Elementwise):
    kind = "activation_gradient"
    kernel = "elementwise:ActivationGradientKernel"
    choices = MappingProxyType({"dtype": HALVES, "activation": (*UNGATED, *GATED)})

    dtype: str
    activation: str
    grad_out: Matrix = runtime(Matrix())
    preact: Matrix = runtime(Matrix())
