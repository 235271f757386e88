"""The counters from which persistent kernels fetch their tiles.

A kernel leaves its counter at zero, so a launch only needs one that no other kernel uses at the
same time. Each thread has a ring of them for each stream, as a kernel starts before the last one
has ended. A captured launch may be replayed anywhere, and keeps a counter to itself.

They lie outside PyTorch's allocator, which would take them from the pool of a graph.
"""

import threading
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch

from .. import _torch_internals as internals
from ..specs.tile_counter import COUNTER_BYTES, TileCounter
from . import driver
from .recorder import Address, active_recorder

_BLOCK_BYTES, _RING_COUNTERS = 2**20, 8
_unused: dict[int, Iterator[int]] = {}


def tile_counter_for(device: torch.device, run: int) -> TileCounter:
    """For one launch on the current stream. With a `run` of 0 the schedule is static."""
    if not run or device.type == "meta":
        return TileCounter()
    gpu = device.index or 0
    (counter,) = next_counters(gpu, internals.current_stream_handle(gpu), 1)
    address: Any = Address(counter, None) if active_recorder() else counter
    return TileCounter(address, run)


def next_counters(gpu: int, stream: int, count: int) -> Iterable[int]:
    """For so many launches in a row."""
    if internals.is_capturing():
        return [_new_counter(gpu) for _ in range(count)]
    return islice(_ring(gpu, stream, threading.get_ident()), count)


def put_back_counters(gpu: int, stream: int, count: int) -> None:
    """Taken and not used, they could bring the ring round to the last launch's."""
    list(next_counters(gpu, stream, -count % _RING_COUNTERS))


@cache
def _ring(gpu: int, _stream: int, _thread: int) -> Iterator[int]:
    return cycle([_new_counter(gpu) for _ in range(_RING_COUNTERS)])


def _new_counter(gpu: int) -> int:
    while not (counter := next(_unused.get(gpu, iter(())), 0)):
        first = _zeroed_block()
        _unused[gpu] = iter(range(first, first + _BLOCK_BYTES, COUNTER_BYTES))
    return counter


def _zeroed_block() -> int:
    with driver.beside_capture():
        block = driver.call("cuMemAlloc", _BLOCK_BYTES)
        stream = driver.call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
        driver.call("cuMemsetD8Async", block, 0, _BLOCK_BYTES, stream)
        driver.call("cuStreamSynchronize", stream)
        driver.call("cuStreamDestroy", stream)
    return int(block)
