"""Plans whose GEMMs add their results to tensors that exist, and do not store new ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..specs.gemm.kernels import Gemm
from ..specs.gemm.parts import Addend, Bias, Store
from .plan import Plan, plan_of
from .recorder import with_arguments
from .recording import Buffer, KernelLaunch, Recording, View
from .stages import buffers_of

_LEAST_PRODUCTS = 2**33
"""For each output. A shorter GEMM would not hide the host's time for finding out where to add."""


class Summand(NamedTuple):
    """The result of one GEMM, which nothing else in the plan reads or writes."""

    event: int
    views: dict[int, View]
    """The outputs that it consists of, by their places, one after the other in memory."""


def _has_free_addend(spec: Any) -> bool:
    if not (isinstance(spec, Gemm) and Addend() in spec.epilogue and spec.raster.splits == 1):
        return False
    addend, *later = spec.epilogue[spec.epilogue.index(Addend()) :]
    is_free = isinstance(addend, Addend) and not addend.matrix.address
    return is_free and {Bias, Store}.issuperset(map(type, later))


def _fill(views: Sequence[View], columns: int, buffer: Buffer) -> bool:
    """Whether they are whole rows of so many columns, which cover the buffer once."""
    end = 0
    for view in views:
        shape, strides, dtype = view.layout
        if view.offset != end or shape[1:] != (columns,) or strides != (columns, 1):
            return False
        end += shape[0] * columns * dtype.itemsize
    return end == buffer.size


def _summands(recording: Recording) -> list[Summand]:
    found, uses = [], Counter[Buffer]()
    for index, event in enumerate(recording.events):
        spec: Any = event.spec if isinstance(event, KernelLaunch) else None
        if not _has_free_addend(spec):
            continue
        (m, n, k, batches), buffer = spec.problem, spec.output.matrix.address.buffer
        if m * n * k < _LEAST_PRODUCTS or batches > 1 or not buffer.is_empty:
            continue
        uses = uses or Counter(x for each in recording.events for x in buffers_of(each))
        views = {at: x for at, x in enumerate(recording.outputs) if x and x.buffer is buffer}
        is_whole = _fill(list(views.values()), n, buffer) and uses[buffer] == 1
        if is_whole and m * n * k >= _LEAST_PRODUCTS * len(views):
            found.append(Summand(index, views))
    return found


def _adding(launch: Any) -> KernelLaunch:
    spec = launch.spec
    addend = Addend(
        matrix=spec.output.matrix, beta=1.0, is_float32=int(spec.out_dtype == "float32")
    )
    epilogue = tuple(addend if x == addend else x for x in spec.epilogue)
    return with_arguments(launch, replace(spec, epilogue=epilogue))


class Accumulation:
    """For a recording whose outputs are a flat tuple."""

    def __init__(self, recording: Recording, summands: list[Summand]) -> None:
        self._recording, self.summands = recording, summands
        self._plans: dict[tuple[int, ...], Plan] = {}

    def plan(self, chosen: tuple[int, ...], arguments: int) -> Plan:
        """After so many `arguments`, it takes the first tensor of each chosen summand."""
        if chosen not in self._plans:
            recording = self._recording
            inputs, events = dict(recording.inputs), list(recording.events)
            outputs = list(recording.outputs)
            for place, (event, views) in enumerate((self.summands[i] for i in chosen), arguments):
                events[event] = _adding(events[event])
                for output, view in views.items():
                    outputs[output], inputs[view.buffer] = None, place
            changed = Recording(recording.device, inputs, events, tuple(outputs))
            self._plans[chosen] = plan_of(changed, is_aligned=True)
        return self._plans[chosen]


def plan_with_accumulation(recording: Recording, is_aligned: bool) -> Plan:
    """As `plan_of`. The plan's attribute `accumulation` is one, or None if no GEMM suits."""
    plan: Any = plan_of(recording, is_aligned)
    summands = _summands(recording) if is_aligned else []
    plan.accumulation = Accumulation(recording, summands) if summands else None
    return plan
