"""Gives `FlopCounterMode` the FLOPs that the ops state."""

from functools import cache, partial
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from ..runtime.declarations import Op


@cache
def register() -> None:
    """Call it before a `FlopCounterMode` is created, which copies the formulas."""
    for call in Op.with_method("flops"):
        register_flop_formula(call.op.overloadpacket, get_raw=True)(partial(_flops, call))


def _flops(call: type, *args: Any, out_val: Any = None, **options: Any) -> int:
    return call(*args, **options).flops()
