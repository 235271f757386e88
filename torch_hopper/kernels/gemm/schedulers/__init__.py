"""Each turns work indices into tiles of work."""
