"""GEMM, attention and norm kernels for NVIDIA Hopper. Importing registers `torch.ops.hopper`."""

from . import nn, optim
from .functional.attention import fmha, fmha_kvcache, fmha_varlen
from .functional.conv import conv, group_norm
from .functional.delta_rule import gated_delta_rule
from .functional.eight_bit import fp8_linear, quantize, scaled_fmha, scaled_gemm
from .functional.experts import moe, scaled_grouped_gemm
from .functional.flex import flex_attention
from .functional.gemm import (
    gemm,
    gemm_accumulate_,
    gemm_list,
    grouped_gemm,
    linear,
    linear_act,
    mlp,
)
from .functional.loss import linear_cross_entropy, linear_log_probs
from .functional.muon import newton_schulz, symmetric_gemm
from .functional.norm import add_layer_norm, add_rms_norm, gated_rms_norm, layer_norm, rms_norm
from .functional.quantized import dequantize, quantized_linear
from .functional.rope import rope
from .functional.sdpa import scaled_dot_product_attention
from .functional.sparse import sparse_linear, sparsify
from .functional.state_space import causal_conv1d, mamba2_scan
from .migrations import pickles as _pickles
from .models import compare, optimize, restore
from .nn import convert

_pickles.install()

__version__ = "0.2.0"
__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "causal_conv1d",
    "compare",
    "conv",
    "convert",
    "dequantize",
    "flex_attention",
    "fmha",
    "fmha_kvcache",
    "fmha_varlen",
    "fp8_linear",
    "gated_delta_rule",
    "gated_rms_norm",
    "gemm",
    "gemm_accumulate_",
    "gemm_list",
    "group_norm",
    "grouped_gemm",
    "layer_norm",
    "linear",
    "linear_act",
    "linear_cross_entropy",
    "linear_log_probs",
    "mamba2_scan",
    "mlp",
    "moe",
    "newton_schulz",
    "nn",
    "optim",
    "optimize",
    "quantize",
    "quantized_linear",
    "restore",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "scaled_fmha",
    "scaled_gemm",
    "scaled_grouped_gemm",
    "sparse_linear",
    "sparsify",
    "symmetric_gemm",
]
