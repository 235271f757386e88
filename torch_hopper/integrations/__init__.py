"""Adapters to other libraries and to the rest of PyTorch. Each is imported by its own name."""
