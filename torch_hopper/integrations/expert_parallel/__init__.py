"""A mixture of experts whose experts are divided among the ranks of a process group.

Every rank gathers all tokens, runs its own experts and drops the other slots. A reduce-scatter
then adds the ranks' results. All sizes are known in advance, so only the first call, which checks
them, waits for the GPU.
"""

from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..._torch_internals import assert_async
from ...nn.experts import Experts
from ...runtime.checks import refuse, refuse_shape
from ...runtime.launching import as_matrix
from .ownership import Group, exclude_from_ddp, register
from .state_dicts import from_stored, to_stored

__all__ = ["ParallelExperts", "exclude_from_ddp"]

_CHECKED: WeakSet[Experts] = WeakSet()
_SAME_EXPERTS = "the same on all ranks: pad the experts with some that no token chooses"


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
    """Takes this rank's tokens, with indices among the experts of all ranks.

    Its state dict has DTensors. It also loads plain tensors, of all experts or of this rank's.

    Args:
        local: this rank's experts. All ranks have n, and rank r those from `r * n` on.
            Their gradients sum over the tokens of the whole group.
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
        if not torch.compiler.is_compiling():
            register(local, group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register(self.local, self.group)

    def state_dict(  # type: ignore[override]
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if not keep_vars:
            for key, _ in self.local.named_parameters(f"{prefix}local"):
                state[key] = to_stored(state[key], self.group)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key, parameter in self.local.named_parameters(f"{prefix}local"):
            if key in state:
                state[key] = from_stored(state[key], parameter, self.group)
        super()._load_from_state_dict(state, prefix, *args)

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
        self._check_split(tensors[0])
        source, indices, weights = (_Exchange.apply(t, self.group, True) for t in tensors)
        first = dist.get_rank(self.group) * self.local.weight_in.shape[0]
        partial = self.local(source, indices - first, weights)
        return _Exchange.apply(partial, self.group, False)[:tokens].view(input.shape)

    def _check_split(self, rows: Tensor) -> None:
        """Once. A graph cannot wait for the answer, so it asserts on the device."""
        is_compiling, experts = torch.compiler.is_compiling(), self.local.weight_in.shape[0]
        if not is_compiling and self.local in _CHECKED:
            return
        counts = _Exchange.apply(
            rows.new_full((1, 1), experts, dtype=torch.int32), self.group, True
        )
        if is_compiling or (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
            message = f"torch_hopper: the number of experts must be {_SAME_EXPERTS}"
            assert_async((counts == experts).all(), message)
        elif (counts != experts).any():
            refuse("the number of experts by rank", counts.flatten().tolist(), _SAME_EXPERTS)
        else:
            _CHECKED.add(self.local)
