"""Stores nothing."""

from ....specs.gemm import parts
from ..tile import OutputTile
from .step import Step


class Discard(Step[parts.Discard]):
    is_lazy = True

    def apply(self, tile: OutputTile) -> None:
        pass
