"""A trial's verdict serves every module from which the trial would have read the same."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from torch import nn

from .attributes import Path, Reader, original_class
from .guards import Check, Guard
from .trial import Trial
from .verdicts import Unsuitable

Plan = TypeVar("Plan")
_ONE_AT_A_TIME = threading.Lock()
_THREAD_NAME = "torch_hopper recognition"
_PATIENCE = 3
"""How often one module fails in the same way before its verdict is widened."""


class _Verdict(NamedTuple):
    facts: dict[Path, Any]
    """What was read from the module."""
    surroundings: Guard
    """What was read from classes and globals."""
    check: Check
    plan: Any
    objection: str | None
    module: weakref.ref


@lru_cache(maxsize=256)
def _verdicts(recogniser: Callable, kind: type) -> deque[_Verdict]:
    return deque(maxlen=64)


def _try(recogniser: Callable, module: nn.Module, assumed: dict[str, Any]) -> _Verdict:
    trial, plan, objection = Trial(module, assumed), None, None
    try:
        plan = recogniser(trial)
    except Unsuitable as reason:
        objection = str(reason)
    except Exception as error:  # whatever another library's code raises
        objection = f"it fails on sample inputs, with {error!r}"
    guard = trial.code.guard
    return _Verdict(trial.reader.facts, guard, Check(guard), plan, objection, weakref.ref(module))


def _widened(verdict: _Verdict, earlier: _Verdict) -> _Verdict:
    """A refusal without the conditions in which the two differ.

    A forward that counts its calls, or logs them, would otherwise be tried at every call.
    """
    facts: dict[Path, Any] = {}
    for path, fact in verdict.facts.items():
        has_parent = len(path) == 1 or path[:-1] in facts
        if has_parent and path in earlier.facts and earlier.facts[path] == fact:
            facts[path] = fact
    guard = verdict.surroundings.shared_with(earlier.surroundings)
    return verdict._replace(facts=facts, surroundings=guard, check=Check(guard))


def recognise(
    module: nn.Module, recogniser: Callable[[Trial], Plan], guard: Guard, **assumed: Any
) -> Plan:
    """The module's plan as it is now, or `Unsuitable`. `guard` gets the conditions of either.

    Args:
        assumed: values that stand in for all attributes of these names, at any depth.
    """
    guard.kind(module)
    verdicts = _verdicts(recogniser, original_class(module))
    for verdict in sorted(verdicts, key=lambda verdict: verdict.objection is not None):
        reader = Reader(module, assumed)
        if verdict.check.holds() and reader.finds(verdict.facts):
            break
    else:
        verdict = isolated(_try, recogniser, module, assumed)
        alike = [x for x in verdicts if x.objection == verdict.objection and x.module() is module]
        if verdict.objection is not None and len(alike) >= _PATIENCE:
            verdict = _widened(verdict, alike[0])
        verdicts.appendleft(verdict)
        reader = Reader(module, assumed)
        reader.finds(verdict.facts)
    guard.include(reader.guard)
    guard.include(verdict.surroundings)
    if verdict.objection is not None:
        raise Unsuitable(verdict.objection)
    return verdict.plan


def isolated(function: Callable[..., Plan], *args: Any) -> Plan:
    """Calls it in a new thread.

    There it is free of the caller's autocast, default device, modes, transforms, checkpoints,
    compiler and profiler, and they are free of it.
    """
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return function(*args)
    with _ONE_AT_A_TIME, ThreadPoolExecutor(1, _THREAD_NAME) as pool:
        return pool.submit(copy_context().run, function, *args).result()
