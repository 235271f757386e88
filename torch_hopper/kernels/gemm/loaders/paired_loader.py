"""A gated layer whose halves are two weights, with a TMA descriptor for each."""

from ....specs.gemm import parts
from ....specs.gemm.kernels import Gemm
from ...common.dsl import Value
from ...common.kernel import Maps
from ..layout import Layout
from .tma_loader import TmaLoader

_SECOND = "second_half"


class PairedLoader(TmaLoader):
    has_edge_map = False

    def __init__(self, part: parts.PairedLoader, spec: Gemm, name: str) -> None:
        super().__init__(part, spec, name)
        self.layout = Layout(spec, is_operand=True)
        self._second = TmaLoader(parts.TmaLoader(part.dtype, matrix=part.second), spec, name)
        self._second.box_rows = self.box_rows  # it too fills only half of the tile

    def tensor_maps(self) -> Maps:
        return super().tensor_maps() | {_SECOND: self._second.tensor_maps()[self._name]}

    def descriptor(self, maps: Maps, half: int) -> Value:
        return maps[_SECOND if half else self._name]
