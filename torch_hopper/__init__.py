"""GEMM, attention and norm kernels for NVIDIA Hopper. Importing registers `torch.ops.hopper`."""

from .functional.attention import fmha, fmha_varlen

__all__ = ["fmha", "fmha_varlen"]
