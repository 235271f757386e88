"""A copy of a mixer's `forward` that calls our functions in place of transformers'.

It replaces only those that transformers itself lets other packages replace. Their arguments tell
which of ours might do, and samples decide.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...._torch_internals import tree_leaves
from ....recognition.attributes import home_of
from ....recognition.code import enter
from ....recognition.guards import Guard
from ....recognition.recognise import recognise
from ....recognition.substitution import Substitution
from ....recognition.trial import Trial
from ....recognition.verdicts import Unsuitable
from ....runtime.checks import refuse
from . import functions

Named = Callable[..., Any]
"""Takes all its arguments by name."""
COPIES = SimpleNamespace()
"""Dynamo can trace a function's closure only if it finds the function from a global."""
_NAMES: dict[frozenset, tuple[str, Guard]] = {}
"""By what a copy was made of, which the guard keeps alive. A new name would recompile a graph."""
_BATCH, _LENGTH, _HEADS, _WIDTH, _TAPS = 2, 7, 2, 4, 3


def _samples(ours: Named, trial: Trial, has_options: bool) -> Iterator[dict[str, Any]]:
    """Arguments for it. The function on trial must agree on one of these sets."""

    def new(*shape: int) -> Tensor:
        return trial.randn(*shape).float()

    def optional(**values: Any) -> dict[str, Any]:
        return values if has_options else {}

    given: dict[str, Any]
    tokens, state = (_BATCH, _LENGTH, _HEADS), new(_BATCH, _HEADS, _WIDTH, _WIDTH)
    if ours in (functions.convolve, functions.convolve_on_state):
        given = {"hidden_states": new(_BATCH, _WIDTH, _LENGTH), "weight": new(_WIDTH, _TAPS)}
        given |= optional(bias=new(_WIDTH), activation="silu")
        yield given | {"conv_state": new(_BATCH, _WIDTH, _TAPS)}
    elif ours is functions.delta_rule:
        given = {name: new(*tokens, _WIDTH) / 2 for name in ("query", "key", "value")}
        given |= {"beta": 2 * new(*tokens).sigmoid(), "chunk_size": 4, "initial_state": None}
        given |= {"output_final_state": has_options}
        given |= optional(initial_state=state, use_qk_l2norm_in_kernel=True)
        yield from (given | {"g": -new(*x).exp()} for x in (tokens, (*tokens, _WIDTH)))
    elif ours is functions.mamba2:
        given = {"hidden_states": new(*tokens, _WIDTH), "dt": new(*tokens), "chunk_size": 4}
        given |= {name: new(_BATCH, _LENGTH, 1, _WIDTH) for name in "BC"}
        given |= optional(D=new(_HEADS), dt_bias=new(_HEADS), dt_softplus=True, dt_limit=(0.5, 1))
        given |= optional(initial_states=state, return_final_states=True)
        yield given | {"A": -new(_HEADS).exp()}
    else:
        given = {"state": state, "hidden_states": new(_BATCH, _HEADS, _WIDTH)}
        given |= {"dt": new(_BATCH, _HEADS, 1).abs().expand(-1, -1, _WIDTH)}
        given |= {name: new(_BATCH, 1, _WIDTH) for name in "BC"}
        given |= optional(**{x: new(_HEADS, 1).expand(-1, _WIDTH) for x in ("D", "dt_bias")})
        given |= optional(dt_softplus=True)
        yield given | {"A": new(_HEADS, 1, 1).exp().neg().expand(-1, _WIDTH, _WIDTH)}


def _results(function: Named, given: dict[str, Any]) -> list[Any]:
    """With the states that it updates."""
    states = {name: given[name].clone() for name in given.keys() & {"state", "conv_state"}}
    return tree_leaves((function(**given | states), states))


def _agrees(trial: Trial, ours: Named, plain: FunctionType, given: dict[str, Any]) -> bool:
    """All that `plain` reads becomes a condition."""
    names = inspect.signature(plain).parameters
    given = {name: value for name, value in given.items() if name in names}
    try:
        with trial.code.watching():
            expected = _results(partial(enter, trial.code.meet(plain)), given)
        torch.testing.assert_close(_results(ours, given), expected, rtol=1e-3, atol=1e-4)
    except Unsuitable:
        raise
    except Exception:  # it takes other shapes, or computes something else
        return False
    return True


def _named_arguments(function: Callable) -> dict[str, Any]:
    """With their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {x.name: x.default for x in parameters if x.kind is not x.VAR_KEYWORD}


def _declines(*args: Any, **keywords: Any) -> None:
    """Stands for a shortcut that only other packages have. The mixer then takes its usual way."""


def _ours_for(trial: Trial, plain: FunctionType) -> Named:
    names = _named_arguments(plain)
    for ours in (
        *(functions.convolve, functions.convolve_on_state, functions.delta_rule),
        *(functions.mamba2, functions.mamba2_on_state),
    ):
        if names.keys() <= _named_arguments(ours).keys() and all(
            any(_agrees(trial, ours, plain, given) for given in _samples(ours, trial, has_options))
            for has_options in (False, True)
        ):
            return ours
    with suppress(Exception):
        if plain(**dict.fromkeys(names)) is None:
            return _declines
    raise Unsuitable(f"it calls {plain.__name__}, which no kernel computes")


def _unwrap(guard: Guard, value: Any) -> Any:
    """The package `kernels` makes a module of a function."""
    if not (isinstance(value, nn.Module) and home_of(type(value).forward).startswith("kernels.")):
        return value
    inner = inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    return inner if guard.is_bare(value) else value


def _by_name(named: Named, theirs: Callable, arguments: dict[str, Any]) -> Callable:
    names = tuple(arguments)
    defaults = tuple(item for item in arguments.items() if item[1] is not inspect.Parameter.empty)

    def call(*args: Any, **keywords: Any) -> Any:
        result = named(**{**dict(defaults), **dict(zip(names, args, strict=False)), **keywords})
        if result is not NotImplemented:
            return result
        if keywords.get("seq_idx") is not None:  # which their plain function may ignore
            accepted = "one document a row where no kernel takes a mixer's dtype or sizes"
            refuse("the batch", "packed", accepted)
        return theirs(*args, **keywords)

    return call


def substituted(trial: Trial, choose: Callable[[Named], Named], guard: Guard) -> Callable | None:
    """The forward with `choose(ours)` for each function of theirs. None if it calls none.

    `guard` gets all that the copy has taken from the original.
    """

    def replace(theirs: FunctionType) -> Callable | None:
        is_replaceable = home_of(theirs) == "transformers.integrations.hub_kernels"
        if not (is_replaceable and "torch_function" in theirs.__code__.co_freevars):
            return None
        plain = inspect.unwrap(theirs)
        ours = _ours_for(trial, plain)
        return (
            ours if ours is _declines else _by_name(choose(ours), theirs, _named_arguments(plain))
        )

    forward = Substitution(guard, partial(_unwrap, guard), replace).of(trial.forward)
    return None if forward is trial.forward else forward


def _recognise(trial: Trial) -> str | None:
    taken = Guard()
    try:
        forward = substituted(trial, lambda ours: ours, taken)
    finally:
        trial.code.guard.include(taken)
    if forward is None:
        return None
    rows = *taken.entries.items(), *taken.attributes.items()
    key = frozenset((place, id(row[-1])) for place, row in rows)
    name, _ = _NAMES.setdefault(key, (f"forward{len(_NAMES)}", taken))
    vars(COPIES).setdefault(name, forward)
    return name


def forward_of(module: nn.Module, guard: Guard) -> str | None:
    """Its name in `COPIES`. None if it is no mixer."""
    return recognise(module, _recognise, guard)
