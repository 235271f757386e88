"""The kernels of AdamW. `kernels/adamw` opens with how they divide a step."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..base import FLOATS, HALVES, Address, Long, Spec, runtime

TILE = 2**14
"""So many elements of one weight go to a CTA."""
ENTRY_BYTES = 64
ENTRIES_PER_LAUNCH = 64
"""Their columns fill the 4 KiB of a kernel's arguments."""
_COLUMN = (0,) * ENTRIES_PER_LAUNCH


@dataclass(frozen=True)
class AdamWTable(Spec):
    """Writes some entries of a table, and counts a step for each, unless `found_inf` is set."""

    kind = "adamw_table"
    family = "adamw"
    kernel = "table:WriteTable"

    entries: Address = runtime(0)
    count: int = runtime(0)
    first_key: int = runtime(0)
    """Of the random numbers. Each entry has the next one."""
    log_beta1: float = runtime(0.0)
    log_beta2: float = runtime(0.0)
    found_inf: Address = runtime(0)
    weights: tuple[Long, ...] = runtime(_COLUMN)
    grads: tuple[Long, ...] = runtime(_COLUMN)
    exp_avgs: tuple[Long, ...] = runtime(_COLUMN)
    exp_avg_sqs: tuple[Long, ...] = runtime(_COLUMN)
    steps: tuple[Long, ...] = runtime(_COLUMN)
    sizes: tuple[Long, ...] = runtime(_COLUMN)
    first_tiles: tuple[Long, ...] = runtime(_COLUMN)


class Table(NamedTuple):
    entries: Address = 0
    count: int = 0  # type: ignore[assignment]
    tiles: int = 0


@dataclass(frozen=True)
class TilePass(Spec):
    """Over all tiles of a table. Each address among its fields is that of one optional fp32."""

    family = "adamw"
    choices = MappingProxyType({"dtype": FLOATS})

    dtype: str
    table: Table = runtime(Table())
    grad_scale: Address = runtime(0)


@dataclass(frozen=True)
class AdamWSquares(TilePass):
    """The sum of each tile's squared gradients."""

    kind = "adamw_squares"
    kernel = "passes:Squares"

    sums: Address = runtime(0)


@dataclass(frozen=True)
class AdamWUpdate(TilePass):
    kind = "adamw_update"
    kernel = "passes:Update"

    stochastic: bool = False
    found_inf: Address = runtime(0)
    grad_norm: Address = runtime(0)
    max_grad_norm: float = runtime(0.0)
    sign: float = runtime(1.0)
    """Of the gradient."""
    lr: float = runtime(0.0)
    lr_on_device: Address = runtime(0)
    """It takes the place of `lr`."""
    rate1: float = runtime(0.0)
    rate2: float = runtime(0.0)
    """1 - beta, which fp32 holds better than beta."""
    eps: float = runtime(0.0)
    weight_decay: float = runtime(0.0)

    def validate(self) -> None:
        super().validate()
        self.require(self.dtype in HALVES or not self.stochastic, "fp32 is not rounded again")
