"""Each says which scores are visible."""
