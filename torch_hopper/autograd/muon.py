"""The gradient of `symmetric_gemm`. The other ops of Muon have none."""

from torch import Tensor

from ..ops.gemm.gemm import Gemm
from ..ops.muon.newton_schulz import NewtonSchulz
from ..ops.muon.passes import AdvanceMomentum, ApplyUpdate
from ..ops.muon.symmetric import SymmetricGemm
from .gemm import save_operands
from .registry import (
    Context,
    Gradients,
    Needs,
    register_gradient,
    register_mutation,
    register_no_gradient,
)


def _symmetric_backward(ctx: Context, needs: Needs, grad: Tensor) -> Gradients:
    """That of `gemm`, as the incoming gradient need not be symmetric."""
    (a, b), alpha = ctx.saved_tensors, ctx.options.get("alpha", 1.0)
    narrow = grad.to(a.dtype)
    return {
        "a": Gemm.op(narrow, b.mT, alpha=alpha) if needs.a else None,
        "b": Gemm.op(a.mT, narrow, alpha=alpha) if needs.b else None,
        "c": grad * ctx.options.get("beta", 1.0) if needs.c else None,
    }


register_gradient(SymmetricGemm, save_operands, _symmetric_backward)
register_no_gradient(NewtonSchulz)
register_mutation(AdvanceMomentum)
register_mutation(ApplyUpdate)
