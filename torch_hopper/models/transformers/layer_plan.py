"""Recognises transformers' decoder layers. It finds their children by the part that each plays."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...blocks.layer import Branch, Layer, run_layer
from ...recognition.guards import Guard
from ...recognition.recognise import recognise
from ...recognition.trial import Trial
from ...recognition.verdicts import Unsuitable
from .attention_plan import ARGUMENTS, CACHE_NAMES, sample_keywords, untried_keywords

_WIDTH = 16
_OTHERS = "cu_seq_lens_q"
"""Stands for all keywords that a layer does not name."""


class Handing(NamedTuple):
    """What a layer gives a first child that is no attention, and whose result is one tensor."""

    is_positional: bool
    """Whether its input is."""
    named: tuple[tuple[str, str], ...]
    """Each of the child's keywords, and the layer's from which it comes."""
    kept: tuple[str, ...] | None
    """The layer's own keywords, if it hands all others on."""

    def keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        named = {name: given.get(source) for name, source in self.named}
        if self.kept is None:
            return named
        return {**{name: x for name, x in given.items() if name not in self.kept}, **named}


class Plan(NamedTuple):
    mixer: str
    """The name of the attention, or of what stands in its place."""
    mlps: tuple[str, ...]
    """The second branch is their sum."""
    norms: tuple[str | None, ...]
    """Their names: before the mixer and after it, before the MLP and after it."""
    is_parallel: bool
    """Whether the MLP reads what the mixer reads."""
    multiplier: float
    """Of each branch's output."""
    handing: Handing | None = None
    """None for attention, which gets all the layer's keywords."""
    dtypes_of: tuple[str, ...] = ()
    """The children to whose weight's dtype it may cast."""
    untried: tuple[str, ...] = ()
    """Keywords that the layer's own forward might act on."""


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> Plan:
    """The adopted class checkpoints around our forward, as the original does around its own."""
    return recognise(module, _recognise, guard, gradient_checkpointing=False, **assumed)


def _recognise(trial: Trial) -> Plan:
    names = trial.check_arguments((*ARGUMENTS, "output_attentions"))
    given, faults = sample_keywords(names), []
    # Attention gives a tuple, and some layers unpack their MLP's result too.
    for tuples in (1, 2, 0):
        try:
            plan, bare = (_Run(trial, x, tuples).plan() for x in (given, dict.fromkeys(given)))
            break
        except Exception as fault:  # whatever another library's code raises
            faults.append(fault)
    else:
        raise next((fault for fault in faults if isinstance(fault, Unsuitable)), faults[0])
    if plan._replace(handing=None) != bare._replace(handing=None) or _shape(plan) != _shape(bare):
        raise Unsuitable("it computes something else without a mask or a cache")
    untried = untried_keywords(trial)
    if plan.handing is not None:  # a decorator may rename the cache
        untried += tuple(name for name in CACHE_NAMES if name not in given)
    weighed = (name for name in trial.children() if (name, "weight") in trial.reader.facts)
    return plan._replace(dtypes_of=tuple(weighed), untried=untried)


def _shape(plan: Plan) -> Any:
    """What is left of its handing where all values are None."""
    return plan.handing and (plan.handing[::2], [name for name, _ in plan.handing.named])


class _Run:
    """Of the layer's own forward. The first `tuples` blocks that it calls give a tuple."""

    def __init__(self, trial: Trial, keywords: dict[str, Any], tuples: int) -> None:
        self.trial, self.keywords, self.tuples = trial, keywords, tuples
        self.maps: dict[str, Any] = {}
        self.given: dict[str, tuple[bool, dict[str, Any]]] = {}
        children = trial.children()
        self.blocks: list[str] = [name for name in ("self_attn", "mlp") if name in children]
        """The children that are no norms."""
        if len(self.blocks) < 2:
            self.blocks += [name for name, child in children.items() if trial.children(child)]
        for name, child in children.items():
            if isinstance(child, nn.Dropout | nn.Identity):  # these are tried as they are
                continue
            self.maps[name] = trial.norm_map(_WIDTH)
            trial.replace(child, partial(self._call, name))
            trial.replace_tensor(child, "weight", by=trial.randn(_WIDTH))
        self.x = trial.rows(_WIDTH)
        self.out = trial.run(lambda x: trial.call_forward(x, **keywords), self.x)

    def _called_blocks(self) -> list[str]:
        return [name for (name,) in self.trial.calls if name in self.blocks]

    def _call(self, name: str, /, *args: Tensor, **keywords: Any) -> Any:
        (x,) = args or (keywords.pop("hidden_states"),)
        self.given[name] = bool(args), keywords
        gives_tuple = name in self._called_blocks()[: self.tuples]
        return (self.maps[name](x), None) if gives_tuple else self.maps[name](x)

    def _handing(self, mixer: str) -> Handing | None:
        (is_positional, given), usual = self.given[mixer], self.keywords
        is_usual = given.keys() == usual.keys() and all(given[x] is usual[x] for x in given)
        objection = Unsuitable(f"it does not hand {mixer} the usual arguments")
        if self.tuples:
            if not is_usual:
                raise objection
            return None
        named = []
        for name, value in given.items():
            sources = [x for x in (name, *usual) if usual.get(x) is value]
            if not sources:
                raise objection
            named += [(name, sources[0])] if name != _OTHERS else []
        kept = tuple(name for name in usual if name != _OTHERS) if _OTHERS in given else None
        return Handing(is_positional, tuple(named), kept)

    def plan(self) -> Plan:
        trial, maps, blocks = self.trial, self.maps, self._called_blocks()
        for name, (_, keywords) in self.given.items():
            if keywords and name not in blocks[:1]:
                raise Unsuitable(f"it does not hand {name} the usual arguments")
        handing = self._handing(blocks[0]) if blocks else None
        for plan in _plans([name for (name,) in trial.calls], blocks, trial.numbers("mul", "add")):
            found = [maps[name] if name else None for name in plan.norms]
            first = Branch(found[0], maps[plan.mixer], found[1], plan.multiplier)
            second = Branch(found[2], self._sum_of_mlps, found[3], plan.multiplier)
            layer = Layer(first, second if plan.mlps else None, plan.is_parallel)
            if trial.agree(self.out, run_layer(layer, self.x)):
                return plan._replace(handing=handing)
        raise Unsuitable("it does more than add the branches of its attention and its MLP")

    def _sum_of_mlps(self, x: Tensor) -> Any:
        return sum(self.maps[name](x) for name in self._called_blocks()[1:])


def _plans(calls: list[str], blocks: list[str], multipliers: list[float]) -> Iterator[Plan]:
    """All the wirings that call the children in this order."""
    if not blocks:
        return
    mixer, *mlps = blocks
    first = calls.index(mixer)
    second = calls.index(mlps[0]) if mlps else len(calls)
    before, between, after = calls[:first], calls[first + 1 : second], calls[second + len(mlps) :]
    cuts = range(len(between) + 1) if mlps else [len(between)]
    for cut, multiplier in product(cuts, (1.0, *multipliers)):
        places = before, between[:cut], between[cut:], after
        if all(len(names) <= 1 for names in places):
            names = tuple(names[0] if names else None for names in places)
            for is_parallel in (False, True)[: 1 + (names[2] is None and bool(mlps))]:
                yield Plan(mixer, tuple(mlps), names, is_parallel, multiplier)
