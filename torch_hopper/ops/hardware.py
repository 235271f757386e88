"""What the ops need to know of a GPU."""

from functools import cache

import torch

_H100_PROCESSORS, _H100_MEMORY_RATE = 132, 3.35e12


@cache
def is_hopper(index: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(index) == (9, 0)


@cache
def processors(device: torch.device) -> int:
    """The number of SMs. A call that is only being recorded is planned for an H100."""
    if device.type != "cuda":
        return _H100_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def memory_rate(device: torch.device) -> float:
    """The peak, in bytes a second."""
    if device.type != "cuda":
        return _H100_MEMORY_RATE
    properties = torch.cuda.get_device_properties(device)
    transfers = 2 * 1000 * properties.memory_clock_rate  # two in each cycle of a clock in kHz
    return transfers * properties.memory_bus_width / 8
