"""Each says which blocks of columns a tile visits."""
