"""A gated layer's weight. One piece of a tile is the gate's, and one the other half's."""

from ...common.dsl import Value
from ..work import Work
from .tma_loader import TmaLoader


class GatedLoader(TmaLoader):
    def piece_coordinates(self, work: Work, strided: Value, piece: Value) -> list[Value]:
        return self.layout.coordinates(work, self._inside(strided), half=piece)
