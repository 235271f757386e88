"""How the mixers' kernels find their sequences and their tensors."""

from typing import NamedTuple

from ..base import Address, Long


class Sequences(NamedTuple):
    """`count` sequences of `length` rows each; or, with `bounds`, packed into `length` rows."""

    count: int = 0  # type: ignore[assignment]
    length: int = 0
    bounds: Address = 0


class Rows(NamedTuple):
    """[batch, row, head, width], dense along the width. Strides are in bytes.

    A packed tensor has no batch stride.
    """

    address: Address = 0
    batch_stride: Long = 0
    row_stride: Long = 0
    head_stride: Long = 0
    width: int = 0
