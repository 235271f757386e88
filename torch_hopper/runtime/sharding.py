"""Along which dimensions an op can be split, written as in einsum.

Each dimension of each tensor gets a letter. A mesh dimension splits one letter in all tensors that
have it. Inputs without that letter are replicated, and outputs without it are partial sums. A dot
marks a dimension that stays whole.
"""

from typing import Any, NamedTuple


class Sharding(NamedTuple):
    inputs: dict[str, str]
    """By the argument's name. Where an op takes lists, these hold for each set of their items."""
    outputs: list[str | None]
    """None for an optional output that is absent."""
    addends: tuple[str, ...] = ()
    """Inputs that are added to the output, so that a partial output needs them partial too."""
    even: str = ""
    """Letters whose size differs among the tensors, so that only an even split lines up."""


def row_letters(tensor: Any) -> str:
    """For all dimensions but the last."""
    return "".join(chr(ord("A") + dim) for dim in range(tensor.ndim - 1))


def broadcast_letters(tensor: Any, letters: str) -> str:
    """For an optional tensor that is broadcast to one with these letters."""
    if tensor is None:
        return ""
    pairs = zip(tensor.shape, letters[len(letters) - tensor.ndim :], strict=True)
    return "".join("." if size == 1 else letter for size, letter in pairs)
