"""Completes what a forward has kept of `prepare.py`: the remainders of the precise chunks.

Mostly there are none. So a CTA looks at the work of several of that kernel's CTAs at once.
"""

from collections.abc import Callable

from ....specs.mixers.delta_rule import DeltaRemainders, Factor
from ...common import ptx, tma
from ...common.dsl import Int32, Value, Var, cta_index, loop, select, when
from ...common.kernel import Launch
from ...common.mma import SharedMatrix
from ...common.register_tiles import RegisterTile
from . import chunks
from .gate import Item
from .prepare import Prepare
from .sensitivity import Keys
from .solve import Solver


class Remainders(Prepare):
    spec: DeltaRemainders
    _first_part = 1

    def launch(self) -> Launch:
        launch = super().launch()
        return launch._replace(grid=ptx.ceil_div(launch.grid, self.spec.cta_works))

    def _work(self, q: SharedMatrix, k: SharedMatrix) -> None:
        spec, lane, first = self.spec, ptx.lane_index(), cta_index() * self.spec.cta_works
        item, done = first * spec.cta_heads + lane, Var(Int32(0))
        exists = lane < spec.cta_works * spec.cta_heads
        exists &= item < spec.workspace.slots * spec.problem.heads
        chunks.clear_flags(spec.workspace, item, exists & (ptx.warp_index() == 0))
        address = chunks.factor_address(spec.workspace, item, Factor.IS_PRECISE)
        precise = ptx.ballot(ptx.load("global", address, Int32, guard=exists)[0] != 0)
        for index in loop(0, select(precise != 0, spec.cta_works, 0)):
            with when(precise >> index * spec.cta_heads & (Int32(1) << spec.cta_heads) - 1 != 0):
                first_item = self._first_item(first + index, q, k)
                with when(first_item.chunk.exists):
                    self._prepare(first_item, done.get())
                    done.add(1)
                    ptx.finish_shared_accesses()
                    ptx.sync_threads()

    def _write_factors(self, item: Item) -> None:
        """The forward has."""

    def _finish(
        self,
        item: Item,
        keys: Keys,
        decayed: RegisterTile,
        log_decay: Value,
        in_two_parts: Callable[[], RegisterTile] | None = None,
    ) -> None:
        warp, solver = item.warp, Solver(self._scratch.address, item.warp)
        with when(chunks.is_precise(self.spec.workspace, item.index)):
            solver.share(decayed.triu(warp, 1), item.factors.rows(Factor.BETA, warp))
            tma.wait_sources_read()
            ptx.sync_threads()
            self._write_pairs(item, decayed, solver, True)
