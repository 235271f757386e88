"""Matrices and vectors in a warpgroup's registers, after ThunderKittens (arXiv:2410.20399).

A tile has 64 rows, and the layout of a WGMMA's result (`wgmma.py`). Each warp holds 16 rows:

                 columns 0, 1   2, 3     4, 5     6, 7     8, 9 ...
    rows 0, 8    lane 0         lane 1   lane 2   lane 3   lane 0
    rows 1, 9    lane 4         lane 5   lane 6   lane 7   lane 4

Tiles and vectors are values, so they cross run-time control flow only in `Registers`. Operators
broadcast as NumPy's do: `PerRow - PerColumn` is a tile. A traced scalar goes on their right.
`warp` always counts groups of 16 rows. `mma.py` multiplies tiles, and loads and stores them.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import ptx
from .dsl import Float32, Value, select
from .wgmma import column_of, row_of, row_values

Combine = Callable[[Value, Value], Value]


def _operator(function: Combine) -> Callable[["Fragment", Any], Any]:
    return lambda self, other: elementwise(function, self, other)


def _reflected(function: Combine) -> Callable[["Fragment", Any], Any]:
    return lambda self, other: elementwise(function, other, self)


class Fragment:
    """One thread's elements of a tile or of a vector."""

    def __init__(self, values: Iterable[Value]) -> None:
        self.values = list(values)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.values)

    def __bool__(self) -> bool:
        raise TypeError("a tile or a vector is not known at compile time: use `where`")

    def broadcast(self, index: int) -> Value:
        """What meets the thread's element `index` of a tile."""
        raise NotImplementedError

    __add__, __radd__ = _operator(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _operator(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul), _reflected(operator.mul)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)  # type: ignore[assignment]
    __and__ = _operator(operator.and_)

    def __neg__(self) -> Any:
        return elementwise(operator.neg, self)


class PerRow(Fragment):
    """A value for each row. A thread holds two, as do the three other lanes of its rows."""

    @classmethod
    def indices(cls, warp: Value) -> "PerRow":
        first = 16 * warp + (ptx.lane_index() >> 2)
        return cls([first, first + 8])

    @classmethod
    def load(cls, address: Value, warp: Value) -> "PerRow":
        """From fp32 in shared memory."""
        return cls(ptx.load("shared", address + 4 * row, Float32)[0] for row in cls.indices(warp))

    def store(self, address: Value, warp: Value) -> None:
        for row, value in zip(self.indices(warp), self, strict=True):
            ptx.store("shared", address + 4 * row, [value], ptx.lane_index() & 3 == 0)

    def broadcast(self, index: int) -> Value:
        return self.values[row_of(index)]


class PerColumn(Fragment):
    """A value for each column. A thread holds those of its own columns: a quarter of all."""

    @property
    def columns(self) -> int:
        return 4 * len(self.values)

    @classmethod
    def indices(cls, columns: int) -> "PerColumn":
        return column_offsets(columns) + first_column()

    @classmethod
    def load(cls, address: Value, columns: int) -> "PerColumn":
        """From fp32 in shared memory."""
        address += 8 * (ptx.lane_index() & 3)
        offsets = range(0, 4 * columns, 32)
        return cls(x for at in offsets for x in ptx.load("shared", address, Float32, 2, offset=at))

    def store(self, address: Value) -> None:
        lane = ptx.lane_index()
        for index in range(0, len(self.values), 2):
            pair = self.values[index : index + 2]
            ptx.store("shared", address + 8 * lane, pair, lane < 4, 16 * index)

    def broadcast(self, index: int) -> Value:
        return self.values[2 * (index >> 2) + (index & 1)]


class RegisterTile(Fragment):
    """64 rows, and a multiple of 8 columns."""

    @property
    def columns(self) -> int:
        return 2 * len(self.values)

    def broadcast(self, index: int) -> Value:
        return self.values[index]

    @classmethod
    def load(cls, rows: PerRow, columns: int, exists: Any = None) -> "RegisterTile":
        """From fp32 in global memory, given each row's address, which is a multiple of 8.

        It is 0 where `exists` is false. An odd column exists if the one before it does.
        """
        pairs = _global_pairs(rows, columns, exists)
        return cls(x for at, *rest in pairs for x in ptx.load("global", at, Float32, 2, *rest))

    def store(self, rows: PerRow, exists: Any = None) -> None:
        for index, (address, *rest) in enumerate(_global_pairs(rows, self.columns, exists)):
            ptx.store("global", address, self.values[2 * index : 2 * index + 2], *rest)

    def packed(self, dtype: str) -> list[Value]:
        """Rounded to 16 bits, in the order that an MMA's left operand and a store both take."""
        return ptx.pack(self.values, dtype)

    def tril(self, warp: Value, diagonal: Value = 0) -> "RegisterTile":
        """As `torch.tril`. What it drops may be infinite or NaN."""
        return self._triangle(operator.ge, warp, diagonal)

    def triu(self, warp: Value, diagonal: Value = 0) -> "RegisterTile":
        return self._triangle(operator.le, warp, diagonal)

    def _triangle(self, keeps: Combine, warp: Value, diagonal: Value) -> "RegisterTile":
        # Each comparison is with a constant, so no register holds a column's index.
        edges = PerRow.indices(warp) + (diagonal - first_column())
        return elementwise(
            lambda value, edge, offset: select(keeps(edge, offset), value, 0.0),
            self,
            edges,
            column_offsets(self.columns),
        )

    def reduce_rows(self, combine: Combine = operator.add) -> PerRow:
        """Each row to one value."""
        parts = (ptx.tree_reduce(combine, row_values(self.values, row)) for row in range(2))
        return PerRow(ptx.lanes_reduce(combine, part, 4) for part in parts)

    def reduce_columns(self, combine: Combine = operator.add) -> PerColumn:
        """Each column of this warp's 16 rows to one value. Warps meet in shared memory."""
        parts = map(combine, row_values(self.values, 0), row_values(self.values, 1))
        return PerColumn(ptx.lanes_reduce(combine, part, 32, stride=4) for part in parts)


def elementwise(function: Callable[..., Value], *operands: Any) -> Any:
    """`function` of scalars, on tiles, vectors and scalars. Vectors of one kind give that kind."""
    fragments = [operand for operand in operands if isinstance(operand, Fragment)]
    widths = {x.columns for x in fragments if isinstance(x, RegisterTile | PerColumn)}
    assert len(widths) <= 1, f"the operands have {sorted(widths)} columns"
    kind, *other_kinds = set(map(type, fragments))
    if other_kinds:
        indices = range(widths.pop() // 2)
        return RegisterTile(function(*(_broadcast(x, i) for x in operands)) for i in indices)
    return kind(
        function(*(x.values[i] if isinstance(x, Fragment) else x for x in operands))
        for i in range(len(fragments[0].values))
    )


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return elementwise(select, condition, if_true, if_false)


def _broadcast(operand: Any, index: int) -> Value:
    return operand.broadcast(index) if isinstance(operand, Fragment) else operand


def first_column() -> Value:
    return 2 * (ptx.lane_index() & 3)


def column_offsets(columns: int) -> PerColumn:
    """From the thread's first column to each of its columns."""
    return PerColumn(first + odd for first in range(0, columns, 8) for odd in range(2))


def _global_pairs(rows: PerRow, columns: int, exists: Any) -> Iterator[tuple[Value, Value, int]]:
    """The address, the guard and the constant offset of each of the thread's pairs."""
    firsts = elementwise(lambda row: ptx.advanced(row, (first_column(), 4)), rows)
    for index in range(0, columns // 2, 2):
        yield firsts.broadcast(index), _broadcast(exists, index), 4 * column_of(index)
