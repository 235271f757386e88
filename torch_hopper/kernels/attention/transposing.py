"""Transposes e4m3 values in shared memory, as 8-bit MMAs only take operands that are dense in K."""

from functools import partial

from ..common import ptx
from ..common.dsl import Int32, instruction, loop
from ..common.pipeline import PipelineState
from ..common.queue import WorkQueue
from ..common.roles import Role
from ..common.shared import Tile
from .loading import Buffers
from .work import Work

_TRANSPOSERS = 2


def transposer_roles(queue: WorkQueue[Work], source: Buffers, target: Buffers) -> list[Role]:
    def transpose(part: int) -> None:
        read, written = PipelineState(source.pipeline), PipelineState(target.pipeline)
        with queue.each() as slot:
            for _ in loop(0, queue.read(slot).blocks):
                tiles = source.tile.stage(read.wait_full()), target.tile.stage(written.wait_empty())
                _transpose(*tiles, part)
                ptx.finish_shared_accesses()
                read.release()
                written.full.arrive()
                written.advance()

    queue.add_readers(_TRANSPOSERS)
    source.pipeline.add_consumers(_TRANSPOSERS)
    target.pipeline.add_producers(_TRANSPOSERS)
    return [partial(transpose, part) for part in range(_TRANSPOSERS)]


def _transpose(source: Tile, target: Tile, part: int) -> None:
    """In pieces of 32 keys by 16 columns.

    Keys end up in the order in which a thread holds its probabilities: positions 4q to 4q + 3 of
    each 16 are keys 2q, 2q + 1, 2q + 8 and 2q + 9.
    """
    lane = ptx.lane_index()
    # Half of the lanes swap even and odd columns, which avoids bank conflicts.
    swaps = (lane >> 4) * 0x1111
    selectors = 0x6420 + swaps, 0x7531 - swaps
    target_row = 2 * (lane & 7) + (((lane >> 3) ^ (lane >> 2)) & 1)
    half = source.columns // _TRANSPOSERS
    for column in range(part * half, (part + 1) * half, 8):
        firsts = range(0, source.rows, 32)
        text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
        loaded = [
            instruction(
                text, source.from_row(first).lane_address(lane, column), outputs=[Int32] * 4
            )
            for first in firsts
        ]
        for first, words in zip(firsts, loaded, strict=True):
            words = [
                ptx.compute("prmt.b32", Int32, *words[i : i + 2], selector)
                for i in (0, 2)
                for selector in selectors
            ]
            address = target.from_row(2 * column).lane_address(target_row, first // 2, lane & 16)
            instruction(
                "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", address, *words
            )
