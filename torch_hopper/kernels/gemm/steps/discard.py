"""Stores nothing."""

from ....specs import gemm_parts
from ..tile import OutputTile
from .step import Step


class Discard(Step[gemm_parts.Discard]):
    is_lazy = True

    def apply(self, tile: OutputTile) -> None:
        pass
