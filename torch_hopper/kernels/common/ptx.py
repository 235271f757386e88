"""Single PTX instructions on traced scalars. Addresses are integers: 32 bits shared, 64 global."""

import math
from collections.abc import Callable, Sequence

from ...specs.base import FLOATS, ITEM_BYTES
from .dsl import (
    Boolean,
    Float32,
    Int32,
    Int64,
    Uint32,
    Value,
    instruction,
    maximum,
    minimum,
    select,
    thread_index,
)

LOG2_E = math.log2(math.e)
FLOAT_MAX = 3.4028234663852886e38
PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
}
_QUAD_TEXTS = {
    **{
        dtype: f"{{ .reg .b16 a, b; cvt.rn.satfinite.{name}x2.f32 a, $2, $1;"
        f" cvt.rn.satfinite.{name}x2.f32 b, $4, $3; mov.b32 $0, {{a, b}}; }}"
        for dtype, name in (("float8_e4m3fn", "e4m3"), ("float8_e5m2", "e5m2"))
    },
    "int8": "{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2;"
    " cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4; cvt.pack.sat.s8.s32.b32 c, d, c, 0;"
    " cvt.pack.sat.s8.s32.b32 $0, b, a, c; }",
}


def compute(opcode: str, dtype: type, *inputs: Value, pure: bool = True) -> Value:
    """An instruction with one result."""
    text = f"{opcode} {operand_list(0, len(inputs) + 1)};"
    return instruction(text, *inputs, outputs=[dtype], pure=pure)[0]


def operand_list(first: int, count: int) -> str:
    return ", ".join(f"${first + index}" for index in range(count))


def _float_op(opcode: str) -> Callable[..., Value]:
    return lambda *inputs: compute(opcode, Float32, *map(Float32, inputs))


def _int_op(opcode: str) -> Callable[..., Value]:
    return lambda *inputs: compute(opcode, Int32, *map(Int32, inputs))


fma = _float_op("fma.rn.f32")
fmax = _float_op("max.f32")
fmin = _float_op("min.f32")
fmax_nan = _float_op("max.NaN.f32")  # NaN if either is, where `fmax` gives the other
fmin_nan = _float_op("min.NaN.f32")
fabs = _float_op("abs.f32")
rounded_mul = _float_op("mul.rn.f32")  # never fused into a later addition
exp2 = _float_op("ex2.approx.ftz.f32")
log2 = _float_op("lg2.approx.ftz.f32")
tanh = _float_op("tanh.approx.f32")
reciprocal = _float_op("rcp.approx.ftz.f32")
shift_left = _int_op("shl.b32")  # 0 from 32 places on, where `<<` is undefined
population_count = _int_op("popc.b32")


def unsigned_divmod(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """Cheaper than `//` and `%`, which must handle negative numbers."""
    quotient = Int32(Uint32(dividend) // Uint32(divisor))
    return quotient, dividend - quotient * divisor


def ceil_div(dividend: Value, divisor: Value) -> Value:
    return unsigned_divmod(dividend + (divisor - 1), divisor)[0]


def clamp(value: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(value, low), high)


def advanced(address: Value, *steps: tuple[Value, Value]) -> Value:
    """`address` plus each index times its stride, in 64 bits."""
    return sum((Int64(index) * Int64(stride) for index, stride in steps), address)


def as_float(bits: Value) -> Value:
    return compute("mov.b32", Float32, bits)


def as_bits(value: Value) -> Value:
    return compute("mov.b32", Int32, value)


def pack(values: Sequence[Value], dtype: str) -> list[Value]:
    """Round floats to `dtype`, as many to a register as fit. 8-bit types saturate."""
    if dtype == "float32":
        return list(map(as_bits, values))
    if dtype in _QUAD_TEXTS:
        quads = (values[i : i + 4] for i in range(0, len(values), 4))
        return [
            instruction(_QUAD_TEXTS[dtype], *quad, outputs=[Int32], pure=True)[0] for quad in quads
        ]
    opcode = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"
    return [compute(opcode, Int32, values[i + 1], values[i]) for i in range(0, len(values), 2)]


def unpack(words: Sequence[Value], dtype: str) -> list[Value]:
    """The inverse of `pack`."""
    if dtype == "float32":
        return list(map(as_float, words))
    if dtype == "bfloat16":
        return [as_float(bits) for word in words for bits in (word << 16, word & -65536)]
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return [x for word in words for x in instruction(text, word, outputs=[Float32] * 2, pure=True)]


def tree_reduce(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce in four interleaved chains: short latency, few live registers."""
    chains = list(values[:4])
    for index, value in enumerate(values[4:]):
        chains[index % 4] = combine(chains[index % 4], value)
    while len(chains) > 1:
        chains = [*chains[2:], combine(chains[0], chains[1])]
    return chains[0]


def lane_index() -> Value:
    return thread_index() & 31


def warp_index() -> Value:
    return uniform(thread_index() >> 5)


def shuffle(value: Value, lane: Value, mode: str = "idx") -> Value:
    bound = 0 if mode == "up" else 31
    return compute(f"shfl.sync.{mode}.b32", type(value), value, lane, bound, -1, pure=False)


def uniform(value: Value) -> Value:
    """Lane 0's value, which the compiler may then keep in a uniform register."""
    return shuffle(value, 0)


def lane_distances(first: int, stop: int) -> list[int]:
    """Of the steps of a butterfly."""
    return [distance for distance in (1, 2, 4, 8, 16) if first <= distance < stop]


def lanes_reduce(
    combine: Callable[[Value, Value], Value], value: Value, lanes: int, stride: int = 1
) -> Value:
    """Reduce every `stride`-th lane within aligned groups of `lanes`; each gets its result."""
    for distance in lane_distances(stride, lanes):
        value = combine(value, shuffle(value, distance, "bfly"))
    return value


def prefix_sum(value: Value) -> Value:
    """Of this lane's integer and those of the lanes before it."""
    for distance in lane_distances(1, 32):
        value += select(lane_index() >= distance, shuffle(value, distance, "up"), 0)
    return value


def any_lane(condition: Value) -> Value:
    return compute("vote.sync.any.pred", Boolean, condition, -1, pure=False)


def ballot(condition: Value) -> Value:
    return compute("vote.sync.ballot.b32", Int32, condition, -1, pure=False)


def elected() -> Value:
    """True in one lane of the warp, the same one each time."""
    return instruction("elect.sync _|$0, -1;", outputs=[Boolean])[0]


def sync_warp() -> None:
    instruction("bar.warp.sync -1;")


def sync_threads() -> None:
    instruction("bar.sync 0;")


def fence_async_proxy() -> None:
    """Make this thread's writes to shared memory visible to WGMMA and TMA."""
    instruction("fence.proxy.async.shared::cta;")


def finish_shared_accesses() -> None:
    """Before a warp hands what it has stored to, or loaded from, to TMA or WGMMA.

    A release does not wait for loads, and nor does `Registers.pin`.
    """
    fence_async_proxy()
    sync_warp()


def vector_operand(first: int, count: int) -> tuple[str, str]:
    return f".v{count}" * (count > 1) + ".b32", "{" + operand_list(first, count) + "}"


def load(
    space: str, address: Value, dtype: type, count: int = 1, guard: Value = None, offset: int = 0
) -> list[Value]:
    """Load `count` 32-bit words; zeros where `guard` is false. `offset` costs no instruction."""
    if guard is not None:
        return load_over(space, address, [dtype(0)] * count, guard, offset)
    suffix, targets = vector_operand(0, count)
    text = f"ld.{space}{suffix} {targets}, [${count}+{offset}];"
    return instruction(text, address, outputs=[dtype] * count)


def load_over(
    space: str, address: Value, values: Sequence[Value], guard: Value, offset: int = 0
) -> list[Value]:
    """The words at `address` where `guard` is true, and otherwise `values`."""
    (suffix, targets), count = vector_operand(0, len(values)), len(values)
    text = f"@${count + 1} ld.{space}{suffix} {targets}, [${count}+{offset}];"
    return instruction(text, address, guard, updated=values)


def store(
    space: str, address: Value, values: Sequence[Value], guard: Value = None, offset: int = 0
) -> None:
    suffix, sources = vector_operand(1, len(values))
    text = f"st.{space}{suffix} [$0+{offset}], {sources};"
    if guard is None:
        instruction(text, address, *values)
    else:
        instruction(f"@${len(values) + 1} {text}", address, *values, guard)


def load_element(
    space: str, address: Value, size: int, guard: Value = None, offset: int = 0
) -> Value:
    """The bits of 1, 2 or 4 bytes; 0 where `guard` is false."""
    text = f"ld.{space}.u{8 * size} $0, [$1+{offset}];"
    if guard is None:
        return instruction(text, address, outputs=[Int32])[0]
    return instruction(f"@$2 {text}", address, guard, updated=[Int32(0)])[0]


def store_element(address: Value, bits: Value, size: int, guard: Value, offset: int = 0) -> None:
    """The low 2 or 4 bytes, to global memory."""
    instruction(f"@$2 st.global.b{8 * size} [$0+{offset}], $1;", address, bits, guard)


def store_rounded(address: Value, index: Value, value: Value, dtype_index: Value) -> None:
    """Into a global vector whose dtype is known only at run time, as an index into `FLOATS`."""
    for known, dtype in enumerate(FLOATS):
        size, bits = ITEM_BYTES[dtype], pack([value, value], dtype)[0]
        store_element(advanced(address, (index, size)), bits, size, dtype_index == known)
