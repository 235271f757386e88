"""Turns a recording into a plan, which repeats it on other tensors of the same signature.

A run keeps its tensors in one list of slots: what the first stage allocates, what later ones make,
and the arguments. Consecutive kernels are one call of `aot/launcher.c`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import pairwise, starmap
from operator import itemgetter, or_
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch import Tensor

from .. import _torch_internals as internals
from ..aot import launcher
from . import driver
from .recorder import ALIGNMENT
from .recording import Buffer, KernelLaunch, Layout, Recording, TorchOp, View, leaves
from .stages import Schedule, Stage
from .tile_counters import next_counters, put_back_counters

Plan = Callable[[Sequence[Any]], Any]
Slots = list[Any]
_address_of = Tensor.data_ptr
_SHORT = 12
"""In tensors. A longer plan is seldom one op's, and would not repay being unrolled."""


class Misfit(Exception):
    """A plan was run in another CUDA context, or one for aligned tensors was given others.

    The launcher tests both, which Python would take half a microsecond for. Nothing has run.
    """


class _Kernels(NamedTuple):
    run: Callable[..., bool]
    """Takes the program and the addresses, and says whether they are a misfit."""
    program: Any
    slots: tuple[int, ...]
    """Of the tensors whose addresses it takes."""


def _tuple_getter(slots: Sequence[int]) -> Callable[[Slots], Sequence[Any]]:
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
        self._gpu, self._is_cuda = device.index or 0, device.type == "cuda"
        self._stream = internals.current_stream_handle(self._gpu) if self._is_cuda else 0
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
        self.first_layouts = [tuple(self._layout(buffer)) for buffer in first]
        self.blanks = [None] * (len(later) + 1)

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

    def _relocated(self, launches: list[KernelLaunch], checked: Sequence[Buffer]) -> tuple:
        """As the launcher takes them, with their tensors' slots and how many counters."""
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
        return program, tuple([self._slots[buffer] for buffer in bases]), counters

    def _kernels(
        self, launches: list[KernelLaunch], checked: Sequence[Buffer] = (), is_first: bool = False
    ) -> _Kernels:
        relocated, slots, counters = self._relocated(launches, checked)
        if not (launches or self._is_cuda):  # so a model on the CPU needs no launcher
            return _Kernels(_are_misaligned, None, slots)
        run, gpu, stream, context = launcher.load(), self._gpu, self._stream, (0, 0)
        if is_first and self._is_cuda:
            context = driver.context_reader(), driver.current_context()

        def with_counters(*arguments: Any) -> bool:
            if is_misfit := run(*arguments, *next_counters(gpu, stream, counters)):
                put_back_counters(gpu, stream, counters)
            return is_misfit

        program = tvm_ffi.convert([relocated, gpu, stream, len(checked), *context])
        return _Kernels(with_counters if counters else run, program, slots)

    def later_kernels(self, launches: list[KernelLaunch]) -> Callable[[Slots], Any]:
        run, program, places = self._kernels(launches)
        tensors_of = _tuple_getter(places)
        return lambda slots: run(program, *map(_address_of, tensors_of(slots)))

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
        return self._kernels(self._schedule.stages[0].launches, checked, is_first=True)

    def output_slots(self) -> int | tuple[int, ...] | None:
        """If the result is a whole tensor, or a tuple of such."""
        outputs = self._recording.outputs
        if type(outputs) is not tuple:
            return self._slot(outputs)
        slots: Any = tuple(map(self._slot, outputs))
        return None if None in slots else slots


def _are_misaligned(_program: None, *addresses: int) -> bool:
    return reduce(or_, addresses, 0) % ALIGNMENT != 0


def _made_by(stage: Stage) -> list[Buffer]:
    return [*stage.allocated, *filter(None, stage.op.results if stage.op else ())]


@cache
def _unrolled(made: int, addressed: tuple[int, ...], outputs: int | tuple[int, ...]) -> Callable:
    """`plan_of`'s `run` for one stage, without its list and loops, which are half its time.

    The result takes the launcher, its program, and what allocates each tensor.
    """

    def name(slot: int) -> str:
        return (
            f"args[{slot - made - 1}]" if slot > made else f"new{slot}" if slot < made else "None"
        )

    addresses = "".join(f"{name(slot)}.data_ptr(), " for slot in addressed)
    result = name(outputs) if isinstance(outputs, int) else "".join(f"{name(x)}, " for x in outputs)
    lines = [
        f"def bind(launch, program, {''.join(f'make{slot}, ' for slot in range(made))}):",
        "  def run(args):",
        *(f"    new{slot} = make{slot}()" for slot in range(made)),
        f"    if launch(program, {addresses}): raise Misfit",
        f"    return ({result})",
        "  return run",
    ]
    exec("\n".join(lines), scope := {"Misfit": Misfit})
    return scope["bind"]


def plan_of(recording: Recording, is_aligned: bool) -> Plan:
    """It takes the arguments, without lists, and launches on the stream that is current now.

    If those recorded were aligned, so must they be.
    """
    builder = _Builder(recording)
    allocate, layouts, blanks = builder.allocate, builder.first_layouts, builder.blanks
    (first, program, addressed), later = builder.first_stage(is_aligned), builder.later_stages()
    if not later and len(addressed) <= _SHORT and (outputs := builder.output_slots()) is not None:
        makers = (partial(allocate, *layout) for layout in layouts)
        return _unrolled(len(layouts), addressed, outputs)(first, program, *makers)
    tensors_of, outputs_of = _tuple_getter(addressed), builder.getter(recording.outputs)

    def run(args: Sequence[Any]) -> Any:
        slots = [*starmap(allocate, layouts), *blanks, *args]
        if first(program, *map(_address_of, tensors_of(slots))):
            raise Misfit
        if later:
            later(slots)
        return outputs_of(slots)

    return run
