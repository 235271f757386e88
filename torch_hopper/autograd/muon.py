"""The gradient and autocast of `symmetric_gemm`. The other ops of Muon have neither."""

from torch import Tensor

from ..ops.gemm.gemm import Gemm
from ..ops.muon.newton_schulz import NewtonSchulz
from ..ops.muon.passes import AdvanceMomentum, ApplyUpdate
from ..ops.muon.symmetric import SymmetricGemm
from .autocast import register_autocast
from .registry import Context, needs_of, register_gradient, register_mutation, register_no_gradient


def _symmetric_backward(ctx: Context, grad: Tensor) -> tuple:
    """That of `gemm`, as the incoming gradient need not be symmetric."""
    (a, b), needs, alpha = ctx.saved_tensors, needs_of(ctx), ctx.options.get("alpha", 1.0)
    narrow = grad.to(a.dtype)
    return (
        Gemm.op(narrow, b.mT, alpha=alpha) if needs[0] else None,
        Gemm.op(a.mT, narrow, alpha=alpha) if needs[1] else None,
        grad * ctx.options.get("beta", 1.0) if needs[2] else None,
    )


register_gradient(SymmetricGemm, lambda ctx, args, _: args[:2], _symmetric_backward)
register_autocast(SymmetricGemm.op, cast=(0, 1))
register_no_gradient(NewtonSchulz)
register_mutation(AdvanceMomentum)
register_mutation(ApplyUpdate)
