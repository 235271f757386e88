"""One tile of work."""

from typing import NamedTuple

from ..common.dsl import Value


class Work(NamedTuple):
    blocks: Value = 0
    """Of K. At least 1; 0 ends the queue."""
    first_k: Value = 0
    row: Value = 0
    column: Value = 0
    batch: Value = 0
    group_end: Value = 0
    """Along the dimension that is divided."""
    split: Value = 0
    takes_addends: Value = 1
    """Whether the bias and C are added: once for a split K, and not past the last group."""
