"""The ways in which a mixer's projections might hold its operands. Layers are names here."""

from collections.abc import Callable, Iterator
from itertools import accumulate, permutations
from typing import Any

import torch

from ....blocks.mixer import DeltaRule, Source
from ....ops.blocks.projections import SLOTS
from .samples import Samples

_NARROW = 256
"""Layers up to this width share an op, as each op costs a pass over the input's gradient."""


def with_layers(source: Source, find: Callable[[Any], Any]) -> Source:
    """With what `find` gives for each of its layers."""
    layers, then = [tuple([find(x) for x in part]) for part in (source.layers, source.then)]
    return Source(layers, source.operands, then, source.head_parts)


def candidates(samples: Samples, scan: Any, widths: dict[str, int]) -> Iterator[tuple[Source, ...]]:
    """For operands of these roles and widths."""
    chains = _chains(samples)
    for operands in permutations(widths.items()):
        if (sources := _in_order(samples, chains, operands)) is None:
            continue
        yield _with_narrow_joined(samples, sources)
        if isinstance(scan, DeltaRule) and all(len(x.layers) == 1 for x in sources):
            yield tuple(_head_after_head(source, scan) for source in sources)


def _chains(samples: Samples) -> list[list[str]]:
    """Each child that reads the input, with those that follow it."""
    chains: list[list[str]] = []
    for name in [name for (name,) in samples.trial.calls[:-1] if name in samples.maps]:
        last = chains[-1][-1] if chains else None
        if last and torch.equal(samples.maps[last](samples.given[last]), samples.given[name]):
            chains[-1].append(name)
        else:
            chains.append([name])
    return chains


def _in_order(samples: Samples, chains: list[list[Any]], operands: tuple) -> list[Source] | None:
    """A source ends wherever an output and an operand end together."""
    ends, sources, layers = list(accumulate(width for _, width in operands)), [], []
    start = end = 0
    for first, *then in chains:
        layers.append(first)
        end += samples.output_width([first, *then][-1])
        stands_alone = bool(then) or first not in samples.shapes
        if len(layers) > SLOTS or (stands_alone and (len(layers) > 1 or end not in ends)):
            return None
        if end in ends:
            held = tuple(x for x, at in zip(operands, ends, strict=True) if start < at <= end)
            sources.append(Source(tuple(layers), held, tuple(then)))
            start, layers = end, []
    return sources if start == end == ends[-1] else None


def _with_narrow_joined(samples: Samples, sources: list[Source]) -> tuple[Source, ...]:
    def is_narrow(source: Any) -> bool:
        is_linear = not source.then and all(name in samples.shapes for name in source.layers)
        return is_linear and all(role != "mixed" and n <= _NARROW for role, n in source.operands)

    joined = sources[:1]
    for source in sources[1:]:
        layers, operands = joined[-1].layers + source.layers, joined[-1].operands
        if is_narrow(joined[-1]) and is_narrow(source) and len(layers) <= SLOTS:
            joined[-1] = Source(layers, operands + source.operands)
        else:
            joined.append(source)
    return tuple(joined)


def _head_after_head(source: Source, scan: DeltaRule) -> Source:
    mixed = [scan.key_dim, scan.key_dim, scan.heads // scan.key_heads * scan.value_dim]
    parts: list[int] = []
    for role, width in source.operands:
        parts += mixed if role == "mixed" else [width // scan.key_heads]
    return source._replace(head_parts=tuple(parts))
