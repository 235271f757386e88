"""Global and shared memory, and the hazards on them."""

import bisect
import ctypes
import weakref
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .faults import Fault

FIRST_SHARED_ADDRESS = 1024
_POISON = 0xFF
"""A NaN in every floating-point type."""


class Allocation:
    def __init__(self, owner, base, size):
        self.owner, self.base, self.size = weakref.ref(owner), base, size
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(base))
        self.written = self.last_store = None
        """For memory that a launch has allocated: which bytes a kernel has written."""
        self.is_parameter = False

    def note_store(self, warp, offsets):
        if self.written is not None:
            self.written[offsets], self.last_store = True, warp.position()


class GlobalMemory:
    """The storages whose address a launch has taken. Any other address is out of bounds."""

    def __init__(self):
        self._bases, self._allocations = [], {}

    def add(self, owner, base, size):
        known = self._allocations.get(base)
        if not known or known.owner() is not owner:
            self._allocations = {
                b: a for b, a in self._allocations.items() if a.owner() is not None
            }
            self._allocations[base] = Allocation(owner, base, size)
            self._bases = sorted(self._allocations)
        return self._allocations[base]

    def add_tensor(self, tensor):
        storage = tensor.untyped_storage()
        return self.add(storage, storage.data_ptr(), storage.nbytes())

    def find(self, warp, first, stop):
        """The allocation that holds these bytes."""
        index = bisect.bisect(self._bases, first) - 1
        found = self._allocations[self._bases[index]] if index >= 0 else None
        if not found or found.owner() is None or stop > found.base + found.size:
            raise Fault(f"an access out of bounds: bytes {first:#x} to {stop:#x} of global memory")
        warp.cta.machine.grid.check_access(warp, found, first, stop)
        return found

    def locate(self, warp, addresses, size):
        """The allocation of these aligned accesses, and the offset of each of their bytes."""
        if np.count_nonzero(addresses & (size - 1)):
            raise Fault(f"a misaligned access of {size} bytes to global memory")
        found = self.find(warp, int(addresses.min()), int(addresses.max()) + size)
        return found, (addresses - found.base)[:, None] + np.arange(size)

    def watching(self):
        return _Watcher(self)

    def check_written(self, outputs):
        for tensor in filter(torch.is_tensor, tree_leaves(outputs)):
            found = self._allocations.get(tensor.untyped_storage().data_ptr())
            if found and found.owner() is tensor.untyped_storage():
                _check_written(found, tensor)


def _check_written(allocation, tensor):
    """PyTorch's own writes are not seen, but they replace the poison."""
    if allocation.written is not None and tensor.numel():
        size = tensor.itemsize
        missing = (~allocation.written & (allocation.bytes == _POISON)).reshape(-1, size).all(1)
        unwritten = torch.from_numpy(missing).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        if unwritten.any():
            last = allocation.last_store() if allocation.last_store else "no kernel"
            raise Fault(
                f"element {unwritten.nonzero()[0].tolist()} of an output of {list(tensor.shape)}"
                f" is never written\n  the last store to it is at {last}"
            )


class _Watcher(TorchFunctionMode):
    def __init__(self, memory):
        super().__init__()
        self._memory = memory

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.clone or function is torch.Tensor.sum or function is torch.cat:
            self._memory.check_written(args[0])
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.data_ptr and args[0].numel():
            self._memory.add_tensor(args[0])
        elif function in (torch.Tensor.new_empty, torch.empty_like) and result.numel():
            fresh = self._memory.add_tensor(result)
            fresh.bytes[:], fresh.written = _POISON, np.zeros(fresh.size, bool)
        return result


class _SharedAccess:
    """Of a warp, in which each lane has `size` aligned bytes."""

    def __init__(self, address_bytes, dtype, size):
        addresses = np.frombuffer(address_bytes, dtype) & 0xFFFFFF
        if np.count_nonzero(addresses & (size - 1)):
            raise Fault(f"a misaligned access of {size} bytes to shared memory")
        self.first, self.stop = int(addresses.min()), int(addresses.max()) + size
        self.words = (addresses >> 2)[:, None] + np.arange(size // 4)
        """A row for each lane."""

    @cached_property
    def bits(self):
        """An integer with a bit for each of the words."""
        is_accessed = np.zeros(self.stop // 4, bool)
        is_accessed[self.words] = True
        return int.from_bytes(np.packbits(is_accessed, bitorder="little"), "little")


_shared_access = lru_cache(maxsize=4096)(_SharedAccess)
"""Kernels use the same few addresses again and again."""


class SharedMemory:
    """Indexed by words of 32 bits."""

    def __init__(self, size):
        self._end = FIRST_SHARED_ADDRESS + size
        self.bytes = np.full(self._end, _POISON, np.uint8)
        self.words = self.bytes.view(np.uint32)
        self.incoming = np.zeros(len(self.words), bool)
        """Whether an asynchronous copy has yet to land there."""
        self.readers = np.zeros(len(self.words), np.int16)
        """How many asynchronous operations may still read it."""
        self.unfenced = np.zeros(len(self.words), np.int8)
        """One more than the warp that has stored there since its last proxy fence."""

    def check_bounds(self, first, stop):
        if first < FIRST_SHARED_ADDRESS or stop > self._end:
            raise Fault(f"an access out of bounds: bytes {first} to {stop} of shared memory")

    def span(self, address, size):
        address &= 0xFFFFFF
        self.check_bounds(address, address + size)
        return slice(address // 4, (address + size) // 4)

    def locate(self, addresses, size):
        access = _shared_access(addresses.tobytes(), addresses.dtype, size)
        self.check_bounds(access.first, access.stop)
        return access

    def _check_readable(self, words):
        if np.count_nonzero(self.incoming[words]):
            raise Fault("a read before its wait: a copy to this shared memory is still in flight")

    def read(self, words):
        self._check_readable(words)
        return self.words[words]

    def _check_writable(self, words):
        if np.count_nonzero(self.incoming[words]):
            raise Fault("a write before its wait: a copy to this shared memory is still in flight")
        if np.count_nonzero(self.readers[words]):
            raise Fault("a write before its wait: an MMA or a copy still reads this shared memory")

    def write(self, warp, words, values):
        self._check_writable(words)
        self.words[words], self.unfenced[words] = values, warp.index + 1

    def start_write(self, words, values):
        """Returns what lands it."""
        self._check_writable(words)
        self.incoming[words] = True

        def land():
            self.words[words], self.incoming[words], self.unfenced[words] = values, False, 0

        return land

    def start_read(self, words):
        """By WGMMA or TMA. Returns what ends it."""
        self._check_readable(words)
        if np.count_nonzero(self.unfenced[words]):
            raise Fault("WGMMA or TMA reads what a thread has stored without a proxy fence")
        self.readers[words] += 1

        def end():
            self.readers[words] -= 1

        return end
