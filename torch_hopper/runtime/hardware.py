"""What the ops need to know of a GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch

from .._torch_internals import current_stream_handle, sm_carveout
from ..aot import loader, store
from ..specs.base import SHARED_BYTES, Spec
from . import driver


class Gpu(NamedTuple):
    sms: int
    """The number of SMs."""
    memory_rate: float
    """The peak, in bytes a second."""


H100 = Gpu(132, 3.35e12)
_CONTEXT_SMS: dict[int, int] = {}


@cache
def is_hopper(index: int) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(index) == (9, 0)


def gpu_of(device: torch.device) -> Gpu:
    """With the SMs that the current stream can use, which are fewer in a green context.

    It leaves out those that PyTorch's carve-out reserves for other streams. At least two are kept.
    """
    gpu = _whole_gpu(device)
    sms = max((green_sms(device) or gpu.sms) - (sm_carveout() or 0), 2)
    return gpu if sms == gpu.sms else gpu._replace(sms=sms)


def green_sms(device: torch.device) -> int:
    """How many SMs the context of the current stream has, or 0 if it has them all."""
    if device.type != "cuda" or not is_hopper(device.index):
        return 0
    status, context = driver.api().cuStreamGetCtx(current_stream_handle(device.index))
    if status:  # a new thread has no context yet
        return 0
    identity = int(driver.call("cuCtxGetId", context))  # a later context may have the same handle
    if identity not in _CONTEXT_SMS:
        kind = driver.api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        _CONTEXT_SMS[identity] = driver.call("cuCtxGetDevResource", context, kind).sm.smCount
    return _CONTEXT_SMS[identity] % _whole_gpu(device).sms


@cache
def _whole_gpu(device: torch.device) -> Gpu:
    """A call that is only being recorded is planned for an H100."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    transfers = 2 * 1000 * properties.memory_clock_rate  # two in each cycle of a clock in kHz
    return Gpu(properties.multi_processor_count, transfers * properties.memory_bus_width / 8)


def fits_cluster(spec: Spec, device: torch.device, size: int) -> bool:
    """Whether so many of its CTAs, each alone on its SM, can be a cluster on the current stream.

    MIG and green contexts have fewer SMs together than a whole GPU.
    """
    if device.type != "cuda" or size <= 2:
        return True
    config = driver.api().CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = SHARED_BYTES, torch.cuda.current_stream().cuda_stream
    kernel = _function_of(spec, driver.current_context())
    return size <= driver.call("cuOccupancyMaxPotentialClusterSize", kernel, config)


def cubin_of(spec: Spec) -> bytes:
    """It lies whole in the kernel's library. Unlike PTX, it loads without the driver's compiler."""
    loader.load(spec)
    library = store.find(store.library_name(spec))
    assert library
    image = library.read_bytes()
    return image[image.index(b"\x7fELF", 1) :]


@cache
def _function_of(spec: Spec, _context: int) -> Any:
    """The driver answers only for a kernel's handle, which its library does not give out."""
    module = driver.call("cuModuleLoadData", cubin_of(spec))
    (kernel,) = driver.call("cuModuleEnumerateFunctions", 1, module)
    driver.call("cuFuncLoad", kernel)
    names = driver.api().CUfunction_attribute
    for attribute, value in (
        (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, SHARED_BYTES),
        (names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
    ):
        driver.call("cuFuncSetAttribute", kernel, attribute, value)
    return kernel
