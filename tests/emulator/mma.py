"""The tensor cores. A warp computes its own 16 rows of a warpgroup's MMA."""

from functools import lru_cache, partial

import numpy as np

from .arithmetic import NARROW_TYPES
from .assembler import computes, models
from .faults import Fault
from .values import require_converged, spread, stacked, uniform

_FLOAT8_FRACTION_BITS = 13


def _decoded(bits, name):
    return bits.view(NARROW_TYPES[name]).astype(np.float32).astype(np.float64)


def _bits_type(name):
    return np.uint16 if name.endswith("16") else np.uint8


def _matrix_of(rows):
    """From registers by lanes to 16 rows by columns."""
    return rows.reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).reshape(16, -1)


def _registers_of(matrix):
    return tuple(matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32))


def _operand_of(registers, name, groups):
    """`groups` of 8 rows, from a fragment."""
    bits = stacked(registers, np.uint32).view(_bits_type(name)).reshape(2, groups, 8, -1)
    return _decoded(bits.transpose(1, 2, 0, 3).reshape(8 * groups, -1), name)


class Pending:
    """A register that a WGMMA is writing. Only another WGMMA may take it before the wait."""

    __slots__ = "accumulator", "index"

    def __init__(self, accumulator, index):
        self.accumulator, self.index = accumulator, index

    def _refuse(self, *_, **__):
        raise Fault("a read before its wait: a WGMMA is still writing this register")

    __array__ = __array_ufunc__ = __getattr__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = (
        _refuse
    )
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


class _Accumulator:
    def __init__(self, count):
        self.handles = tuple(Pending(self, index) for index in range(count))
        self.matrix = self.registers = None
        self.writers = 0

    def end_write(self):
        self.writers -= 1


@computes("pin", "*:*")
def pin(registers):
    settled = list(registers)
    for place, register in enumerate(registers):
        if type(register) is Pending and not (accumulator := register.accumulator).writers:
            accumulator.registers = accumulator.registers or _registers_of(accumulator.matrix)
            accumulator.handles = ()  # which would keep it alive in a cycle
            settled[place] = accumulator.registers[register.index]
    return settled


@lru_cache(maxsize=2048)
def _addresses(descriptor, size, is_mn_major, item):
    """Of each element of a shared operand, [M or N, K], and of each word among them."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62 & 3]
    mn, k = np.arange(size, dtype=np.int32)[:, None], np.arange(32 // item, dtype=np.int32)
    across, along = (k, item * mn) if is_mn_major else (mn, item * k)
    bytes_ = (
        start + across // 8 * stride + across % 8 * width + along // width * leading + along % width
    )
    bytes_ ^= (bytes_ >> 7 & width // 16 - 1) << 4
    return bytes_ // item, np.unique(bytes_ // 4)


def _shared_operand(warp, descriptor, size, is_mn_major, name):
    """Nothing can change it while an MMA reads it, so warps share one decoded copy."""
    shared, open_operands = warp.cta.shared, warp.cta.open_operands
    key = uniform(descriptor), size, bool(is_mn_major), name
    if key not in open_operands:
        elements, words = _addresses(*key[:3], np.dtype(_bits_type(name)).itemsize)
        shared.check_bounds(4 * words[0], 4 * words[-1] + 4)
        end = shared.start_read(words)
        open_operands[key] = [_decoded(shared.bytes.view(_bits_type(name))[elements], name), 0, end]
    entry = open_operands[key]
    entry[1] += 1

    def release():
        entry[1] -= 1
        if not entry[1]:
            open_operands.pop(key)[2]()

    warp.mmas.add(release)
    return entry[0]


def _cut_sum(total, a, b):
    """As 8-bit floats are summed: each term is cut towards zero, below the largest one."""
    terms = np.concatenate([total[:, :, None], a[:, None] * b], 2)
    unit = np.exp2(np.frexp(abs(terms).max(2, keepdims=True))[1] - 1.0 - _FLOAT8_FRACTION_BITS)
    return (np.trunc(terms / unit) * unit).sum(2)


@models(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k\d+\.(\w+)\.(\w+)\.(\w+)", "*:u*")
def warpgroup_mma(warp, mask, columns, result, a_name, b_name, a, b, accumulates, *rest):
    require_converged(mask)
    warp.loads.finish()
    (*options, old), columns = rest, int(columns)
    a_flag, b_flag = (0, 0, *options[2:])[-2:]
    if isinstance(a, tuple):
        a = _operand_of(a, a_name, 2)
    else:
        a = _shared_operand(warp, a, 64, a_flag, a_name)[16 * (warp.index & 3) :][:16]
    b = _shared_operand(warp, b, columns, b_flag, b_name)
    cuts = a_name in ("e4m3", "e5m2") and warp.cta.machine.cuts_float8_sums
    add = partial(_cut_sum, a=a, b=b) if cuts else partial(np.add, a @ b.T)
    return _accumulate(
        warp, add, columns, np.int32 if result == "s32" else np.float32, accumulates, old
    )


@models(r"wgmma\.mma_async\.sp\.sync\.aligned\.m64n(\d+)k32\.f32\.(\w+)\.\w+", "*:uuu*")
def sparse_mma(warp, mask, columns, name, a, b, metadata, selector, accumulates, *rest):
    """Of shared operands that are dense in K."""
    require_converged(mask)
    warp.loads.finish()
    values = _shared_operand(warp, a, 64, False, name)[16 * (warp.index & 3) :][:16]
    right = np.hstack([_shared_operand(warp, b + at, int(columns), False, name) for at in (0, 2)])
    words = spread(metadata).reshape(8, 2, 2)[:, int(selector), :, None]
    fields = (words >> np.arange(0, 32, 2) & 3).reshape(8, 2, 2, 8)
    places = fields.transpose(2, 0, 1, 3).reshape(16, 16) + np.arange(16) // 2 * 4
    product = np.einsum("mk,nmk->mn", values, right[:, places])
    return _accumulate(
        warp, partial(np.add, product), int(columns), np.float32, accumulates, rest[-1]
    )


def _accumulate(warp, add, columns, dtype, accumulates, old):
    if old and type(old[0]) is type(old[-1]) is Pending and old == old[0].accumulator.handles:
        accumulator = old[0].accumulator
    else:
        accumulator = _Accumulator(columns // 2)
        accumulator.matrix = _matrix_of(stacked(old, dtype)) if accumulates else None
    total = add(accumulator.matrix if accumulates else np.zeros((16, columns)))
    accumulator.matrix = (total.astype(np.int64) if dtype is np.int32 else total).astype(dtype)
    accumulator.registers, accumulator.writers = None, accumulator.writers + 1
    warp.mmas.add(accumulator.end_write)
    return accumulator.handles


@models(r"wgmma\.commit_group\.sync\.aligned", ":")
def commit(warp, mask):
    warp.mmas.commit()


@models(r"wgmma\.wait_group\.sync\.aligned", ":i")
def wait(warp, mask, pending):
    require_converged(mask)
    yield from warp.mmas.wait(int(pending))


@models(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32", "f:uuf")
def warp_mma_of_tf32(warp, mask, a, b, c):
    require_converged(mask)
    a, b = (
        (stacked(x, np.uint32) >> 13 << 13).view(np.float32).reshape(2, -1, 4).transpose(1, 0, 2)
        for x in (a, b)
    )
    total = _matrix_of(stacked(c, np.float32)) + a.reshape(16, 8).astype(float) @ b.reshape(8, 8).T
    return _registers_of(total.astype(np.float32))


@models(r"mma\.sync\.aligned\.m16n8k\d+\.row\.col\.f32\.(\w+)\.(\w+)\.f32", "f:uuf")
def warp_mma(warp, mask, a_name, b_name, a, b, c):
    require_converged(mask)
    product = _operand_of(a, a_name, 2) @ _operand_of(b, b_name, 1).T
    total = _matrix_of(stacked(c, np.float32)) + product
    return _registers_of(total.astype(np.float32))
