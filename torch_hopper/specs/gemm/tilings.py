"""How the warpgroups of a GEMM divide a tile."""

from typing import NamedTuple


class Tiling(NamedTuple):
    """Each warpgroup accumulates `strips` MMAs of 64 rows by `columns`."""

    warpgroups: int
    strips: int
    columns: int
    ping_pong: bool = False
    """Each warpgroup takes a whole tile, so its epilogue hides behind the other's main loop."""
    depth: int = 1
    """Its blocks of K are so many times the usual length, as each block costs a fixed time too."""

    @property
    def sharing_warpgroups(self) -> int:
        return 1 if self.ping_pong else self.warpgroups

    @property
    def rows(self) -> int:
        return 64 * self.strips * self.sharing_warpgroups


TILINGS = {
    "128x256": Tiling(2, 1, 256),
    "192x192": Tiling(3, 1, 192),
    "256x128": Tiling(2, 2, 128),
    "128x160": Tiling(2, 1, 160),
    "128x128": Tiling(2, 1, 128),
    "128x96": Tiling(2, 1, 96),
    "128x64": Tiling(2, 1, 64),
    "128x16": Tiling(2, 1, 16),
    "128x192p": Tiling(2, 2, 192, ping_pong=True),
    "128x128p": Tiling(2, 2, 128, ping_pong=True),
    "64x192p": Tiling(2, 1, 192, ping_pong=True),
    "64x128p": Tiling(2, 1, 128, ping_pong=True),
    "64x96p": Tiling(2, 1, 96, ping_pong=True),
    "64x64p": Tiling(2, 1, 64, ping_pong=True),
    "64x32p": Tiling(2, 1, 32, ping_pong=True, depth=2),
}
