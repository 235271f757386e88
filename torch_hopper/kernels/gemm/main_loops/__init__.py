"""Each accumulates one warp's rows of a tile over K."""
