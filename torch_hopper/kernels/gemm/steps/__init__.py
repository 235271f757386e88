"""The steps of an epilogue."""
