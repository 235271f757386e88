"""2:4 sparse weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..specs.gemm.sparse import METADATA_COLUMNS, METADATA_ROWS, metadata_shape


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 2, device=like.device)


def sparsify(weight: Tensor) -> tuple[Tensor, Tensor]:
    (rows, columns), shape = weight.shape, metadata_shape(*weight.shape)
    padded = F.pad(weight, (0, -columns % METADATA_COLUMNS, 0, -rows % METADATA_ROWS))
    groups = padded.unflatten(1, (padded.shape[1] // 4, 4))
    positions = groups.abs().argsort(dim=2, descending=True, stable=True)[..., :2].sort().values
    values = groups.gather(2, positions)[:rows, : (columns + 3) // 4].flatten(1)
    by_word = positions.reshape(shape[0], 2, 8, shape[1], 4, 8).permute(0, 3, 2, 4, 1, 5)
    return values, (by_word.reshape(*shape, 16) << _shifts(weight)).sum(3).int()


def densify(values: Tensor, metadata: Tensor) -> Tensor:
    (rows, kept), (row_blocks, column_blocks, _) = values.shape, metadata.shape
    by_word = (metadata[..., None] >> _shifts(values) & 3).reshape(
        row_blocks, column_blocks, 8, 4, 2, 8
    )
    positions = by_word.permute(0, 4, 2, 1, 3, 5).flatten(0, 2).flatten(1)[:rows, :kept]
    columns = positions + torch.arange(kept, device=values.device) // 2 * 4
    return values.new_zeros(rows, 2 * kept).scatter(1, columns, values)
