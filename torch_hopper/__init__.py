"""GEMM, attention and norm kernels for NVIDIA Hopper. Importing registers `torch.ops.hopper`."""

from . import nn
from .functional.attention import fmha, fmha_varlen
from .functional.gemm import gemm, gemm_accumulate_, gemm_list, grouped_gemm, linear, linear_act, scaled_gemm
from .functional.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .functional.sdpa import scaled_dot_product_attention
from .nn import convert

__all__ = ["convert", "nn", "scaled_dot_product_attention", "add_layer_norm", "add_rms_norm", "fmha", "fmha_varlen", "gemm", "gemm_accumulate_", "gemm_list", "grouped_gemm", "layer_norm", "linear", "linear_act", "rms_norm", "scaled_gemm"]
