"""When an fp32 linear layer on a GPU is faster on the tensor cores than in PyTorch."""

import torch
from torch import Tensor

from .._torch_internals import constant_result
from .linear import is_plain

_LEAST_REUSE = 192
"""Products for each element of the operands. With fewer, splitting costs more than it gains."""
_LEAST_PRODUCTS = 2**29
"""With fewer, the two further launches do."""


@constant_result
def _allows_tf32() -> bool:
    """Dynamo guards on this setting itself."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def gains_in_float32(x: Tensor, weight: Tensor) -> bool:
    """For an `x` that has no `gemm_dtype`. TF32 is faster than we are, and the user's choice."""
    if not (is_plain(x) and is_plain(weight) and x.dtype == weight.dtype == torch.float32):
        return False
    rows, (columns, k) = x.numel() // max(weight.shape[1], 1), weight.shape
    is_large = rows * columns * k >= _LEAST_PRODUCTS
    return is_large and rows * columns >= _LEAST_REUSE * (rows + columns) and not _allows_tf32()
