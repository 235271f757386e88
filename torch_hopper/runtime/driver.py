"""The few things that only the CUDA driver can do."""

from typing import Any

_HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """A function's first result."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise RuntimeError(f"torch_hopper: {name} gave {status!r}")
    return next(iter(results), None)


def load_module(ptx: str) -> Any:
    """Into the current context, for good. A capturing stream does not object."""
    return call("cuModuleLoadData", f"{_HEADER}{ptx}\0".encode())
