"""Products of 16-bit matrices by one warpgroup, and register tiles to and from shared memory.

    scores = (q @ k.T).tril(warp)                     `@` waits for its result
    out.start(scores, v, accumulate=True)             an `Accumulator` goes on meanwhile
    wgmma.finish(out)

The right operand is a `SharedMatrix`. The left one is the first 64 rows of another, or a tile.
"""

from dataclasses import dataclass, replace

from . import ptx, wgmma
from .dsl import Float32, Int32, Value, instruction
from .register_tiles import RegisterTile
from .shared import Tile
from .wgmma import Operand, Registers


@dataclass(frozen=True)
class SharedMatrix:
    """A swizzled tile of bf16 or fp16, or its transpose, which costs nothing."""

    tile: Tile
    dtype: str
    is_transposed: bool = False

    @property
    def T(self) -> "SharedMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    @property
    def columns(self) -> int:
        return self.tile.rows if self.is_transposed else self.tile.columns

    def load(self, warp: Value) -> RegisterTile:
        if self.is_transposed:
            text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
            addresses = self._transposed_blocks(warp)
            words = [x for at in addresses for x in instruction(text, at, outputs=[Int32] * 4)]
        else:
            words = self.tile.from_row(16 * warp).read_operand()
        return RegisterTile(ptx.unpack(words, self.dtype))

    def store(self, values: "RegisterTile | PackedTile", warp: Value) -> None:
        """Before an MMA reads it, each warp needs `ptx.fence_async_proxy` and then a barrier."""
        words = values.get() if isinstance(values, PackedTile) else values.packed(self.dtype)
        assert 4 * len(words) == self.columns
        if self.is_transposed:
            text = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};"
            for block, address in enumerate(self._transposed_blocks(warp)):
                instruction(text, address, *words[4 * block : 4 * block + 4])
        else:
            self.tile.from_row(16 * warp).write_operand(words)

    def _transposed_blocks(self, warp: Value) -> list[Value]:
        """This lane's address in each 16 x 16 block of the warp's 16 columns of `tile`."""
        lane, pitch = ptx.lane_index(), self.tile.pitch
        panel, within = 32 * warp >> pitch.bit_length() - 1, 32 * warp & pitch - 1
        columns, row = self.tile.from_panel(panel), lane & 7 | lane >> 4 << 3
        return [
            columns.from_row(first).lane_address(row, 0, within + 2 * (lane & 8))
            for first in range(0, self.tile.rows, 16)
        ]

    def __matmul__(self, right: "SharedMatrix") -> RegisterTile:
        return _product(self, right)

    def __rmatmul__(self, left: "RegisterTile | PackedTile") -> RegisterTile:
        return _product(left, self)


class PackedTile(Registers):
    """A tile that is rounded to 16 bits, as the left operand of later MMAs."""

    def __init__(self, columns: int, dtype: str) -> None:
        super().__init__(columns // 4, Int32(0))
        self.columns, self.dtype = columns, dtype

    def pack(self, tile: RegisterTile) -> None:
        self.set(tile.packed(self.dtype))


Left = SharedMatrix | RegisterTile | PackedTile


class Accumulator(Registers):
    """An fp32 tile that MMAs write. It starts as zero, and can be set inside control flow."""

    def __init__(self, columns: int) -> None:
        super().__init__(columns // 2, Float32(0))

    @property
    def tile(self) -> RegisterTile:
        return RegisterTile(self.get())

    def start(
        self,
        left: Left,
        right: SharedMatrix,
        *,
        accumulate: bool,
        plus: tuple[Value, Value] | None = None,
    ) -> None:
        """Start `self (+)= left @ right`, as `wgmma.start_mma` does."""
        b = Operand(right.tile, k_is_rows=not right.is_transposed)
        assert left.columns == b.k_extent, f"K is both {left.columns} and {b.k_extent}"
        if isinstance(left, RegisterTile):
            tile, left = left, PackedTile(left.columns, right.dtype)
            left.pack(tile)
        assert left.dtype == right.dtype
        a = left if isinstance(left, PackedTile) else Operand(left.tile, left.is_transposed)
        wgmma.start_mma(self, a, b, right.dtype, accumulate=accumulate, plus=plus)


def _product(left: Left, right: SharedMatrix) -> RegisterTile:
    result = Accumulator(right.columns)
    result.start(left, right, accumulate=False)
    wgmma.finish(result)
    return result.tile
