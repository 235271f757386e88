"""Repeats a block's call without its Python, for as long as that would do the same again.

To defer a layer takes the host about five times as long as to run its tape. So a `Witness` follows
the first call of each signature. If that has no side effect and reads no value, its tape is kept,
for all blocks of the model that look the same to the lines that ran.

A *small* call is one whose GPU time would not hide the deferral. It is fused only in a block that
has tapes. A checkpoint must choose alike in both its runs, so the first call settles that for good.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch_internals as internals
from ..graphs.deferral import run_deferred
from ..graphs.tapes import Tape, Taping
from ..recognition.conditions import Conditions, Mentions
from ..recognition.survey import Survey
from ..recognition.verdicts import Unsuitable
from ..recognition.witness import Witness
from ..runtime.function_plans import are_plain
from ..runtime.plan_cache import is_enabled
from .block_signature import Arguments, layouts, modes

_MOST_TAPES = 512
"""For a class of blocks in a model. More signatures come too seldom to repay their tapes."""
_MOST_BINDINGS = 64
"""That one block makes in its life. More are asked for where a setting changes at every step."""
_KEPT = 8
_KEY = "hopper_replay"


class BlockCall(NamedTuple):
    block: nn.Module
    forward: Callable
    args: tuple
    keywords: dict[str, Any]
    variant: Any
    """Tells one block's `forward`s apart."""

    def arguments(self) -> Arguments:
        return Arguments(self.variant, self.args, self.keywords)


class SharedTapes:
    """Those of the blocks of one class in one model. A copy or a pickle has none."""

    def __init__(self) -> None:
        self.mentions: dict[tuple, Mentions] = {}
        self.tapes: dict[tuple, dict[tuple, Tape]] = {}
        """By the key of the mentions with the survey's facts, and then by the signature."""
        self.attempts = 0

    def __reduce__(self) -> tuple:
        return SharedTapes, ()


def _signature(conditions: Conditions, arguments: Arguments, tensors: list[Tensor]) -> tuple | None:
    """The part that depends on the block's state."""
    found = layouts(tensors, conditions.mentions.attributes)
    return None if found is None else (found, arguments.identities(conditions.numbers))


class _Binding(NamedTuple):
    conditions: Conditions
    tapes: dict[tuple, Tape]

    def find(self, head: tuple, arguments: Arguments, own: list[Tensor]) -> tuple | None:
        tensors = arguments.tensors + own
        tape = self.tapes.get((head, _signature(self.conditions, arguments, tensors)))
        return None if tape is None else (tape, tensors)


class Replay:
    """What one block knows of its calls."""

    def __init__(self, shared: SharedTapes) -> None:
        self.shared, self._made = shared, 0
        self.has_failed = False
        """Whether its last attempt has left no tape."""
        self.bindings: tuple[_Binding, ...] = ()
        self.has_tapes: dict[tuple, bool] = {}
        """By the mode, and the types of the arguments."""

    def __reduce__(self) -> tuple:
        return Replay, (self.shared,)

    def is_spent(self) -> bool:
        return self.shared.attempts >= _MOST_TAPES or self._made >= _MOST_BINDINGS

    def bind(self, conditions: Conditions) -> _Binding:
        if known := [binding for binding in self.bindings if binding.conditions is conditions]:
            return known[0]
        key, shared = conditions.mentions.key(), self.shared
        conditions.mentions = shared.mentions.setdefault(key, conditions.mentions)
        binding = _Binding(conditions, shared.tapes.setdefault((key, conditions.facts), {}))
        self._made += 1
        self._put_first(binding)
        return binding

    def _put_first(self, binding: _Binding) -> None:
        others = (other for other in self.bindings if other.tapes is not binding.tapes)
        self.bindings = (binding, *others)[:_KEPT]

    def holding(self, block: nn.Module) -> Conditions | None:
        """Conditions under which a call with other sizes will probably run the same lines."""
        used = [] if self.has_failed else [x.conditions for x in self.bindings if x.tapes]
        return next((x for x in used if x.tensors(block) is not None), None)

    def find(self, block: nn.Module, head: tuple, arguments: Arguments) -> tuple | None:
        """A tape and its tensors."""
        holding = []
        for binding in self.bindings:
            if (own := binding.conditions.tensors(block)) is not None:
                if found := binding.find(head, arguments, own):
                    if binding is not self.bindings[0]:
                        self._put_first(binding)
                    return found
                holding.append(id(binding.conditions.mentions))
        for mentions in [*self.shared.mentions.values()][-_KEPT:]:  # another block may have one
            if id(mentions) in holding or self._made >= _MOST_BINDINGS or _has_hooks(block):
                continue
            with suppress(Exception):  # whatever another library's objects raise
                binding = self.bind(Survey(block, mentions).conditions())
                own = binding.conditions.tensors(block)
                if own is not None and (found := binding.find(head, arguments, own)):
                    return found
        return None


class _Attempt:
    """One call that may leave a tape."""

    def __init__(self, call: BlockCall, arguments: Arguments, known: Conditions | None) -> None:
        self._call, self._arguments = call, arguments
        self._witness = Witness(call.block, arguments.reached, known)
        self._found: tuple[Conditions, tuple] | None = None

    def refuse(self, reason: str) -> None:
        self._witness.refuse(reason)

    def sources(self) -> Sequence[Tensor] | None:
        before, after = self._arguments, None
        with suppress(Unsuitable):
            after = self._call.arguments()
        if not (after and before.is_same(after)):
            self.refuse("it changes an argument")
        conditions = self._witness.conditions()
        if conditions is None or (own := conditions.tensors(self._call.block)) is None:
            return None
        found = _signature(conditions, before, tensors := before.tensors + own)
        self._found = (conditions, found) if found is not None and are_plain(tensors) else None
        return self._found and tensors

    def run(self, replay: Replay, head: tuple, device: torch.device, must_fuse: bool) -> tuple:
        """The result, and whether small calls like this are to be fused."""
        block, forward, args, keywords, _ = self._call
        taping = Taping(device, type(block), self, must_fuse)
        result = taping.run(self._witness.call, (forward, *args), keywords, may_watch=True)
        replay.has_failed = taping.tape is None
        if taping.tape is not None and self._found is not None:
            replay.bind(self._found[0]).tapes[head, self._found[1]] = taping.tape
        return result, taping.tape is not None or taping.must_fuse != must_fuse


def _has_hooks(block: nn.Module) -> bool:
    """Its own run outside its `forward`."""
    return any(map(internals.has_hooks, islice(block.modules(), 1, None)))


def share_tapes(blocks: Iterable[nn.Module]) -> None:
    shared: dict[type, SharedTapes] = defaultdict(SharedTapes)
    for block in blocks:
        vars(block)[_KEY] = Replay(shared[type(block)])


@internals.skipped_by_dynamo
def run_block(call: BlockCall, device: torch.device, is_small: bool) -> Any:
    block, forward, args, keywords, _ = call
    replay = vars(block).get(_KEY) or vars(block).setdefault(_KEY, Replay(SharedTapes()))
    kinds = block.training, *map(type, args), *keywords, *map(type, keywords.values())
    has_tapes = replay.has_tapes.get(kinds)
    # Under a debugger the Python runs, so that its breakpoints are met.
    if has_tapes is not False and sys.gettrace() is None and is_enabled() and (now := modes()):
        try:
            arguments = call.arguments()
        except Unsuitable:
            has_tapes = replay.has_tapes.setdefault(kinds, False)
        else:
            if found := replay.find(block, head := (arguments.key, now), arguments):
                replay.has_tapes[kinds] = True
                return found[0].run(found[1])
            if has_tapes and replay.is_spent():
                has_tapes = internals.may_be_recomputed()
            elif sys.getprofile() is None and not _has_hooks(block):
                replay.shared.attempts += bool(has_tapes)
                attempt = _Attempt(call, arguments, replay.holding(block) if has_tapes else None)
                result, has_tapes = attempt.run(
                    replay, head, device, bool(has_tapes) or not is_small
                )
                replay.has_tapes.setdefault(kinds, has_tapes)
                return result
    if is_small and has_tapes is not False and _has_hooks(block):
        has_tapes = False
    if is_small and has_tapes is None and internals.may_be_recomputed():
        replay.has_tapes[kinds] = False
    if is_small and not has_tapes:
        return forward(*args, **keywords)
    return run_deferred(type(block), forward, args, keywords)
