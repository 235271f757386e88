"""A thread's loads, stores, reductions and `cp.async`."""

import numpy as np

from .assembler import models
from .faults import Fault
from .values import ALL, require_converged, require_one_lane, spread, stacked, uniform


def _active(value, mask):
    """One entry stands for all lanes where they agree."""
    return (value if mask is ALL else value[mask]) if value.ndim else value.reshape(1)


def _registers(rows, mask, is_uniform):
    """The inverse of `_active`, for each column."""
    if is_uniform:
        return tuple(rows[0])
    if mask is not ALL:
        rows, active = np.zeros((32, rows.shape[1]), rows.dtype), rows
        rows[mask] = active
    return tuple(rows.T.copy())


def _read(warp, space, addresses, size):
    """A row of bytes for each address."""
    if space == "shared":
        access = warp.cta.shared.locate(addresses, size)
        warp.loads.add(access)
        return warp.cta.shared.read(access.words).view(np.uint8)
    allocation, offsets = warp.memory.locate(warp, addresses, size)
    return allocation.bytes[offsets]


@models(r"ld(?:\.volatile)?\.(shared|global)(?:\.v(\d))?\.b32", "u:*")
def load_words(warp, mask, space, count, address):
    rows = _read(warp, space, _active(address, mask), 4 * int(count or 1))
    return _registers(rows.view(np.uint32), mask, not address.ndim)


@models(r"ld\.shared\.v2\.b64", "l:*")
def load_longs(warp, mask, address):
    rows = _read(warp, "shared", _active(address, mask), 16)
    return _registers(rows.view(np.int64), mask, not address.ndim)


@models(r"ld(?:\.(global|shared))?(?:\.nc)?\.[ub](8|16|32)", "u:*")
def load_element(warp, mask, space, bits, address):
    addresses, size = _active(address, mask), int(bits) // 8
    if space == "shared":
        if (addresses % size).any():
            raise Fault(f"a misaligned access of {size} bytes to shared memory")
        words = _read(warp, space, addresses & -4, 4).view(f"uint{bits}")
        rows = np.take_along_axis(words, (addresses[:, None] & 3) // size, 1)
    else:
        rows = _read(warp, "global", addresses, size).view(f"uint{bits}")
    return _registers(rows.astype(np.uint32), mask, not address.ndim)[0]


@models(r"atom\.global\.(add|inc)\.u32", "u:*u")
def atomic(warp, mask, operation, address, operand):
    require_one_lane(mask)
    yield
    allocation, offsets = warp.memory.locate(warp, _active(address, mask), 4)
    word, operand = allocation.bytes[offsets[0, 0] :][:4].view(np.uint32), uniform(operand, mask)
    old = word[0]
    word[0] = old + operand if operation == "add" else (old + 1) * (old < operand)
    return old


@models(r"st\.(shared|global)(?:\.v\d)?\.b(16|32|64)", ":*u")
def store(warp, mask, space, bits, address, values):
    values = values if isinstance(values, tuple) else (values,)
    rows = stacked(values, f"uint{max(int(bits), 32)}").T[mask].astype(f"uint{bits}", order="C")
    addresses, size = spread(address)[mask], rows.itemsize * len(values)
    if space == "shared":
        warp.cta.shared.write(
            warp, warp.cta.shared.locate(addresses, size).words, rows.view(np.uint32)
        )
    else:
        allocation, offsets = warp.memory.locate(warp, addresses, size)
        allocation.bytes[offsets] = rows.view(np.uint8)
        allocation.note_store(warp, offsets)


@models(r"red\.(shared|global)\.max\.s32", ":*i")
def reduce_max(warp, mask, space, address, value):
    addresses = spread(address)[mask]
    if space == "shared":
        words, indices = warp.cta.shared.words, warp.cta.shared.locate(addresses, 4).words
    else:
        allocation, offsets = warp.memory.locate(warp, addresses, 4)
        words, indices = allocation.bytes, offsets // 4
    np.maximum.at(words.view(np.int32), indices[:, 0], spread(value)[mask])


@models(r"red\.global\.add(?:\.v2)?\.f32", ":*f")
def reduce_add(warp, mask, address, values):
    rows = stacked(values if isinstance(values, tuple) else (values,), np.float32).T[mask]
    allocation, offsets = warp.memory.locate(warp, spread(address)[mask], rows[0].nbytes)
    np.add.at(allocation.bytes.view(np.float32), offsets[:, ::4] // 4, rows)


@models(r"ldmatrix\.sync\.aligned\.m8n8\.x(\d)(\.trans)?\.shared\.b16", "u:*")
def load_matrices(warp, mask, count, transposes, address):
    require_converged(mask)
    matrices = (
        _read(warp, "shared", address[: 8 * int(count)], 16).view(np.uint16).reshape(-1, 8, 8)
    )
    matrices = matrices.transpose(0, 2, 1).copy() if transposes else matrices
    return tuple(matrices.view(np.uint32).reshape(-1, 32))


@models(r"stmatrix\.sync\.aligned\.m8n8\.x\d(\.trans)?\.shared\.b16", ":*u")
def store_matrices(warp, mask, transposes, address, values):
    require_converged(mask)
    shared, rows = warp.cta.shared, stacked(values, np.uint32).reshape(-1, 4)
    if transposes:
        rows = rows.view(np.uint16).reshape(-1, 8, 8).mT.reshape(-1, 8).copy().view(np.uint32)
    shared.write(warp, shared.locate(address[: len(rows)], 16).words, rows)


@models(r"fence\.proxy\.async\.shared::cta", ":")
def fence_async_proxy(warp, mask):
    unfenced = warp.cta.shared.unfenced
    unfenced[unfenced == warp.index + 1] = 0
    warp.loads.finish()


@models(r"cp\.async\.c[ag]\.shared\.global(?:\.L2::\w+)?", ":*")
def copy_async(warp, mask, target, source, size, ignores_source=np.False_):
    size, is_read = int(size), spread(~ignores_source)[mask]
    rows = np.zeros((len(is_read), size), np.uint8)
    if is_read.any():
        sources = spread(source)[mask][is_read]
        try:
            rows[is_read] = _read(warp, "global", sources, size)
        except Fault:  # the lanes may read different tensors
            rows[is_read] = [_read(warp, "global", at, size)[0] for at in sources[:, None]]
    words = warp.cta.shared.locate(spread(target)[mask], size).words
    warp.copies.add(warp.cta.shared.start_write(words, rows.view(np.uint32)))


@models(r"cp\.async\.commit_group", ":")
def commit_copies(warp, mask):
    warp.copies.commit()


@models(r"cp\.async\.wait_(?:group|all)", ":i")
def wait_for_copies(warp, mask, pending=None):
    if pending is None:
        warp.copies.commit()
    yield from warp.copies.wait(0 if pending is None else uniform(pending))
