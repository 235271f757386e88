"""Finds the modules in which a step spends most time outside our kernels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.profiler import ProfilerActivity, profile

from .._torch_internals import close_label, open_label, wrap_calls
from .report import pattern_of

_LABEL = "module "
_OUTSIDE = "outside the model"


class TimeLeft(NamedTuple):
    modules: str
    """A pattern of their names. Their children's time is not counted."""
    seconds: float
    """Forward and backward. On a GPU, it is the time of the kernels."""
    op: str
    """The one that takes most of it."""


def time_left(model: nn.Module, run: Callable[[], Any], is_on_gpu: bool) -> list[TimeLeft]:
    """The largest first. It leaves labels on the modules, for a snapshot to remove."""
    for name, module in model.named_modules():
        wrap_calls(module, _labelled(pattern_of(name)))
    run()  # the first run records launch plans
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_on_gpu]
    with profile(activities=activities, acc_events=True) as profiler:
        run()
    events: Any = profiler.events()
    # Ops that make no autograd node show the number of the next one, so the last of them made it.
    makers = {(x.thread, x.sequence_nr): x for x in events if not x.fwd_thread}
    times: dict[str, Counter[str]] = defaultdict(Counter)
    for event in events:
        ops = [x.name for x in _outwards(event) if _is_op(x)]
        is_ours = any(x.name.startswith(("hopper::", "Hopper")) for x in _outwards(event))
        if ops and not is_ours:
            kernels = (x.duration for x in event.kernels if not x.name.startswith("hopper_"))
            microseconds = sum(kernels) if is_on_gpu else event.self_cpu_time_total
            times[_owner(event, makers)][ops[-1]] += microseconds
    found = [TimeLeft(name, x.total() / 1e6, x.most_common(1)[0][0]) for name, x in times.items()]
    return sorted((x for x in found if x.seconds > 0), key=lambda x: -x.seconds)


def _labelled(pattern: str) -> Callable[[Callable], Callable]:
    def wrap(call: Callable) -> Callable:
        def labelled_call(*args: Any, **keywords: Any) -> Any:
            label = open_label(_LABEL + pattern, None)
            try:
                return call(*args, **keywords)
            finally:
                close_label(label)

        return labelled_call

    return wrap


def _outwards(event: Any) -> Iterator[Any]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _is_op(event: Any) -> bool:
    is_engine = event.name.startswith(("autograd::", "torch::"))
    return "::" in event.name and not is_engine and event.device_type.name == "CPU"


def _owner(event: Any, makers: dict[tuple[int, int], Any]) -> str:
    """An op of the backward belongs to the module whose forward made its node."""
    for outer in _outwards(event):
        if outer.name.startswith(_LABEL):
            return outer.name.removeprefix(_LABEL)
        if outer.fwd_thread and outer.sequence_nr >= 0:
            return _owner(makers.get((outer.fwd_thread, outer.sequence_nr)), makers)
    return _OUTSIDE
