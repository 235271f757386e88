"""Guesses which kernels a program needs next, from one that it needs now.

A wrong guess costs only idle cores, and a kernel that was not guessed compiles at its first call.
"""

from dataclasses import asdict, replace

from ..specs import attention, gemm, norm
from ..specs.base import HALVES, Spec
from ..specs.sets import with_relatives


def likely_after(spec: Spec) -> list[Spec]:
    """Its relatives, and then the kernels of its gradients."""
    return [other for other in with_relatives([spec, *_companions(spec)]) if other != spec]


def _companions(spec: Spec) -> list[Spec]:
    if isinstance(spec, attention.AttentionForward) and spec.head_dim <= attention.MAX_HEAD_DIM:
        options = {name: value for name, value in asdict(spec).items() if name != "tall"}
        return [attention.AttentionBackward(**options, gradients="q")]
    if isinstance(spec, norm.NormForward):
        return [norm.NormBackward(**asdict(spec))]
    if isinstance(spec, gemm.Gemm) and spec.a_dtype in HALVES:
        return _layer(spec) if not spec.a_transposed and spec.gradient_of == "none" else []
    return []


def _layer(forward: gemm.Gemm) -> list[Spec]:
    """A product whose K was split gives fp32, while its layer most likely gives 16 bits."""
    dtype, activation = forward.a_dtype, forward.activation
    plain = replace(forward, out_dtype=dtype, activation="none")
    by_weight = "depth" if plain.grouping == "rows" else plain.grouping
    specs: list[Spec] = [
        replace(plain, b_transposed=not plain.b_transposed),
        replace(plain, a_transposed=True, b_transposed=True, grouping=by_weight),
    ]
    if activation == "none":
        return [plain, *specs]
    through = replace(plain, b_transposed=True, gradient_of=activation)
    return [through, gemm.ActivationGradient(dtype, activation), plain, *specs]
