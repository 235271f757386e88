"""The mixers' kernels that are built ahead."""

from ..family import Family
from . import convolution, delta_rule, gates, mamba2, outside

_OPS = convolution, delta_rule, gates, mamba2

FAMILY = Family(
    [*_OPS, outside],
    core=lambda: [spec for op in _OPS for spec in op.core()],
    rest=lambda: [spec for op in _OPS for spec in op.rest()],
    forecast=lambda spec: [other for op in _OPS for other in op.forecast(spec)],
    borrowed=[
        "specs/norm/kernels",
        "specs/gemm/parts",
        "specs/gemm/tilings",
        "kernels/gemm/activations",
    ],
)
