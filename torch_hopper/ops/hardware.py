"""What the ops need to know of a GPU."""

from functools import cache

import torch

_H100_PROCESSORS = 132


@cache
def is_hopper(index: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(index) == (9, 0)


@cache
def processors(device: torch.device) -> int:
    """The number of SMs. A call that is only being recorded is planned for an H100."""
    if device.type != "cuda":
        return _H100_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count
