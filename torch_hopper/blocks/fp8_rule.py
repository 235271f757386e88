"""Whether fp8 saves more in the GEMMs than its quantising costs."""

from collections.abc import Sequence

# Hopper's, in attoseconds, since a graph guards on integers best: what fp8 saves on a multiply-add;
# quantising an element in both layouts; an activation's passes, which 16-bit GEMMs take in; and the
# start and the end of the further kernels around one GEMM.
_SAVED, _PER_ELEMENT, _PER_ACTIVATION, _PER_GEMM = 1230, 1_450_000, 400_000, 10**13


def fp8_gain(rows: int, shapes: Sequence[tuple[int, int]], gemms: int) -> int:
    """For a weight's shape, or an MLP's two. `gemms` counts the forward's and the gradients'."""
    gain = -_PER_ACTIVATION * rows * shapes[1][1] if len(shapes) > 1 else 0
    for width, in_features in shapes:
        elements = (rows + width) * in_features + (rows * width if gemms > 1 else 0)
        gain += gemms * (_SAVED * rows * width * in_features - _PER_GEMM) - _PER_ELEMENT * elements
    return gain
