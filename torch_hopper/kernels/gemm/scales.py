"""Where the scales of 8-bit operands lie."""

from ...specs.gemm.kernels import Gemm
from ...specs.gemm.parts import Scales
from ..common import ptx
from ..common.dsl import Value, minimum
from .work import Work


def scale_address(scales: Scales, index: Value, block: Value = 0) -> Value:
    return scales.address + 4 * ptx.advanced(0, (index, scales.stride), (block, scales.k_stride))


def of_group(scales: Scales, spec: Gemm, work: Work) -> Scales:
    """B's, for a tile. The rows past the last group borrow that one's."""
    if not spec.scheduler.divides:
        return scales
    group = minimum(work.batch, spec.problem.batches - 1)
    return scales._replace(
        address=scales.address + 4 * ptx.advanced(0, (group, scales.batch_stride))
    )
