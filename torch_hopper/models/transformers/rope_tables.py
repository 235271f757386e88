"""RoPE's tables. Most models' hold each angle twice, and our kernel reads it once.

That is right only for tables that are known to repeat themselves. So the module that makes them
says so by the type of its result, and attention runs its own `forward` for any others.
"""

import copy
import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...blocks.attention import Rope
from ...nn.adoption import adopt, check_forward
from ...recognition.attributes import original_class
from ...recognition.binding import bound
from ...recognition.guards import Guard
from ...recognition.recognise import isolated
from ...recognition.verdicts import Unsuitable


class InHalves(NamedTuple):
    cos: Tensor
    sin: Tensor


class InPairs(NamedTuple):
    cos: Tensor
    sin: Tensor


def fits(rope: Rope, tables: Any) -> bool:
    """Whether these are tables that it reads rightly."""
    kind = tuple if rope.repeats == "once" else InHalves if rope.repeats == "halves" else InPairs
    if not (isinstance(tables, kind) or _are_marked(tables, rope.repeats)):
        return False
    cos, sin = tables
    is_constant = not (cos.requires_grad or sin.requires_grad)
    return is_constant and cos.dim() == 3 and cos.shape[2] == rope.width


def _are_marked(tables: Any, repeats: str) -> bool:
    """Outside a graph the tensors themselves bear the mark, so it survives a new tuple."""
    if not isinstance(tables, tuple | list) or torch.compiler.is_compiling():
        return False
    return all(getattr(table, "hopper_repeats", None) == repeats for table in tables)


def repeated(angles: Tensor, repeats: str) -> Tensor:
    if repeats == "halves":
        return torch.cat([angles, angles], -1)
    return angles.repeat_interleave(2, -1) if repeats == "pairs" else angles


def _form(rotary: Any, **options: str) -> tuple[str, int]:
    """How its tables repeat themselves, and their width."""
    generator, tensors = torch.Generator().manual_seed(0), (*rotary.buffers(), *rotary.parameters())
    # Made-up frequencies, so that nothing touches the device.
    made_up = {id(x): 0.1 + torch.rand(x.shape, generator=generator) for x in tensors}
    twin, x = copy.deepcopy(rotary, made_up), torch.zeros(1, 5, 1)
    found = []
    # Some take a position on each of three axes, and then give the same shape as for one.
    for positions in (torch.arange(1, 16).view(3, 1, 5), torch.arange(1, 6)[None]):
        with suppress(Exception):  # whatever another library's code raises
            found.append(torch.stack(original_class(rotary).forward(twin, x, positions, **options)))
    tables = found[0] if found[0].shape[:-1] == (2, 1, 5) else found[-1]
    ropes = (Rope(False, repeats, tables.shape[-1]) for repeats in ("halves", "pairs", "once"))
    return next(x[1:] for x in ropes if torch.equal(repeated(x.angles(tables), x.repeats), tables))


def _forms(rotary: Any) -> dict[str | None, tuple[str, int]]:
    """For each type of layer that has tables, or for None if it does not ask for the type."""
    has_types = "layer_type" in inspect.signature(original_class(rotary).forward).parameters
    kinds = getattr(getattr(rotary, "config", None), "layer_types", None) if has_types else [None]
    forms = {}
    for kind in dict.fromkeys(kinds or ()):
        with suppress(Exception):  # whatever another library's code raises
            forms[kind] = _form(rotary, layer_type=kind) if kind else _form(rotary)
    return forms


def _describe(rotary: Any, guard: Guard) -> str | None:
    guard.attribute(guard.attribute(original_class(rotary), "forward"), "__code__")
    found = {repeats for repeats, _ in _forms(rotary).values()}
    return found.pop() if len(found) == 1 else None


class MarkedRotary(nn.Module):
    keeps_signature = True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        tables, repeats = super().forward(*args, **keywords), bound(self, _describe)
        if repeats not in ("halves", "pairs"):
            return tables
        if not torch.compiler.is_compiling():
            tables[0].hopper_repeats = tables[1].hopper_repeats = repeats
        return InHalves(*tables) if repeats == "halves" else InPairs(*tables)


def describe_tables(rotary: Any, attentions: Iterable[Any]) -> None:
    """Tells each attention module which tables it is going to get."""
    forms = isolated(_forms, rotary)
    for module in attentions if forms else ():
        with suppress(Unsuitable, AttributeError, LookupError, TypeError):
            check_forward(rotary)
            key = None if None in forms else module.config.layer_types[module.layer_idx]
            module.hopper_tables = forms[key]
            adopt(rotary, MarkedRotary)
