"""Where only a quantiser reads an RMSNorm's output, a plan does not store that.

A tile of the quantiser has only a part of each row. So the norm's kernel still finds the rows'
scales, and the quantiser applies them, with the same roundings.
"""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from ..specs.norm.kernels import NormForward
from ..specs.quantize.kernels import Normalisation, Quantize
from .recorder import Address, with_arguments
from .recording import Buffer, Layout, Recording, View, leaves
from .stages import buffers_of


def _are_pair(norm: Any, quantize: Any) -> bool:
    if (type(norm), type(quantize)) != (NormForward, Quantize):
        return False
    if not (norm.can_give_scales and quantize.is_one_pass and norm.dtype == quantize.dtype):
        return False
    problem, source = norm.problem, quantize.source
    is_flat = problem.inner == problem.rows == quantize.rows and problem.width == quantize.columns
    is_read = source.buffer is norm.out.buffer and not (source.offset or quantize.second.address)
    return is_flat and is_read and bool(norm.weight) and not problem.has_float32_parameters


def without_stored_norms(recording: Recording) -> Recording:
    events: list[Any] = list(recording.events)
    specs: list[Any] = [getattr(event, "spec", None) for event in events]
    uses = Counter[Buffer]()
    for at, (norm, quantize) in enumerate(pairwise(specs)):
        if not _are_pair(norm, quantize):
            continue
        if not uses:
            uses.update(buffer for event in events for buffer in buffers_of(event))
            uses.update(view.buffer for view in leaves(recording.outputs, View))
        if uses[norm.out.buffer] == 2:
            layout = Layout((quantize.rows,), (1,), torch.float32)
            scales: Any = Address(0, Buffer(layout, 4 * quantize.rows, 0, is_empty=True))
            events[at] = with_arguments(events[at], replace(norm, out=0, row_scales=scales))
            normalising = replace(
                quantize,
                source=norm.source.address,
                source_stride=norm.source.inner,
                normalisation=Normalisation(scales, norm.weight, norm.problem.weight_offset),
            )
            events[at + 1] = with_arguments(events[at + 1], normalising)
    return replace(recording, events=events)
