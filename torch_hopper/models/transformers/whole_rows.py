"""Tells transformers that each row of a batch is one document."""

from typing import Any

from ...integrations.transformers import NAME
from ...integrations.transformers.hopper_mask import can_read
from ...integrations.transformers.masks import mask_of_ones


def mark_whole_rows(model: Any, args: tuple, keywords: dict[str, Any]) -> Any:
    """A forward pre-hook of a decoder. It gives a mask that hides nothing, where there is none.

    Without a mask, transformers looks for documents in the positions, even in those that it has
    made itself. That waits for the GPU, and a compiled graph must presume that there are some.
    """
    given = [keywords.get(name) for name in ("attention_mask", "cache", "past_key_values")]
    if len(args) > 1 or any(value is not None for value in given):
        return None
    tokens = args[0] if args else keywords.get("input_ids")
    tokens = keywords.get("inputs_embeds") if tokens is None else tokens
    if tokens is None or model.config._attn_implementation != NAME:
        return None
    positions = keywords.get("position_ids")
    if positions is not None and not (can_read(positions) and (positions.diff() == 1).all()):
        return None
    visible = mask_of_ones(tokens.shape[0], tokens.shape[1], tokens.device)
    return args, {**keywords, "attention_mask": visible}
