"""A tiny model with random weights, and inputs for it, for any model type of transformers."""

import contextlib
import copy
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

LENGTH, PADDING, VOCABULARY = 24, 7, 128
WIDTH, HEADS, LAYERS, WINDOW = 64, 4, 4, 8
MOST_PARAMETERS = 110_000_000
WIDTHS = {
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim|d_model|n_embd|emb_dim|embedding_size)|dim": WIDTH,
    r"word_embed_proj_dim|projection_dim|lru_width|embedding_dim|hidden_size_\w+": WIDTH,
    r"(\w+_)?(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)": HEADS,
    r"(\w+_)?(head_dim|d_kv|d_head|kv_channels|head_size)": WIDTH // HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": WIDTH // HEADS // 2,
}
DEPTHS = {
    r"(\w+_)?(hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers)|depth": LAYERS,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset|num_kv_shared_layers": 1,
    r"attn_layer_period|(\w+_)?sliding_window_pattern": 2,
    r"image_size": 64,
}
SIZES = {
    r"(\w+_)?vocab(_size\w*)?": VOCABULARY,
    r"(\w+_)?(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|dff)(_mlp)?": WIDTH,
    r"\w+_lora_rank|d_latents|num_latents": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|num_experts_per_tok(en)?|moe_(top)?_?k": 2,
    r"n_groups?|topk_group|mamba_n_groups": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window(_size)?": WINDOW,
    r"index_topk": 16,
    r"(mamba_)?(chunk_size|d_state)|(ssm_)?state_size": 8,
}
# Default configs leave some of these open, though the model needs them.
UNSET = re.compile(r"head_dim|num_key_value_heads|vocab_size|(n_routed|num)_experts(_per_tok)?")
_HYBRID = ["linear_attention", "full_attention"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"head_dim": 8},
    "diffusion_gemma_text": {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_text": _THREE_AXES,
    "glm_image_text": _THREE_AXES,
    "granitemoehybrid": {"layer_types": _HYBRID},
    "kolibri1_1": {"index_num_heads": 1, "index_pool_size": 32, "index_compression": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"expand": 1},
    "qwen4_exp_text": _INDEXER | {"ngram_vocab_size_base": 1000},
    "qwen4_moe_text": _INDEXER,
    "qwen4_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
_HEADS_BY_PREFERENCE = ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]


def model_classes():
    """The name of a class for each model type: one that generates, if there is one."""
    names = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS_BY_PREFERENCE]
    names += [
        "MODEL_MAPPING_NAMES",
        *filter(re.compile(r"MODEL_FOR\w+NAMES").match, dir(modeling_auto)),
    ]
    classes = {}
    for name in names:
        for model_type, found in getattr(modeling_auto, name).items():
            # These are the decoders of models that have an encoder too.
            if name == names[0] and model_type in getattr(modeling_auto, names[1]):
                continue
            classes.setdefault(model_type, found if isinstance(found, str) else found[0])
    return dict(sorted(classes.items()))


def _shrunk(settings, sizes, fills):
    """Only what changes, so that a config derives the rest anew. Nested configs stay whole."""
    layers, changes = settings.get("num_hidden_layers") or settings.get("num_layers") or 0, {}
    is_cut = layers > LAYERS and DEPTHS.keys() <= sizes.keys()
    for key, value in settings.items():
        size = [size for pattern, size in sizes.items() if re.fullmatch(pattern, str(key))]
        if isinstance(value, dict) and key != "per_layer_config":
            inner = {name: item for name, item in value.items() if name != "per_layer_config"}
            if inner_changes := _shrunk(value, sizes, fills):
                changes[key] = inner | inner_changes
        elif size and type(value) is int and value > 0:
            changes[key] = min(value, size[-1]) if re.search("layers|depth", key) else size[-1]
        elif size and value is None and fills and UNSET.fullmatch(key):
            changes[key] = size[-1]
        elif isinstance(value, list | tuple) and len(value) == layers and is_cut and not fills:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            changes[key] = (kinds * LAYERS)[:LAYERS]
        elif re.fullmatch(r"\w+_token_(id|index)", str(key)) and type(value) is int:
            changes[key] = min(value, VOCABULARY - 1 - value % 16)
    return changes | SPECIAL.get(settings.get("model_type"), {})


def configs(model_class):
    """Candidates, from the smallest. Sizes depend on each other in too many ways to know them."""
    config_class = model_class.config_class
    settings = config_class().to_dict()
    # Rotary embeddings over several axes presume the head's real width.
    wide_heads = {
        key: {WIDTH: 256, HEADS: 2}[n] for key, n in WIDTHS.items() if n in (WIDTH, HEADS)
    }
    choices = [WIDTHS | {"num_key_value_heads": 2}, WIDTHS, wide_heads, {}]
    for depths, widths, fills in itertools.product([DEPTHS, {}], choices, [False, True]):
        changes = _shrunk(settings, widths | depths | SIZES, fills)
        with contextlib.suppress(Exception):
            yield config_class(**copy.deepcopy(changes))
    yield config_class()


def build(model_class, config, implementation):
    return model_class._from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    ).eval()


def randomise(model):
    """Fresh weights leave scores near zero and some branches shut, which would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel():
                is_matrix, size = parameter.dim() > 1, parameter.abs().mean().item() or 1
                scale = parameter[0].numel() ** -0.5 if is_matrix else size / 5
                parameter += torch.randn_like(parameter) * scale


def _setting(config, names, default):
    owners = [getattr(config, key, None) for key in ("vision_config", "encoder_config")]
    found = (getattr(owner, name, None) for owner in (*owners, config) for name in names.split())
    value = next((value for value in found if value), default)
    return value[0] if isinstance(value, list | tuple) else value


def inputs_for(model):
    """Candidates: with all the kinds of input that the model names, and with fewer."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    side, channels = _setting(config, "image_size", 64), _setting(config, "num_channels", 3)
    bins = _setting(config, "num_mel_bins input_feat_per_channel feature_projection_input_dim", 80)
    frames = _setting(config, "num_frames frames_per_clip", 2)
    tokens = torch.randint(4, 30, (2, LENGTH))
    text = {"input_ids": [tokens], "decoder_input_ids": [tokens.flip(1)]}
    makers = {
        "pixel_values": [(channels, side, side), (frames, channels, side, side)],
        "pixel_values_videos": [(frames, channels, side, side)],
        "input_values": [(4000,), (1, 4000), (_setting(config, "max_length", 64), bins)],
        "input_features": [(64, bins), (bins, 2 * _setting(config, "max_source_positions", 32))],
        "past_values": [(_setting(config, "context_length", 64), 1), (64,)],
    }
    base = {name: values[0] for name, values in text.items() if name in accepted}
    for name, shapes in makers.items():
        for shape in shapes * (name in accepted):
            yield base | {name: torch.randn(2, *shape)}
    if "grid_thw" in accepted:  # patches of two images, flattened
        patch = _setting(config, "patch_size", 14)
        width = 3 * _setting(config, "temporal_patch_size", 1) * patch**2
        for shape in ((width,), (3, patch, patch)):
            grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
            yield {next(iter(accepted)): torch.randn(24, *shape), "grid_thw": grid}
    yield base
    if "inputs_embeds" in accepted:
        yield {"inputs_embeds": torch.randn(2, LENGTH, _setting(config, "hidden_size", WIDTH))}


def tiny_model(class_name):
    """The eager model and inputs that it takes. If there are none, the first fault is raised."""
    model_class, faults, tried = getattr(transformers, class_name), [], []
    for config in configs(model_class):
        if config.to_dict() in tried:
            continue
        tried.append(config.to_dict())
        try:
            with torch.device("meta"):
                size = build(model_class, config, "eager").num_parameters()
            if size > MOST_PARAMETERS:
                raise MemoryError(f"{size} parameters")
            if _setting(config, "image_size", 0) > 512:
                raise MemoryError("large images")
            torch.manual_seed(0)
            model = build(model_class, config, "eager")
        except ImportError:
            raise
        except Exception as fault:
            faults.append(fault)
            continue
        randomise(model)
        first = None
        for inputs in inputs_for(model):
            try:
                with torch.no_grad():
                    model(**inputs)
                return model, inputs
            except Exception as fault:
                first = first or fault
        faults.append(first)
        if isinstance(first, TypeError) and "required positional" in str(first):
            break  # no other config would change that
    raise faults[0]
