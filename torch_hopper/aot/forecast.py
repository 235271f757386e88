"""Guesses which kernels a program needs next, from one that it needs now.

A wrong guess costs only idle cores, and a kernel that was not guessed compiles at its first call.
"""

from functools import partial

from ..specs import variants
from ..specs.attention import kernels as attention
from ..specs.base import HALVES, Spec
from ..specs.experts.kernels import SortRoutes
from ..specs.gemm import parts as gemm_parts
from ..specs.gemm.kernels import ActivationGradient, Gemm
from ..specs.loss.kernels import OrderTokens
from ..specs.norm import kernels as norm
from ..specs.sets import with_variants


def likely_after(spec: Spec) -> list[Spec]:
    """Its variants, and then the kernels of its gradients."""
    return [other for other in with_variants([spec, *_companions(spec)]) if other != spec]


def _companions(spec: Spec) -> list[Spec]:
    if isinstance(spec, attention.AttentionForward) and spec.head_dim <= attention.MAX_HEAD_DIM:
        dims = spec.head_dim, spec.value_dim
        parts = spec.score_changes, spec.dropout
        listed = attention.LISTED if spec.is_listed else {}
        return [attention.AttentionBackward(spec.dtype, *dims, *parts, gradients="q", **listed)]
    if isinstance(spec, norm.NormForward):
        return [norm.NormBackward(spec.dtype, spec.out_dtype, spec.centred, spec.residual)]
    if isinstance(spec, OrderTokens):  # the first of a loss, which does not tell its dtype
        return list(variants.loss("bfloat16"))
    if isinstance(spec, SortRoutes):  # likewise
        return list(variants.moe("bfloat16", "swiglu"))
    if of_loss := variants.same_loss(spec):
        return of_loss
    if isinstance(spec, Gemm) and spec.a.dtype in HALVES and spec.a.uses_tma:
        is_forward = isinstance(spec.output, gemm_parts.Store) and not spec.a.transposed
        return _layer(spec) if is_forward and gemm_parts.BatchScale() not in spec.epilogue else []
    return []


def _layer(forward: Gemm) -> list[Spec]:
    """A GEMM whose K was split gives fp32, while its layer most likely gives 16 bits."""
    dtype, transposed = forward.a.dtype, forward.b.transposed
    grouping = variants.grouping_of(forward)
    layer = partial(variants.gemm, dtype, dtype, dtype)
    specs: list[Spec] = [
        layer(False, transposed, grouping),
        layer(False, not transposed, grouping),
        layer(True, True, "depth" if grouping == "rows" else grouping),
    ]
    for step in forward.epilogue:
        if isinstance(step, gemm_parts.Activation):
            through = layer(False, True, gradient_of=step.name)
            specs[:0] = through, ActivationGradient(dtype, step.name)
    return specs
