"""The GEMMs of `gemm_list`. Their table arrives as kernel parameters, so a graph can capture it.

For each tile, the scheduler copies the launch's three descriptors to the global workspace, and
patches in that GEMM's addresses and sizes.
"""

from ....specs.base import ITEM_BYTES
from ....specs.gemm import parts
from ....specs.gemm.kernels import Problem
from ....specs.gemm.parts import LIST_ENTRY_WORDS, LIST_WORKSPACE_BYTES
from ...common import ptx
from ...common.dsl import Int32, Int64, Value, cta_index, instruction, when
from ...common.kernel import Maps
from ...common.pipeline import PipelineState
from ..part import Cta
from ..work import Work
from .scheduler import Scheduler

_MAP_BYTES, _ENTRY_BYTES = 128, 8 * LIST_ENTRY_WORDS
_NAMES = "a", "b", "out"


class Listed(Scheduler[parts.Listed]):
    keeps_maps = False

    def join(self, cta: Cta) -> None:
        super().join(cta)
        self._table = cta.arena.take(8 * len(self.part.table))
        self._drafts = cta.arena.take(len(_NAMES) * _MAP_BYTES, _MAP_BYTES)

    def prepare(self) -> None:
        """Parameters cannot be indexed at run time, and shared memory can."""
        super().prepare()
        with when(ptx.elected()):
            for index, word in enumerate(self.part.table):
                instruction(f"st.shared.b64 [$0+{8 * index}], $1;", self._table, word)
        lane = ptx.lane_index()
        for index, name in enumerate(_NAMES):
            template = self.cta.maps[name] + Int64(4 * lane)
            words = instruction("ld.b32 $0, [$1];", template, outputs=[Int32])
            ptx.store("shared", self._drafts + 4 * lane, words, offset=index * _MAP_BYTES)
        ptx.sync_warp()

    def _sizes(self, index: Value) -> Problem:
        entry, exists = self._table + index * _ENTRY_BYTES, index < self.spec.problem.batches
        return Problem(*ptx.load("shared", entry, Int32, 4, exists, offset=48)[:3])

    def locate(self, tile_index: Value) -> tuple[Work, Value]:
        return self.seek(tile_index, self.spec.problem.batches, self._sizes)

    def _slot_maps(self, slot: Value) -> Maps:
        steps = (cta_index(), LIST_WORKSPACE_BYTES), (slot, len(_NAMES) * _MAP_BYTES)
        first = ptx.advanced(self.part.workspace, *steps)
        return {name: first + index * _MAP_BYTES for index, name in enumerate(_NAMES)}

    def maps_of(self, slot: Value, *names: str) -> Maps:
        maps = self._slot_maps(slot)
        for name in names:
            instruction(
                f"fence.proxy.tensormap::generic.acquire.gpu [$0], {_MAP_BYTES};", maps[name]
            )
        return maps

    def publish(self, outbox: PipelineState, work: Work) -> None:
        spec, (m, n, k, _) = self.spec, self._sizes(work.batch)
        extents = [
            (m, k) if spec.a.transposed else (k, m),
            (n, k) if spec.b.transposed else (k, n),
            (n * (ITEM_BYTES[spec.out_dtype] // 2), m),
        ]
        entry = self._table + work.batch * _ENTRY_BYTES
        for index, target in enumerate(self._slot_maps(outbox.wait_empty()).values()):
            text = f"ld.shared.v2.b64 {{$0, $1}}, [$2+{16 * index}];"
            address, stride = instruction(text, entry, outputs=[Int64] * 2)
            _patch(self._drafts + index * _MAP_BYTES, target, address, stride, extents[index])
        ptx.sync_warp()
        super().publish(outbox, work)


def _patch(draft: Value, target: Value, address: Value, stride: Value, extents: tuple) -> None:
    with when(ptx.elected()):
        for field, operands, value in (
            ("global_address.shared::cta.b1024.b64", "", address),
            ("global_stride.shared::cta.b1024.b64", " 0,", stride),
            ("global_dim.shared::cta.b1024.b32", " 0,", extents[0]),
            ("global_dim.shared::cta.b1024.b32", " 1,", extents[1]),
        ):
            instruction(f"tensormap.replace.tile.{field} [$0],{operands} $1;", draft, value)
    ptx.sync_warp()
    opcode = (
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    )
    instruction(f"{opcode} [$0], [$1], {_MAP_BYTES};", target, draft)
