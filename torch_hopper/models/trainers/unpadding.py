"""Runs a padded batch as one row of documents, as TRL's `padding_free` would have collated it.

A call of the per-token head gives only the scores of the tokens that count. So nothing shows what
the model would have computed for the padding, which is often half of a batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_internals import children_of, has_hooks, hook_tables
from ...integrations.transformers import NAME
from ...recognition.attributes import home_of, original_class
from ..mlp import FusedMlp
from ..transformers.attention import FusedAttention
from ..transformers.decoder_layer import FusedDecoderLayer
from ..ungated_mlp import FusedUngatedMlp

_IGNORED = -100
_BATCH = "input_ids", "attention_mask", "labels"
_KNOWN = frozenset((*_BATCH, "fused_lm_head", "use_cache"))
_PARTS = frozenset(("embed_tokens", "rotary_emb", "layers"))
_BLIND_HOOKS = "torch_hopper.", "torch.distributed.fsdp.", "transformers.modeling_utils"
"""The homes of hooks to which a batch's shape means nothing."""


def _descendants(module: nn.Module) -> list[nn.Module]:
    """Without the names that `modules` makes."""
    found = [module]
    for member in found:
        found += [child for child in children_of(member).values() if child is not None]
    return found


def _is_watched(module: nn.Module) -> bool:
    tables = (table[key] for table, key in hook_tables(module)) if has_hooks(module) else ()
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return "forward" in vars(module) or not all(home_of(x).startswith(_BLIND_HOOKS) for x in hooks)


def _is_usual_layer(layer: Any) -> bool:
    attention, mlp = map(children_of(layer).get, ("self_attn", "mlp"))
    has_parts = isinstance(attention, FusedAttention) and isinstance(
        mlp, FusedMlp | FusedUngatedMlp
    )
    return isinstance(layer, FusedDecoderLayer) and has_parts


def why_padding_stays(model: Any) -> str | None:
    """Tokens must meet only in our attention, and know their places only through RoPE."""
    backbone = model.base_model
    parts = {name: x for name, x in children_of(backbone).items() if not name.endswith("norm")}
    is_usual = parts.keys() == _PARTS and isinstance(parts["embed_tokens"], nn.Embedding)
    is_usual = is_usual and home_of(original_class(backbone).forward).startswith("transformers.")
    if not (is_usual and all(map(_is_usual_layer, parts["layers"]))):
        return "only a decoder of fused attention and dense MLPs skips it"
    if backbone.config._attn_implementation != NAME:
        return "only our attention skips it"
    if any(map(_is_watched, _descendants(backbone))):
        return "a hook may depend on the shape of the batch"
    return None


def _rounded_up(tokens: int) -> int:
    """Eight lengths to an octave, so that their launch plans come again."""
    step = 1 << max(tokens.bit_length() - 4, 0)
    return -(-tokens // step) * step


class _Packing(NamedTuple):
    sources: Tensor
    """Each token's place in the flattened batch. The first `tokens` are real."""
    tokens: int
    inputs: dict[str, Any]


def _packed(input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> _Packing | None:
    """It waits for the GPU. None if it would gain little, or change a score."""
    is_real, targets = attention_mask.cpu() != 0, F.pad(labels.cpu()[:, 1:], (0, 1), value=_IGNORED)
    lengths, width = is_real.sum(1), is_real.shape[1]
    tokens, ranks = int(lengths.sum()), is_real.cumsum(1) - 1
    spare = _rounded_up(tokens + 2) - tokens
    has_holes = (is_real & (ranks > 0))[:, 1:] & ~is_real[:, :-1]
    predicts_from_padding = (targets != _IGNORED) & ~is_real
    gains = tokens and tokens + spare <= 0.9 * is_real.numel()
    if not gains or has_holes.any() or predicts_from_padding.any():
        return None
    # A last document fills the row. It ends on the batch's last position, by which some models
    # scale their RoPE.
    filling = F.pad(torch.arange(spare - 1) % width, (0, 1), value=width - 1)
    sources = is_real.flatten().nonzero()[:, 0]
    rows = (
        F.pad(sources, (0, spare), value=int(sources[0])),
        torch.cat([ranks[is_real], filling]),
        F.pad(targets[is_real], (0, spare), value=_IGNORED),
    )
    sources, positions, targets = torch.stack(rows).to(input_ids.device)
    bounds = F.pad(F.pad(lengths, (0, 1), value=spare).cumsum(0), (1, 0))
    bounds = bounds.to(input_ids.device, torch.int32)
    inputs = {
        "input_ids": input_ids.flatten()[sources][None],
        "position_ids": positions[None],
        "shift_labels": targets[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
    }
    return _Packing(sources, tokens, inputs)


def is_padded_batch(keywords: dict[str, Any]) -> bool:
    """Whether a call of the head has that, and nothing more."""
    given = {name for name, value in keywords.items() if value is not None}
    shapes = {getattr(keywords.get(name), "shape", ()) for name in _BATCH}
    return given <= _KNOWN and len(shapes) == 1 and len(shapes.pop()) == 2


def without_padding(forward: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """`forward(**keywords)`, for a call that `is_padded_batch`."""
    packing = _packed(*map(keywords.get, _BATCH))  # type: ignore[arg-type]
    if packing is None:
        return forward(**keywords)
    (batch, width), (sources, tokens, inputs) = keywords["labels"].shape, packing
    outputs = forward(**inputs, fused_lm_head=True)
    for name, value in list(outputs.items()):
        if value.shape == (1, len(sources)):
            places = sources[:tokens].to(value.device)
            padded = value.new_zeros(batch * width).index_copy(0, places, value[0, :tokens])
            outputs[name] = padded.view(batch, width)[:, :-1].contiguous()
    return outputs
