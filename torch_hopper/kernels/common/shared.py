"""Shared memory: its allocation, and the swizzled tiles that TMA writes and WGMMA reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...specs.base import SHARED_BYTES
from .dsl import Int32, Value, instruction, shared_base, when
from .ptx import lane_index, load, store, uniform

# Dynamic shared memory follows the reserved kilobyte. With the address known, descriptors become
# constants, where main loops would otherwise reread a special register.
_FIRST_ADDRESS = 1024
_WITHIN_CTA = 2**24 - 1  # the bits above hold the CTA's rank in its cluster


class Arena:
    """Hands out the CTA's shared memory. Take the most aligned pieces first."""

    def __init__(self, clustered: bool = False, size: int = SHARED_BYTES) -> None:
        self._base = shared_base()
        with when(self._base & _WITHIN_CTA != _FIRST_ADDRESS):
            instruction("trap;")
        # The shuffle keeps the compiler from reading the rank again wherever it needs an address.
        self._base = uniform(self._base) if clustered else Int32(_FIRST_ADDRESS)
        self._size, self._used, self.clustered = size, 0, clustered
        self.pipelines: list[Any] = []

    def unranked(self, address: Value) -> Value:
        """Without the CTA's rank in its cluster, which WGMMA ignores. That makes it constant."""
        return address - self._base + _FIRST_ADDRESS

    @property
    def free(self) -> int:
        return self._size - self._used

    def take(self, size: int, alignment: int = 16) -> Value:
        start = -(-self._used // alignment) * alignment
        self._used = start + size
        assert self.free >= 0, f"{self._used} bytes of shared memory do not fit"
        return self._base + start

    def tiles(self, rows: int, columns: int, stages: int = 1) -> "Tile":
        return Tile(self.take(2 * rows * columns * stages, 1024), rows, columns)

    def last_tiles(self, rows: int, columns: int, stages: int) -> "Tile":
        """Tiles that lie behind everything else."""
        self._size = (self._size - 2 * rows * columns * stages) & -1024
        return Tile(self._base + self._size, rows, columns)


def panel_columns(columns: int) -> int:
    """The widest swizzled panel that divides a row of 16-bit elements."""
    return next(width for width in (64, 32, 16) if columns % width == 0)


@dataclass(frozen=True)
class Tile:
    """A row-major matrix of 16-bit elements, stored as swizzled panels of columns."""

    address: Value
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return 2 * self.rows * self.columns

    @property
    def panel(self) -> int:
        return panel_columns(self.columns)

    @property
    def pitch(self) -> int:
        """Bytes from one row of a panel to the next."""
        return 2 * self.panel

    def stage(self, index: Value) -> "Tile":
        return replace(self, address=self.address + index * self.size)

    def from_row(self, row: Value) -> "Tile":
        """The view that starts at `row`, a multiple of 8."""
        return replace(self, address=self.address + row * self.pitch)

    def from_panel(self, panel: Value) -> "Tile":
        return replace(self, address=self.address + panel * (self.rows * self.pitch))

    def offset(self, row: int, column: int) -> int:
        """Bytes to an element, before the swizzle."""
        panel, within = divmod(column, self.panel)
        return (panel * self.rows + row) * self.pitch + 2 * within

    def lane_address(self, row: Value, column: int, more_bytes: Value = 0) -> Value:
        """Of 16 bytes of a row, swizzled."""
        row_offset, within = row * self.pitch, 2 * (column % self.panel)
        piece = (more_bytes + within) ^ ((row_offset >> 3) & (self.pitch - 16))
        return self.address + (row_offset + piece) + (self.offset(0, column) - within)

    def _matrix_address(self, column: int) -> Value:
        """This lane's part in moving the 16 x 16 block at `column` to or from registers."""
        return self.lane_address(lane_index() & 15, column, lane_index() & 16)

    def _word_addresses(self) -> list[tuple[Value, int]]:
        """Of this lane's pairs in 16 rows of 32 results of 32 bits, each with a constant offset."""
        row, quarter = lane_index() >> 2, lane_index() & 3
        pieces = (
            ((2 * group + (quarter >> 1)) ^ row) * 16 + 8 * (quarter & 1) for group in range(4)
        )
        return [(self.address + row * 128 + piece, half) for piece in pieces for half in (0, 1024)]

    def read_words(self) -> list[Value]:
        places = self._word_addresses()
        return [
            word for at, offset in places for word in load("shared", at, Int32, 2, offset=offset)
        ]

    def write_words(self, words: Sequence[Value]) -> None:
        for index, (address, offset) in enumerate(self._word_addresses()):
            store("shared", address, words[2 * index : 2 * index + 2], offset=offset)

    def read_block(self, column: int) -> list[Value]:
        """The inverse of `write_block`."""
        text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
        return instruction(text, self._matrix_address(column), outputs=[Int32] * 4)

    def write_block(self, column: int, words: Sequence[Value]) -> None:
        """Fill 16 columns of the first 16 rows from one warp's packed results."""
        text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
        instruction(text, self._matrix_address(column), *words)

    def read_operand(self) -> list[Value]:
        return [word for column in range(0, self.columns, 16) for word in self.read_block(column)]

    def write_operand(self, words: Sequence[Value]) -> None:
        for index in range(0, len(words), 4):
            self.write_block(4 * index, words[index : index + 4])
