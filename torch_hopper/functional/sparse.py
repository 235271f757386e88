"""Linear layers whose weights keep two of each four elements."""

import torch
from torch import Tensor

_ops = torch.ops.hopper


def sparsify(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the two largest magnitudes of each four along K. The results have no gradient.

    Args:
        weight: [N, K], in fp16 or bf16.

    Returns:
        The values, [N, 2 ceil(K / 4)], and their int32 metadata, [ceil(N / 16), ceil(K / 64), 32].

    Example:
        >>> weight = torch.randn(128, 64, dtype=torch.bfloat16, device=device)
        >>> values, metadata = torch_hopper.sparsify(weight)
        >>> values.shape
        torch.Size([128, 32])
    """
    return _ops.sparsify.default(weight)


def sparse_linear(
    input: Tensor, values: Tensor, metadata: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`F.linear` on a weight that `sparsify` has pruned, and which is frozen.

    Args:
        input: [..., K].
        values: from `sparsify`, and so is `metadata`.
        bias: [N].

    Returns:
        [..., N].

    Example:
        >>> x = torch.randn(2, 5, 64, dtype=torch.bfloat16, device=device)
        >>> weight = torch.randn(128, 64, dtype=torch.bfloat16, device=device)
        >>> torch_hopper.sparse_linear(x, *torch_hopper.sparsify(weight)).shape
        torch.Size([2, 5, 128])
    """
    return _ops.sparse_linear.default(input, values, metadata, bias)
