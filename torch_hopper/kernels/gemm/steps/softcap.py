"""`cap * tanh(x / cap)`."""

from ....specs.gemm import parts
from ...common import ptx
from ..tile import OutputTile
from .step import Step


class Softcap(Step[parts.Softcap]):
    def apply(self, tile: OutputTile) -> None:
        inverse = ptx.reciprocal(self.part.cap)
        tile.update(lambda value: ptx.rounded_mul(ptx.tanh(value * inverse), self.part.cap))
