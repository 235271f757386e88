"""Tile schedulers. Each finds the tile that an index stands for."""
