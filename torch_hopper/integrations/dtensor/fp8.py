"""`fp8_linear` on DTensors.

Each shard is quantised by scales of its own, which no placement describes. So the layer has no
sharding rule: it runs on local tensors, and its gradients are declared by hand.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ...ops.gemm.fp8_linear import fp8_linear as local_fp8_linear
from ...runtime.checks import refuse


def fp8_linear(
    source: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    tensors: list[Any] = [source, weight] if bias is None else [source, weight, bias]
    sharded = [isinstance(tensor, DTensor) for tensor in tensors]
    if not any(sharded):
        return local_fp8_linear(*tensors, **options)
    if not all(sharded):
        refuse("one operand of fp8_linear", "a plain tensor", "a DTensor like the others")
    mesh, last = tensors[0].device_mesh, source.dim() - 1
    given = zip(tensors[0].placements, tensors[1].placements, strict=True)
    splits = (_split(of_source, of_weight, last) for of_source, of_weight in given)
    *wanted, out_placements = zip(*splits, strict=True)

    local = []
    for tensor, placements in zip(tensors, wanted, strict=False):
        # Where the work is split, each copy of a replicated operand gets a part of the gradient.
        pairs = zip(placements, out_placements, strict=True)
        of_gradient = [Partial() if p.is_replicate() and p != out else p for p, out in pairs]
        local.append(tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient))
    for dim, placement in enumerate(out_placements):
        if bias is not None and placement.is_partial():
            local[2] = local[2] / mesh.size(dim)
    like = torch.empty(*source.shape[:-1], weight.shape[0], device="meta")
    out = local_fp8_linear(*local, **options)
    return DTensor.from_local(out, mesh, out_placements, shape=like.shape, stride=like.stride())


def _split(source: Placement, weight: Placement, last: int) -> tuple[Placement, ...]:
    """The input, weight, bias and output along one mesh dimension. A weight stays where it is."""
    whole = Replicate()
    if weight == Shard(0):
        return whole, weight, Shard(0), Shard(last)
    if weight == Shard(1) or source == Shard(last):
        return Shard(last), Shard(1), whole, Partial()
    rows = source if source.is_shard() else whole
    return rows, whole, whole, rows
