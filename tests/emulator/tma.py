"""Bulk copies, and the descriptors of tensors. Those have a layout of this model's own."""

import numpy as np

from .assembler import models
from .faults import Fault
from .values import require_converged, require_one_lane, uniform

MAP_BYTES = 128
_MAP = np.dtype(
    {
        "names": ["address", "strides", "extents", "box", "rank"],
        "formats": ["u8", "4u8", "5u8", "2u4", "u4"],
        "itemsize": MAP_BYTES,
    }
)


def encode(address, extents, strides, box):
    """Refuses what the driver refuses."""
    is_aligned = all(value % 16 == 0 for value in (address, *strides)) and address
    in_range = all(0 <= stride < 2**40 for stride in strides) and all(
        0 < n <= 2**32 for n in extents
    )
    if not (is_aligned and in_range and max(box) <= 256 and len(extents) == len(strides) + 1 <= 5):
        raise Fault(f"no TMA descriptor has {address=:#x}, {extents=}, {strides=} and {box=}")
    record = np.zeros((), _MAP)
    record["address"], record["box"], record["rank"] = address, box[:2], len(extents)
    record["extents"][: len(extents)], record["strides"][: len(strides)] = extents, strides
    return record.tobytes()


def _global_bytes(warp, address, size):
    allocation = warp.memory.find(warp, address, address + size)
    return allocation, slice(address - allocation.base, address - allocation.base + size)


class _Box:
    """The part of a box that lies inside its tensor."""

    def __init__(self, warp, mask, operand):
        require_one_lane(mask)
        allocation, span = _global_bytes(warp, uniform(operand[0], mask), MAP_BYTES)
        record, place = allocation.bytes[span].view(_MAP)[0], [uniform(x, mask) for x in operand[1]]
        extents, strides = record["extents"].tolist(), [2, *record["strides"].tolist()]
        if len(place) != record["rank"] or place[0] % 8:
            raise Fault(f"a descriptor of rank {record['rank']} takes no coordinates {place}")
        columns, rows = box = record["box"].tolist()
        self.data = np.zeros((rows, 2 * columns), np.uint8)
        sizes = [*box, 1, 1, 1][: len(place)]
        starts = [max(start, 0) for start in place]
        counts = [
            min(p + n, e) - s for p, n, e, s in zip(place, sizes, extents, starts, strict=False)
        ]
        self.allocation = None
        if min(counts) > 0:
            first = (int(record["address"]) + sum(map(int.__mul__, starts, strides))) % 2**64
            self.allocation = warp.memory.find(
                warp, first, first + (counts[1] - 1) * strides[1] + 2 * counts[0]
            )
            self.offsets = np.add.outer(
                np.arange(counts[1]) * strides[1] + (first - self.allocation.base),
                np.arange(2 * counts[0]),
            )
            top, left = starts[1] - place[1], 2 * (starts[0] - place[0])
            self.inside = self.data[top : top + counts[1], left : left + 2 * counts[0]]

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
        box.inside[:] = box.allocation.bytes[box.offsets]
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
        box.allocation.bytes[box.offsets] = box.inside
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
