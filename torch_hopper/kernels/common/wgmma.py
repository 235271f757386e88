"""Warpgroup MMAs, and the register layout of their results.

An MMA covers 64 rows, 16 for each warp. Of an n-column result, a thread holds n / 2 values:
value i is in row `lane // 4 + 8 * row_of(i)` and column `2 * (lane % 4) + column_of(i)`.
Packed in pairs, the same values are the left operand of a further MMA.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...specs.base import INT8, ITEM_BYTES
from .dsl import Float32, Int32, Value, Var, instruction
from .ptx import PTX_TYPES, operand_list
from .shared import Tile


def row_of(index: int) -> int:
    return (index >> 1) & 1


def column_of(index: int) -> int:
    return 8 * (index >> 2) + (index & 1)


def row_values(values: Sequence[Value], row: int) -> list[Value]:
    return [value for index, value in enumerate(values) if row_of(index) == row]


class Registers:
    """A fixed number of `Var`s, read and written together."""

    def __init__(self, count: int, initial: Value) -> None:
        self._vars = [Var(initial) for _ in range(count)]

    def __len__(self) -> int:
        return len(self._vars)

    def get(self) -> list[Value]:
        return [var.get() for var in self._vars]

    def set(self, values: Iterable[Value]) -> None:
        for var, value in zip(self._vars, values, strict=True):
            var.set(value)

    def fill(self, value: Value) -> None:
        self.set([value] * len(self))

    def pin(self) -> None:
        """Keep the compiler from moving work on these registers across this point."""
        self.set(instruction("", updated=self.get()))


@dataclass(frozen=True)
class Operand:
    """A shared tile as one side of an MMA."""

    tile: Tile
    k_is_rows: bool
    """Whether the tile is MN-major: K runs down its rows."""
    prepared: Value = None
    """Its `descriptor`, where that was computed ahead of time."""
    used: int = 0
    """Of K, where that is not the whole tile."""

    @property
    def k_extent(self) -> int:
        return self.used or (self.tile.rows if self.k_is_rows else self.tile.columns)

    @property
    def descriptor(self) -> Value:
        """The low half of the matrix descriptor: the address, and the step between panels."""
        if self.prepared is not None:
            return self.prepared
        panel_step = self.tile.rows * self.tile.pitch if self.k_is_rows else 16
        return ((self.tile.address >> 4) & 0x3FFF) + (panel_step >> 4 << 16)

    def describe(self, name: str, low_half: str, k: int) -> str:
        """PTX that leaves in `name` the descriptor of the 16 of K at `k`."""
        tile = self.tile
        offset = tile.offset(k, 0) if self.k_is_rows else tile.offset(0, k)
        high_half = tile.pitch // 2 | {128: 1, 64: 2, 32: 3}[tile.pitch] << 30
        return f"add.u32 low, {low_half}, {offset >> 4}; mov.b64 {name}, {{low, {high_half}}};"


def by_rows(tile: Tile) -> Operand:
    """Each row of the tile gives a row (left operand) or a column (right) of the result."""
    return Operand(tile, k_is_rows=False)


def by_columns(tile: Tile) -> Operand:
    """Each column of the tile gives a row (left operand) or a column (right) of the result."""
    return Operand(tile, k_is_rows=True)


def start_mma(
    result: Registers,
    left: Operand | Registers,
    right: Operand,
    dtype: str,
    right_dtype: str | None = None,
    *,
    accumulate: bool,
    plus: tuple[Value, Value] | None = None,
) -> None:
    """Start `result (+)= left @ right` as one group. `result` is valid after `finish`.

    8-bit operands are tiles too, with two elements in the place of each 16-bit one. `plus` adds
    the product of two unswizzled bf16 slices, given by their addresses, in which all groups of 8
    rows of the left one are the same, and in both the second 8 columns repeat the first.
    """
    count, is_integer = len(result), dtype in INT8
    types = f"{'s32' if is_integer else 'f32'}.{PTX_TYPES[dtype]}.{PTX_TYPES[right_dtype or dtype]}"
    opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 // ITEM_BYTES[dtype]}.{types}"
    shared = [operand for operand in (left, right) if isinstance(operand, Operand)]
    options = [] if is_integer else [1, 1]
    options += [int(operand.k_is_rows) for operand in shared if ITEM_BYTES[dtype] == 2]
    lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    for k in range(0, right.k_extent, 16):
        lines.append(right.describe("b", f"${count}", k))
        if isinstance(left, Operand):
            lines.append(left.describe("a", f"${count + 1}", k))
            source = "a"
        else:
            source = "{" + operand_list(count + 1 + k // 4, 4) + "}"
        flags = ", ".join(map(str, [int(accumulate or k > 0), *options]))
        lines.append(f"{opcode} {{{operand_list(0, count)}}}, {source}, b, {flags};")
    if plus:
        lines.append(f"mov.b64 a, {{${count + 2}, 0}}; mov.b64 b, {{${count + 3}, 8}};")
        shape = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16"
        lines.append(f"{shape} {{{operand_list(0, count)}}}, a, b, 1, 1, 1, 0, 0;")
    text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
    inputs = [right.descriptor, *([left.descriptor] if isinstance(left, Operand) else left.get())]
    inputs += [address >> 4 for address in plus or ()]
    if accumulate:
        result.set(instruction(text, *inputs, updated=result.get()))
    else:
        result.set(instruction(text, *inputs, outputs=[Int32 if is_integer else Float32] * count))


def finish(*results: Registers, pending: int = 0) -> None:
    """Wait for all but the last `pending` groups of MMAs, which makes `results` valid."""
    instruction(f"wgmma.wait_group.sync.aligned {pending};")
    for result in results:
        result.pin()


def warp_mma(
    total: Sequence[Value], left: Sequence[Value], right: Sequence[Value], *dtypes: str
) -> list[Value]:
    """`total + left @ right` by one warp, from registers: 16 rows, 8 columns, and 32 bytes of K."""
    shape = f"m16n8k{32 // ITEM_BYTES[dtypes[0]]}"
    text = f"mma.sync.aligned.{shape}.row.col.f32.{'.'.join(PTX_TYPES[x] for x in dtypes)}.f32"
    text += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    return instruction(text, *left, *right, updated=total)
