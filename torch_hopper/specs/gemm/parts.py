"""The parts of a GEMM: operand loaders, tile schedulers, main loops and epilogue steps."""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Protocol

from ..base import FLOAT8, FLOATS, HALVES, INT8, Address, Long, Part, runtime
from ..tile_counter import TileCounter
from .tilings import Tiling

UNGATED = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
GATED = {"swiglu": "silu", "geglu": "gelu_tanh", "geglu_exact": "gelu"}
"""Each gated activation, and the function of its gate."""
LIST_ENTRY_WORDS = 8
"""In 64 bits each: the address and stride of A, of B and of the output; m + (n << 32); k."""
LIST_WORKSPACE_BYTES = 4 * 3 * 128
"""For each CTA: three TMA descriptors for each slot of its work queue."""
DOT_COLUMNS = 128
"""The width of the narrowest tile of `RoutedActivationBackward`."""
LOGIT_TILE = 192
SUMMARY_BYTES = 16
STATISTICS = ("shift", "log_sum", "picked", "entropy", "total")
"""Of a token's logits. The shift is their max, but finite; the others are of the shifted logits."""
EXPONENT_AT_REFERENCE, LARGEST_EXPONENT = -40.0, 50.0
"""Of `Exponentiate`, to base 2. A row's factor and the sums of products must fit fp32 too."""
_FEWER_TILES = "128x256", "256x128", "128x128", "128x192p", "128x128p", "64x128p"
"""Only the plain 16-bit GEMM has all tiles, which keeps the kernels few."""


class Matrix(NamedTuple):
    """A batch of matrices with one dense dimension. Strides are in bytes."""

    address: Address = 0
    stride: Long = 0
    batch_stride: Long = 0
    half_stride: Long = 0
    """From the gate to the other half of a gated layer."""


class Scales(NamedTuple):
    """fp32 factors of one 8-bit operand. Strides count elements, and are 0 where it is constant."""

    address: Address = 0
    stride: int = 0
    k_stride: int = 0
    """From one scale block to the next."""
    batch_stride: int = 0


class Count(NamedTuple):
    """A number of rows, as an int32 on the device. This launch has those from `first` on."""

    address: Address = 0
    first: int = 0


class Composition(Protocol):
    """What a part sees of the `Gemm` that it is in."""

    @property
    def a(self) -> "Loader": ...
    @property
    def b(self) -> "Loader": ...
    @property
    def scheduler(self) -> "Scheduler": ...
    @property
    def epilogue(self) -> tuple["Step", ...]: ...
    @property
    def output(self) -> "Output": ...
    @property
    def out_dtype(self) -> str: ...
    def require(self, holds: object, rule: str) -> None: ...


@dataclass(frozen=True)
class GemmPart(Part):
    is_abstract = True
    shared_bytes: ClassVar[int] = 0
    """What it takes from the CTA's arena, beyond a few barriers."""
    only_tiles: ClassVar[tuple[str, ...] | None] = None

    def usable(self, tiles: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(tile for tile in tiles if self.only_tiles is None or tile in self.only_tiles)

    def check(self, gemm: Composition) -> None:
        """States, through `gemm.require`, what it needs of the other parts."""


@dataclass(frozen=True)
class Loader(GemmPart):
    """Brings an operand's tiles into shared memory."""

    is_abstract = True
    choices = MappingProxyType({"dtype": (*HALVES, *FLOAT8, *INT8)})
    halves: ClassVar[int] = 1
    uses_tma: ClassVar[bool] = True
    """Only with TMA can the CTAs of a cluster share an operand."""
    can_split: ClassVar[bool] = True
    compression: ClassVar[int] = 1
    """One of so many elements along K is stored."""

    dtype: str
    transposed: bool = False
    """Its dense dimension is M or N, and not K."""
    matrix: Matrix = runtime(Matrix())

    def extra_bytes(self, lines: int) -> int:
        """What follows its tile of so many rows or columns in a stage. A multiple of 1024."""
        return 0

    def check(self, gemm: Composition) -> None:
        gemm.require(self.dtype in HALVES or not self.transposed, "8-bit operands are dense in K")


@dataclass(frozen=True)
class TmaLoader(Loader):
    pass


@dataclass(frozen=True)
class GatedLoader(Loader):
    """Fills B's tile with the same columns of both halves of a gated layer's weight."""

    halves = 2

    def check(self, gemm: Composition) -> None:
        gemm.require(gemm.a.halves == 1 and not self.transposed, "a gate is a B that is dense in K")
        joins = any(step.joins_halves for step in gemm.epilogue)
        gemm.require(joins, "a gated loader needs a gated activation")


@dataclass(frozen=True)
class PairedLoader(GatedLoader):
    """The same where the halves are two tensors. `matrix` is the gate's."""

    second: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class BlockedLoader(Loader):
    """Each block of K is one batch of its matrix."""

    def check(self, gemm: Composition) -> None:
        super().check(gemm)
        gemm.require(self.dtype in FLOAT8 and gemm.scheduler.divides == "k", "it takes fp8 groups")


@dataclass(frozen=True)
class GatherLoader(Loader):
    """Row i of the dimension that groups divide is row `indices[i]` of its matrix.

    The rows are padded to whole vectors, and less than 2 GiB apart.
    """

    uses_tma = False

    indices: Address = runtime(0)

    def usable(self, tiles: tuple[str, ...]) -> tuple[str, ...]:
        """Gathering along K adds a fixed time to each block, which only the largest tile hides."""
        return ("128x256",) if self.transposed else tiles

    def check(self, gemm: Composition) -> None:
        divided = "k" if self.transposed else "m" if gemm.a is self else None
        gemm.require(gemm.scheduler.divides == divided, "it gathers the rows that groups divide")
        gemm.require(gemm.a.uses_tma or gemm.b.uses_tma, "only one operand is gathered")
        gemm.require(self.dtype in HALVES, "it gathers 16-bit rows")


@dataclass(frozen=True)
class Scheduler(GemmPart):
    """Finds the tile that an index stands for."""

    is_abstract = True
    divides: ClassVar[str] = ""
    """The dimension, "m" or "k", that boundaries on the device divide into groups."""
    can_split: ClassVar[bool] = False
    ping_pong_stages: ClassVar[int] = 5
    """Ping-pong hides the wait for a staging slot, so up to so many stages come before slots."""

    tile_counter: TileCounter = runtime(TileCounter())


@dataclass(frozen=True)
class Batched(Scheduler):
    can_split = True


@dataclass(frozen=True)
class Triangular(Batched):
    """Visits only one triangle of a square output's tiles. A cluster shares B."""

    only_tiles = "128x128p", "64x64p"

    def check(self, gemm: Composition) -> None:
        is_mirrored = isinstance(gemm.output, MirroredStore) and gemm.b.halves == 1
        gemm.require(is_mirrored and gemm.a.dtype in HALVES, "a triangle is 16-bit, and mirrored")


@dataclass(frozen=True)
class Counted(Batched):
    """One GEMM, whose M or K is cut short by a count. Each batch of the output sums a part of K.

    Up to the end of their tile or block, rows past the count are computed too.
    """

    choices = MappingProxyType({"dimension": ("m", "k")})
    can_split, only_tiles = False, ("128x256", "128x192p")

    dimension: str = "m"
    count: Count = runtime(Count())
    accumulates: int = runtime(0)
    """Whether an empty K leaves the output as it is."""


@dataclass(frozen=True)
class GroupedM(Scheduler):
    """Each group of rows has its own B."""

    divides, only_tiles, ping_pong_stages = "m", _FEWER_TILES, 4

    offsets: Address = runtime(0)
    has_rest: int = runtime(1)
    """Whether the rows past the last group become zeros. Otherwise they are left alone."""

    def check(self, gemm: Composition) -> None:
        gemm.require(not gemm.a.transposed, "groups of rows need an A that is dense in K")


@dataclass(frozen=True)
class GroupedK(Scheduler):
    """Each group of K has its own output."""

    divides, only_tiles = "k", _FEWER_TILES

    offsets: Address = runtime(0)

    def check(self, gemm: Composition) -> None:
        are_whole = (x.transposed or isinstance(x, BlockedLoader) for x in (gemm.a, gemm.b))
        gemm.require(all(are_whole), "groups of K cannot be dense in K, unless they are blocks")


@dataclass(frozen=True)
class Listed(Scheduler):
    """Unrelated GEMMs. The matrices of the other parts are only templates for descriptors."""

    shared_bytes = 5120

    table: tuple[Long, ...] = runtime((0,) * LIST_ENTRY_WORDS * 64)
    workspace: Address = runtime(0)

    def usable(self, tiles: tuple[str, ...]) -> tuple[str, ...]:
        return ("128x128",)

    def check(self, gemm: Composition) -> None:
        is_plain = len(gemm.epilogue) == 1 and isinstance(gemm.epilogue[0], Store)
        gemm.require(is_plain and gemm.a.dtype in HALVES, "a list only stores 16-bit products")


@dataclass(frozen=True)
class ShortListed(Listed):
    table: tuple[Long, ...] = runtime((0,) * LIST_ENTRY_WORDS * 4)


@dataclass(frozen=True)
class MainLoop(GemmPart):
    """Accumulates all of K in the tensor cores, which keep about 14 bits of an fp8 sum."""

    has_scales: ClassVar[bool] = False
    depth: ClassVar[int] = 1
    """Its blocks of K are so many times the usual length."""

    def block_cycles(self, tiling: Tiling) -> int:
        """What the tensor cores take for one block."""
        return tiling.depth * tiling.rows * tiling.columns // 32

    def tiles(self, dtype: str) -> tuple[str, ...]:
        if dtype not in HALVES:
            return "128x256", "128x64", "128x192p", "128x128p", "64x128p"
        low = "64x192p", "64x128p", "64x96p", "64x64p", "64x32p"
        return "128x256", "192x192", "128x192p", "128x128p", *low

    def stage_bytes(self, tiling: Tiling) -> int:
        """What a stage holds beside the operands."""
        return 0


@dataclass(frozen=True)
class SummingLoop(MainLoop):
    """Also sums each row of A. Beside a weight's gradient, that is the bias's.

    The tiles of a row take turns at the blocks of K. So `sums` is fp32 [splits, tiles of a row, M
    padded to 8], and is yet to be added up.
    """

    only_tiles = "128x256", "192x192", "128x128p", "64x64p"

    sums: Address = runtime(0)

    def check(self, gemm: Composition) -> None:
        is_dense = gemm.scheduler == Batched() and gemm.b.halves == 1
        gemm.require(is_dense and gemm.a.transposed, "it sums the transposed A of one GEMM")


@dataclass(frozen=True)
class PromotingLoop(MainLoop):
    """Adds each 128 of K to a second accumulator, in fp32."""

    def tiles(self, dtype: str) -> tuple[str, ...]:
        return "256x128", "128x160", "128x128", "128x96", "128x64", "64x128p", "64x96p", "64x64p"

    def check(self, gemm: Composition) -> None:
        is_dense = not isinstance(gemm.scheduler, Listed) and gemm.out_dtype in FLOATS
        gemm.require(gemm.a.dtype not in HALVES and is_dense, "only 8-bit sums of all K promote")


@dataclass(frozen=True)
class BlockScaledLoop(PromotingLoop):
    """Scales each 128 of K as it promotes it.

    Scales that vary by row or by column are dense, aligned, and padded to whole vectors.
    """

    has_scales, only_tiles = True, _FEWER_TILES

    per_column: bool = False
    """Otherwise 128 columns share a scale."""
    rows: Scales = runtime(Scales())
    columns: Scales = runtime(Scales())

    def stage_bytes(self, tiling: Tiling) -> int:
        """A group may start up to three rows into a vector."""
        return 4 * (tiling.rows + 4 + (tiling.columns if self.per_column else 4))


@dataclass(frozen=True)
class Step(GemmPart):
    """A step of the epilogue. It changes a tile's accumulators, or stores them."""

    is_abstract = True
    choices = MappingProxyType({"dtype": (*FLOATS, "int32"), "name": (*UNGATED, *GATED)})
    is_linear: ClassVar[bool] = False
    """Whether it can run on each partial sum of split-K."""
    reads_overhang: ClassVar[bool] = False
    """Whether it depends on the results past the end of M or N, which are then those of zeros."""

    @property
    def joins_halves(self) -> bool:
        return False


@dataclass(frozen=True)
class LowRank(Step):
    """Adds `a @ b`, which are laid out as the operands are, and whose K is `rank`.

    Under a `PairedLoader`, `a` has `rank` columns for `b`, and then as many for `second`.
    """

    is_linear, only_tiles = True, ("128x256", "128x192p", "128x128p", "64x128p")

    a: Matrix = runtime(Matrix())
    b: Matrix = runtime(Matrix())
    second: Matrix = runtime(Matrix())
    rank: int = runtime(0)

    def check(self, gemm: Composition) -> None:
        is_dense = gemm.scheduler == Batched() and gemm.a.dtype in HALVES
        gemm.require(is_dense and gemm.epilogue[0] is self, "it lengthens a 16-bit main loop")


@dataclass(frozen=True)
class Scale(Step):
    is_linear = True

    alpha: float = runtime(1.0)


@dataclass(frozen=True)
class Addend(Step):
    """Adds `beta` times a matrix, if there is one. It is fp32, or of the operands' dtype.

    Beside 8-bit operands it is fp32 or bf16.
    """

    is_linear = True

    matrix: Matrix = runtime(Matrix())
    beta: float = runtime(0.0)
    is_float32: int = runtime(0)

    def check(self, gemm: Composition) -> None:
        is_dense = isinstance(gemm.scheduler, Batched) and gemm.b.halves == 1
        gemm.require(is_dense and gemm.a.dtype not in INT8, "an addend needs batches of floats")


@dataclass(frozen=True)
class BatchScale(Step):
    """Multiplies by the batch's fp32 factor, if there are any."""

    is_linear, only_tiles = True, ("128x256", "128x192p", "128x128p", "64x64p")

    factors: Address = runtime(0)


@dataclass(frozen=True)
class ShiftDiagonal(Step):
    is_linear = True

    shift: float = runtime(0.0)


@dataclass(frozen=True)
class Dequantize(Step):
    """Multiplies by a scale of the row and one of the column."""

    is_linear = True

    rows: Scales = runtime(Scales())
    columns: Scales = runtime(Scales())

    def check(self, gemm: Composition) -> None:
        gemm.require(gemm.b.halves == 1, "the halves of a gate have no scales")


@dataclass(frozen=True)
class Bias(Step):
    """Adds a vector, if there is one. It is fp32, or of 16-bit operands' dtype."""

    is_linear = True

    vectors: Matrix = runtime(Matrix())
    is_float32: int = runtime(0)


@dataclass(frozen=True)
class Gate(Bias):
    """Multiplies by the batch's vector."""

    is_linear, only_tiles = False, ("128x256", "128x128p")


@dataclass(frozen=True)
class ZeroRest(Step):
    """Clears the rows past the last group, whose scales may hold anything."""

    is_linear = True


@dataclass(frozen=True)
class SavePreact(Step):
    """Stores what it is given, in the output's dtype, if it has a matrix."""

    matrix: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class Activation(Step):
    only_tiles = _FEWER_TILES

    name: str

    @property
    def joins_halves(self) -> bool:
        return self.name in GATED

    def check(self, gemm: Composition) -> None:
        gemm.require(gemm.b.halves == 1 + self.joins_halves, "a gate needs a gated loader")


@dataclass(frozen=True)
class Softcap(Step):
    cap: float = runtime(0.0)


@dataclass(frozen=True)
class LogitStep(Step):
    """Takes each row as a token's logits. `targets` holds its int32 column, or a negative one."""

    is_abstract, only_tiles = True, (f"128x{LOGIT_TILE}p",)

    _: KW_ONLY
    targets: Address = runtime(0)

    def check(self, gemm: Composition) -> None:
        gemm.require(
            gemm.scheduler == Counted(dimension="m") and gemm.b.halves == 1, "tokens are counted"
        )


@dataclass(frozen=True)
class Summarise(LogitStep):
    """Writes the target's logit, and four floats for each tile of a row.

    They are the max; the sums of `exp(d)` and `d * exp(d)`, with d from there; and the logits' sum.
    """

    has_metrics: bool = False
    """Whether the target's logit is followed by the largest one before it in its tile."""
    picked: Address = runtime(0)
    summaries: Address = runtime(0)


@dataclass(frozen=True)
class Exponentiate(Summarise):
    """Gives a row's probabilities but for one factor, which is not known yet.

    They count from the row's reference, a logit of its own, and bf16 has the range for that. They
    leave out the target, and include a softcap's derivative. A summary is their max and their sum.
    With `has_metrics` it goes on with their sum weighted by their exponents, and the logits' sum.

    A row that outgrows the range notes its max in `raised` and the count in `repeat`, so that a
    second launch with `is_repeat` has work to do.
    """

    references: Address = runtime(0)
    """The summaries of each row's first tile."""
    raised: Address = runtime(0)
    repeat: Address = runtime(0)
    is_repeat: int = runtime(0)

    def check(self, gemm: Composition) -> None:
        super().check(gemm)
        gemm.require(gemm.out_dtype == "bfloat16", "only bf16 has the range")


@dataclass(frozen=True)
class SoftmaxGradient(LogitStep):
    """Gives the gradient of the sums from that of `STATISTICS`, which lie at each row's `order`."""

    order: Address = runtime(0)
    statistics: Address = runtime(0)
    gradients: Address = runtime(0)
    first_column: int = runtime(0)
    scale: float = runtime(1.0)


@dataclass(frozen=True)
class Output(Step):
    """The last step."""

    is_abstract = True
    slots: ClassVar[tuple[int, int]] = 1, 2
    """How many panels each warp must be able to stage, and how many it would like to."""
    is_transposed: ClassVar[bool] = False
    """Whether the rows of its matrix are the product's columns."""
    takes_whole_rows: ClassVar[bool] = False
    """Whether one tile must span the product's width."""

    dtype: str
    _: KW_ONLY
    matrix: Matrix = runtime(Matrix())


@dataclass(frozen=True)
class Store(Output):
    is_linear = True


@dataclass(frozen=True)
class MirroredStore(Store):
    """Stores each tile in both triangles."""

    @property
    def slots(self) -> tuple[int, int]:  # type: ignore[override]
        return (2, 2) if self.dtype in HALVES else (4, 4)

    def check(self, gemm: Composition) -> None:
        gemm.require(isinstance(gemm.scheduler, Triangular), "only a triangle is mirrored")


@dataclass(frozen=True)
class Discard(Output):
    """After a step that has outputs of its own."""


@dataclass(frozen=True)
class UnalignedStore(Output):
    """For rows that TMA cannot address. Ping-pong hides its longer time."""

    only_tiles, slots, is_linear = ("128x192p", "128x128p", "64x64p"), (1, 1), True

    def check(self, gemm: Composition) -> None:
        is_dense = isinstance(gemm.scheduler, Batched) and gemm.b.halves == 1
        gemm.require(is_dense and self.dtype in HALVES, "it stores batches of 16-bit results")


@dataclass(frozen=True)
class ActivationBackward(Output):
    """Takes the accumulators as the gradient of an activation's output, and reads its input.

    It stores the gradient of each half of that input, and then the activation's output, one
    `half_stride` apart.
    """

    only_tiles, slots = ("128x192p", "128x128p", "64x128p"), (3, 3)

    name: str
    preact: Matrix = runtime(Matrix())

    def check(self, gemm: Composition) -> None:
        is_alone = not any(isinstance(step, SavePreact) for step in gemm.epilogue)
        gemm.require(self.dtype in HALVES and is_alone, "the gradient is 16-bit, and stored alone")


@dataclass(frozen=True)
class RoutedActivationBackward(ActivationBackward):
    """Each row was weighted after the next layer. So are its results here, by `weights[route]`.

    The weight's own gradient is the dot product of the accumulators and the activation. A tile
    writes its share to `dots[route, column // DOT_COLUMNS]`.
    """

    routes: Address = runtime(0)
    weights: Address = runtime(0)
    dots: Address = runtime(0)

    def check(self, gemm: Composition) -> None:
        super().check(gemm)
        gemm.require(gemm.scheduler == GroupedM(), "routes are in groups of rows")
