"""Gradients and autocast rules of the ops. Importing registers them."""

from . import attention

__all__ = ["attention"]
