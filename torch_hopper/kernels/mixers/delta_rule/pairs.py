"""How C and P move between the workspace and shared memory.

Each strip of rows is a box of its own, which TMA clips at the diagonal or fills up with zeros. The
remainders are rare, and lie apart as whole tiles.
"""

from itertools import accumulate

from ....specs.mixers.delta_rule import CHUNK, REMAINDER_BYTES, STRIP_WIDTHS, Workspace
from ...common import tma
from ...common.dsl import Value
from ...common.kernel import Maps
from ...common.shared import Tile
from ..staging import Target

NAMES = "corrections", "scores"
_ROWS = STRIP_WIDTHS.step
Boxes = list[tuple[Tile, Target]]


def pair_maps(workspace: Workspace, items: Value) -> Maps:
    """On the host."""
    *offsets, size = accumulate((2 * _ROWS * width for width in STRIP_WIDTHS), initial=0)
    places = {
        f"strip{width}": (workspace.prepared + offset, width, _ROWS, size, workspace.item_bytes)
        for offset, width in zip(offsets, STRIP_WIDTHS, strict=True)
    }
    places["remainders"] = workspace.remainders, CHUNK, CHUNK, 2 * CHUNK * CHUNK, REMAINDER_BYTES
    return {
        name: tma.tile_map(address, [width, rows, 2, items], [2 * width, *strides], rows, CHUNK)
        for name, (address, width, rows, *strides) in places.items()
    }


def boxes(maps: Maps, tile: Tile, item: Value, name: str, part: int) -> Boxes:
    """The pieces of `tile`, each with its place."""
    outer, first = [0, NAMES.index(name), item], Tile(tile.address, _ROWS, CHUNK)
    if part:
        return [(tile, Target(maps["remainders"], outer))]
    return [(first.stage(i), Target(maps[f"strip{x}"], outer)) for i, x in enumerate(STRIP_WIDTHS)]


def all_boxes(maps: Maps, tiles: Tile, item: Value, parts: range) -> Boxes:
    """`tiles` has C, P and their remainders as its stages."""
    return [
        box
        for part in parts
        for index, name in enumerate(NAMES)
        for box in boxes(maps, tiles.stage(2 * part + index), item, name, part)
    ]
