"""For selective activation checkpointing."""

import torch

_ops = torch.ops.hopper

ATTENTION_OPS = [_ops.fmha.default, _ops.fmha_varlen.default, _ops._flex_attention.default]
"""Their outputs are small beside the work of recomputing them."""

OPS_TO_SAVE = [
    *ATTENTION_OPS,
    _ops.gemm.default,
    _ops.gemm_list.default,
    _ops.grouped_gemm.default,
    _ops.linear.default,
    _ops.linear_act.default,
    _ops._linear_of_activation.default,
    _ops.scaled_gemm.default,
    _ops._fp8_linear.default,
    _ops._fp8_mlp.default,
    _ops.scaled_grouped_gemm.default,
    _ops._moe.default,
    _ops._project.default,
    _ops._gated_mlp.default,
]
"""For `create_selective_checkpoint_contexts`: the ops that arithmetic bounds, and not memory."""
