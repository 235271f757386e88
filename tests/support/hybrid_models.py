"""Small hybrid models, optimised and plain."""

import copy

import pytest
import torch

from tests.support.optimized_models import build, transformers
from torch_hopper import optimize

_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 64}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, **_LAYERS}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | {"mlp_only_layers": [0, 1]},
    "kimi_linear": {"linear_num_heads": 2, "linear_head_dim": 16, "num_key_value_heads": 4}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    | {"mlp_layer_types": ["dense"] * 2, **_LAYERS},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
    | {"head_dim": 16, "chunk_size": 8, "num_hidden_layers": 3}
    | {"layers_block_type": ["linear_attention", "mlp", "full_attention"]},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
    | {"num_local_experts": 2, "shared_intermediate_size": 32, "residual_multiplier": 0.5}
    | {"time_step_limit": (0.1, 2.0), "mamba_proj_bias": True, **_LAYERS},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def hybrid(family, **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    torch.manual_seed(0)
    return build(family, **{"use_cache": False} | HYBRIDS[family] | settings)


def hybrid_pair(family, **settings):
    """Ours, the plain model, and the report."""
    plain = hybrid(family, **settings)
    ours = copy.deepcopy(plain)
    return ours, plain, optimize(ours)
