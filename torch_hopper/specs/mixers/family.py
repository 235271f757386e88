"""The mixers' kernels that are built ahead."""

from ..family import Family
from . import delta_rule, outside

FAMILY = Family(
    [delta_rule, outside],
    core=lambda: [*delta_rule.core(), outside.ZeroOutside()],
    rest=lambda: [*delta_rule.rest()],
    forecast=delta_rule.forecast,
)
