"""transformers' self-attention, from its projections through RoPE and the cache to its output."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...blocks import linear
from ...blocks.attention import Attention, Heads, gated, make_heads
from ...functional.described_attention import AttentionCall
from ...integrations.transformers.attention import NAME, attention_forward, resolve
from ...integrations.transformers.hopper_mask import Sizes
from ...recognition.binding import bound
from ...recognition.guards import Guard
from ...recognition.verdicts import Unsuitable
from .. import linears, norms
from ..any_block import FusedBlock
from ..linears import Projection
from ..parameters import Fetch
from . import rope_tables
from .attention_plan import CACHE_NAMES, Plan, plan_of
from .configs import attention_of


class Description(NamedTuple):
    plan: Plan
    inputs: tuple[Projection, ...]
    output: Projection
    norms: tuple[norms.Description, ...]
    """Of the queries and of the keys, if there are any."""


def describe(module: nn.Module, guard: Guard) -> Description | None:
    if attention_of(guard.read(module, "config"), guard) != NAME:
        return None
    try:
        plan = plan_of(module, guard)
    except Unsuitable:
        return None
    *inputs, output = (linears.describe(guard.read(module, x), guard) for x in plan.projections)
    of_heads = tuple(norms.describe(guard.read(module, x), guard) for x in plan.norms)
    return Description(plan, tuple(inputs), output, of_heads)


def block_of(attention: Description, fetch: Fetch = getattr) -> Attention:
    inputs = tuple([linears.block_of(layer, fetch) for layer in attention.inputs])
    of_heads = tuple([norms.block_of(norm, fetch) for norm in attention.norms])
    heads = Heads(attention.plan.head_layout(), inputs, of_heads)
    return Attention(heads, linears.block_of(attention.output, fetch))


def takes(attention: Description, x: Tensor, keywords: dict[str, Any]) -> bool:
    """Whether its block can serve this call."""
    plan = attention.plan
    if not linear.gemm_dtype(x) or x.dim() != 3 or any(name in keywords for name in plan.untried):
        return False
    if plan.latent_width and any(keywords.get(name) is not None for name in CACHE_NAMES):
        return False
    return plan.rope is None or rope_tables.fits(plan.rope, keywords.get("position_embeddings"))


class Mixing:
    """What one call of the module does between its heads and its output's projection."""

    def __init__(
        self,
        module: Any,
        plan: Plan,
        /,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        cache: Any = None,
        past_key_values: Any = None,
        **keywords: Any,
    ) -> None:
        self.module, self.mask, self.tables = (
            module,
            attention_mask,
            position_embeddings if plan.rope is not None else None,
        )
        self.cache = past_key_values if cache is None else cache
        self.cache_options = {"kwargs": keywords} if plan.cache_takes_keywords else {}
        self.options = {**keywords, **dict(plan.options)}
        if plan.has_sinks:
            self.options["s_aux"] = module.sinks

    def mix(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.cache is not None:
            heads_first = k.transpose(1, 2), v.transpose(1, 2)
            k, v = self.cache.update(*heads_first, self.module.layer_idx, **self.cache_options)
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        function = ALL_ATTENTION_FUNCTIONS[NAME]
        return function(self.module, q, k, v, self.mask, heads_first=False, **self.options)[0]

    def as_call(self, x: Tensor) -> AttentionCall | None:
        """Unless there is a cache, or the user has registered another function under our name."""
        if self.cache is not None or ALL_ATTENTION_FUNCTIONS[NAME] is not attention_forward:
            return None
        batch, length, _ = x.shape
        sizes = Sizes(batch, length, length, linear.gemm_dtype(x) or x.dtype, x.device)
        return resolve(self.module, self.mask, sizes, **self.options)


class FusedAttention(nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        attention = None if args else bound(self, describe)
        if attention is None or not takes(attention, hidden_states, keywords):
            return super().forward(hidden_states, *args, **keywords)
        (heads, output), mixing = block_of(attention), Mixing(self, attention.plan, **keywords)
        q, k, v, *gate = make_heads(heads, hidden_states, mixing.tables)
        attended = gated(mixing.mix(q, k, v), *gate) if gate else mixing.mix(q, k, v)
        return linear.apply(output, attended.flatten(2)), None


class FusedLatentAttention(FusedAttention, FusedBlock):
    """A cache takes what it has not yet expanded. Beside one, it is fused as any block is."""
