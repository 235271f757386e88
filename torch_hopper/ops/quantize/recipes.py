"""How many elements of an 8-bit matrix share a scale."""

SCALE_BLOCK = 128
RECIPES = {
    "tensor": (0, 0),
    "row": (1, 0),
    "1x128": (1, SCALE_BLOCK),
    "128x128": (SCALE_BLOCK, SCALE_BLOCK),
}
"""How much of M or N, and how much of K, shares a scale. 0 is all of it."""


def scale_shape(recipe: str, size: int, depth: int) -> tuple[int, ...]:
    """For an operand of [size, K]."""
    pairs = zip((size, depth), RECIPES[recipe], strict=True)
    return (
        ()
        if recipe == "tensor"
        else tuple((n + step - 1) // step if step else 1 for n, step in pairs)
    )
