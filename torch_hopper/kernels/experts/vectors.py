"""What the kernels of rows and of tiles do to a lane's 8 columns."""

from collections.abc import Sequence

from ...specs.experts.kernels import Activating
from ...specs.gemm.parts import GATED
from ...specs.quantize.kernels import LARGEST, SMALLEST_SCALE
from ..common import ptx
from ..common.dsl import Value
from ..gemm.activations import differentiate, differentiate_swiglu

VECTOR, E4M3 = 8, "float8_e4m3fn"


def amax(values: Sequence[Value]) -> Value:
    return ptx.tree_reduce(ptx.fmax_nan, list(map(ptx.fabs, values)))


def scale_of(largest: Value) -> Value:
    return ptx.fmax_nan(largest * (1 / LARGEST[E4M3]), SMALLEST_SCALE)


def halves_of(spec: Activating) -> int:
    return 1 + (spec.activation in GATED)


def input_columns(spec: Activating, column: Value, hidden: Value) -> list[Value]:
    """Of the vectors that make 8 columns of the activation."""
    if spec.interleaved:
        return [2 * column, 2 * column + VECTOR]
    return [column, column + hidden][: halves_of(spec)]


def differentiated(
    spec: Activating, grads: Sequence[Value], words: Sequence[Sequence[Value]]
) -> list[Sequence[Value]]:
    """What `differentiate` gives, as vectors. `words` are those of the input's vectors."""
    inputs = [ptx.unpack(vector, spec.dtype) for vector in words]
    if spec.interleaved:
        inputs = [[value for vector in inputs for value in vector[half::2]] for half in (0, 1)]
    elements = zip(grads, *inputs, strict=True)
    if spec.activation == "swiglu":
        results = [differentiate_swiglu(spec.swiglu, *element) for element in elements]
    else:
        results = [differentiate(spec.activation, *element) for element in elements]
    return list(zip(*results, strict=True))
