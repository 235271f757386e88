"""What the ops need to know of a GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch

from ..specs.base import SHARED_BYTES


class Gpu(NamedTuple):
    processors: int
    """The number of SMs."""
    memory_rate: float
    """The peak, in bytes a second."""


H100 = Gpu(132, 3.35e12)
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\0"


@cache
def is_hopper(index: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(index) == (9, 0)


@cache
def gpu_of(device: torch.device) -> Gpu:
    """A call that is only being recorded is planned for an H100."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    transfers = 2 * 1000 * properties.memory_clock_rate  # two in each cycle of a clock in kHz
    return Gpu(properties.multi_processor_count, transfers * properties.memory_bus_width / 8)


def fits_cluster(device: torch.device, size: int) -> bool:
    """Whether so many CTAs, each alone on its SM, can run as a cluster on the current stream.

    MIG and green contexts have fewer SMs together than a whole GPU.
    """
    if device.type != "cuda" or size <= 2:
        return True
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = SHARED_BYTES, torch.cuda.current_stream().cuda_stream
    kernel = _empty_kernel(int(_checked(driver.cuCtxGetCurrent())))
    return size <= _checked(driver.cuOccupancyMaxPotentialClusterSize(kernel, config))


@cache
def _empty_kernel(_context: int) -> Any:
    """The driver answers only for a given kernel."""
    from cuda.bindings import driver

    module = _checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
    kernel, names = (
        _checked(driver.cuModuleGetFunction(module, b"empty")),
        driver.CUfunction_attribute,
    )
    for attribute, value in (
        (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_BYTES),
        (names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
    ):
        _checked(driver.cuFuncSetAttribute(kernel, attribute, value))
    return kernel


def _checked(results: tuple) -> Any:
    if results[0]:
        raise RuntimeError(f"torch_hopper: asking the driver about clusters gave {results[0]!r}")
    return results[-1]
