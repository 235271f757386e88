"""The shared memory of a scan in one direction."""

from collections.abc import Sequence

from ....specs.base import SHARED_BYTES
from ....specs.mixers.delta_rule import CHUNK, DeltaScan, Factor, factor_bytes
from ...common import ptx, tma
from ...common.dsl import Int32, TensorMap, Value, Var, select, when
from ...common.mma import PackedTile, SharedMatrix
from ...common.pipeline import Pipeline
from ...common.shared import Arena, Tile
from .chunks import Factors
from .precision import operand
from .steps import Stage

BARRIER_BYTES = 192
"""Of both directions, which share all other memory."""
_MOST_STAGES, _MOST_SLOTS, _SLOT_BYTES = 4, 4, 2048


class Buffers:
    """Stages of operands, one set of their remainders, and slots for what goes to the workspace."""

    def __init__(self, spec: DeltaScan, barriers: Arena, is_reversed: bool, warps: Value) -> None:
        self._spec, self.is_reversed, arena = spec, is_reversed, Arena()
        widths = {"keys": spec.key_tile, "corrections": CHUNK}
        if spec.gates_channels:
            widths["end_keys"] = spec.key_tile
        if is_reversed or spec.task == "outputs":
            widths |= {"queries": spec.key_tile, "scores": CHUNK}
        in_two_parts = ["corrections", "scores", *["keys", "end_keys"] * bool(spec.operand_copies)]
        remainders = {name: width for name, width in widths.items() if name in in_two_parts}
        values, most_warps = 64 * spec.warpgroups, 4 * spec.warpgroups
        self.saves_states = spec.task == "states" or (
            spec.task == "checkpoints" and not is_reversed
        )
        self.has_output = spec.task == ("states" if is_reversed else "outputs")
        self.factor_bytes = factor_bytes(spec.key_tile, spec.gates_channels) - Factor.DECAY

        room = SHARED_BYTES - BARRIER_BYTES - 2 * CHUNK * sum(remainders.values())
        room -= self.saves_states * most_warps * _SLOT_BYTES
        stage_bytes = 2 * CHUNK * (sum(widths.values()) + values) + self.factor_bytes
        self.stages = min(room // stage_bytes, _MOST_STAGES)
        arena.take(BARRIER_BYTES)
        self._factors = arena.take(self.stages * self.factor_bytes)
        self._values = arena.tiles(CHUNK, values, self.stages)
        self._tiles = {name: arena.tiles(CHUNK, x, self.stages) for name, x in widths.items()}
        self.remainders = {name: arena.tiles(CHUNK, width) for name, width in remainders.items()}
        self._slots = min(arena.free // (most_warps * _SLOT_BYTES), _MOST_SLOTS)
        self._staging = arena.take(most_warps * self._slots * _SLOT_BYTES, 1024)
        self.pipeline, self.remainder_pipeline = (
            Pipeline(barriers, stages).add_producers().add_consumers(warps)
            for stages in (self.stages, 1)
        )

    def operands(self, index: Value) -> dict[str, Tile]:
        return {name: tiles.stage(index) for name, tiles in self._tiles.items()}

    def values(self, index: Value) -> Tile:
        """The output takes their place."""
        return self._values.stage(index)

    def factors(self, index: Value) -> Factors:
        """Only those from `Factor.DECAY` on are there."""
        address = self._factors + index * self.factor_bytes - int(Factor.DECAY)
        return Factors(address, self._spec.gates_channels)

    def stage(self, index: Value, is_precise: bool) -> Stage:
        parts = {name: [operand(tile)] for name, tile in self.operands(index).items()}
        for name in self.remainders if is_precise else ():
            parts[name].append(operand(self.remainders[name]))
        parts.setdefault("end_keys", parts["keys"])
        dtype = "bfloat16" if self.is_reversed else self._spec.dtype
        return Stage(self.factors(index), SharedMatrix(self.values(index), dtype), **parts)

    def writer(self, warp: Value) -> "RingWriter":
        return RingWriter(self._staging + warp * (self._slots * _SLOT_BYTES), self._slots)


class RingWriter:
    """A warp's 16 rows go through a ring of slots, so that it waits only for its oldest store."""

    def __init__(self, address: Value, slots: int) -> None:
        self._first, self._slots, self._slot = Tile(address, 16, 64), slots, Var(Int32(0))

    def write(
        self, tile: PackedTile, descriptor: TensorMap, first_column: int, outer: Sequence[Value]
    ) -> None:
        words = tile.get()
        for column in range(0, tile.columns, 64):
            slot = self._slot.get()
            self._slot.set(select(slot == self._slots - 1, 0, slot + 1))
            tma.wait_sources_read(self._slots - 1)
            ptx.sync_warp()
            staged = self._first.stage(slot)
            staged.write_operand(words[column // 4 :][:16])
            ptx.finish_shared_accesses()
            with when(ptx.elected()):
                tma.store_tile(descriptor, staged.address, [first_column + column, *outer])
                tma.commit_stores()
