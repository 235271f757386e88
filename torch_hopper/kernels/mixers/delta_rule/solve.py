"""C by substitution in blocks of eight tokens, on the tensor cores.

With U = A^T, the rows of C^T are the y of y (I + beta U) = -U. They lie in the registers, and a
warp needs only its own. -beta U lies in shared memory, where each diagonal block M has been
replaced with (I - M)^-1 - I. The MMAs take tf32, which is fp32 without its last 13 bits.
"""

from dataclasses import dataclass
from typing import ClassVar

from ....specs.mixers.delta_rule import CHUNK
from ...common import ptx
from ...common.dsl import Float32, Value, instruction
from ...common.register_tiles import PerRow, RegisterTile, first_column

_BLOCK = 8
_PITCH = 4 * CHUNK + 16
"""So that the loads of the right operands have no bank conflicts."""
_MMA = (
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
)


@dataclass(frozen=True)
class Solver:
    address: Value
    warp: Value
    BYTES: ClassVar[int] = CHUNK * _PITCH

    def share(self, overlaps: RegisterTile, beta: PerRow) -> None:
        """Takes U. A barrier must follow."""
        values = (overlaps * -beta).values
        first = self.address + PerRow.indices(self.warp).values[0] * _PITCH + 4 * first_column()
        for index in range(0, len(values), 2):
            offset = _BLOCK * (4 * (index >> 2) + _PITCH * (index >> 1 & 1))
            ptx.store("shared", first, values[index : index + 2], offset=offset)
        ptx.sync_warp()
        self._invert_diagonal_blocks()

    def _invert_diagonal_blocks(self) -> None:
        """In fp32, with a row in each of 16 lanes."""
        lane = ptx.lane_index()
        block = self.address + (16 * self.warp + (lane & _BLOCK)) * (_PITCH + 4)
        own_row = block + (lane & _BLOCK - 1) * _PITCH

        def load(address: Value, row: int = 0) -> list[Value]:
            offsets = (row * _PITCH, row * _PITCH + 16)
            return [x for at in offsets for x in ptx.load("shared", address, Float32, 4, offset=at)]

        x = load(own_row)
        for row in range(1, _BLOCK - 1):
            weights = load(block, row)[row + 1 :]
            x[row + 1 :] = map(ptx.fma, weights, [x[row]] * _BLOCK, x[row + 1 :])
        ptx.sync_warp()
        for first in (0, 4):
            ptx.store("shared", own_row, x[first : first + 4], lane < 16, 4 * first)

    def solve(self, overlaps: RegisterTile, is_precise: bool) -> RegisterTile:
        """C^T."""
        values = (-overlaps).values
        blocks = [values[first : first + 4] for first in range(0, len(values), 4)]
        first = self.address + first_column() * _PITCH + 4 * (ptx.lane_index() >> 2)

        def add_product(row: int, column: int) -> None:
            # A lane's two neighbouring columns stand for those that lie four apart in the MMA.
            left = _in_parts([blocks[row][index] for index in (0, 2, 1, 3)], is_precise)
            offsets = ((_BLOCK * row + odd) * _PITCH + 4 * _BLOCK * column for odd in (0, 1))
            weights = [ptx.load("shared", first, Float32, offset=at)[0] for at in offsets]
            right = _in_parts(weights, is_precise)
            for a, b in ((1, 0), (0, 1), (0, 0)) if is_precise else ((0, 0),):
                blocks[column] = instruction(_MMA, *left[a], *right[b], updated=blocks[column])

        for row in range(len(blocks)):
            for column in range(row, len(blocks)):
                add_product(row, column)
        return RegisterTile(value for block in blocks for value in block)


def _in_parts(values: list[Value], is_precise: bool) -> list[list[Value]]:
    """Two cut parts would err to one side, which adds up where keys repeat."""
    bits = list(map(ptx.as_bits, values))
    if not is_precise:
        return [bits]
    rounded = [word + (1 << 12) & -(1 << 13) for word in bits]
    return [
        rounded,
        [ptx.as_bits(x - ptx.as_float(y)) for x, y in zip(values, rounded, strict=True)],
    ]
