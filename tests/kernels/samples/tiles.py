"""One warpgroup runs a few operations on register tiles, and stores each result."""

import operator

from torch_hopper.kernels.common import ptx, wgmma
from torch_hopper.kernels.common.dsl import Float32, loop
from torch_hopper.kernels.common.kernel import Kernel, Launch, await_earlier_kernels
from torch_hopper.kernels.common.mma import Accumulator, PackedTile, SharedMatrix
from torch_hopper.kernels.common.register_tiles import (
    PerColumn,
    PerRow,
    RegisterTile,
    elementwise,
    where,
)
from torch_hopper.kernels.common.shared import Arena
from torch_hopper.specs.base import SHARED_BYTES


class Sample(Kernel):
    """Inputs and outputs are arrays of fp32 matrices, of 64 rows and `spec.columns` each."""

    def launch(self):
        return Launch(1, 128, SHARED_BYTES)

    def run(self, maps):
        self.arena, self.warp, self.columns = Arena(), ptx.warp_index(), self.spec.columns
        await_earlier_kernels()
        for index, result in enumerate(getattr(self, self.spec.program)()):
            result.store(self.rows_of(self.spec.outputs, index))

    def rows_of(self, matrices, index):
        def address(row):
            return ptx.advanced(matrices, (64 * index + row, 4 * self.columns))

        return elementwise(address, PerRow.indices(self.warp))

    def input(self, index):
        return RegisterTile.load(self.rows_of(self.spec.inputs, index), self.columns)

    def shared(self, tile, transposed=False):
        shape = (tile.columns, 64) if transposed else (64, tile.columns)
        matrix = SharedMatrix(self.arena.tiles(*shape), self.spec.dtype, transposed)
        matrix.store(tile, self.warp)
        ptx.fence_async_proxy()
        ptx.sync_threads()
        return matrix

    def as_columns(self, vector):
        address = self.arena.take(4 * 64)
        vector.store(address, self.warp)
        ptx.sync_threads()
        return PerColumn.load(address, 64)

    def arithmetic(self):
        a, b = self.input(0), self.input(1)
        rows = elementwise(Float32, PerRow.indices(self.warp))
        columns = elementwise(Float32, PerColumn.indices(self.columns))
        yield from (a + b, a - b, a * b, -a, 1.0 + a, 1.0 - a, 2.0 * a, elementwise(ptx.fmax, a, b))
        yield from (a * (rows + rows), (columns * columns) - a, rows - columns)

    def masks(self):
        a, b = self.input(0), self.input(1)
        rows, columns = PerRow.indices(self.warp), PerColumn.indices(self.columns)
        for compare in (
            operator.lt,
            operator.le,
            operator.gt,
            operator.ge,
            operator.eq,
            operator.ne,
        ):
            yield where(compare(rows, columns), a, b)
        for diagonal in (0, -1, 19):
            yield from (a.tril(self.warp, diagonal), a.triu(self.warp, diagonal))
        exists = (rows < 37) & (columns < 10)
        yield RegisterTile.load(self.rows_of(self.spec.inputs, 0), self.columns, exists)
        b.store(self.rows_of(self.spec.inputs, 0), exists)

    def reductions(self):
        a, size = self.input(0), 4 * self.columns
        yield from (a - a.reduce_rows(), a - a.reduce_rows(ptx.fmax))
        yield a - a.reduce_columns(ptx.fmax)
        parts = self.arena.take(4 * size)
        a.reduce_columns().store(parts + size * self.warp)
        ptx.sync_threads()
        yield a - sum(PerColumn.load(parts + size * warp, self.columns) for warp in range(4))
        yield a - PerRow.load(parts, self.warp)

    def round_trips(self):
        a = self.input(0)
        yield from (self.shared(a, transposed).load(self.warp) for transposed in (False, True))

    def transposes(self):
        a = self.input(0)
        yield from (self.shared(a, transposed).T.load(self.warp) for transposed in (False, True))

    def products(self):
        a, b, c = map(self.input, range(3))
        for left, right in ((False, True), (True, False)):
            square = self.shared(a, left) @ self.shared(b, left).T
            yield square @ self.shared(c, right)
        packed, total = PackedTile(64, self.spec.dtype), Accumulator(self.columns)
        packed.pack(square)
        total.set(a)
        matrix = self.shared(c)
        for _ in loop(0, 3):
            total.start(packed, matrix, accumulate=True)
            wgmma.finish(total)
        yield total.tile

    def delta_rule(self):
        """One chunk of Yang et al., "Gated Delta Networks" (arXiv:2412.06464), section 3.3."""
        q, k, v, state = (self.shared(self.input(index)) for index in range(4))
        log_decay, beta = (self.input(index).reduce_rows(ptx.fmax) for index in (4, 5))
        warp, rows, columns = self.warp, PerRow.indices(self.warp), PerColumn.indices(64)
        from_start, log_decays = exp2(log_decay), self.as_columns(log_decay)
        between = exp2(log_decay - log_decays).tril(warp)
        last = ptx.shuffle(log_decays.values[-1], 3)

        # (I + A)^-1, from the inverses of diagonal blocks that double in size.
        a = ((k @ k.T) * between * beta).tril(warp, -1)
        inverse = where(rows == columns, 1.0, 0.0)
        for level in range(6):
            joins = elementwise(lambda i, j, level=level: (i ^ j) >> level == 1, rows, columns)
            inverse -= inverse @ self.shared(where(joins, a, 0.0)) @ self.shared(inverse)

        updates = self.shared(inverse @ self.shared((v.load(warp) - k @ state * from_start) * beta))
        yield q @ state * from_start + (q @ k.T * between) @ updates
        keys = self.shared(k.load(warp) * exp2(-log_decay + last))
        yield state.load(warp) * ptx.exp2(last) + keys.T @ updates


def exp2(x):
    return elementwise(ptx.exp2, x)
