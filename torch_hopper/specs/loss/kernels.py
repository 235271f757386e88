"""The kernels around the GEMMs of the loss, and how its work is divided.

Tokens that count come first, in their `order`. Only the device knows how many they are.
"""

from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOATS, Address, Long, Spec, runtime
from ..gemm.parts import STATISTICS, Count, Matrix

METRICS = (*STATISTICS, "is_top1")
"""The last is 1 where the target is the first of the largest logits, as `argmax` has it."""


@dataclass(frozen=True)
class OrderTokens(Spec):
    """Its outputs are int32. A column is -1 for a target outside the vocabulary."""

    kind = "loss_order_tokens"
    family = "loss"
    kernel = "order_tokens:OrderTokensKernel"

    tokens: int = runtime(0)
    targets: Address = runtime(0)
    is_long: int = runtime(0)
    ignore_index: Long = runtime(0)
    vocabulary: int = runtime(0)
    order: Address = runtime(0)
    columns: Address = runtime(0)
    count: Address = runtime(0)


@dataclass(frozen=True)
class MoveRows(Spec):
    """Adds the batches of a matrix, scales its rows and rounds. Rows past the count become zeros.

    A gather fills them with its first row instead, if it has one.
    Each of `count`, `gathers`, `scatters` and `scales` may be absent. Rows are whole vectors of 8.
    """

    kind = "loss_move_rows"
    family = "loss"
    kernel = "move_rows:MoveRowsKernel"
    choices = MappingProxyType({"dtype": FLOATS, "out_dtype": FLOATS})

    dtype: str
    out_dtype: str
    rows: int = runtime(0)
    width: int = runtime(0)
    batches: int = runtime(1)
    source: Matrix = runtime(Matrix())
    out: Matrix = runtime(Matrix())
    count: Count = runtime(Count())
    gathers: Address = runtime(0)
    scatters: Address = runtime(0)
    scales: Address = runtime(0)
    scale_stride: int = runtime(1)


@dataclass(frozen=True)
class AddRows(Spec):
    """Adds each row of `source` to its token's row of `table`. Rows are whole vectors of 8."""

    kind = "loss_add_rows"
    family = "loss"
    kernel = "add_rows:AddRowsKernel"
    choices = MappingProxyType({"dtype": FLOATS})

    dtype: str
    rows: int = runtime(0)
    width: int = runtime(0)
    table_rows: int = runtime(0)
    padding: int = runtime(-1)
    tokens: Address = runtime(0)
    """int32, and sorted."""
    order: Address = runtime(0)
    """int64: the row of each."""
    source: Matrix = runtime(Matrix())
    table: Matrix = runtime(Matrix())


class Summaries(NamedTuple):
    """What `Summarise` has left of a chunk of tokens."""

    rows: int = 0
    vocabulary: int = 0
    counted: Count = Count()
    order: Address = 0
    targets: Address = 0
    picked: Address = 0
    address: Address = 0


@dataclass(frozen=True)
class RowTotals(Spec):
    """Adds up each row's summaries. Its results go to the token's own place in `out`."""

    family = "loss"

    _: KW_ONLY
    has_metrics: bool = False
    """As in `Summarise`. Its results are then `METRICS`."""
    summaries: Summaries = runtime(Summaries())
    out: Address = runtime(0)


@dataclass(frozen=True)
class TokenStatistics(RowTotals):
    kind = "loss_statistics"
    kernel = "row_totals:TokenStatisticsKernel"


@dataclass(frozen=True)
class TokenLosses(RowTotals):
    """After `Exponentiate`. It also writes each row's factor, and the target's element."""

    kind = "loss_cross_entropy"
    kernel = "row_totals:TokenLossesKernel"

    references: Address = runtime(0)
    raised: Address = runtime(0)
    exponentials: Matrix = runtime(Matrix())
    factors: Address = runtime(0)
    is_mean: int = runtime(0)
    z_loss: float = runtime(0.0)
    logit_scale: float = runtime(1.0)
    softcap: float = runtime(0.0)
