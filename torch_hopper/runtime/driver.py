"""The few things that only the CUDA driver can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch.version import hip


@cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """A function's first result."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise RuntimeError(f"torch_hopper: {name} gave {status!r}")
    return next(iter(results), None)


def current_context() -> int:
    """This thread's. ROCm has none."""
    return 0 if hip else int(api().cuCtxGetCurrent()[1])


@cache
def context_reader() -> int:
    """The address of the C function behind `current_context`."""
    return int(call("cuGetProcAddress", b"cuCtxGetCurrent", 12000, 0))


@contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread allocate and wait while a stream captures a graph."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    earlier = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", earlier)
