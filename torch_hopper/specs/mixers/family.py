"""The mixers' kernels that are built ahead."""

from ..family import Family

FAMILY = Family([])
