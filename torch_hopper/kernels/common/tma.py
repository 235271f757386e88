"""The tensor memory accelerator: descriptors on the host, bulk copies on the device."""

from collections.abc import Sequence

from .dsl import Int32, Int64, TensorMap, Value, instruction, map_address, tensor_map
from .pipeline import Barrier
from .ptx import operand_list
from .shared import Tile, panel_columns

EVICT_FIRST, EVICT_NORMAL = 0x12F0 << 48, 0x1000 << 48
"""Policies of the L2."""


def tile_map(
    address: Value, extents: Sequence[Value], strides: Sequence[Value], rows: int, columns: int
) -> TensorMap:
    """For moving a rows x columns `Tile`. What lies past an extent reads as zero.

    The arguments are those of `tensor_map`.
    """
    box = [panel_columns(columns), rows] + [1] * (len(extents) - 2)
    return tensor_map(address, extents, strides, box)


def load_tile(
    descriptor: TensorMap,
    tile: Tile,
    outer: Sequence[Value],
    full: Barrier,
    first_column: Value = 0,
    multicast: bool = False,
    policy: Value = None,
) -> None:
    """From one thread, start to fill `tile`. `outer` holds every coordinate but the innermost.

    With `multicast`, it also fills the tile, and counts on the barrier, of the pair's other CTA.
    """
    rank = len(outer) + 1
    hint = [] if policy is None else [Int64(policy)]
    text = (
        f"{{ .reg .b16 both; mov.b16 both, 3; cp.async.bulk.tensor.{rank}d.shared::cluster.global"
        f".mbarrier::complete_tx::bytes{'.multicast::cluster' * multicast}"
        f"{'.L2::cache_hint' * len(hint)}"
        f" [$0], [$1, {{{operand_list(3, rank)}}}], [$2]"
        f"{', both' * multicast}{f', ${3 + rank}' * len(hint)}; }}"
    )
    for column in range(0, tile.columns, tile.panel):
        target, coordinates = tile.address + tile.offset(0, column), (first_column + column, *outer)
        operands = target, map_address(descriptor), full.address, *map(Int32, coordinates)
        instruction(text, *operands, *hint)


def prefetch_box(descriptor: TensorMap, coordinates: Sequence[Value]) -> None:
    """From one thread, into the L2. That is harmless while an earlier kernel still writes there."""
    rank = len(coordinates)
    text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [$0, {{{operand_list(1, rank)}}}];"
    instruction(text, map_address(descriptor), *map(Int32, coordinates))


def load_bytes(target: Value, source: Value, size: Value, full: Barrier) -> None:
    """From one thread, start to copy whole, aligned vectors."""
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    instruction(f"{opcode} [$0], [$1], $2, [$3];", target, source, size, full.address)


def store_tile(descriptor: TensorMap, source: Value, coordinates: Sequence[Value]) -> None:
    """From one thread, start to store one box. What lies past an extent is not written."""
    rank = len(coordinates)
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    text += f" [$0, {{{operand_list(2, rank)}}}], [$1];"
    instruction(text, map_address(descriptor), source, *map(Int32, coordinates))


def commit_stores() -> None:
    instruction("cp.async.bulk.commit_group;")


def add_to_global(target: Value, source: Value, size: int) -> None:
    """From one thread, start to add `size` bytes of shared fp32 to global memory."""
    opcode = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
    instruction(f"{opcode} [$0], [$1], {size};", target, source)


def wait_sources_read(pending: int = 0) -> None:
    """Wait until all but this thread's last `pending` groups have read their shared memory."""
    instruction(f"cp.async.bulk.wait_group.read {pending};")
