"""Turns a recording into a plan, which repeats it on other tensors of the same signature.

A run keeps its tensors in one list of slots: what the first stage allocates, what later ones make,
and the arguments. Consecutive kernels are one call of `aot/launcher.c`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise, starmap
from operator import itemgetter, or_
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from .. import _torch_internals as internals
from ..aot import launcher
from .recorder import ALIGNMENT
from .recording import Buffer, KernelLaunch, Layout, Recording, TorchOp, View, leaves
from .stages import Schedule, Stage
from .tile_counters import next_counters

Plan = Callable[[Sequence[Any]], Any]
Slots = list[Any]
_Kernels = tuple[Callable[..., bool], Callable[[Slots], Sequence[Tensor]]]
"""What launches some kernels, and what finds their tensors. The former takes the stream and those
tensors' addresses. Its result says whether one is misaligned, and so nothing has run."""
_address_of = Tensor.data_ptr


class Misaligned(Exception):
    """A plan for aligned tensors was given others. It tests that, as it reads their addresses."""


def _tuple_getter(slots: list[int]) -> Callable[[Slots], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _fills(view: View) -> bool:
    """Whether a new tensor of this layout has just the buffer's memory."""
    shape, strides, dtype = view.layout
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    is_dense = extent == math.prod(shape) and extent * dtype.itemsize == view.buffer.size
    return is_dense and not view.offset


class _Builder:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._schedule = recording, Schedule(recording)
        schedule, device = self._schedule, recording.device
        self.gpu = device.index or 0
        self.stream_of = internals.current_stream_handle if device.type == "cuda" else int
        self.allocate = internals.allocator(device)
        # A buffer is allocated in the layout in which it is first wanted, which spares a view.
        wanted = (v for v in reversed(schedule.views) if v.buffer.is_empty and _fills(v))
        self._layouts = {view.buffer: view.layout for view in wanted}
        size = schedule.workspace_bytes
        self._workspace = Buffer(Layout((size,), (1,), torch.uint8), size, 0)
        first = [*schedule.stages[0].allocated, *[self._workspace] * bool(size)]
        later = [buffer for stage in schedule.stages[1:] for buffer in _made_by(stage)]
        self._slots = {buffer: slot for slot, buffer in enumerate((*first, *later))}
        self._blank = len(self._slots)
        self._slots |= {buffer: self._blank + 1 + at for buffer, at in recording.inputs.items()}
        self.first_layouts, self.blanks = list(map(self._layout, first)), [None] * (len(later) + 1)

    def _layout(self, buffer: Buffer) -> Layout:
        return self._layouts.get(buffer, buffer.layout)

    def _slot(self, value: Any) -> int | None:
        """If it can be taken from one as it is."""
        if value is None:
            return self._blank
        is_root = isinstance(value, View) and not value.offset
        is_root = is_root and value.layout == self._layout(value.buffer)
        return self._slots[value.buffer] if is_root else None

    def getter(self, value: Any) -> Callable[[Slots], Any]:
        """What makes `value`, with a tensor for each view in it."""
        if (slot := self._slot(value)) is not None:
            return itemgetter(slot)
        if isinstance(value, View):
            return self._view_getter(value)
        if not leaves(value, View):
            return lambda _: value
        places: list[Any] = list(map(self._slot, value))
        if isinstance(value, tuple) and len(value) > 1 and None not in places:
            return itemgetter(*places)
        kind, getters = type(value), list(map(self.getter, value))
        return lambda slots: kind([get(slots) for get in getters])

    def _view_getter(self, view: View) -> Callable[[Slots], Tensor]:
        root, (shape, strides, dtype) = self._slots[view.buffer], view.layout
        if view.buffer.is_empty and dtype == self._layout(view.buffer).dtype:
            offset = view.offset // dtype.itemsize
            return lambda slots: slots[root].as_strided(shape, strides, offset)
        return lambda slots: view.of(slots[root])

    def launches(self, launches: list[KernelLaunch], checked: Sequence[Buffer] = ()) -> tuple:
        """The launcher's program, what finds its tensors, and the number of its tile counters."""
        offsets, bases = self._schedule.offsets, dict.fromkeys(checked)
        for relocation in (each for launch in launches for each in launch.relocations):
            if buffer := relocation.buffer:
                bases[self._workspace if buffer in offsets else buffer] = None
        places, counters, program = {buffer: at for at, buffer in enumerate(bases)}, 0, []
        for _, kernel, arguments, relocations in launches:
            numbers: list[int] = []
            for argument, entry, buffer, offset in relocations:
                if buffer is None:
                    base, counters = len(bases) + counters, counters + 1
                elif buffer in offsets:
                    base, offset = places[self._workspace], offsets[buffer] + offset
                else:
                    base = places[buffer]
                numbers += argument, entry, base, offset
            program.append((kernel, arguments, numbers))
        tensors_of = _tuple_getter([self._slots[buffer] for buffer in bases])
        return tvm_ffi.convert(program), tensors_of, counters

    def kernels(self, launches: list[KernelLaunch], checked: Sequence[Buffer] = ()) -> _Kernels:
        checked_of = _tuple_getter([self._slots[buffer] for buffer in checked])

        def is_misaligned(*addresses: int) -> bool:
            return reduce(or_, addresses[: len(checked)], 0) % ALIGNMENT != 0

        if not launches:  # so a model on the CPU needs no launcher
            return lambda _, *addresses: is_misaligned(*addresses), checked_of
        program, tensors_of, counters = self.launches(launches, checked)
        run, gpu = partial(launcher.load(), program, self.gpu, len(checked)), self.gpu

        def with_counters(stream: int, *addresses: int) -> bool:
            # Counters that were taken and not used could bring the ring round to the last one.
            return is_misaligned(*addresses) or run(
                stream, *addresses, *next_counters(gpu, stream, counters)
            )

        return with_counters if counters else run, tensors_of

    def later_kernels(self, launches: list[KernelLaunch]) -> Callable[[Slots], Any]:
        (run, tensors_of), gpu, stream_of = self.kernels(launches), self.gpu, self.stream_of
        return lambda slots: run(stream_of(gpu), *map(_address_of, tensors_of(slots)))

    def torch_op(self, event: TorchOp) -> Callable[[Slots], None]:
        op, names = event.op, list(event.options)
        args_of, values_of = self.getter(event.args), self.getter(tuple(event.options.values()))
        kept = [(at, self._slots[buffer]) for at, buffer in enumerate(event.results) if buffer]

        def run(slots: Slots) -> None:
            result = op(*args_of(slots), **dict(zip(names, values_of(slots), strict=True)))
            tensors = [result] if isinstance(result, Tensor) else leaves(result, Tensor)
            for place, slot in kept:
                slots[slot] = tensors[place]

        return run

    def later_stages(self) -> Callable[[Slots], None] | None:
        allocate, stages, steps = self.allocate, self._schedule.stages, []
        for before, stage in pairwise(stages):
            dead = [self._slots[buffer] for buffer in before.freed]
            new = [(self._slots[buffer], self._layout(buffer)) for buffer in stage.allocated]
            steps.append(
                (
                    dead,
                    new,
                    self.torch_op(stage.op) if stage.op else self.later_kernels(stage.launches),
                )
            )

        def run(slots: Slots) -> None:
            with internals.without_autocast():  # the recording is of what autocast made of them
                for dead, new, work in steps:
                    for slot in dead:
                        slots[slot] = None
                    for slot, layout in new:
                        slots[slot] = allocate(*layout)
                    work(slots)

        return run if steps else None

    def first_stage(self, is_aligned: bool) -> _Kernels:
        checked = list(self._recording.inputs) if is_aligned else []
        return self.kernels(self._schedule.stages[0].launches, checked)


def _made_by(stage: Stage) -> list[Buffer]:
    return [*stage.allocated, *filter(None, stage.op.results if stage.op else ())]


def plan_of(recording: Recording, is_aligned: bool) -> Plan:
    """It takes the arguments, without lists. If those recorded were aligned, so must they be."""
    builder = _Builder(recording)
    allocate, layouts, blanks = builder.allocate, builder.first_layouts, builder.blanks
    (first, tensors_of), later = builder.first_stage(is_aligned), builder.later_stages()
    outputs_of, gpu, stream_of = builder.getter(recording.outputs), builder.gpu, builder.stream_of

    def run(args: Sequence[Any]) -> Any:
        slots = [*starmap(allocate, layouts), *blanks, *args]
        if first(stream_of(gpu), *map(_address_of, tensors_of(slots))):
            raise Misaligned
        if later:
            later(slots)
        return outputs_of(slots)

    return run
