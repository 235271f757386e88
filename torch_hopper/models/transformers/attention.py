"""transformers' self-attention, from its projections through RoPE and the cache to its output."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...functional.rope import rope
from ...integrations.transformers import NAME
from ...nn.adoption import Unsuitable
from ...nn.modules import RMSNorm
from ...reference import rope as reference
from .. import linears, norms, probing

_ops = torch.ops.hopper
CACHE_NAMES = "cache", "past_key_values"
ARGUMENTS = "position_embeddings", "attention_mask", "position_ids", "use_cache", *CACHE_NAMES
_ATTRIBUTES = {"dropout": "attention_dropout", "scaling": "scaling", "s_aux": "sinks"}
"""Keywords of the attention function, and the attributes that they are read from."""
_TRIAL = "hopper_trial"


class Turning(NamedTuple):
    interleaved: bool
    repeats: str
    """How the model's tables hold each angle: in both "halves", in "pairs", or "once"."""

    def angles(self, table: Tensor) -> Tensor:
        if self.repeats == "halves":
            return table[..., : table.shape[-1] // 2]
        return table[..., ::2] if self.repeats == "pairs" else table


class Plan(NamedTuple):
    inputs: tuple[str, ...]
    """The names of the three projections, or of one for all."""
    heads: int
    kv_heads: int
    norms: str | None
    """Whether `q_norm` and `k_norm` take each "head", or "all" together."""
    turning: Turning | None = None
    options: tuple[tuple[str, Any], ...] = ()
    """Keywords of the attention function that come from the configuration."""
    cache_takes_keywords: bool = False


def _layout(module: Any) -> Plan:
    children = dict(module.named_children())
    inputs = ("qkv_proj",) if "qkv_proj" in children else ("q_proj", "k_proj", "v_proj")
    norm_names = {"q_norm", "k_norm"} if "q_norm" in children else set()
    if children.keys() != {*inputs, "o_proj", *norm_names}:
        raise Unsuitable(f"it consists of {', '.join(children)}")
    heads = module.o_proj.in_features // module.head_dim
    all_heads = sum(children[name].out_features for name in inputs) // module.head_dim
    scope = None
    if norm_names:
        scope = "head" if module.q_norm.weight.shape[-1] == module.head_dim else "all"
    return Plan(inputs, heads, (all_heads - heads) // 2, scope)


def _sample_tables(module: Any, rotary: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """From the model's own code, with made-up frequencies."""
    twin = copy.deepcopy(rotary).to_empty(device="cpu")
    for frequencies in twin.buffers():
        frequencies.uniform_(0.1, 1)
    options = {}
    if "layer_type" in inspect.signature(type(twin).forward).parameters:
        options["layer_type"] = module.config.layer_types[module.layer_idx]
    return type(twin).forward(twin, x, torch.arange(1, x.shape[1] + 1)[None], **options)


def _turnings(width: int, head_dim: int) -> Iterator[Turning | None]:
    for interleaved, repeats in itertools.product((False, True), ("halves", "pairs", "once")):
        if width * (2 if repeats == "once" else 1) <= head_dim:
            yield Turning(interleaved, repeats)
    yield None


class _Trial:
    """One run of the module's own forward, which notes what the cache and attention are given."""

    def __init__(self, module: Any, layout: Plan, rotary: nn.Module) -> None:
        children: dict[str, Any] = dict(module.named_children())
        maps = {
            name: probing.linear_map(child.in_features, child.out_features)
            if name.endswith("_proj")
            else probing.norm_map(child.weight.shape)
            for name, child in children.items()
        }
        config = copy.copy(module.config)
        config._attn_implementation_internal = _TRIAL
        self.sinks = {"sinks": torch.randn(layout.heads)} if hasattr(module, "sinks") else {}
        self.twin = probing.stand_in(
            module, **maps, **self.sinks, config=config, attention_dropout=0.25, scaling=0.375
        )
        self.x = probing.sample_rows(children[layout.inputs[0]].in_features)
        self.tables, self.mask = _sample_tables(module, rotary, self.x), object()
        # Some models scale queries at far positions.
        self.positions = 10**6 * torch.arange(self.x.shape[1])[None]
        cache_name = next(filter(inspect.signature(module.forward).parameters.get, CACHE_NAMES))
        ALL_ATTENTION_FUNCTIONS[_TRIAL] = self._attend
        try:
            self.out, _ = type(module).forward(
                self.twin,
                self.x,
                position_embeddings=self.tables,
                attention_mask=self.mask,
                position_ids=self.positions,
                **{cache_name: SimpleNamespace(update=self._update)},
            )
        finally:
            del ALL_ATTENTION_FUNCTIONS[_TRIAL]

    def _update(self, k: Tensor, v: Tensor, *rest: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        self.cache_arguments = rest, set(keywords)
        return k.flip(-1), v.flip(-1)

    def _attend(self, _: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
        *heads, self.given_mask = args
        q, k, v = (tensor.transpose(1, 2) for tensor in heads)
        self.heads, self.options = (q, k.flip(-1), v.flip(-1)), options
        self.attended = torch.randn_like(q) * self.x[..., :1, None]
        return self.attended, None

    def follows(self, plan: Plan) -> bool:
        flat = [getattr(self.twin, name)(self.x) for name in plan.inputs]
        expected = list(_normalised_heads(self.twin, plan, flat))
        if plan.turning:
            cos, sin = map(plan.turning.angles, self.tables)
            settings = reference.Settings(plan.turning.interleaved, 0, 0)
            expected[:2] = (reference.forward(t, cos, sin, None, settings) for t in expected[:2])
        return all(map(probing.agree, self.heads, expected))

    def configured_options(self) -> dict[str, Any]:
        options, expected = dict(self.options), vars(self.twin)
        for name, attribute in _ATTRIBUTES.items():
            value = expected.get(attribute)
            if options.pop(name, None) is not value:
                raise Unsuitable(f"its attention gets another {name} than its {attribute}")
        options = {
            name: x for name, x in options.items() if x is not None and x is not self.positions
        }
        for name in options.keys() - {"sliding_window", "softcap"}:
            raise Unsuitable(f"its attention also gets {name}")
        return options


def plan(module: Any, rotary: nn.Module | None) -> Plan:
    """`rotary` makes the tables that the module is given."""
    with probing.trying():
        layout = _layout(module)
        probing.check_block(module, ARGUMENTS, ["sinks"])
        if rotary is None:
            raise Unsuitable("its model has no rotary_emb")
        trial = _Trial(module, layout, rotary)
        positional, keywords = trial.cache_arguments
        if positional != (module.layer_idx,) or keywords - {"kwargs"}:
            raise Unsuitable("it gives its cache more than keys and values")
        out = trial.twin.o_proj(trial.attended.flatten(2))
        if trial.given_mask is not trial.mask or not probing.agree(trial.out, out):
            raise Unsuitable("it changes the mask or the output of its attention")
        options = tuple(trial.configured_options().items())
        layout = layout._replace(options=options, cache_takes_keywords=bool(keywords))
        for turning in _turnings(trial.tables[0].shape[-1], module.head_dim):
            if trial.follows(layout._replace(turning=turning)):
                return layout._replace(turning=turning)
    raise Unsuitable("it does more to its queries, keys or values than a norm and RoPE")


def _widths(module: Any, plan: Plan) -> list[int]:
    return [count * module.head_dim for count in (plan.heads, plan.kv_heads, plan.kv_heads)]


def _normalised_heads(module: Any, plan: Plan, flat: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """From the projections' outputs, as [batch, length, heads, D]."""
    q, k, v = flat if len(flat) == 3 else flat[0].split(_widths(module, plan), -1)
    if plan.norms == "all":
        q, k = module.q_norm(q), module.k_norm(k)
    q, k, v = [tensor.unflatten(-1, (-1, module.head_dim)) for tensor in (q, k, v)]
    return (module.q_norm(q), module.k_norm(k), v) if plan.norms == "head" else (q, k, v)


class _SplitKeepingValues(torch.autograd.Function):
    """The backward of the norms keeps `qkv` alive anyway, so the values stay a view of it."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        heads: list[int],
        options: dict[str, Any],
    ) -> Any:
        others, ctx.options, width = (cos, sin, q_weight, k_weight), options, q_weight.shape[0]
        ctx.save_for_backward(qkv, *others)
        qk, v = qkv.split_with_sizes([(heads[0] + heads[1]) * width, heads[2] * width], -1)
        q, k, _ = _ops._split_heads.default(qk, *others, [*heads[:2], 0], **options)
        return q, k, v.unflatten(-1, (heads[2], width))

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> Any:
        gradient, *of_weights = _ops._split_heads_backward.default(
            grad_q, grad_k, grad_v, *ctx.saved_tensors, **ctx.options
        )
        return gradient, None, None, *of_weights, None, None


class FusedAttention(nn.Module):
    hopper_plan: Any = None

    def forward(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
        if args or not self.can_fuse(hidden_states, keywords):
            return super().forward(hidden_states, *args, **keywords)
        return self.fused(hidden_states, None, **keywords), None

    def can_fuse(self: Any, x: Tensor, keywords: dict[str, Any]) -> bool:
        plan, tables = self.hopper_plan, keywords.get("position_embeddings")
        if plan is None or self.config._attn_implementation != NAME or not linears.gemm_dtype(x):
            return False
        if plan.turning and (tables is None or tables[0].dim() != 3 or tables[0].requires_grad):
            return False
        # Models differ in the layout that a norm's hooks would see.
        return not plan.norms or (linears.is_bare(self.q_norm) and linears.is_bare(self.k_norm))

    def _norms_in_rope(self: Any) -> tuple[Any, Any, dict[str, float]] | None:
        """Both weights and their options, if RoPE's kernel can do all that the norms do."""
        if self.hopper_plan.norms != "head":
            return None if self.hopper_plan.norms else (None, None, {})
        q, k = self.q_norm, self.k_norm
        if not (norms.is_ours(q, RMSNorm) and norms.is_ours(k, RMSNorm)):
            return None
        if q.eps != k.eps or q.weight_offset != k.weight_offset:
            return None
        return q.weight, k.weight, {"eps": q.eps, "weight_offset": q.weight_offset}

    def _heads(self, x: Tensor, tables: Any) -> tuple[Tensor, Tensor, Tensor]:
        plan, in_rope = self.hopper_plan, self._norms_in_rope()
        modules, turning = [getattr(self, name) for name in plan.inputs], plan.turning
        group = linears.find_together(modules)
        widths = _widths(self, plan)
        # Pruning, or tensor parallelism, may have changed the number of heads since the plan.
        if group and len(group) == 3 and [found.slot[0].shape[0] for found in group] != widths:
            group = None
        flat = [linears.project(group, x)] if group else [linears.apply(m, x) for m in modules]
        is_as_planned = [part.shape[-1] for part in flat] in (widths, [sum(widths)])
        if turning is None:
            return _normalised_heads(self, plan, flat)
        cos, sin = turning.angles(tables[0]), turning.angles(tables[1])
        if in_rope is None or not is_as_planned:
            q, k, v = _normalised_heads(self, plan, flat)
            q, k = [rope(t, cos, sin, interleaved=turning.interleaved) for t in (q, k)]
            return q, k, v
        qkv, (*weights, options) = flat[0] if len(flat) == 1 else torch.cat(flat, -1), in_rope
        options = {**options, "interleaved": True} if turning.interleaved else options
        heads = [plan.heads, plan.kv_heads, plan.kv_heads]
        if plan.norms and qkv.requires_grad:
            return _SplitKeepingValues.apply(qkv, cos, sin, *weights, heads, options)
        return _ops._split_heads.default(qkv, cos, sin, *weights, heads, **options)

    def fused(
        self: Any,
        x: Tensor,
        residual: Tensor | None,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        cache: Any = None,
        past_key_values: Any = None,
        **keywords: Any,
    ) -> Tensor:
        plan, cache = self.hopper_plan, past_key_values if cache is None else cache
        q, k, v = self._heads(x, position_embeddings)
        if cache is not None:
            more = {"kwargs": keywords} if plan.cache_takes_keywords else {}
            k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), self.layer_idx, **more)
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        out, _ = ALL_ATTENTION_FUNCTIONS[NAME](
            *(self, q, k, v, attention_mask),
            dropout=self.attention_dropout if self.training else 0.0,
            scaling=self.scaling,
            s_aux=getattr(self, "sinks", None),
            heads_first=False,
            **{**keywords, **dict(plan.options)},
        )
        return linears.apply(self.o_proj, out.flatten(2), residual)
