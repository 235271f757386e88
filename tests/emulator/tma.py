"""Bulk copies, and the descriptors of tensors. Those have a layout of this model's own."""

import numpy as np

from .assembler import models
from .faults import Fault
from .values import require_converged, require_one_lane, uniform

MAP_BYTES = 128
_MAP = np.dtype(
    {
        "names": ["address", "strides", "extents", "box", "steps", "rank"],
        "formats": ["u8", "4u8", "5u8", "5u2", "5u2", "u4"],
        "itemsize": MAP_BYTES,
    }
)


def encode(address, extents, strides, box, steps):
    """Refuses what the driver refuses."""
    is_aligned = all(value % 16 == 0 for value in (address, *strides)) and address
    ranges = (strides, 0, 2**40 - 1), (extents, 1, 2**32), (box, 1, 256), (steps, 1, 8)
    in_range = all(low <= value <= high for values, low, high in ranges for value in values)
    if not (is_aligned and in_range and len(extents) == len(strides) + 1 <= 5):
        raise Fault(
            f"no TMA descriptor has {address=:#x}, {extents=}, {strides=}, {steps=} and {box=}"
        )
    record = np.zeros((), _MAP)
    record["address"], record["rank"] = address, len(extents)
    for name, values in {
        "extents": extents,
        "strides": strides,
        "box": box,
        "steps": steps,
    }.items():
        record[name][: len(values)] = values
    return record.tobytes()


def _global_bytes(warp, address, size):
    allocation = warp.memory.find(warp, address, address + size)
    return allocation, slice(address - allocation.base, address - allocation.base + size)


class _Box:
    """A row for each run of its innermost dimension. `inside` indexes what lies in the tensor."""

    def __init__(self, warp, mask, operand):
        require_one_lane(mask)
        allocation, span = _global_bytes(warp, uniform(operand[0], mask), MAP_BYTES)
        record, place = allocation.bytes[span].view(_MAP)[0], [uniform(x, mask) for x in operand[1]]
        if len(place) != record["rank"] or place[0] % 8:
            raise Fault(f"a descriptor of rank {record['rank']} takes no coordinates {place}")
        extents, box, steps = (record[name].tolist() for name in ("extents", "box", "steps"))
        left, right = max(place[0], 0), min(place[0] + box[0], extents[0])
        first, is_empty = int(record["address"]) + 2 * left, right <= left
        count, rows, row_offsets = 1, np.zeros(1, int), np.zeros(1, int)
        outer = place[1:], extents[1:], box[1:], steps[1:], record["strides"].tolist()
        for start, extent, size, step, stride in zip(*outer, strict=False):
            taken = -(-size // step)
            low, high = max(-(start // step), 0), min(-((start - extent) // step), taken)
            first, is_empty = first + (start + low * step) * stride, is_empty or high <= low
            if taken > 1:
                rows = np.add.outer(np.arange(low, high) * count, rows).ravel()
                row_offsets = np.add.outer(np.arange(high - low) * step * stride, row_offsets)
                count *= taken
        self.data, self.allocation = np.zeros((count, 2 * box[0]), np.uint8), None
        if not is_empty:
            first, row_offsets, width = first % 2**64, row_offsets.ravel(), 2 * (right - left)
            self.allocation = warp.memory.find(warp, first, first + int(row_offsets[-1]) + width)
            self.offsets = np.add.outer(
                row_offsets + (first - self.allocation.base), np.arange(width)
            )
            self.inside = rows, slice(2 * (left - place[0]), 2 * (right - place[0]))

    def swizzle(self, span):
        """Where in the span each 16 bytes of the box lie. It is its own inverse."""
        if span.start % 32:
            raise Fault("a box in shared memory must be aligned to 128 bytes")
        pieces = np.arange(span.start // 4, span.stop // 4)
        return (pieces ^ (pieces >> 3) & (self.data.shape[1] // 16 - 1)) - span.start // 4


@models(
    r"cp\.async\.bulk\.tensor\.\dd\.shared::cluster\.global\.mbarrier::complete_tx::bytes(\.multicast::cluster)?(?:\.L2::cache_hint)?",
    ":*",
)
def load_box(warp, mask, multicasts, target, operand, barrier, *options):
    box, target = _Box(warp, mask, operand), uniform(target, mask)
    if box.allocation:
        box.data[box.inside] = box.allocation.bytes[box.offsets]
    span = warp.cta.shared.span(target, box.data.size)
    warp.loads.check_overwrite(span)
    words = box.data.view(np.uint32).reshape(-1, 4)[box.swizzle(span)].ravel()
    receivers = uniform(options[0], mask) if multicasts else 1 << (target >> 24)
    for rank in (rank for rank in range(16) if receivers >> rank & 1):
        warp.cta.peer(rank).receive(span, words, box.data.size, uniform(barrier, mask))


@models(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta\.bulk_group", ":*")
def store_box(warp, mask, operand, source):
    box, shared = _Box(warp, mask, operand), warp.cta.shared
    span = shared.span(uniform(source, mask), box.data.size)
    warp.stores.add(shared.start_read(span))
    if box.allocation:
        box.data.view(np.uint32).reshape(-1, 4)[:] = shared.words[span].reshape(-1, 4)[
            box.swizzle(span)
        ]
        box.allocation.bytes[box.offsets] = box.data[box.inside]
        box.allocation.note_store(warp, box.offsets)


def _bulk_operands(mask, *operands):
    require_one_lane(mask)
    values = [uniform(operand, mask) for operand in operands]
    if any(value % 16 for value in values):
        raise Fault("a bulk copy takes whole, aligned vectors")
    return values


@models(r"cp\.async\.bulk\.shared::cluster\.global\.mbarrier::complete_tx::bytes", ":*")
def load_bytes(warp, mask, target, source, size, barrier):
    target, source, size = _bulk_operands(mask, target, source, size)
    (allocation, span), cta = _global_bytes(warp, source, size), warp.cta.peer(target >> 24)
    words = allocation.bytes[span].view(np.uint32).copy()
    written = cta.shared.span(target, size)
    warp.loads.check_overwrite(written)
    cta.receive(written, words, size, uniform(barrier, mask))


@models(r"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group\.add\.f32", ":*")
def add_to_global(warp, mask, target, source, size):
    target, source, size = _bulk_operands(mask, target, source, size)
    (allocation, span), words = (
        _global_bytes(warp, target, size),
        warp.cta.shared.span(source, size),
    )
    warp.stores.add(warp.cta.shared.start_read(words))
    allocation.bytes[span].view(np.float32)[:] += warp.cta.shared.words[words].view(np.float32)


@models(r"cp\.async\.bulk\.commit_group", ":")
def commit_stores(warp, mask):
    warp.stores.commit()


@models(r"cp\.async\.bulk\.wait_group\.read", ":i")
def wait_for_stores(warp, mask, pending):
    yield from warp.stores.wait(int(pending))


@models(r"tensormap\.replace\.tile\.global_(address|stride|dim)\.shared::cta\.b1024\.b\d+", ":*")
def replace_field(warp, mask, field, address, *operands):
    shared, (*index, value) = warp.cta.shared, [uniform(operand, mask) for operand in operands]
    record = shared.words[shared.span(uniform(address, mask), MAP_BYTES)].view(_MAP)
    record[{"address": "address", "stride": "strides", "dim": "extents"}[field]][(0, *index)] = (
        value
    )


@models(r"tensormap\.cp_fenceproxy\.global\.shared::cta\..*", ":*")
def publish_descriptor(warp, mask, target, source, size):
    require_converged(mask)
    (allocation, span), shared = _global_bytes(warp, uniform(target), MAP_BYTES), warp.cta.shared
    allocation.bytes[span] = shared.read(shared.span(uniform(source), MAP_BYTES)).view(np.uint8)
