"""The gated RMSNorm, with the warps and the shared memory of `forward.py` and `backward.py`.

Each group of the last dimension is a norm of its own. Consecutive CTAs take consecutive groups of
the same rows, and a CTA keeps its group, and so its weights.
"""

from collections.abc import Sequence

from ...specs.base import ITEM_BYTES
from ...specs.norm.gated import GatedNorm, GatedNormBackward, GatedNormForward
from ...specs.norm.kernels import MAX_THREADS, SUMS_BYTES
from ..common import ptx
from ..common.dsl import Value, select, when
from ..common.kernel import Kernel, Launch, Maps, await_earlier_kernels
from ..common.shared import Arena
from .backward import Backward, Row
from .moments import Moments
from .row_sums import RowSums
from .rows import PREFETCHED_WIDTH, RowPart


def _activate(name: str, gates: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """The activations, and their derivatives."""
    sigmoids = [ptx.reciprocal(ptx.exp2(gate * -ptx.LOG2_E) + 1.0) for gate in gates]
    slopes = [ptx.fma(-sigmoid, sigmoid, sigmoid) for sigmoid in sigmoids]
    if name == "sigmoid":
        return sigmoids, slopes
    return _times(gates, sigmoids), list(map(ptx.fma, gates, slopes, sigmoids))


def _times(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    return [a * b for a, b in zip(left, right, strict=True)]


class GroupPart(RowPart):
    def __init__(self, spec: GatedNorm) -> None:
        super().__init__(spec)
        self._groups = spec.groups
        self._group_column = ptx.unsigned_divmod(super().cta(), spec.groups)[1] * spec.problem.width

    def cta(self) -> Value:
        return ptx.unsigned_divmod(super().cta(), self._groups)[0]

    def ctas(self) -> Value:
        return ptx.unsigned_divmod(super().ctas(), self._groups)[0]

    def _at_first_column(self, address: Value, dtype: str) -> Value:
        return ptx.advanced(address, (self._group_column + self.first_column, ITEM_BYTES[dtype]))

    def output_address(self, base: Value, row: Value, dtype: str, is_padded: bool = False) -> Value:
        pitch = self._groups * self.problem.width * ITEM_BYTES[dtype]
        return self._at_first_column(ptx.advanced(base, (row, pitch)), dtype)


class GatedForward(Kernel[GatedNormForward]):
    def launch(self) -> Launch:
        spec, geometry = self.spec, self.spec.geometry
        return Launch(
            ptx.ceil_div(spec.problem.rows, geometry.cta_rows) * spec.groups * geometry.cluster,
            threads=(geometry.row_threads, geometry.cta_rows),
            shared_bytes=SUMS_BYTES,
            cluster=geometry.cluster if spec.wide else None,
            ctas_per_sm=1 if spec.dtype == "float32" else 2,
            max_threads=MAX_THREADS,
        )

    def run(self, maps: Maps) -> None:
        spec, dtype, part = self.spec, self.spec.dtype, GroupPart(self.spec)
        sums = RowSums(Arena(clustered=spec.wide, size=SUMS_BYTES), part)
        row = part.cta() * spec.geometry.cta_rows + part.row_in_cta
        inputs, remaining = (spec.source, spec.gate), part.remaining(row)
        addresses = part.addresses(row, inputs, spec.input_dtypes)
        await_earlier_kernels()
        sources, gates = (
            [part.load(address, remaining, index, dtype) for index in range(len(part.offsets))]
            for address in addresses
        )
        with when(spec.problem.width >= PREFETCHED_WIDTH):
            part.prefetch(row + spec.rows_ahead, inputs, spec.input_dtypes)

        def gated(index: int, values: Sequence[Value]) -> list[Value]:
            return _times(values, _activate(spec.activation, part.unpack(gates[index], dtype))[0])

        vectors = [part.unpack(words, dtype) for words in sources]
        if spec.gate_first:
            vectors = [gated(index, vector) for index, vector in enumerate(vectors)]
        moments = Moments(part, sums, remaining, vectors.__getitem__)
        target = part.output_address(spec.out, row, dtype)

        def write(weight_dtype: str) -> None:
            for index in range(len(vectors)):
                weights = part.parameter(spec.weight, weight_dtype, remaining, index)
                results = _times(moments.normalised(index), weights)
                results = results if spec.gate_first else gated(index, results)
                part.store(target, remaining, index, part.pack(results, dtype), dtype)

        part.with_parameter_dtype(write)


class GatedRow(Row):
    def differentiate(self, stage: Value, row: Value) -> None:
        part, spec = self._part, self._part.spec
        assert isinstance(spec, GatedNormBackward)
        remaining, dtype, totals = part.remaining(row), spec.dtype, self.totals[0].get()

        def read(tensor: int, index: int) -> list[Value]:
            return self._slots.read(stage, tensor, index)

        def gated(tensor: int, index: int, has_gate: bool) -> list[Value]:
            values = read(tensor, index)
            return (
                _times(values, _activate(spec.activation, read(2, index))[0])
                if has_gate
                else values
            )

        moments = Moments(
            part,
            self._sums,
            remaining,
            lambda i: gated(0, i, spec.gate_first),
            lambda i: self._weighted(i, gated(1, i, not spec.gate_first)),
        )
        # With eps 0, a row past the end would add 0 * inf to the sums.
        scale = select(row < part.problem.rows, moments.scale, 0.0)
        for index in range(len(part.offsets)):
            x, incoming = read(0, index), read(1, index)
            factors, slopes = _activate(spec.activation, read(2, index))
            normalised = [value * scale for value in (_times(x, factors) if spec.gate_first else x)]
            of_weighted = incoming if spec.gate_first else _times(incoming, factors)
            pairs = zip(normalised, self._weighted(index, of_weighted), strict=True)
            of_x = [ptx.fma(value, -moments.projection, grad) * scale for value, grad in pairs]
            if spec.gate_first:
                of_x, of_factors = _times(of_x, factors), _times(of_x, x)
            else:
                of_factors = _times(normalised, self._weighted(index, incoming))
            for base, grads in (
                (spec.grad_source, of_x),
                (spec.grad_gate, _times(of_factors, slopes)),
            ):
                target = part.output_address(base, row, dtype)
                part.store(target, remaining, index, part.pack(grads, dtype), dtype)
            columns = slice(index * part.vector, (index + 1) * part.vector)
            totals[columns] = map(ptx.fma, normalised, of_weighted, totals[columns])
        self.totals[0].set(totals)


class GatedBackward(Backward):
    part_type, row_type = GroupPart, GatedRow
