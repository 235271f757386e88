"""`generate_batch` takes only transformers' own attention functions, which fill its paged cache.

Its manager changes a model's attention when it starts, and changes it back when it stops. There is
no registry for that step, so it is wrapped.
"""

from functools import cache, wraps
from typing import Any

from transformers.generation.continuous_batching import ContinuousBatchingManager

from .model_files import default_attention


@cache
def allow_continuous_batching(name: str) -> None:
    """While a manager runs, a model whose attention is `name` uses the one that it had before."""
    manager_class: Any = ContinuousBatchingManager
    switch = manager_class.switch_to_cb_friendly_attn

    @wraps(switch)
    def switch_from_ours(manager: Any, model: Any, *args: Any, **keywords: Any) -> None:
        is_ours = model.config._attn_implementation == name
        if is_ours:
            was_eager = getattr(model, "hopper_replaces", None) == "eager"
            model.set_attn_implementation("eager" if was_eager else default_attention(model))
        switch(manager, model, *args, **keywords)
        if is_ours:
            manager._original_attn_impl = name

    manager_class.switch_to_cb_friendly_attn = switch_from_ours
