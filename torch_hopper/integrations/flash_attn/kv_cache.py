"""Appends to a K/V cache and rotates, without a look at any index from the host.

Indexing out of range would end the process with a device-side assertion. So indices are clamped,
and writes that have no slot are dropped.
"""

import torch
from torch import Tensor

from ...runtime.checks import refuse_shape

_Pair = tuple[Tensor, Tensor]


def positions_from(starts: Tensor, count: int) -> Tensor:
    """[batch, count], in int64, where no start overflows."""
    return starts.unsqueeze(1) + torch.arange(count, device=starts.device)


def as_bytes(rows: Tensor) -> Tensor:
    """PyTorch cannot index or choose among 8-bit floats on every device."""
    return rows.view(torch.uint8) if rows.itemsize == 1 else rows


def append(caches: _Pair, new: _Pair, starts: Tensor, block_table: Tensor | None) -> None:
    """Writes each sequence's [count, heads, head_dim] rows from its start on, if not negative."""
    count = new[0].shape[1]
    if caches[0].numel() == 0 or new[0].numel() == 0:
        return
    if count == 1:
        positions = starts.unsqueeze(1)
    else:
        positions = positions_from(starts.where(starts >= 0, -count), count)
    if block_table is None:
        _append_to_rows(caches, new, positions)
    elif block_table.shape[1] > 0:
        _append_to_pages(caches, new, positions, block_table)


def _append_to_rows(caches: _Pair, new: _Pair, positions: Tensor) -> None:
    """A dropped row wraps round to a slot that no other takes, and rewrites what is there."""
    batch, capacity = caches[0].shape[:2]
    positions = positions[:, :capacity]
    slots = torch.arange(batch, device=positions.device).unsqueeze(1), positions % capacity
    fits = (slots[1] == positions)[..., None, None]
    for cache, rows in zip(caches, new, strict=True):
        cache[slots] = rows.detach()[:, :capacity].where(fits, cache[slots])


def _append_to_pages(caches: _Pair, new: _Pair, positions: Tensor, block_table: Tensor) -> None:
    """Any slot may be another sequence's, and writes to one slot race unless they agree.

    So a dropped row repeats the write of a row that fits. Where none does, all rewrite what one
    slot holds.
    """
    page_count, page_size = caches[0].shape[:2]
    inside = positions.long().clamp(0, page_size * block_table.shape[1] - 1)
    named_pages = block_table.gather(1, inside // page_size)
    pages = named_pages.clamp(0, page_count - 1)
    fits = ((inside == positions) & (pages == named_pages)).flatten()
    any_fits, stand_in = fits.max(0)
    sources = torch.arange(len(fits), device=fits.device).where(fits, stand_in)
    slots = pages.flatten()[sources], inside.flatten()[sources] % page_size
    for cache, rows in zip(caches, new, strict=True):
        cache[slots] = rows.detach().flatten(0, 1)[sources].where(any_fits, cache[slots])


def rolled(tensor: Tensor, shifts: Tensor, dim: int) -> Tensor:
    """`torch.roll`, with a shift for each entry of the batch."""
    moved, count = tensor.movedim(dim, 1), tensor.shape[dim]
    batch = torch.arange(len(shifts), device=shifts.device).unsqueeze(1)
    return moved[batch, positions_from(-shifts, count) % count].movedim(1, dim).contiguous()


def rotated(rows: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if rows.itemsize == 1:
        largest = torch.finfo(rows.dtype).max
        turned = rotated(rows.float(), positions, cos, sin, interleaved)
        return turned.clamp(-largest, largest).to(rows.dtype)
    half = cos.shape[-1]
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * half > rows.shape[-1] or not len(cos):
        accepted = f"rotary_sin's: [at least 1, at most {rows.shape[-1] // 2}]"
        refuse_shape("rotary_cos", cos, accepted)
    positions = positions.clamp(0, len(cos) - 1)
    cos, sin = (table[positions].unsqueeze(2).float() for table in (cos, sin))
    pair_shape, pair_dim = ((half, 2), -1) if interleaved else ((2, half), -2)
    x, y = rows[..., : 2 * half].unflatten(-1, pair_shape).unbind(pair_dim)
    turned = torch.stack([x * cos - y * sin, x * sin + y * cos], pair_dim).flatten(-2)
    return torch.cat([turned.to(rows.dtype), rows[..., 2 * half :]], -1)
