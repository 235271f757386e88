"""`gemm`, `gemm_accumulate_`, `gemm_list` and `grouped_gemm`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference import gemm as reference
from ...runtime.autocast import Autocast
from ...runtime.checks import (
    FLOATS,
    HALVES,
    broadcasts,
    check_choice,
    check_finite,
    check_sizes,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...runtime.declarations import Checkpoint
from ...runtime.launching import shares_memory
from ...runtime.op import Call
from ...runtime.sharding import Sharding, broadcast_letters
from ...specs.gemm.kernels import FEW_ROWS, THIN
from . import few_rows, float32, listed, thin
from . import launch as gemm_launch

INTEGERS = (torch.int8, torch.uint8)
OUT_DTYPE = "ScalarType? out_dtype=None"
_FACTORS = "float alpha=1.0, float beta=1.0"


def check_operands(
    a: Tensor,
    b: Tensor,
    names: tuple[str, str] = ("a", "b"),
    dtypes: tuple[torch.dtype, ...] = HALVES,
) -> None:
    check_tensor(names[0], a, a.device, floats_on(a.device, dtypes))
    check_tensor(names[1], b, a.device, (a.dtype,))


def check_matrices(
    a: Tensor, b: Tensor, ranks: tuple[Sequence[int], Sequence[int]] = ((2,), (2,))
) -> None:
    for name, tensor, accepted in zip("ab", (a, b), ranks, strict=True):
        if tensor.dim() not in accepted:
            refuse_shape(name, tensor, f"of {' or '.join(map(str, accepted))} dimensions")
    if b.shape[-2] != a.shape[-1]:
        refuse_shape("b", b, f"of {a.shape[-1]} rows, as a is {list(a.shape)}")
    check_sizes(M=a.shape[-2], N=b.shape[-1], K=a.shape[-1])


def checked_out_dtype(operand: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype not in (None, operand.dtype):
        check_choice("out_dtype", out_dtype, (operand.dtype, torch.float32))
    return out_dtype or operand.dtype


def check_addend(
    name: str, tensor: Tensor | None, operand: Tensor, shape: Sequence[int] | None
) -> None:
    if tensor is not None:
        check_tensor(name, tensor, operand.device, floats_on(operand.device, FLOATS), shape)


class Gemm(
    Call,
    schema="gemm(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None,"
    f" *, {_FACTORS}, {OUT_DTYPE}) -> Tensor",
):
    autocast = Autocast(("a", "b"))
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        c: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        self.a, self.b, self.bias, self.c, self.device = a, b, bias, c, a.device
        self.alpha, self.beta = alpha, beta
        if a.dtype in INTEGERS:
            self._check_integers(out_dtype)
            self.dtype = torch.int32
        else:
            check_operands(a, b, dtypes=FLOATS)
            self.dtype = checked_out_dtype(a, out_dtype)
        check_matrices(a, b, ((2, 3), (2, 3)))
        if a.dim() == b.dim() == 3 and a.shape[0] != b.shape[0]:
            refuse_shape("b", b, f"of {a.shape[0]} batches, as a is {list(a.shape)}")
        self.shape = (*(a.shape[:-2] or b.shape[:-2]), a.shape[-2], b.shape[-1])
        check_addend("bias", bias, a, self.shape[-1:])
        check_addend("c", c, a, None)
        if c is not None and not broadcasts(c.shape, self.shape):
            refuse_shape("c", c, f"broadcastable to {list(self.shape)}")
        check_finite("alpha", alpha)
        check_finite("beta", beta)

    def _check_integers(self, out_dtype: torch.dtype | None) -> None:
        check_tensor("b", self.b, self.device, INTEGERS)
        check_choice("out_dtype", out_dtype, (None, torch.int32))
        for name, tensor in (("bias", self.bias), ("c", self.c)):
            if tensor is not None:
                refuse(name, "given", "None for integer operands; scaled_gemm takes a bias")
        if self.alpha != 1:
            refuse("alpha", self.alpha, "1 for integer operands; scaled_gemm takes scales")

    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.a.shape[-1]

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        out = "bmn"[-max(given.a.ndim, given.b.ndim) :]
        inputs = {"a": "bmk"[-given.a.ndim :], "b": "bkn"[-given.b.ndim :], "bias": "n"}
        return Sharding({**inputs, "c": broadcast_letters(given.c, out)}, [out], ("bias", "c"))

    def allocate(self) -> Tensor:
        return self.a.new_empty(self.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        out = reference.product(self.a, self.b, self.bias, self.c, self.alpha, self.beta)
        return self.allocate().copy_(out.long() if self.dtype == torch.int32 else out)

    def launch(self) -> Tensor:
        if self.a.numel() == 0 or self.b.numel() == 0:
            return self.reference()  # which multiplies nothing
        addend = None if self.c is None else self.c.expand(self.shape)
        addends = self.bias, addend, self.alpha, self.beta
        if self.a.dtype == torch.float32:
            return float32.compute(self.a, self.b.mT, self.shape[:-1], *addends)
        if self.a.shape[0] <= FEW_ROWS and few_rows.suits(self.a, weight := self.b.mT):
            return few_rows.compute(self.a, weight, self.shape[:-1], self.dtype, *addends)
        if self.a.shape[-1] <= THIN and thin.suits(self.a, weight := self.b.mT, addend, self.dtype):
            return thin.compute(self.a, weight, self.shape[:-1], self.bias, self.alpha)
        operands = gemm_launch.Operands(self.a, self.b)
        return operands.compute(operands.linear_steps(*addends), self.shape[:-1], self.dtype)


class GemmAccumulate(
    Call, schema=f"gemm_accumulate_(Tensor(a!) c, Tensor a, Tensor b, *, {_FACTORS}) -> ()"
):
    autocast = Autocast(("a", "b"))

    def __init__(
        self, c: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        check_operands(a, b)
        self.c, self.device, self.gemm = c, a.device, Gemm(a, b, alpha=alpha, beta=beta)
        check_tensor("c", c, a.device, {a.dtype, torch.float32}, self.gemm.shape)
        if any(stride == 0 and size > 1 for size, stride in zip(c.shape, c.stride(), strict=True)):
            refuse("the stride of c", c.stride(), "without zeros, as c is written")

    def flops(self) -> int:
        return self.gemm.flops()

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        gemm = self.gemm
        self.c.copy_(reference.product(gemm.a, gemm.b, None, self.c, gemm.alpha, gemm.beta))

    def launch(self) -> None:
        c, gemm = self.c, self.gemm
        if gemm.a.numel() == 0 or gemm.b.numel() == 0:
            return self.reference()
        # Tiles of c are written while others still read the operands.
        a, b = (x.clone() if shares_memory(x, c) else x for x in (gemm.a, gemm.b))
        return gemm_launch.accumulate(c, a, b, gemm.alpha, gemm.beta)


class GemmList(Call, schema=f"gemm_list(Tensor[] a, Tensor[] b, *, {OUT_DTYPE}) -> Tensor[]"):
    autocast = Autocast(("a", "b"))
    checkpoint = Checkpoint.SAVE

    def __init__(
        self, a: list[Tensor], b: list[Tensor], *, out_dtype: torch.dtype | None = None
    ) -> None:
        if len(a) != len(b):
            refuse("the length of b", len(b), f"that of a, {len(a)}")
        self.pairs, self.device = (
            list(zip(a, b, strict=True)),
            a[0].device if a else torch.device("cpu"),
        )
        if a:
            check_operands(a[0], b[0])
            self.dtype, dtypes = checked_out_dtype(a[0], out_dtype), (a[0].dtype,)
        for left, right in self.pairs:
            check_tensor("a", left, self.device, dtypes)
            check_tensor("b", right, self.device, dtypes)
            check_matrices(left, right)

    def flops(self) -> int:
        return sum(2 * a.numel() * b.shape[1] for a, b in self.pairs)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return Sharding({"a": "mk", "b": "kn"}, ["mn"])

    def allocate(self) -> list[Tensor]:
        return [a.new_empty((a.shape[0], b.shape[1]), dtype=self.dtype) for a, b in self.pairs]

    def reference(self) -> list[Tensor]:
        return [reference.product(a, b).to(self.dtype) for a, b in self.pairs]

    def launch(self) -> list[Tensor]:
        return listed.compute(self.pairs, self.dtype) if self.pairs else []


class GroupedGemm(
    Call,
    schema="grouped_gemm(Tensor a, Tensor b, Tensor offs, Tensor? bias=None,"
    f" *, {OUT_DTYPE}) -> Tensor",
):
    autocast = Autocast(("a", "b"), master_weight="b")
    checkpoint = Checkpoint.SAVE

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        offs: Tensor,
        bias: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        self.operands, self.device = (a, b, offs, bias), a.device
        check_operands(a, b)
        check_matrices(a, b, ((2,), (2, 3)))
        self.dtype = checked_out_dtype(a, out_dtype)
        check_tensor("offs", offs, a.device, (torch.int32,), b.shape[:1] if b.dim() == 3 else None)
        if offs.dim() != 1:
            refuse_shape("offs", offs, "[groups]")
        if b.dim() == 2 and bias is not None:
            refuse("bias", "given", "None where the groups divide the summed dimension")
        check_addend("bias", bias, a, (offs.shape[0], b.shape[-1]))
        self.shape = (*(offs.shape if b.dim() == 2 else ()), a.shape[0], b.shape[-1])

    def flops(self) -> int:
        a, b, _offs, _bias = self.operands
        return 2 * a.numel() * b.shape[-1]

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        """The grouped dimension stays whole, as `offs` counts along all of it."""
        if given.b.ndim == 2:
            return Sharding({"a": "m.", "b": ".n"}, [".mn"])
        return Sharding({"a": ".k", "b": ".kn", "bias": ".n"}, [".n"], ("bias",))

    def allocate(self) -> Tensor:
        return self.operands[0].new_empty(self.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        return reference.grouped(*self.operands, self.allocate())

    def launch(self) -> Tensor:
        a, b, offs, bias = self.operands
        if 0 in self.shape or offs.numel() == 0 or (a.numel() == 0 and bias is None):
            return self.allocate().zero_()
        if a.numel() == 0:  # only the kernel knows which bias a row gets
            a, b = a.new_zeros(len(a), 8), b.new_zeros(len(b), 8, b.shape[2])
        return gemm_launch.grouped(a, b, offs, bias, self.dtype)
