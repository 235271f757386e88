"""The products of `gemm_list`. Their table arrives as kernel parameters, so a graph can capture it.

For each tile, the planner copies the launch's three descriptors to the global workspace, and
patches in that product's addresses and sizes.
"""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from ...specs.base import ITEM_BYTES
from ...specs.gemm import LIST_CAPACITY, LIST_WORKSPACE_BYTES, Gemm, Problem
from ..common import ptx
from ..common.control import Value, when
from ..common.shared import Arena
from .maps import Maps

ENTRY_WORDS = 8
"""In 64 bits each: the address and stride of A, of B and of the output; m + (n << 32); k."""
_MAP_BYTES = 128


class ProductList:
    def __init__(self, arena: Arena, spec: Gemm, workspace: Value, count: Value) -> None:
        self._spec, self._count = spec, count
        self._table = arena.take(8 * ENTRY_WORDS * LIST_CAPACITY)
        self._drafts = arena.take(3 * _MAP_BYTES, _MAP_BYTES)
        self._workspace = workspace + Int64(cute.arch.block_idx()[0]) * LIST_WORKSPACE_BYTES

    def fill(self, table: Sequence[Value], templates: Maps) -> None:
        """Parameters cannot be indexed at run time, and shared memory can."""
        with when(ptx.elected()):
            for index, word in enumerate(table):
                ptx.instruction(f"st.shared.b64 [$0+{8 * index}], $1;", self._table, word)
        lane = ptx.lane_index()
        for index, template in enumerate(templates[:3]):
            word = ptx.instruction("ld.b32 $0, [$1];", template + Int64(4 * lane), outputs=[Int32])
            ptx.store("shared", self._drafts + 4 * lane, word, offset=index * _MAP_BYTES)
        ptx.sync_warp()

    def sizes(self, product: Value) -> Problem:
        entry = self._table + product * (8 * ENTRY_WORDS)
        m, n, k, _ = ptx.load("shared", entry, Int32, 4, product < self._count, offset=48)
        return Problem(m, n, k, 1)

    def maps(self, slot: Value) -> Maps:
        first = self._workspace + Int64(slot * (3 * _MAP_BYTES))
        return Maps(*(first + index * _MAP_BYTES for index in (0, 1, 2, 2)))

    def describe(self, product: Value, slot: Value) -> None:
        spec, (m, n, k, _) = self._spec, self.sizes(product)
        extents = [
            (m, k) if spec.a_transposed else (k, m),
            (n, k) if spec.b_transposed else (k, n),
            (n * (ITEM_BYTES[spec.out_dtype] // 2), m),
        ]
        for index, (target, (dense, strided)) in enumerate(
            zip(self.maps(slot), extents, strict=False)
        ):
            draft, entry = (
                self._drafts + index * _MAP_BYTES,
                self._table + product * (8 * ENTRY_WORDS),
            )
            text = f"ld.shared.v2.b64 {{$0, $1}}, [$2+{16 * index}];"
            address, stride = ptx.instruction(text, entry, outputs=[Int64] * 2)
            with when(ptx.elected()):
                for field, operands, value in (
                    ("global_address.shared::cta.b1024.b64", "", address),
                    ("global_stride.shared::cta.b1024.b64", " 0,", stride),
                    ("global_dim.shared::cta.b1024.b32", " 0,", dense),
                    ("global_dim.shared::cta.b1024.b32", " 1,", strided),
                ):
                    ptx.instruction(
                        f"tensormap.replace.tile.{field} [$0],{operands} $1;", draft, value
                    )
            ptx.sync_warp()
            ptx.instruction(
                "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                f" [$0], [$1], {_MAP_BYTES};",
                target,
                draft,
            )
        ptx.sync_warp()

    @staticmethod
    def acquire(*maps: Value) -> None:
        """Before a warp uses descriptors that the planner wrote."""
        for address in maps:
            ptx.instruction(
                f"fence.proxy.tensormap::generic.acquire.gpu [$0], {_MAP_BYTES};", address
            )
