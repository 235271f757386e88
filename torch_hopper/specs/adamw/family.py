"""The kernels of AdamW that are built ahead."""

from collections.abc import Iterable
from itertools import product

from ..base import FLOATS, HALVES, Spec
from ..family import Family
from . import kernels


def _steps(dtypes: Iterable[str]) -> list[Spec]:
    passes = product((kernels.AdamWSquares, kernels.AdamWUpdate), dtypes)
    return [kernels.AdamWTable(), *(kind(dtype) for kind, dtype in passes)]


FAMILY = Family(
    [kernels],
    core=lambda: _steps(["bfloat16", "float32"]),
    rest=lambda: [
        *_steps(FLOATS),
        *(kernels.AdamWUpdate(dtype, stochastic=True) for dtype in HALVES),
    ],
)
