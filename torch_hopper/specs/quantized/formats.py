"""How checkpoints store quantised weights."""

from typing import NamedTuple

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""Quantiles of the normal distribution, as QLoRA (arXiv:2305.14314) lists them."""
_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
NESTED_GROUP = 256
"""So many scales share a scale of their own, under double quantisation."""


class Format(NamedTuple):
    values: tuple[float, ...] = ()
    """Of the 16 codes of a 4-bit format."""
    shifts: tuple[int, ...] = (0,)
    """Where each element lies in its byte."""
    group: int | None = None
    """The elements of a row that share a scale. None where the scales' shape tells."""
    group_rows: int = 1
    has_exponents: bool = False
    """Whether a scale is a byte that stands for `2 ** (byte - 127)`, and not fp32."""

    @property
    def per_byte(self) -> int:
        return len(self.shifts)


FORMATS = {
    "nf4": Format(_NF4, (4, 0)),
    "mxfp4": Format(_E2M1, (0, 4), group=32, has_exponents=True),
    "e4m3": Format(group=128, group_rows=128),
}
