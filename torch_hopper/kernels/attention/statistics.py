"""How each query's log-sum-exp (0) and delta (1) reach a kernel whose columns are queries.

Each travels with its stream, Q or dO, and both stay until the end of their step.
"""

from cutlass import Float32, Int32

from ...specs.attention import AttentionBackward, Problem
from ..common import ptx
from ..common.control import Value, select, when
from ..common.shared import Arena
from ..common.sync import fence_async_proxy
from ..common.wgmma import column_of
from .scores import Units


class LoadedStatistics:
    """Every thread loads those of its columns."""

    def __init__(self, arena: Arena, spec: AttentionBackward, problem: Problem) -> None:
        self._units, self._block, self._stages = (
            Units(spec, problem),
            spec.tiling.block,
            spec.tiling.stages,
        )
        self._count = 1 if spec.gradients == "v" else 2
        self._memory = arena.take(4 * self._block * self._stages * self._count)

    def _address(self, which: int, stage: Value) -> Value:
        return self._memory + (which * self._stages + stage) * (4 * self._block)

    def write(self, which: int, stage: Value, queries: list[Value], values: list[Value]) -> None:
        for query, value in zip(queries, values, strict=True):
            stored = value if which else self._units.from_lse(value)
            ptx.store(
                "shared", self._address(which, stage) + 4 * query, [stored], query < self._block
            )

    def read(self, stage: Value) -> list[list[Value]]:
        """The softmax reference, and the delta, of each of this thread's scores."""
        indices, results = range(self._block // 2), [[], []]  # type: ignore[var-annotated]
        for which in range(self._count):
            address = self._address(which, stage) + 8 * (ptx.lane_index() & 3)
            pairs = [
                ptx.load("shared", address, Float32, 2, offset=4 * column_of(i))
                for i in indices[::4]
            ]
            results[which] = [pairs[i >> 2][i & 1] for i in indices]
        return results


class FoldedStatistics:
    """One more slice of each product subtracts them, which takes less of shared memory's time.

    A query's 16 bytes hold both, each as three bf16 terms that sum to it exactly. The constant left
    operand picks one of them with halves, as the product reads those bytes twice.
    """

    def __init__(self, arena: Arena, spec: AttentionBackward, problem: Problem) -> None:
        self._block = spec.tiling.block
        self._terms = arena.take(16 * self._block * spec.tiling.stages, 128)
        self._pickers = arena.take(256, 128)
        # The log-sum-exp is divided by the scale. A tiny one gives the same weights as 0.
        self._scale = select(ptx.fabs(problem.scale) < 1e-20, 1e-20, problem.scale)
        thread = ptx.thread_index()
        with when(thread < 16):
            halves = ptx.pack(list(map(Float32, (0.5, 0.5, 0.5, 0))), "bfloat16")
            words = [
                select(thread >> 3 == which, word, Int32(0)) for which in (0, 1) for word in halves
            ]
            ptx.store("shared", self._pickers + 16 * thread, words)
            fence_async_proxy()

    def write(self, which: int, stage: Value, queries: list[Value], values: list[Value]) -> None:
        for query, value in zip(queries, values, strict=True):
            # All scores of a query that sees nothing are hidden, so any finite number will do.
            rest = (
                -value
                if which
                else select(value == float("-inf"), 0.0, value * ptx.reciprocal(-self._scale))
            )
            terms = []
            for _ in range(3):
                terms.append(ptx.as_float(ptx.as_bits(rest) & -65536))
                rest -= terms[-1]
            address, words = (
                self._terms + 16 * (stage * self._block + query),
                ptx.pack([*terms, Float32(0)], "bfloat16"),
            )
            ptx.store("shared", address, words, query < self._block, 8 * which)
        fence_async_proxy()

    def operands(self, which: int, stage: Value) -> tuple[Value, Value]:
        return self._pickers + 128 * which, self._terms + 16 * self._block * stage

    def read(self, stage: Value) -> list[list[Value]]:
        """Nothing is left to subtract."""
        return [[0.0] * (self._block // 2)] * 2

    def weight(self, score: Value) -> Value:
        return ptx.exp2(score * (self._scale * ptx.LOG2_E))
