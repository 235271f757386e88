"""Who orthogonalises a batch of updates, of which each rank may hold only a shard."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed

from ..specs.base import ceil_div

Transform = Callable[[Tensor], Tensor]
"""It orthogonalises a batch of whole matrices."""


@dataclass(frozen=True)
class Local:
    """Each rank has whole matrices. Weights with equal owners can share a batch."""

    shape: tuple[int, ...]
    """The shape of a whole matrix."""

    @property
    def ranks(self) -> int:
        """How many ranks divide a batch among them."""
        return 1

    def apply(self, transform: Transform, shards: Tensor) -> Tensor:
        """Takes and gives this rank's part of each matrix."""
        return transform(shards)


@dataclass(frozen=True)
class OneRankEach(Local):
    """One group shards the rows or the columns. Two all-to-alls take a matrix there and back."""

    group: Any
    dim: int

    @property
    def ranks(self) -> int:
        return self.group.size()

    def apply(self, transform: Transform, shards: Tensor) -> Tensor:
        ranks, size, across = self.ranks, self.shape[self.dim], self.shape[-3 - self.dim]
        counts = [len(range(rank, len(shards), ranks)) for rank in range(ranks)]
        bounds = (min(rank * ceil_div(size, ranks), size) for rank in range(ranks + 1))
        extents = [stop - start for start, stop in pairwise(bounds)]
        matrices = counts[self.group.rank()]
        held = [count * shards.shape[self.dim] * across for count in counts]
        owned = [matrices * extent * across for extent in extents]

        def pieces(flat: Tensor) -> list[Tensor]:
            shapes = ((n, across) if self.dim == -2 else (across, n) for n in extents)
            pairs = zip(flat.split(owned), shapes, strict=True)
            return [piece.view(matrices, *shape) for piece, shape in pairs]

        flat = shards.new_empty(sum(owned))
        distributed.all_to_all_single(flat, shards.view(-1), owned, held, self.group)
        results = transform(torch.cat(pieces(flat), self.dim)).split(extents, self.dim)
        for piece, result in zip(pieces(flat), results, strict=True):
            piece.copy_(result)
        distributed.all_to_all_single(shards.view(-1), flat, held, owned, self.group)
        return shards


@dataclass(frozen=True)
class EveryRank(Local):
    """Several dimensions of a mesh shard the matrices. Each rank gathers them whole."""

    mesh: Any
    placements: tuple
    """Of a batch."""

    def apply(self, transform: Transform, shards: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        like = torch.empty(len(shards), *self.shape, device="meta")
        layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
        whole = DTensor.from_local(shards, self.mesh, self.placements, **layout).full_tensor()
        result = DTensor.from_local(transform(whole), self.mesh)
        return result.redistribute(self.mesh, self.placements).to_local()


def is_distributed(tensor: Tensor | type) -> bool:
    """Without importing DTensor, which takes a while."""
    return hasattr(tensor, "device_mesh")


def owners_of(weight: Any) -> Local:
    shape = tuple(weight.shape[-2:])
    if not is_distributed(weight):
        return Local(shape)
    from torch.distributed.tensor import Replicate, Shard

    mesh, cuts = weight.device_mesh, {}
    for axis, placement in enumerate(weight.placements):
        # A shard of the experts has whole matrices.
        dim = getattr(placement, "dim", None)
        if dim is not None and mesh.size(axis) > 1 and dim % weight.dim() >= weight.dim() - 2:
            cuts[axis] = dim % weight.dim() - weight.dim(), placement
    if not cuts:
        return Local(shape)
    (axis, (dim, placement)), *others = cuts.items()
    if not others and type(placement) is Shard:
        return OneRankEach(shape, mesh.get_group(axis), dim)
    placements = [Replicate()] * mesh.ndim
    for axis, (dim, placement) in cuts.items():
        factor = {"split_factor": placement.split_factor} if type(placement) is not Shard else {}
        placements[axis] = type(placement)(3 + dim, **factor)
    return EveryRank(shape, mesh, tuple(placements))
