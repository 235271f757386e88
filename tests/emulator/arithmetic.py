"""Instructions that compute within a lane."""

import ml_dtypes
import numpy as np

from .assembler import computes

_F32, _F64, _U32, _U64 = np.float32, np.float64, np.uint32, np.uint64
_SMALLEST_NORMAL = np.finfo(_F32).tiny
NARROW_TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}


def _flushed(x):
    return x * (np.abs(x) >= _SMALLEST_NORMAL)


for _opcode, _signature, _function in [
    (r"fma\.rn\.f32", "f:f", lambda a, b, c: (np.multiply(a, b, dtype=_F64) + c).astype(_F32)),
    (r"add\.rn\.f(?:32|64)", "*:*", np.add),
    (r"sub\.rn\.f(?:32|64)", "*:*", np.subtract),
    (r"mul\.(?:rn\.f|lo\.s)(?:32|64)", "*:*", np.multiply),
    (r"div\.rn\.f(?:32|64)", "*:*", np.divide),
    (r"div\.full\.f32", "f:f", np.divide),
    (r"sqrt\.(?:rn|approx)\.f(?:32|64)", "*:*", np.sqrt),
    (r"max\.f32", "f:f", np.fmax),
    (r"min\.f32", "f:f", np.fmin),
    (r"max\.NaN\.f32", "f:f", np.maximum),
    (r"min\.NaN\.f32", "f:f", np.minimum),
    (
        r"max\.NaN\.xorsign\.abs\.f32",
        "f:f",
        lambda a, b: np.copysign(np.maximum(abs(a), abs(b)), a * b),
    ),
    (r"abs\.f(?:32|64)", "*:*", np.abs),
    (r"ex2\.approx\.f32", "f:f", np.exp2),
    (r"ex2\.approx\.ftz\.f32", "f:f", lambda x: _flushed(np.exp2(x))),
    (r"lg2\.approx\.ftz\.f32", "f:f", lambda x: np.log2(_flushed(x))),
    (r"rcp\.approx\.ftz\.f32", "f:f", lambda x: _flushed(_F32(1) / _flushed(x))),
    (r"rsqrt\.approx\.f32", "f:f", lambda x: _F32(1) / np.sqrt(x)),
    (r"tanh\.approx\.f32", "f:f", np.tanh),
    (r"sin\.approx\.f32", "f:f", np.sin),
    (r"cos\.approx\.f32", "f:f", np.cos),
    (r"add\.u32", "u:u", np.add),
    (r"add\.s64", "u:u", np.add),
    (r"shl\.b32", "u:u", np.left_shift),
    (r"popc\.b32", "u:u", lambda x: np.bitwise_count(x).astype(_U32)),
    (r"setp\.gt\.s32", "p:i", np.greater),
    (r"mul\.wide\.u32", "l:u", lambda a, b: (a.astype(_U64) * b).view(np.int64)),
    (r"mad\.wide\.u32", "l:uul", lambda a, b, c: (a.astype(_U64) * b).view(np.int64) + c),
    (r"cvt\.f32\.f16", "f:u", lambda bits: bits.astype(np.uint16).view(np.float16).astype(_F32)),
    (
        r"cvt\.rni\.s32\.f32",
        "i:f",
        lambda x: np.nan_to_num(np.rint(x.astype(_F64))).clip(-(2**31), 2**31 - 1).astype(np.int32),
    ),
    (
        r"cvt\.rzi\.s64\.f(?:32|64)",
        "l:*",
        lambda x: np.where(x >= 2.0**63, 2**63 - 1, x.astype(np.int64))[()],
    ),
    (r"mov\.b64", "*:*", lambda x: x.view(np.int64 if x.dtype == _F64 else _F64)),
    (r"mapa\.shared::cluster\.u32", "u:u", lambda address, rank: address & 0xFFFFFF | rank << 24),
]:
    computes(_opcode, _signature)(_function)


@computes(r"join\.b(32|64)", "*:u")
def join(bits, halves):
    low, high = halves
    if bits == "32":
        return (low | high << 16).view(np.int32)
    return (low.astype(_U64) | high.astype(_U64) << 32).view(np.int64)


@computes(r"split\.b(32|64)", "u:*")
def split(bits, whole):
    if bits == "32":
        return whole.view(_U32) & 0xFFFF, whole.view(_U32) >> 16
    return whole.astype(_U32), (whole >> 32).astype(_U32)


@computes(r"mov\.b(?:16|32)", "u:u")
def move(value):
    return value


@computes(r"cvt\.rn\.(bf16|f16)x2\.f32", "u:f")
def pack_pair(name, high, low):
    pairs = np.empty((32, 2), NARROW_TYPES[name])
    pairs[:, 0], pairs[:, 1] = low, high
    return pairs.view(_U32 if pairs.itemsize == 2 else np.uint16)[:, 0]


@computes(r"max\.NaN\.xorsign\.abs\.bf16x2", "u:u")
def larger_magnitudes(a, b):
    """As integers, magnitudes keep their order, and NaN is the largest."""
    low, high = (np.maximum(a & mask, b & mask) for mask in (_U32(0x7FFF), _U32(0x7FFF0000)))
    return low | high | (a ^ b) & _U32(0x80008000)


@computes(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32", "u:f")
def pack_float8(name, *pair):
    largest = _F32({"e4m3": 448, "e5m2": 57344}[name])
    return pack_pair(name, *(np.minimum(np.maximum(x, -largest), largest) for x in pair)).astype(
        _U32
    )


@computes(r"cvt\.rn\.f16x2\.e4m3x2", "u:u")
def widen_pair(pair):
    low, high = ((pair >> shift).astype(np.uint8).view(NARROW_TYPES["e4m3"]) for shift in (0, 8))
    return pack_pair("f16", high.astype(_F32), low.astype(_F32))


@computes(r"cvt\.pack\.sat\.s8\.s32\.b32", "i:i")
def pack_int8(high, low, upper):
    return upper << 16 | (high.clip(-128, 127) & 255) << 8 | low.clip(-128, 127) & 255


@computes(r"dp4a\.u32\.u32", "u:u")
def dot_of_bytes(a, b, total):
    return sum(((a >> shift & 255) * (b >> shift & 255) for shift in (0, 8, 16, 24)), total)


@computes(r"prmt\.b32", "u:u")
def permute(low, high, selector):
    both = low.astype(_U64) | high.astype(_U64) << 32

    def byte(nibble):
        """Its top bit asks for the sign of the byte, in all eight bits."""
        found = both >> 8 * (nibble & 7) & 255
        return np.where(nibble & 8, (found >> 7) * 255, found)[()]

    return sum(byte(selector >> 4 * i) << 8 * i for i in range(4)).astype(_U32)
