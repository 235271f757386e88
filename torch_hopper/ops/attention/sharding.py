"""Attention splits by batch and by heads."""

from typing import Any

from ...runtime.checks import refuse
from ...runtime.sharding import Sharding, broadcast_letters


def attention_sharding(given: Any, outputs_like: tuple[str, ...]) -> Sharding:
    """`outputs_like` names, for each output, a tensor that is split as it is."""
    if given.dropout_p > 0:
        # The mask depends on a head's index, which a shard does not know.
        refuse("dropout_p", given.dropout_p, "0 on DTensors; call it on local tensors")
    batch, slopes = "b" if given.q.ndim == 4 else "", given.alibi_slopes
    inputs = {
        **dict.fromkeys(("q", "k", "v", "out", "grad_out"), f"{batch}.h."),
        **dict.fromkeys(("lse", "grad_lse"), f"{batch}h."),
        "sinks": "h",
        "bias": broadcast_letters(getattr(given, "bias", None), "bh.."),
        "alibi_slopes": f"{batch or '.'}h" if slopes is not None and slopes.ndim == 2 else "h",
    }
    if given.k.shape[-2] == 1:  # every shard needs the one head, and adds to its gradient
        inputs["k"] = inputs["v"] = f"{batch}..."
    return Sharding(inputs, [inputs[name] for name in outputs_like], even="h")
