"""`symmetric_gemm`."""

from typing import Any

import torch
from torch import Tensor

from ...reference.muon import mirrored
from ...runtime.checks import refuse_shape
from ...runtime.launching import address, dtype_name, trimmed
from ...runtime.sharding import Sharding, broadcast_letters
from ...specs.gemm import parts
from ..gemm.gemm import OUT_DTYPE, Gemm, check_operands
from ..gemm.launch import Operands
from ..gemm.matrices import describe, new_output


def scaled_steps(
    operands: Operands, c: Tensor | None, alpha: float, beta: float, factors: Tensor | None
) -> list[parts.Step]:
    """For `factors * (alpha * a @ b + beta * c)`, with one fp32 factor for each batch."""
    scale, addend, _ = operands.linear_steps(None, c, alpha, beta)
    return [scale, addend, parts.BatchScale(factors=address(factors))]


def store_of(kind: type[parts.Store], out: Tensor) -> parts.Store:
    """The rows of `out` are aligned, and have room for whole vectors."""
    matrix = describe(out)
    assert matrix
    return kind(dtype_name(out.dtype), matrix=matrix)


def symmetric_product(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    factors: Tensor | None = None,
    shift: float = 0.0,
) -> Tensor:
    """Fills `out` with what `scaled_steps` give, plus `shift` times the identity."""
    operands = Operands(a, b)
    operands.scheduler = parts.Triangular()
    steps = scaled_steps(operands, c, alpha, beta, factors)
    operands.run(*steps, parts.ShiftDiagonal(shift=shift), store_of(parts.MirroredStore, out))
    return out


class SymmetricGemm(
    Gemm,
    schema="symmetric_gemm(Tensor a, Tensor b, Tensor? c=None,"
    f" *, float alpha=1.0, float beta=1.0, {OUT_DTYPE}) -> Tensor",
):
    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        check_operands(a, b)
        super().__init__(a, b, None, c, alpha=alpha, beta=beta, out_dtype=out_dtype)
        if b.shape[-1] != a.shape[-2]:
            refuse_shape("b", b, f"of {a.shape[-2]} columns, as a is {list(a.shape)}")

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        """By batch only, as no part of one product is symmetric."""
        out = "b.."[-max(given.a.ndim, given.b.ndim) :]
        inputs = {"a": "b.."[-given.a.ndim :], "b": "b.."[-given.b.ndim :]}
        return Sharding({**inputs, "c": broadcast_letters(given.c, out)}, [out])

    def reference(self) -> Tensor:
        return self.allocate().copy_(mirrored(super().reference()))

    def launch(self) -> Tensor:
        if self.a.numel() == 0 or self.b.numel() == 0:
            return self.reference()  # which multiplies nothing
        addend = None if self.c is None else self.c.expand(self.shape)
        out, size = new_output(self.a, self.shape[:-1], self.shape[-1], self.dtype), self.shape[-1]
        symmetric_product(out, self.a, self.b, addend, alpha=self.alpha, beta=self.beta)
        return trimmed(out, size)
