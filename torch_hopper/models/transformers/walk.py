"""The part of the walk that needs transformers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...integrations.transformers import NAME
from ...integrations.transformers.experts import describe_activation
from ...integrations.transformers.layer_masks import note_replaced_attention
from ...nn.adoption import check_forward
from ...recognition.guards import Guard
from ...runtime.checks import FLOATS
from ...specs.attention.kernels import MAX_FORWARD_HEAD_DIM
from ..any_block import describe_block
from ..logits import Head
from ..walk import Walk
from . import attention_plan, dense_experts, language_model, layer_plan, packed_images, rope_tables
from .attention import FusedAttention, FusedLatentAttention
from .configs import separate_implementations, view_of
from .decoder_layer import FusedDecoderLayer
from .mixers.walk import fuse_mixers, keep_documents_apart
from .quantized_experts import fuse_quantized_experts
from .whole_rows import mark_whole_rows


def fuse_models(walk: Walk, fp8: bool) -> None:
    found = {name: x for name, x in walk.modules.items() if isinstance(x, PreTrainedModel)}
    if not found:
        return
    separate_implementations(walk.model)
    mixers = fuse_mixers(walk)
    for name, model in found.items():
        if not any(_is_within(name, other) for other in found):
            _set_attention(walk, name, model)
            _set_experts(walk, name, model, fp8)
        if isinstance(model.get_output_embeddings(), Head):
            walk.fuse(
                name,
                "loss without logits",
                language_model.LanguageModel,
                language_model.check_own_code,
            )
        for child, layers in model.named_children():
            if isinstance(layers, nn.ModuleList):
                _fuse_layers(walk, model, _joined(name, child), mixers)
                keep_documents_apart(walk, name, layers)
    fuse_quantized_experts(walk)
    _fuse_others(walk, fp8)


def _fuse_others(walk: Walk, fp8: bool) -> None:
    free = set(walk.modules.values())
    for name, module in walk.modules.items():
        if packed_images.can_pack(module) and module.config._attn_implementation == NAME:  # type: ignore[union-attr]
            walk.fuse(name, "packed attention", packed_images.PackedImages, check_forward)
        elif dense_experts.is_candidate(module) and module.experts in free:
            walk.fuse_block(name, "experts", dense_experts.FusedDenseExperts, dense_experts.plan_of)
            if fp8 and name in walk.report.fused:
                walk.report.without_fp8[name] = "its weights are transposed"


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _is_within(name: str, outer: str) -> bool:
    return name != outer and name.startswith(f"{outer}." if outer else "")


def _set_attention(walk: Walk, name: str, model: Any) -> None:
    """That is one setting for a whole model. It stays if all its attention is in `skip`."""
    modules = (x for path, x in walk.modules.items() if _is_within(path, name))
    if not any("Attention" in type(module).__name__ for module in modules):
        return
    widths = [getattr(module, "head_dim", None) for module in model.modules()]
    if any(isinstance(width, int) and width > MAX_FORWARD_HEAD_DIM for width in widths):
        reason = f"no attention kernel takes heads wider than {MAX_FORWARD_HEAD_DIM}"
        walk.report.skipped[_joined(name, "config")] = reason
        return
    note_replaced_attention(model)
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        walk.report.skipped[_joined(name, "config")] = "the model's attention cannot be replaced"


def _set_experts(walk: Walk, name: str, model: Any, fp8: bool) -> None:
    """Each module asks its configuration what to run, so those that are left get their own."""
    configs = []
    for path, experts in model.named_modules(prefix=name):
        if not hasattr(experts, "has_gate") or not hasattr(experts, "config"):
            continue
        if path in walk.modules and not (reason := _why_not(experts)):
            configs.append(experts.config)
            walk.report.fused[path] = "experts"
            experts.hopper_fp8 = fp8
            continue
        experts.config = view_of(experts.config, {})
        walk.report.skipped |= {path: reason} if path in walk.modules else {}
    for config in configs:
        config._experts_implementation_internal = NAME


def _why_not(experts: nn.Module) -> str | None:
    if any(parameter.dtype not in FLOATS for parameter in experts.parameters()):
        return "its weights are quantised"
    return describe_activation(experts, Guard()).objection


def _fuse_attention(walk: Walk, name: str) -> None:
    module = walk.modules[name]
    mixin = FusedLatentAttention if attention_plan.is_latent(module) else FusedAttention
    walk.fuse_block(name, "attention", mixin, attention_plan.plan_of)
    if isinstance(module, FusedLatentAttention):
        describe_block(module)


def _fuse_layers(walk: Walk, model: Any, name: str, mixers: set[nn.Module]) -> None:
    children = walk.model.get_submodule(name).named_children()
    layers = {_joined(name, child): layer for child, layer in children}
    if model.config._attn_implementation == NAME:
        names = [f"{path}.self_attn" for path in layers if f"{path}.self_attn" in walk.modules]
        names = [path for path in names if walk.modules[path] not in mixers]
        if getattr(model, "rotary_emb", None) in walk.modules.values():
            rope_tables.describe_tables(model.rotary_emb, [walk.modules[path] for path in names])
        for path in names:
            _fuse_attention(walk, path)
    is_hybrid = any(child in mixers for layer in layers.values() for child in layer.children())
    for path, layer in layers.items():
        has_both = hasattr(layer, "self_attn") and hasattr(layer, "mlp")
        if path in walk.modules and (has_both or is_hybrid):
            walk.fuse_block(path, "decoder layer", FusedDecoderLayer, layer_plan.plan_of)
    is_usual = all(isinstance(layer, FusedDecoderLayer) for layer in layers.values())
    # A decoder's other layers take such a mask too, if they get their positions as RoPE's tables.
    has_tables = hasattr(model, "rotary_emb") and hasattr(model, "embed_tokens")
    is_usual = is_usual or (has_tables and all(hasattr(x, "self_attn") for x in layers.values()))
    if layers and is_usual and not hasattr(model, "marks_whole_rows"):
        model.register_forward_pre_hook(mark_whole_rows, with_kwargs=True)
        model.marks_whole_rows = True
