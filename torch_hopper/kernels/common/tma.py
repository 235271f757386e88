"""The tensor memory accelerator: descriptors on the host, bulk copies on the device."""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from .control import Value
from .ptx import instruction, operand_list
from .shared import Tile, panel_columns
from .sync import Barrier

MapArgument = cutlass.GridConstant[TensorMap]
EVICT_FIRST, EVICT_NORMAL = 0x12F0 << 48, 0x1000 << 48
"""Policies of the L2."""
_SWIZZLES = {64: TensorMapSwizzle.s128b, 32: TensorMapSwizzle.s64b, 16: TensorMapSwizzle.s32b}


def tile_map(
    address: Value, extents: Sequence[Value], strides: Sequence[Value], rows: int, columns: int
) -> TensorMap:
    """Describes a 16-bit tensor, innermost dimension first, for loads into a rows x columns `Tile`.

    `strides` counts elements and leaves the innermost out. What lies past an extent reads as zero.
    """
    panel = panel_columns(columns)
    return create_tensor_map_tiled(
        address,
        cutlass.Float16,
        extents,
        [Int64(stride) >> 3 for stride in strides],
        [panel, rows] + [1] * (len(extents) - 2),
        swizzle=_SWIZZLES[panel],
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


def map_address(tensor_map: TensorMap | Value) -> Value:
    if isinstance(tensor_map, Int64):
        return tensor_map
    return Int64(llvm.ptrtoint(Int64.mlir_type, tensor_map.get_ptr().ir_value()))


def load_tile(
    tensor_map: TensorMap,
    tile: Tile,
    outer: Sequence[Value],
    full: Barrier,
    first_column: Value = 0,
    multicast: bool = False,
    policy: Value = None,
) -> None:
    """From one thread, start to fill `tile`. `outer` holds every coordinate but the innermost.

    With `multicast`, it also fills the tile, and counts on the barrier, of the pair's other block.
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
        operands = target, map_address(tensor_map), full.address, *map(Int32, coordinates)
        instruction(text, *operands, *hint)


def prefetch_box(tensor_map: TensorMap, coordinates: Sequence[Value]) -> None:
    """From one thread, into the L2. That is harmless while an earlier kernel still writes there."""
    rank = len(coordinates)
    text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [$0, {{{operand_list(1, rank)}}}];"
    instruction(text, map_address(tensor_map), *map(Int32, coordinates))


def load_bytes(target: Value, source: Value, size: Value, full: Barrier) -> None:
    """From one thread, start to copy whole, aligned vectors."""
    opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    instruction(f"{opcode} [$0], [$1], $2, [$3];", target, source, size, full.address)


def store_tile(tensor_map: TensorMap, source: Value, coordinates: Sequence[Value]) -> None:
    """From one thread, start to store one box. What lies past an extent is not written."""
    rank = len(coordinates)
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    text += f" [$0, {{{operand_list(2, rank)}}}], [$1];"
    instruction(text, map_address(tensor_map), source, *map(Int32, coordinates))


def commit_stores() -> None:
    instruction("cp.async.bulk.commit_group;")


def add_to_global(target: Value, source: Value, size: int) -> None:
    """From one thread, start to add `size` bytes of shared fp32 to global memory."""
    opcode = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
    instruction(f"{opcode} [$0], [$1], {size};", target, source)


def wait_sources_read(pending: int = 0) -> None:
    """Wait until all but this thread's last `pending` groups have read their shared memory."""
    instruction(f"cp.async.bulk.wait_group.read {pending};")
