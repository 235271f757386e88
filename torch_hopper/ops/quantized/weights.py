"""A quantised weight, and its checks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference import quantized as reference
from ...runtime.checks import check_choice, check_sizes, check_tensor, refuse_shape
from ...runtime.launching import address
from ...specs.base import ceil_div
from ...specs.quantized import kernels as specs
from ...specs.quantized.formats import FORMATS, NESTED_GROUP


class Quantized(NamedTuple):
    """Stands for a matrix [N, K], or for a batch of them."""

    format: str
    data: Tensor
    scale: Tensor
    scale_values: Tensor | None = None
    """Under double quantisation, `scale` holds indices into these."""
    scale_scales: Tensor | None = None
    scale_offset: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        *rows, width = self.data.shape
        return torch.Size([*rows, width * FORMATS[self.format].per_byte])

    @property
    def is_nested(self) -> bool:
        return self.scale_values is not None

    def dim(self) -> int:
        return self.data.dim()

    @property
    def group(self) -> int:
        return FORMATS[self.format].group or max(self.shape[-1] // max(self.scale.shape[-1], 1), 1)

    def has_groups_of(self, multiple: int) -> bool:
        """Whether its group is that power of two, or a larger one."""
        return self.group >= multiple and self.group.bit_count() == 1

    def check(self, device: torch.device, dims: int, names: tuple = ("data", "scale")) -> None:
        check_choice("format", self.format, FORMATS)
        format, data, scale = FORMATS[self.format], self.data, self.scale
        dtype = torch.uint8 if format.values else torch.float8_e4m3fn
        check_tensor(names[0], data, device, [dtype])
        if data.dim() != dims:
            sizes = "experts, " * (dims - 2), "/2" * (format.per_byte - 1)
            refuse_shape(names[0], data, "[{}N, K{}]".format(*sizes))
        *batches, n, k = self.shape
        check_sizes(N=n, K=k, scales=scale.numel())
        dtype = torch.uint8 if format.has_exponents or self.is_nested else torch.float32
        check_tensor(names[1], scale, device, [dtype])
        rows = [*batches, ceil_div(n, format.group_rows)]
        if format.group is None:
            is_whole = scale.dim() == dims and self.group * scale.shape[-1] == k
            if not (is_whole and list(scale.shape[:-1]) == rows):
                refuse_shape(names[1], scale, f"{rows} and then a divisor of K, which is {k}")
        else:
            check_tensor(names[1], scale, device, [dtype], (*rows, ceil_div(k, format.group)))
        shapes = (256,), (ceil_div(scale.numel(), NESTED_GROUP),), ()
        for name, shape in zip(self._fields[3:] if self.is_nested else (), shapes, strict=False):
            check_tensor(name, getattr(self, name), device, [torch.float32], shape)

    def reference(self) -> Tensor:
        """In fp32."""
        nested: Any = self[2:]
        scale = reference.nested_scales(*nested) if self.is_nested else self.scale
        return reference.dequantize(self.data, scale, FORMATS[self.format], self.group)

    def dense(self) -> "Quantized":
        """With what kernels take: dense rows of data, and contiguous scales."""
        data = self.data if self.data.stride(-1) == 1 else self.data.contiguous()
        scales: list[Any] = [None if x is None else x.contiguous() for x in self[2:]]
        return Quantized(self.format, data, *scales)

    def describe(self) -> specs.Weight:
        """For one that is `dense`."""
        pairs = zip(self.data.shape[:-1], self.data.stride(), strict=False)
        *_, batch_stride, stride = 0, *(stride if size > 1 else 0 for size, stride in pairs)
        *_, batches, rows, columns = 1, *self.shape
        has_bytes = self.scale.dtype == torch.uint8
        return specs.Weight(
            *(address(self.data), stride, batch_stride, batches, rows, columns),
            *(self.group, self.group.bit_length() - 1, self.scale.shape[-1]),
            scales=address(self.scale_scales if has_bytes else self.scale),
            scale_bytes=address(self.scale if has_bytes else None),
            scale_values=address(self.scale_values),
            scale_offset=address(self.scale_offset),
        )


SCALE_FIELDS = Quantized._fields[2:]
