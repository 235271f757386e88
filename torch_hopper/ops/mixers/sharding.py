"""A mixer splits by heads or channels, and by sequences unless they are packed."""

from typing import Any

from ...runtime.sharding import Sharding


def mixer_sharding(
    given: Any,
    by_token: dict[str, str],
    parameters: dict[str, str],
    state: str,
) -> Sharding:
    """The letters leave out the tokens' and the sequences' dimensions. `out` is like the last of
    `by_token`. A backward op gives the gradients in the order of its arguments."""
    tokens, sequences = ("b.", "b") if given.cu_seqlens is None else (".", ".")
    inputs = {name: tokens + letters for name, letters in by_token.items()} | parameters
    out, inputs["state"] = tokens + [*by_token.values()][-1], sequences + state
    if not hasattr(given, "grad_out"):
        return Sharding(inputs, [out, inputs["state"]], even="h")
    arguments = ((name, value) for name, value in vars(given).items() if name in inputs)
    grads = [None if value is None else inputs[name] for name, value in arguments]
    return Sharding(
        inputs | {"grad_out": out, "grad_final_state": inputs["state"]}, grads, even="h"
    )


def shared_heads(tensor: Any) -> str:
    """Of [..., heads, width]. Every shard needs a single head, and adds to its gradient."""
    return ".." if tensor.shape[-2] == 1 else "h."
