"""Interval arithmetic on a program's integers, which proves where 32 bits are enough."""

from collections.abc import Sequence

Range = tuple[int, int]
"""The least and the largest value."""

POSITION_LIMIT = 2**29
POSITIONS = ("batch", "head", "query", "key")
INTEGERS: dict[str, Range] = {
    "uint8": (0, 255),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
}
_ANY = INTEGERS["int64"]


def fits(values: Range, dtype: str) -> bool:
    low, high = INTEGERS[dtype]
    return low <= values[0] and values[1] <= high


def wrapped(value: int, dtype: str) -> int:
    low, high = INTEGERS[dtype]
    return (value - low) % (high - low + 1) + low


def range_of(kind: str, operation: str, detail: str, operands: Sequence[Range]) -> Range:
    """Of a node, from those of its operands."""
    if kind != "int":
        return 0, 1
    if operation == "constant":
        return int(detail), int(detail)
    if operation in POSITIONS:
        return 0, POSITION_LIMIT - 1
    if operation in ("load", "narrow"):
        return INTEGERS[detail.rpartition(".")[2]]
    extremes = _extremes(operation, *[*operands, _ANY][operation == "where" :][:2])
    values = min(extremes), max(extremes)
    return values if fits(values, "int64") else _ANY


def _extremes(operation: str, a: Range, b: Range) -> Sequence[int]:
    """Values that enclose all results."""
    largest = max(map(abs, a))
    match operation:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            return [x * y for x in a for y in b]
        case "min" | "max":
            return list(map(min if operation == "min" else max, a, b))
        case "where":
            return *a, *b
        case "abs":
            return max(a[0], -a[1], 0), largest
        case "floordiv":
            return [x // y for x in a for y in b] if b[0] > 0 else (-largest, largest)
        case "mod":  # by 0 gives the dividend
            return min(b[0] + 1, 0), max(b[1] - 1, 0), *(a if b[0] <= 0 <= b[1] else ())
        case "shl" if b[0] >= 0 and b[1] < 64:
            return [x << y for x in a for y in b]
        case "shr":
            return [x >> y for x in a for y in (min(max(b[0], 0), 63), 63)]
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "and" | "or" | "xor":
            limit = 1 << max(max(x, ~x).bit_length() for x in (*a, *b))
            return -limit if min(a[0], b[0]) < 0 else 0, limit - 1
    return _ANY
