"""Each turns tickets into tiles of work."""
