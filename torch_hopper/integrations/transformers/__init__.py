"""`attn_implementation="hopper"` and `experts_implementation="hopper"` for transformers."""

from .attention import NAME, register

__all__ = ["NAME", "register"]
