"""The ops of `torch.ops.hopper`: schema, checks, fake and launch. Importing registers them."""

from . import attention

__all__ = ["attention"]
