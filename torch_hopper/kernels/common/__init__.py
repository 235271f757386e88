"""Building blocks that every kernel family shares."""
