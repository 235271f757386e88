"""Attention over a sequence that is split across a process group.

Keys and values travel round a ring while each rank attends to those that it holds. Of 2W equal
chunks, rank r owns r and 2W - 1 - r. Under a causal mask, every step then costs every rank the
same: half of the pairs of its queries and the visiting keys.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..autograd.registry import WithoutGradient
from ..runtime.checks import refuse, refuse_shape

Group = dist.ProcessGroup | None
_ops = torch.ops.hopper


def shard(tensor: Tensor, group: Group = None, dim: int = 1) -> Tensor:
    """This rank's part of a whole sequence: of tokens, labels or positions alike.

    Args:
        tensor: whose length along `dim` is a multiple of twice the group's size.
        group: the default process group if None.

    Returns:
        Of `2 * ranks` chunks, this rank's from the start and its from the end.

    Example:
        >>> local_tokens = context_parallel.shard(tokens)  # doctest: +SKIP
    """
    rank, count = dist.get_rank(group), 2 * dist.get_world_size(group)
    if tensor.shape[dim] % count:
        refuse("the length", tensor.shape[dim], f"a multiple of {count}, twice the group's size")
    chunks = tensor.tensor_split(count, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def unshard(tensor: Tensor, group: Group = None, dim: int = 1) -> Tensor:
    """The whole sequence, on every rank and without a gradient.

    Args:
        tensor: this rank's part along `dim`, as `shard` cuts it.
        group: the default process group if None.

    Example:
        >>> tokens = context_parallel.unshard(local_tokens)  # doctest: +SKIP
    """
    tensor = tensor.detach().contiguous()
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group)
    early, late = zip(*(part.tensor_split(2, dim) for part in parts), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


@torch.compiler.disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    group: Group = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    deterministic: bool = False,
) -> Tensor:
    """`fmha` of this rank's queries over the keys of all ranks.

    Args:
        q: [B, S / ranks, Hq, D], cut as by `shard`; and likewise `k` and `v`.
        sinks: [Hq]. Its gradient covers this rank's queries, as that of any replicated parameter.
        group: the default process group if None.

    The others are those of `fmha`.

    Returns:
        This rank's part of the output.

    Example:
        >>> out = context_parallel.attention(q, k, v, causal=True)  # doctest: +SKIP
    """
    if q.dim() != 4:
        refuse_shape("q", q, "[batch, length, heads, head_dim]")
    if causal and (q.shape[1] % 2 or k.shape[:2] != q.shape[:2]):
        refuse_shape("q", q, f"of an even length, that of k's {list(k.shape)}, for a causal mask")
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        # Before the ring, so that the narrow type travels, and the backward sees what ran.
        q, k, v = (tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v))
    options = {"softmax_scale": softmax_scale, "softcap": softcap, "deterministic": deterministic}
    return _RingAttention.apply(q, k, v, sinks, _Ring(group, causal), options)


class _Ring:
    def __init__(self, group: Group, causal: bool) -> None:
        self.group, self.causal = group, causal
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Starts sending to the next rank. The result waits for what the previous one sent."""
        if self.size == 1:
            return lambda: tensors
        device = tensors[0].device
        # gloo sends only from the host.
        way = "cpu" if f"{device.type}:gloo" in dist.get_backend_config(self.group) else device
        sent = [tensor.to(way).contiguous() for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        transfers = [
            dist.P2POp(op, tensor, group=self.group, group_peer=(self.rank + hop) % self.size)
            for op, hop, buffers in ((dist.isend, 1, sent), (dist.irecv, -1, received))
            for tensor in buffers
        ]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> Sequence[Tensor]:
            for request in requests:
                request.wait()
            sent.clear()  # kept alive until here
            return [tensor.to(device) for tensor in received]

        return wait

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor, bool]]:
        """Each rank's k and v, our own first, while the next are under way.

        Yields which queries see which keys, those keys and their values, and whether the causal
        mask cuts through them.
        """
        half, whole = k.shape[1] // 2, slice(None)
        for step in range(self.size):
            wait = self.pass_on([k, v]) if step + 1 < self.size else None
            if not self.causal or step == 0:
                queries, keys = whole, whole
            elif step <= self.rank:  # from a lower rank, whose late chunk follows both of ours
                queries, keys = whole, slice(half)
            else:  # from a higher rank, whose chunks lie between ours
                queries, keys = slice(half, None), whole
            yield queries, keys, k[:, keys], v[:, keys], self.causal and step == 0
            if wait:
                k, v = wait()


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    merged = torch.logaddexp(lse, part_lse)
    share = (part_lse - merged).exp().nan_to_num(0)
    out.lerp_(part.to(out.dtype), share.mT.unsqueeze(-1))
    lse.copy_(merged)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: _Ring, options: dict
    ) -> Tensor:
        steps = ring.steps(k, v)
        next(steps)
        out, lse = _ops.fmha(q, k, v, sinks, causal=ring.causal, **options)
        out = out.to(lse.dtype)
        for queries, _, visiting_k, visiting_v, _ in steps:
            part = _ops.fmha(q[:, queries], visiting_k, visiting_v, **options)
            _merge(out[:, queries], lse[..., queries], *part)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.ring, ctx.options = ring, options
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = grad_out, *ctx.saved_tensors
        compute = partial(_RingAttention.gradients, ctx, *inputs)
        return (
            *WithoutGradient.apply("the backward of ring attention", compute, *inputs),
            None,
            None,
        )

    @staticmethod
    def gradients(ctx: Any, grad_out: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = saved
        grad_q, *totals = (tensor.new_zeros(tensor.shape, dtype=lse.dtype) for tensor in (q, k, v))
        # The sums for k and v follow them round the ring, and one more hop brings them home.
        wait = None
        for queries, keys, visiting_k, visiting_v, causal in ctx.ring.steps(k, v):
            part_q, *part_kv = _ops.fmha_backward(
                grad_out[:, queries],
                q[:, queries],
                visiting_k,
                visiting_v,
                out[:, queries],
                lse[..., queries],
                causal=causal,
                **ctx.options,
            )
            grad_q[:, queries] += part_q
            totals = wait() if wait else totals
            for total, part in zip(totals, part_kv, strict=True):
                total[:, keys] += part
            wait = ctx.ring.pass_on(totals)
        assert wait
        gradients = [gradient.to(q.dtype) for gradient in (grad_q, *wait())]
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            delta = (grad_out.to(lse.dtype) * out).sum(-1).mT
            grad_sinks = -((sinks.unsqueeze(1) - lse).exp() * delta).sum((0, 2)).to(sinks.dtype)
        return *gradients, grad_sinks
