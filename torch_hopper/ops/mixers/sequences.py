"""The sequences of a mixer's call, dense or packed, and their states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.checks import check_tensor, floats_on, refuse, refuse_shape
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, launch
from ...specs.base import ceil_div
from ...specs.mixers import tensors as specs
from ...specs.mixers.outside import MOST_TENSORS, ZeroOutside

MAX_ROWS = 2**29
"""Of a dense sequence, or of all packed ones together."""


class Sequences:
    """Checks the leading dimensions of `first`, whose others are named in `trailing`."""

    def __init__(
        self, name: str, first: Tensor, trailing: Sequence[str], cu_seqlens: Tensor | None
    ) -> None:
        self.device, self.cu_seqlens = first.device, cu_seqlens
        leading = ["B", "S"] if cu_seqlens is None else ["total"]
        if first.dim() != len(leading) + len(trailing):
            given = "without" if cu_seqlens is None else "with"
            refuse_shape(name, first, f"[{', '.join([*leading, *trailing])}] {given} cu_seqlens")
        self.shape = tuple(first.shape[: len(leading)])
        """[B, S] or [total]."""
        if self.shape[-1] > MAX_ROWS:
            refuse(f"the length of {name}", self.shape[-1], f"at most {MAX_ROWS}")
        if cu_seqlens is not None:
            check_tensor("cu_seqlens", cu_seqlens, self.device, (torch.int32,))
            if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] < 1:
                refuse_shape("cu_seqlens", cu_seqlens, "[sequences + 1]")
        self.count = self.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1

    def check_state(self, name: str, state: Tensor | None, shape: Sequence[int]) -> None:
        """An fp32 tensor with an entry of `shape` for each sequence."""
        if state is not None:
            dtypes = floats_on(self.device, (torch.float32,))
            check_tensor(name, state, self.device, dtypes, (self.count, *shape))

    def described(self) -> specs.Sequences:
        """For a kernel. This object keeps the boundaries alive."""
        if self.cu_seqlens is not None:
            self.cu_seqlens = self.cu_seqlens.contiguous()
        return specs.Sequences(self.count, self.shape[-1], address(self.cu_seqlens))

    def slots(self, rows: int) -> int:
        """How many the kernels' `Slots` take, for pieces of so many rows."""
        if self.cu_seqlens is None:
            return self.count * ceil_div(self.shape[-1], rows)
        return self.shape[-1] // rows + self.count

    def rows(self, tensor: Tensor | None) -> specs.Rows:
        """Of [..., heads, width], which the caller has aligned and keeps alive."""
        if tensor is None:
            return specs.Rows()
        pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
        strides = [stride * tensor.itemsize * (size > 1) for size, stride in pairs]
        return specs.Rows(address(tensor), *[0, *strides][-3:], tensor.shape[-1])  # type: ignore[call-arg]

    def zero_outside(self, *tensors: Tensor) -> None:
        """In these contiguous tensors, the rows that belong to no packed sequence."""
        if self.cu_seqlens is not None:
            absent = (0,) * (MOST_TENSORS - len(tensors))
            spec = ZeroOutside(
                sequences=self.described(),
                ctas=gpu_of(self.device).sms,
                addresses=(*map(address, tensors), *absent),
                row_bytes=(*(tensor[0].nbytes for tensor in tensors), *absent),
            )
            launch(spec, self.device)
