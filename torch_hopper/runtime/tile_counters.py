"""The counters from which persistent kernels draw their work indices.

A kernel leaves its counter at zero, so a launch only needs one that no other kernel uses at the
same time. Each thread has a few for each stream, which take turns, as a kernel starts before the
last one has ended. A captured launch may be replayed anywhere, and keeps one of its own.

They lie outside PyTorch's allocator, which would take them from the pool of a graph.
"""

import threading
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle

import torch

from .. import _torch_internals as internals
from ..specs.tile_counter import COUNTER_BYTES, TileCounter
from . import driver
from .launching import changing_address

_BLOCK_BYTES = 2**20
_unused: dict[int, Iterator[int]] = {}


def tile_counter_for(device: torch.device, run: int) -> TileCounter:
    """For one launch on the current stream. With a `run` of 0 they are dealt in advance."""
    if not run or device.type == "meta":
        return TileCounter()
    return TileCounter(changing_address(partial(_next_counter, device.index), device), run)


def _next_counter(gpu: int) -> int:
    if internals.is_capturing():
        return _new_counter(gpu)
    return next(_ring(gpu, internals.current_stream_handle(gpu), threading.get_ident()))


@cache
def _ring(gpu: int, _stream: int, _thread: int) -> Iterator[int]:
    return cycle([_new_counter(gpu) for _ in range(8)])


def _new_counter(gpu: int) -> int:
    while not (counter := next(_unused.get(gpu, iter(())), 0)):
        first = _zeroed_block()
        _unused[gpu] = iter(range(first, first + _BLOCK_BYTES, COUNTER_BYTES))
    return counter


def _zeroed_block() -> int:
    module = driver.load_module(f".visible .global .align 16 .b8 counters[{_BLOCK_BYTES}];")
    return int(driver.call("cuModuleGetGlobal", module, b"counters"))
