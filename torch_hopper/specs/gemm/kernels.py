"""GEMM kernels. One is a composition of the parts in `parts.py`."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

from ..base import (
    FLOAT8,
    FLOATS,
    HALVES,
    INT8,
    ITEM_BYTES,
    SHARED_BYTES,
    Address,
    Long,
    Spec,
    ceil_div,
    runtime,
    snake_case,
)
from .parts import (
    GATED,
    UNGATED,
    Activation,
    ActivationBackward,
    Addend,
    Batched,
    Bias,
    Dequantize,
    GatedLoader,
    Loader,
    MainLoop,
    Matrix,
    Output,
    SavePreact,
    Scale,
    Scales,
    Scheduler,
    Step,
    Store,
    TmaLoader,
    UnalignedStore,
    ZeroRest,
)
from .tilings import TILINGS, Tiling

MAX_SIZE = 2**30 - 2**20
BLOCK_BYTES = 128
"""How much of K a stage holds. For 8-bit operands, that is also one scale block."""
FEW_ROWS, THIN = 16, 32


class Problem(NamedTuple):
    m: int = 0
    n: int = 0
    """Under a gate, the width of each half."""
    k: int = 0
    batches: int = 1
    """Or groups, or GEMMs of a list."""


class Raster(NamedTuple):
    """How tiles are assigned to CTAs."""

    clusters: int = 0
    cluster_rows: int = 1
    """Tiles of a cluster, one above the other. They share B. Only pairs fetch their tiles."""
    cluster_columns: int = 1
    band: int = 8
    """Clusters sweep the output in bands of this many of their tiles, to reuse the L2."""
    bands_of_columns: int = 0
    splits: int = 1
    """Split-K: each part of K gives one batch of the output."""
    streams_a: int = 0
    """Whether the L2 evicts A first, as nothing reads it again. Likewise for B."""
    streams_b: int = 0


_USUAL_PARTS = TmaLoader, GatedLoader, Batched, MainLoop
_USUAL_STEPS = Scale, Addend, Bias, Dequantize, ZeroRest, SavePreact, Activation, Store
"""A name in a profiler leaves these out."""
_FOR_TOKENS = "64x192p", "64x96p"
"""These tiles fit a wave to a number of tokens. Weights' gradients and split-K go without."""


def is_pair(*dtypes: str) -> bool:
    return any({*dtypes} <= {*kind} for kind in (dtypes[:1], FLOAT8, INT8))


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
    """One of `tiles`, once `rules.choose` has chosen."""
    problem: Problem = runtime(Problem())
    raster: Raster = runtime(Raster())

    def parts(self) -> Any:
        return self.a, self.b, *self.epilogue, self.scheduler, self.main_loop

    def _telling_words(self) -> Iterator[str]:
        """A layout other than a linear layer's "nt" is named as in BLAS, on row-major matrices."""
        yield from (self.a.dtype, self.b.dtype, self.out_dtype, self.tile)
        layout = "nt"[self.a.transposed] + "tn"[self.b.transposed]
        yield from [layout] * (layout != "nt")
        for part in self.parts():
            if type(part) not in _USUAL_PARTS + _USUAL_STEPS:
                yield snake_case(type(part).__name__).removesuffix("_loader").removesuffix("_loop")
            if isinstance(part, Activation | ActivationBackward):
                yield part.name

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
        return self.line_bytes(self.b) // ITEM_BYTES[self.b.dtype]

    @property
    def block_cycles(self) -> int:
        return self.main_loop.block_cycles(self.tiling)

    def line_bytes(self, loader: Loader) -> int:
        """Of one block of K, in a row of A or a column of B."""
        return self.main_loop.depth * self.tiling.depth * BLOCK_BYTES // loader.compression

    @property
    def staged_columns(self) -> int:
        """A transposed B has whole panels, as TMA takes as long for half of one."""
        columns = self.tiling.columns
        return 64 * ceil_div(columns, 64) if self.b.transposed and columns > 64 else columns

    @property
    def operand_bytes(self) -> tuple[int, int]:
        """Of A and of B in a stage."""
        sides = (self.a, self.tiling.rows), (self.b, self.staged_columns)
        a, b = (lines * self.line_bytes(x) + x.extra_bytes(lines) for x, lines in sides)
        return a, b

    @property
    def stages(self) -> int:
        """The output gets all its staging slots if enough stages remain, and else its minimum."""
        tiling = self.tiling
        stage = sum(self.operand_bytes) + self.main_loop.stage_bytes(tiling)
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
        has_fewer = self.a.transposed or self.out_dtype == "float32"
        return tuple(tile for tile in tiles if not (has_fewer and tile in _FOR_TOKENS))

    @property
    def ignores_overhang(self) -> bool:
        """Whether a tile's results past the end of M or N may be anything."""
        return self.scheduler == Batched() and not any(x.reads_overhang for x in self.epilogue)

    @property
    def is_linear(self) -> bool:
        return all(step.is_linear for step in self.epilogue)

    @property
    def can_split(self) -> bool:
        is_allowed = self.scheduler.can_split and self.b.can_split
        return is_allowed and self.is_linear and isinstance(self.output, Store)

    @property
    def is_plain(self) -> bool:
        """Whether it is linear, and stores each element once."""
        return self.can_split and type(self.output) is Store

    @property
    def partial_dtype(self) -> str:
        """Of the partial sums of split-K."""
        return "int32" if self.out_dtype == "int32" else "float32"

    def with_output(self, **changes: Any) -> "Gemm":
        return replace(self, epilogue=(*self.epilogue[:-1], replace(self.output, **changes)))

    @property
    def has_unaligned_form(self) -> bool:
        """Whether `UnalignedStore` can take the place of its `Store`."""
        return self.is_plain and self.out_dtype == self.a.dtype and self.main_loop == MainLoop()

    def unaligned(self) -> "Gemm":
        output = UnalignedStore(self.out_dtype, matrix=self.output.matrix)
        return replace(self, epilogue=(*self.epilogue[:-1], output))

    @property
    def has_few_rows_form(self) -> bool:
        """Whether `FewRows` can take its place."""
        is_dense_in_k = not (self.a.transposed or self.b.transposed or self.a.dtype in INT8)
        is_usual_loop = self.main_loop.depth == 1 and not self.main_loop.has_scales
        return is_dense_in_k and self.is_plain and is_usual_loop

    @property
    def has_unfused_form(self) -> bool:
        """Whether a plain GEMM and `Activate` can take its place, if it has an activation."""
        is_dense_in_k = not (self.a.transposed or self.b.transposed)
        is_stored = self.scheduler == Batched() and isinstance(self.output, Store)
        return is_dense_in_k and self.a.dtype in HALVES and is_stored

    def variants(self) -> list[Spec]:
        forms, others = [self], list[Spec]([CopyRows()])
        if self.can_split:
            forms.append(self.with_output(dtype=self.partial_dtype))
            others.append(SplitSum(self.out_dtype))
        if self.has_unaligned_form:
            forms.append(self.unaligned())
            others += [Thin(self.a.dtype)] * (self.a.dtype in HALVES and not self.a.transposed)
        if self.has_few_rows_form:
            others.append(FewRows(self.a.dtype, self.b.dtype))
        for step in self.epilogue:
            if isinstance(step, Activation) and self.has_unfused_form:
                steps = Scale(), Addend(), Bias(), self.output
                others += Gemm(self.a, self.a, steps).variants()
                others.append(Activate(self.a.dtype, step.name))
        tiled = [replace(form, tile=tile) for form in forms for tile in form.tiles]
        return list(dict.fromkeys([*tiled, *others]))

    def validate(self) -> None:
        super().validate()
        steps = self.epilogue
        outputs = [isinstance(step, Output) for step in steps]
        self.require(
            outputs[-1:] == [True] and sum(outputs) == 1, "only the last step is an output"
        )
        self.require(len(set(map(type, steps))) == len(steps), "a step is listed twice")
        self.require(is_pair(self.a.dtype, self.b.dtype), "the tensor cores take no such pair")
        is_exact = self.a.dtype in INT8 and len(steps) == 1
        self.require(is_exact or self.out_dtype != "int32", "int32 holds only plain integer sums")
        for part in self.parts():
            part.check(self)
        self.require(self.tile in self.tiles, f"its tile must be one of {list(self.tiles)}")


class Elements(NamedTuple):
    """A matrix with any alignment. Its dense dimension is K for an operand, and otherwise N."""

    address: Address = 0
    stride: Long = 0
    dtype: int = 0
    """An index into `FLOATS`, for all but the operands."""


@dataclass(frozen=True)
class FewRows(Spec):
    """`alpha * row scale * column scale * a @ b + beta * addend + bias`, for up to `FEW_ROWS`."""

    kind = "gemm_few_rows"
    family = "gemm"
    kernel = "few_rows:FewRowsKernel"
    choices = MappingProxyType(dict.fromkeys(("a_dtype", "b_dtype"), (*HALVES, *FLOAT8)))

    a_dtype: str
    b_dtype: str
    problem: Problem = runtime(Problem())
    access: int = runtime(16)
    """The bytes of one load: a power of 2 that divides the operands' addresses and rows."""
    a: Elements = runtime(Elements())
    b: Elements = runtime(Elements())
    out: Elements = runtime(Elements())
    addend: Elements = runtime(Elements())
    bias: Elements = runtime(Elements())
    alpha: float = runtime(1.0)
    beta: float = runtime(0.0)
    row_scales: Scales = runtime(Scales())
    column_scales: Scales = runtime(Scales())

    def validate(self) -> None:
        super().validate()
        self.require(is_pair(self.a_dtype, self.b_dtype), "the tensor cores take no such pair")


@dataclass(frozen=True)
class Thin(Spec):
    """`alpha * a @ b + bias`, where K and N are multiples of 8 up to `THIN`. Rows are aligned."""

    kind = "gemm_thin"
    family = "gemm"
    kernel = "thin:ThinKernel"
    choices = MappingProxyType({"dtype": HALVES})

    dtype: str
    problem: Problem = runtime(Problem())
    a: Elements = runtime(Elements())
    b: Elements = runtime(Elements())
    b_k_stride: Long = runtime(0)
    out: Elements = runtime(Elements())
    bias: Elements = runtime(Elements())
    alpha: float = runtime(1.0)


@dataclass(frozen=True)
class Elementwise(Spec):
    """Over matrices of `problem.m` by `problem.n`, whose rows are padded to whole vectors."""

    family = "gemm"

    _: KW_ONLY
    problem: Problem = runtime(Problem())
    out: Matrix = runtime(Matrix())

    def variants(self) -> list[Spec]:
        return list(dict.fromkeys([self, CopyRows()]))


@dataclass(frozen=True)
class SplitSum(Elementwise):
    """Adds the partial sums of split-K, in a fixed order."""

    kind = "gemm_split_sum"
    kernel = "elementwise:SplitSumKernel"
    choices = MappingProxyType({"out_dtype": (*FLOATS, "int32")})

    out_dtype: str
    partials: Matrix = runtime(Matrix())
    splits: int = runtime(0)


@dataclass(frozen=True)
class CopyRows(Elementwise):
    """Pads rows with zeros, or trims them. They count 16-bit units, and may start anywhere.

    `problem.n` is the most that one spans in `out`, from the start of its first vector.
    """

    kind = "gemm_copy_rows"
    kernel = "elementwise:CopyRowsKernel"

    source: Matrix = runtime(Matrix())
    source_width: int = runtime(0)
    out_width: int = runtime(0)


@dataclass(frozen=True)
class ActivationGradient(Elementwise):
    kind = "activation_gradient"
    kernel = "elementwise:ActivationGradientKernel"
    choices = MappingProxyType({"dtype": HALVES, "activation": (*UNGATED, *GATED)})

    dtype: str
    activation: str
    grad_out: Matrix = runtime(Matrix())
    preact: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class Activate(Elementwise):
    """For a layer whose GEMM cannot apply the activation."""

    kind = "activation"
    kernel = "elementwise:ActivateKernel"
    choices = ActivationGradient.choices

    dtype: str
    activation: str
    preact: Matrix = runtime(Matrix())
