"""What the consumers of `backward.py` leave for three other warps, and how those write it."""

import operator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ....specs.mixers.delta_rule import CHUNK, DeltaBackward
from ...common import ptx
from ...common.dsl import Int32, Value, instruction, loop, when
from ...common.register_tiles import PerRow
from ...common.shared import Tile
from . import chunks, head_gate
from .chunks import Chunk, Factors
from .sums import summed

_WARPS, _VECTOR_BYTES, _DOTS_BYTES = 8, 4 * CHUNK, 16 * CHUNK
_BETA, _DECAY = 2 * _DOTS_BYTES, 2 * _DOTS_BYTES + _WARPS * _VECTOR_BYTES
_BATCH = 4
"""Of a lane's vectors, which are all that its registers hold."""


class Dots(NamedTuple):
    """For each token, over the key channels."""

    from_start: Value
    """The gradient of the logarithm of its decay from the chunk's start."""
    to_end: Value
    along_q: Value
    """q . dq, with the norm as a constant."""
    along_k: Value


@dataclass(frozen=True)
class Sums:
    """In shared memory: each warpgroup's dots, and each warp's gradients of beta and the decay."""

    address: Value
    BYTES: ClassVar[int] = _DECAY + 4 * _WARPS

    def store_dots(self, warp: Value, dots: Dots) -> None:
        first = self.address + (warp >> 2) * _DOTS_BYTES
        for token, *values in zip(PerRow.indices(warp & 3), *dots, strict=True):
            ptx.store("shared", first + 16 * token, values, ptx.lane_index() & 3 == 0)

    def load_dots(self, token: Value) -> Dots:
        return Dots(*summed(self.address + 16 * token, 4, 2, _DOTS_BYTES))

    def store_beta(self, warp: Value, pair: list[Value]) -> None:
        address = self.address + warp * _VECTOR_BYTES + 8 * ptx.lane_index()
        ptx.store("shared", address, pair, offset=_BETA)

    def store_decay(self, warp: Value, share: Value) -> None:
        total = ptx.lanes_reduce(operator.add, share, 32)
        ptx.store("shared", self.address + 4 * warp, [total], ptx.lane_index() == 0, _DECAY)


def write_gates(
    spec: DeltaBackward, chunk: Chunk, head: Value, sums: Sums, factors: Factors
) -> None:
    """The gradients of g and beta, with two tokens in each lane."""
    lane = ptx.lane_index()
    tokens = 2 * lane, 2 * lane + 1
    betas = summed(sums.address + (8 * lane + _BETA), 2, _WARPS, _VECTOR_BYTES)
    for token, gradient in zip(tokens, betas, strict=True):
        with when(token < chunk.tokens):
            address = chunk.address(spec.grads.beta, token, head)
            ptx.store_rounded(address, 0, gradient, spec.problem.beta_dtype)
    whole = summed(sums.address + _DECAY, 1, _WARPS, 4)[0] * factors.decay()
    from_start, to_end, *_ = zip(*map(sums.load_dots, tokens), strict=True)
    gradients = head_gate.grad_gates(from_start, to_end, whole)
    for token, gradient in zip(tokens, gradients, strict=True):
        address = chunk.address(spec.grads.g, token, head)
        ptx.store("global", address, [gradient], token < chunk.tokens)


def add_to_group(spec: DeltaBackward, chunk: Chunk, head: Value, name: str, tile: Tile) -> None:
    """A value head's dq or dk. The heads of a group add theirs in order, so the sum repeats.

    Each waits for the CTA before it, which has started earlier and never waits for a later one.
    """
    problem, lane, target = spec.problem, ptx.lane_index(), getattr(spec.grads, name)
    key_head, member = ptx.unsigned_divmod(head, chunks.group_of(problem))
    item = chunk.slot * problem.heads + head
    with when(member > 0):
        instruction(
            "{ .reg .b32 flag; .reg .pred done; again: ld.acquire.gpu.global.b32 flag, [$0];"
            " setp.gt.s32 done, flag, 0; @!done bra again; }",
            chunks.flag_address(spec.workspace, item - 1, name),
        )
    piece, panel = 16 * (lane & 7), tile.from_panel(lane >> 3 & 1)
    first = ptx.advanced(chunk.address(target, 0, key_head), (lane & 15, 16))
    has_columns = 8 * (lane & 15) < problem.key_width
    for first_row in loop(0, CHUNK, 2 * _BATCH):
        rows = [first_row + (lane >> 4) + 2 * index for index in range(_BATCH)]
        vectors = [ptx.load("shared", panel.lane_address(x, 0, piece), Int32, 4) for x in rows]
        for row, words in zip(rows, vectors, strict=True):
            address = ptx.advanced(first, (row, target.row_stride))
            exists = has_columns & (row < chunk.tokens)
            ptx.store("global", address, words, exists & (member == 0))
            text = "@$5 red.relaxed.gpu.global.add.noftz.v4.bf16x2 [$0], {$1, $2, $3, $4};"
            instruction(text, address, *words, exists & (member > 0))
    with when(member + 1 < chunks.group_of(problem)):
        ptx.sync_warp()
        address = chunks.flag_address(spec.workspace, item, name)
        instruction("@$2 st.release.gpu.global.b32 [$0], $1;", address, Int32(1), lane == 0)
