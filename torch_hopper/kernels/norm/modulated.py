"""The norms of `forward.py` and `backward.py`, with a weight and a bias for each sample.

That is the adaptive norm of DiT (arXiv:2212.09748). Consecutive CTAs share a sample, and see only
its rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...specs.norm.kernels import Rows
from ...specs.norm.modulated import ModulatedNorm
from ..common import ptx
from ..common.dsl import Value, select
from ..common.kernel import Launch
from .backward import Backward
from .forward import Forward
from .rows import RowPart


class SamplePart(RowPart):
    spec: ModulatedNorm

    def __init__(self, spec: ModulatedNorm) -> None:
        super().__init__(spec)
        self._ctas = ptx.unsigned_divmod(super().ctas(), spec.samples)[0]
        self._sample, self._cta = ptx.unsigned_divmod(super().cta(), self._ctas)
        self._first_row = ptx.uniform(self._sample * spec.problem.rows)
        of_all = spec.problem._replace(rows=spec.samples * spec.problem.rows)
        self._among_all = RowPart(replace(spec, problem=of_all))

    def cta(self) -> Value:
        return self._cta

    def ctas(self) -> Value:
        return self._ctas

    def addresses(self, row: Value, tensors: Sequence[Rows], dtypes: Sequence[str]) -> list[Value]:
        return super().addresses(self._first_row + row, tensors, dtypes)

    def prefetch(self, row: Value, tensors: Sequence[Rows], dtypes: Sequence[str]) -> None:
        """The row may be a later sample's."""
        self._among_all.prefetch(self._first_row + row, tensors, dtypes)

    def output_address(self, base: Value, row: Value, dtype: str, is_padded: bool = False) -> Value:
        """Only the parameters' sums are padded."""
        row = row * self.spec.samples + self._sample if is_padded else self._first_row + row
        return super().output_address(base, row, dtype)

    def parameter(self, base: Value, dtype: str, remaining: Value, index: int) -> list[Value]:
        own = ptx.advanced(base, (self._sample, self.spec.sample_stride))
        return super().parameter(select(base != 0, own, base), dtype, remaining, index)


class ModulatedForward(Forward):
    part_type = SamplePart

    def launch(self) -> Launch:
        assert isinstance(self.spec, ModulatedNorm)
        of_one = super().launch()
        return of_one._replace(grid=of_one.grid * self.spec.samples)


class ModulatedBackward(Backward):
    part_type = SamplePart
