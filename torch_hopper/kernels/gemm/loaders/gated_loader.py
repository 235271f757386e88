"""A gated layer's weight. Each half of a tile is a place along one more dimension of its matrix."""

from .tma_loader import TmaLoader


class GatedLoader(TmaLoader):
    pass
