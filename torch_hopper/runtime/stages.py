"""Divides a recording into stages, and lays its temporaries out in one workspace.

A stage allocates, then runs some kernels or one PyTorch op, and then frees what is dead.
"""

from dataclasses import dataclass, field

from .recording import Buffer, KernelLaunch, Recording, TorchOp, View, leaves

_LARGE_BYTES = 2**24
"""A larger buffer lives no longer than it must. Its kernels hide the host time that this costs."""
_WORKSPACE_ALIGNMENT = 512
"""That of PyTorch's allocator."""


@dataclass
class Stage:
    allocated: list[Buffer] = field(default_factory=list)
    launches: list[KernelLaunch] = field(default_factory=list)
    op: TorchOp | None = None
    freed: list[Buffer] = field(default_factory=list)


class Schedule:
    """The first stage has no PyTorch op."""

    def __init__(self, recording: Recording) -> None:
        events = recording.events
        self.views: list[View] = leaves(recording.outputs, View)
        """All that must exist as tensors."""
        outputs = {view.buffer for view in self.views}
        uses = list(map(buffers_of, events))
        last = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
        self.views += [
            view for event in events if isinstance(event, TorchOp) for view in event.views
        ]
        tensors = {view.buffer for view in self.views}
        self.offsets: dict[Buffer, int] = {}
        """Of the buffers in the workspace."""
        self.workspace_bytes, self.stages = 0, [Stage()]
        self._live: list[tuple[int, int, int]] = []
        seen = set(recording.inputs)
        for time, (event, buffers) in enumerate(zip(events, uses, strict=True)):
            new = [buffer for buffer in buffers if buffer.is_empty and buffer not in seen]
            seen.update(new)
            stage = self._stage_for(event, new)
            for buffer in new:
                if buffer in tensors or buffer.size > _LARGE_BYTES:
                    stage.allocated.append(buffer)
                else:
                    self._place(buffer, time, last[buffer])
            stage.freed += [
                buffer
                for buffer in buffers
                if last[buffer] == time
                and not (buffer in outputs or buffer in recording.inputs or buffer in self.offsets)
            ]
        unwritten = dict.fromkeys(view.buffer for view in self.views)
        self.stages[-1].allocated += [b for b in unwritten if b.is_empty and b not in seen]

    def _stage_for(self, event: KernelLaunch | TorchOp, new: list[Buffer]) -> Stage:
        stage = self.stages[-1]
        would_overlap = any(buffer.size > _LARGE_BYTES for buffer in stage.freed) and new
        if isinstance(event, TorchOp) or stage.op or would_overlap:
            self.stages.append(stage := Stage())
        if isinstance(event, TorchOp):
            stage.op = event
        else:
            stage.launches.append(event)
        return stage

    def _place(self, buffer: Buffer, time: int, last_use: int) -> None:
        """In the first gap that fits. A kernel writes only once the one before has ended."""
        self._live, start = sorted(span for span in self._live if span[2] >= time), 0
        size = -(-buffer.size // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        for first, stop, _ in self._live:
            if start + size <= first:
                break
            start = stop
        self._live.append((start, start + size, last_use))
        self.offsets[buffer], self.workspace_bytes = start, max(self.workspace_bytes, start + size)


def buffers_of(event: KernelLaunch | TorchOp) -> list[Buffer]:
    if isinstance(event, TorchOp):
        buffers = [*(view.buffer for view in event.views), *event.results]
    else:
        buffers = [relocation.buffer for relocation in event.relocations]
    return list(dict.fromkeys(filter(None, buffers)))
