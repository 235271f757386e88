"""The RoPE kernels that are built ahead."""

from collections.abc import Iterable, Iterator
from itertools import product

from ..base import FLOATS, Spec
from ..family import Family
from . import kernels

_BOTH = False, True


def _ropes(*choices: Iterable) -> Iterator[Spec]:
    for fields in product(*choices):
        yield from (kernels.Rope(*fields), kernels.RopeNormBackward(*fields))


def _core() -> Iterator[Spec]:
    yield from _ropes(["bfloat16"], _BOTH, _BOTH)
    yield from _ropes(["bfloat16"], _BOTH, [False], [True])


FAMILY = Family([kernels], _core, lambda: _ropes(FLOATS, _BOTH, _BOTH, _BOTH))
