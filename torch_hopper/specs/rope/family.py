"""The RoPE kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..base import FLOATS, Spec
from ..family import Family
from . import kernels


def _ropes(dtypes: Iterable[str]) -> Iterator[Spec]:
    for dtype, interleaved in product(dtypes, (False, True)):
        yield from (kernels.Rope(dtype, interleaved), kernels.RopeNormBackward(dtype, interleaved))


FAMILY = Family([kernels], core=lambda: _ropes(["bfloat16"]), rest=lambda: _ropes(FLOATS))
