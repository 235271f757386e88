"""Recognises transformers' self-attention."""

import inspect
from collections.abc import Callable, Collection
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...blocks.attention import (
    HeadLayout,
    Heads,
    Rope,
    gated,
    latent_projections,
    normalised_heads,
    queries_and_gates,
)
from ...recognition.attributes import Opaque
from ...recognition.guards import Guard
from ...recognition.operations import BATCH
from ...recognition.recognise import recognise
from ...recognition.trial import Trial
from ...recognition.verdicts import Unsuitable
from ...reference import rope as reference
from .rope_tables import repeated

CACHE_NAMES = "cache", "past_key_values"
ARGUMENTS = "position_embeddings", "attention_mask", "position_ids", "use_cache", *CACHE_NAMES
_NORMS = ("q_norm", "k_norm"), ("q_layernorm", "k_layernorm")
_LATENT = "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"
_TRIAL = "hopper_trial"
_ANY_INDEX = Opaque("the layer's index")


class Plan(NamedTuple):
    projections: tuple[str, ...]
    """The names of q, k and v, or of one layer for all three, and then of the output's.
    Those of latent attention are in the order of `Heads`, and so are its norms."""
    heads: int
    kv_heads: int
    head_dim: int
    norms: tuple[str, ...]
    """The names of those of q and k, if there are any."""
    is_gated: bool = False
    norm_layout: str | None = None
    """What they take: all heads "flat", or each head, with "tokens first" or "heads first"."""
    rope: Rope | None = None
    options: tuple[tuple[str, Any], ...] = ()
    """The constant keywords of the attention function, in the present mode."""
    has_sinks: bool = False
    cache_takes_keywords: bool = False
    untried: tuple[str, ...] = ()
    """Keywords that the module's own forward might act on."""
    latent_width: int = 0

    def head_layout(self) -> HeadLayout:
        sizes = self.heads, self.kv_heads, self.head_dim
        return HeadLayout(*sizes, self.norm_layout, self.rope, self.is_gated, self.latent_width)


def sample_keywords(names: Collection[str]) -> dict[str, Any]:
    """Values that a block may hand on, but not compute with. Padding-free batches add the last."""
    tensors = "attention_mask", "position_ids", "cu_seq_lens_q"
    outdated = CACHE_NAMES[1] if CACHE_NAMES[0] in names else None
    keywords = *(name for name in names if name != outdated), "cu_seq_lens_q"
    return {name: torch.zeros(1) if name in tensors else Opaque(name) for name in keywords}


def _usual_names(trial: Trial) -> list[str]:
    """A subclass may take as `**kwargs` what its base names."""
    names = list(trial.check_arguments(ARGUMENTS))
    for kind in trial.module.__class__.__mro__:
        if "forward" in vars(kind):
            names += filter(inspect.signature(kind.forward).parameters.get, ARGUMENTS)
    return list(dict.fromkeys(names))


def untried_keywords(trial: Trial) -> tuple[str, ...]:
    return tuple(sorted(set(filter(str.isidentifier, trial.code.keywords)) - {*ARGUMENTS}))


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    """Layers share one verdict if their forward only hands their index on."""
    assumed["_attn_implementation"] = _TRIAL
    try:
        return recognise(module, _recognise, guard, layer_idx=_ANY_INDEX, **assumed)
    except Unsuitable as reason:
        if not any(word in str(reason) for word in (_ANY_INDEX.label, "Opaque")):
            raise
    return recognise(module, _recognise, guard, **assumed)


def is_latent(module: nn.Module) -> bool:
    return hasattr(module, _LATENT[0])


def _latent_layout(children: dict[str, Any]) -> Plan:
    of_queries = ("q_proj",) if "q_proj" in children else ("q_a_proj", "q_b_proj")
    names = *of_queries, *_LATENT
    norms = ("q_a_layernorm", "kv_a_layernorm")[-len(of_queries) :]
    if children.keys() != {*names, *norms}:
        raise Unsuitable(f"it consists of {', '.join(children)}")
    q, down, up, output = (children[name] for name in names[-4:])
    ends = q.out_features - (up.out_features - output.in_features)
    heads = ends // (down.out_features - up.in_features)
    return Plan(names, heads, heads, q.out_features // heads, norms, latent_width=up.in_features)


def _layout(trial: Trial) -> Plan:
    children = trial.children()
    if _LATENT[0] in children:
        return _latent_layout(children)
    inputs = ("qkv_proj",) if "qkv_proj" in children else ("q_proj", "k_proj", "v_proj")
    output = "o_proj" if "o_proj" in children else "out_proj"
    norms = next((names for names in _NORMS if names[0] in children), ())
    if not children.keys() >= {*inputs, output, *norms}:
        raise Unsuitable(f"it consists of {', '.join(children)}")
    head_dim = trial.module.head_dim
    heads = children[output].in_features // head_dim
    counts = [children[name].out_features // head_dim for name in inputs]
    is_gated = len(inputs) == 3 and counts[0] == 2 * heads
    kv_heads = (sum(counts) - (1 + is_gated) * heads) // 2
    return Plan((*inputs, output), heads, kv_heads, head_dim, norms, is_gated)


def _recognise(trial: Trial) -> Plan:
    layout, names = _layout(trial), _usual_names(trial)
    if not hasattr(trial.module, "hopper_tables"):
        raise Unsuitable("its model has no usual rotary_emb")
    samples = _Samples(trial, layout)
    given = sample_keywords({*names, "position_ids", "use_cache"} - {"position_embeddings"})
    cache_name = next(name for name in CACHE_NAMES if name in names)
    stand_in = SimpleNamespace(update=trial.stand_in(samples.update))
    given[cache_name] = None if layout.latent_width else stand_in
    trial.code.trust(ALL_ATTENTION_FUNCTIONS)
    ALL_ATTENTION_FUNCTIONS[_TRIAL] = trial.stand_in(samples.attend)
    try:
        plan, bare = samples.plan(given), samples.plan({"attention_mask": None})
    finally:
        del ALL_ATTENTION_FUNCTIONS[_TRIAL]
    if plan._replace(cache_takes_keywords=False) != bare:
        raise Unsuitable("it computes something else without a mask or a cache")
    return plan._replace(untried=untried_keywords(trial))


class _Samples:
    """Stands in for all that attention calls, and notes what each is given."""

    def __init__(self, trial: Trial, layout: Plan) -> None:
        self.trial, self.layout, module = trial, layout, trial.module
        self.repeats, self.width = module.hopper_tables
        layers = [getattr(module, name) for name in layout.projections]
        shapes = [(layer.in_features, layer.out_features) for layer in layers]
        trial.choose_length([*sum(shapes, ()), self.width, layout.head_dim - self.width])
        self.maps = [trial.linear_map(*shape) for shape in shapes]
        self.norm_layouts: set[str] = set()
        self.norms = [self._norm() for _ in layout.norms]
        for name, function in zip(
            layout.projections + layout.norms, self.maps + self.norms, strict=True
        ):
            trial.replace(getattr(module, name), function)
        self.sinks = trial.sample(trial.randn(layout.heads))
        trial.replace_tensor(module, "sinks", by=self.sinks)
        self.x = trial.rows(shapes[0][0])
        self.attended = trial.rows(layout.heads, shapes[-1][0] // layout.heads)
        angles = self.width if self.repeats == "once" else self.width // 2
        self.angles = [trial.randn(BATCH, trial.length, angles) for _ in range(2)]
        self.cached: tuple | None = None

    def _norm(self) -> Callable[[Tensor], Tensor]:
        of_width = cache(self.trial.norm_map)

        def norm(x: Tensor) -> Tensor:
            tokens, heads = x.shape[1] == self.trial.length, x.shape[-1] == self.layout.head_dim
            if x.dim() == 3 and tokens:
                self.norm_layouts.add("flat")
            elif x.dim() == 4 and heads:
                self.norm_layouts.add("tokens first" if tokens else "heads first")
            else:
                raise Unsuitable("its norms take an unusual shape")
            return of_width(x.shape[-1])(x)

        return norm

    def update(self, k: Tensor, v: Tensor, *rest: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        self.cached = rest, set(keywords)
        return k.flip(-1), v.flip(-1)

    def attend(self, module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> tuple:
        k, v = (k, v) if self.cached is None else (k.flip(-1), v.flip(-1))
        self.heads = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        self.module, self.mask, self.options = module, mask, options
        return self.attended, None

    def plan(self, given: dict[str, Any]) -> Plan:
        """From one run of the module's own forward."""
        trial, self.cached = self.trial, None
        tables = tuple(repeated(angles, self.repeats) for angles in self.angles)
        out, weights = trial.run(
            lambda x, tables: trial.call_forward(x, position_embeddings=tables, **given),
            *(self.x, tables),
            functions=["sigmoid"] * self.layout.is_gated,
        )
        is_handed_on = self.module is trial.module and self.mask is given["attention_mask"]
        attended = self.attended
        if self.layout.is_gated:
            attended = gated(attended, self._queries_and_gates()[1])
        expected, is_usual = self.maps[-1](attended.flatten(2)), len(trial.functions()) <= 1
        if not (is_handed_on and is_usual and weights is None and trial.agree(out, expected)):
            raise Unsuitable("it changes the mask or the output of its attention")
        plan = self._with_options(self.layout, given)
        if any(given.get(name) is not None for name in CACHE_NAMES):
            positional, keywords = self.cached or ((), {None})
            if positional != (trial.module.layer_idx,) or keywords - {"kwargs"}:
                raise Unsuitable("it gives its cache more than keys and values")
            plan = plan._replace(cache_takes_keywords=bool(keywords))
        if len(self.norm_layouts) == bool(plan.norms):
            plan = plan._replace(norm_layout=next(iter(self.norm_layouts), None))
            fits = self.angles[0].shape[-1] * 2 <= plan.head_dim
            ropes = [Rope(flag, self.repeats, self.width) for flag in (False, True) if fits]
            follows = self._follows_latent if plan.latent_width else self._follows
            for rope in (*ropes, None):
                if follows(plan, rope):
                    return plan._replace(rope=rope)
        raise Unsuitable("it does more to its queries, keys or values than a norm and RoPE")

    def _with_options(self, plan: Plan, given: dict[str, Any]) -> Plan:
        options = {name: x for name, x in self.options.items() if x is not given.get(name)}
        if self.options.get("cu_seq_lens_q") is not given.get("cu_seq_lens_q"):
            raise Unsuitable("it does not hand its keywords on")
        has_sinks = self.trial.agree(options.get("s_aux"), self.sinks)
        constants = {name: x for name, x in options.items() if not (has_sinks and name == "s_aux")}
        for name, value in constants.items():
            if type(value) not in (bool, int, float) or name in given:
                raise Unsuitable(f"its attention also gets {name}, a {type(value).__name__}")
        return plan._replace(options=tuple(constants.items()), has_sinks=has_sinks)

    def _queries_and_gates(self) -> tuple[Tensor, ...]:
        return queries_and_gates(self.layout.head_layout(), self.maps[0](self.x))

    def _follows(self, plan: Plan, rope: Rope | None) -> bool:
        flat = [function(self.x) for function in self.maps[:-1]]
        if plan.is_gated:
            flat[0] = self._queries_and_gates()[0].flatten(2)
        expected = list(normalised_heads(plan.head_layout(), self.norms, flat))
        if rope is not None:
            expected[:2] = (self._rotated(x, rope) for x in expected[:2])
        return all(map(self.trial.agree, self.heads, expected))

    def _rotated(self, x: Tensor, rope: Rope) -> Tensor:
        cos, sin = self.angles
        return reference.forward(x, cos, sin, None, reference.Settings(rope.interleaved, 0, 0))

    def _follows_latent(self, plan: Plan, rope: Rope | None) -> bool:
        """In the scores, as some regroup the rotated pairs of both queries and keys."""
        heads = Heads(plan.head_layout(), tuple(self.maps[:-1]), tuple(self.norms))
        q, kv, shared_key = latent_projections(heads, self.x)
        if rope is None or shared_key.shape[-1] != 2 * self.angles[0].shape[-1]:
            return False
        start, scores = (
            plan.head_dim - shared_key.shape[-1],
            partial(torch.einsum, "bqhd,bkhd->bhqk"),
        )
        ends = [self._rotated(x, rope) for x in (q[..., start:], shared_key[:, :, None])]
        expected = scores(q[..., :start], kv[..., :start]) + scores(*ends), kv[..., start:]
        has_shapes = self.heads[0].shape == self.heads[1].shape == q.shape
        actual = scores(*self.heads[:2]), self.heads[2]
        return has_shapes and all(map(self.trial.agree, actual, expected))
