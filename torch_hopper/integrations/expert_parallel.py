"""A mixture of experts whose experts are divided among the ranks of a process group.

Every rank gathers all tokens, runs its own experts and drops the other slots. A reduce-scatter
then adds the ranks' results. All sizes are known in advance, so nothing waits for the host.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..nn.experts import Experts
from ..runtime.checks import refuse, refuse_shape
from ..runtime.launching import as_matrix

Group = dist.ProcessGroup | None


class _Exchange(torch.autograd.Function):
    """An all-gather of rows, or a reduce-scatter. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, gathers: bool) -> Tensor:
        ctx.group, ctx.gathers, ranks = group, gathers, dist.get_world_size(group)
        out = rows.new_empty(len(rows) * ranks if gathers else len(rows) // ranks, rows.shape[1])
        collective = dist.all_gather_into_tensor if gathers else dist.reduce_scatter_tensor
        collective(out, rows.contiguous(), group=group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _Exchange.apply(grad, ctx.group, not ctx.gathers), None, None


class ParallelExperts(torch.nn.Module):
    """Takes each rank's own tokens, with indices among the experts of all ranks.

    Args:
        local: this rank's experts. With n of them, rank r has those from `r * n` on. Their
            gradients sum over the tokens of the whole group.
        group: the default process group if None.
        max_tokens: every rank pads its tokens to so many. Without it, all must have equally many.

    Example:
        >>> experts = ParallelExperts(Experts(64 // dist.get_world_size(), 512, 256))
        >>> weights, indices = router(x).softmax(-1).topk(8)  # of 64
        >>> y = experts(x, indices, weights)
    """

    def __init__(
        self, local: Experts, group: Group = None, *, max_tokens: int | None = None
    ) -> None:
        super().__init__()
        self.local, self.group, self.max_tokens = local, group, max_tokens

    def forward(self, input: Tensor, expert_indices: Tensor, expert_weights: Tensor) -> Tensor:
        if expert_indices.shape[:-1] != input.shape[:-1]:
            refuse_shape(
                "expert_indices", expert_indices, f"{list(input.shape[:-1])} and then the slots"
            )
        tensors = [as_matrix(tensor) for tensor in (input, expert_indices, expert_weights)]
        tokens = tensors[0].shape[0]
        if self.max_tokens is not None:
            if tokens > self.max_tokens:
                refuse("the number of tokens", tokens, f"at most max_tokens, {self.max_tokens}")
            padding = 0, 0, 0, self.max_tokens - tokens
            tensors = [F.pad(t, padding, value=v) for t, v in zip(tensors, (0, -1, 0), strict=True)]
        source, indices, weights = (_Exchange.apply(t, self.group, True) for t in tensors)
        first = dist.get_rank(self.group) * self.local.weight_in.shape[0]
        partial = self.local(source, indices - first, weights)
        return _Exchange.apply(partial, self.group, False)[:tokens].view(input.shape)
