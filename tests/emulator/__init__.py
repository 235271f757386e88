"""A CPU back end for the kernels: it runs them, through their real launch code, on NumPy.

    dsl.py           stands in for `kernels/common/dsl.py`, and traces a kernel into a generator
    assembler.py     turns inline PTX into calls of the instructions in:
    arithmetic.py, lanes.py, accesses.py, barriers.py, flags.py, tma.py, mma.py
    memory.py        global and shared memory, and the hazards on them
    dependent_launch.py  which launches may overlap, and the races between them
    machine.py       runs each warp as a coroutine

Warps run in a seeded random order, and asynchronous work completes only when nothing else can go
on. So a missing wait shows. A `Fault` names the kernel's line.
"""

from contextlib import contextmanager
from unittest.mock import patch

from torch_hopper import _torch_internals
from torch_hopper.aot import loader
from torch_hopper.autograd import one_node, planned_backward
from torch_hopper.ops.experts.private import Moe
from torch_hopper.ops.loss.postponed import PostponedLoss
from torch_hopper.ops.mixers.delta_rule import KeepingDeltaRule
from torch_hopper.runtime import function_plans, hardware, tile_counters
from torch_hopper.runtime import op as registry
from torch_hopper.runtime.plan_cache import forget_calls
from torch_hopper.runtime.recorder import Recorder

from .faults import Fault
from .machine import Machine

__all__ = ["Fault", "Machine", "emulating"]


@contextmanager
def emulating(**options):
    """Ops on CPU tensors run their kernels on a `Machine` with these options."""
    machine, run_reference = Machine(**options), registry.Call.run_reference.__func__

    def run(call, args, options):
        try:
            with machine.memory.watching():
                outputs = call.run_kernels(args, options)
        except registry.NoKernel:
            return run_reference(call, args, options)
        # Of what `moe` saves, dropped routes and unused tiles are neither written nor read.
        written = outputs[:2] + outputs[3:7] if issubclass(call, Moe) else outputs
        # Nor is what a postponed loss saves of ignored tokens, or a delta rule of unused chunks.
        whole = {PostponedLoss: 3, KeepingDeltaRule: 2}.get(call)
        machine.memory.check_written(written if whole is None else outputs[:whole])
        if machine.counters.any():
            raise Fault("a kernel has left its tile counter above zero")
        return outputs

    def watched(module, name):
        run = getattr(module, name)

        def run_node(*arguments, **options):
            with machine.memory.watching():
                return run(*arguments, **options)

        return patch.object(module, name, run_node)

    def launch_of(op):
        """As `run`, for an op inside a recorded function."""
        (call,) = [call for call in registry.Call.registered if call.op is op] or [None]

        def launch(*args, **options):
            try:
                return call(*args, **options).launch()
            except registry.NoKernel:
                return call(*args, **options).reference()

        return registry.launch_of(op) and launch

    def address(recorder, tensor, address=Recorder.address):
        """No function mode sees into a dispatch mode."""
        if tensor.numel():
            machine.memory.add_tensor(tensor)
        return address(recorder, tensor)

    def check_written(outputs, check=machine.memory.check_written):
        with _torch_internals.outside_tracing():  # a recorder would take it for part of the launch
            check(outputs)

    machine.memory.check_written = check_written

    def reset():
        hardware._whole_gpu.cache_clear()
        tile_counters._ring.cache_clear()
        forget_calls()

    with (
        patch.object(registry.Call, "run_reference", classmethod(run)),
        patch.object(registry.Call, "has_kernels_for", staticmethod(lambda _: True)),
        watched(one_node, "run_planned"),
        watched(one_node, "run_backward"),
        watched(planned_backward, "run_backward"),
        patch.object(function_plans, "launch_of", launch_of),
        patch.object(Recorder, "address", address),
        patch.object(loader, "load", machine.load),
        patch.multiple(
            tile_counters, _unused={}, _zeroed_block=lambda: machine.counters.ctypes.data
        ),
        patch.multiple(_torch_internals, is_capturing=bool, current_stream_handle=bool),
        patch.object(hardware, "H100", hardware.H100._replace(sms=machine.sms)),
    ):
        reset()
        try:
            yield machine
        finally:
            reset()
