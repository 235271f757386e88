"""Checks every launch against its kernel's signature, which needs no GPU.

A kernel validates its arguments before it touches the driver. So CPU tensors that claim to be on
a GPU get as far as the driver's absence if, and only if, they are right.
"""

import ctypes

import pytest
import torch
import tvm_ffi
from accuracy import run_with_gradients
from samples import SAMPLES

from torch_hopper.aot import loader
from torch_hopper.ops.registry import Call

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run on CPU addresses"),
]
CUDA, DEVICE_TYPE_OFFSET = 2, 8


def disguised(value):
    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + DEVICE_TYPE_OFFSET).value = CUDA
    return tvm_ffi.from_dlpack(capsule)


def subclasses(cls):
    return [member for child in cls.__subclasses__() for member in (child, *subclasses(child))]


@pytest.fixture
def launched(monkeypatch):
    """Makes every op on the CPU also go through its launches, and lists their specs."""
    specs, load = [], loader.load

    def checking(spec):
        def run(*arguments):
            with pytest.raises(RuntimeError, match=r"(?i)driver|cuda"):
                load(spec)(*map(disguised, arguments))
            specs.append(spec)

        return run

    def with_launch(reference):
        def run(call):
            expected, actual = reference(call), call.launch()
            layouts = (
                torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), x)
                for x in (expected, actual)
            )
            assert next(layouts) == next(layouts)
            return expected

        return run

    monkeypatch.setattr(loader, "load", checking)
    for call in subclasses(Call):
        if "reference" in vars(call):
            monkeypatch.setattr(call, "reference", with_launch(call.reference))
    return specs


@pytest.mark.parametrize("size", [1, 72, 2100])
@pytest.mark.parametrize("sample", SAMPLES)
def test_launches_match_their_kernels(launched, sample, size):
    op, args, options = sample("cpu", torch.bfloat16, size)
    if "deterministic" in options:
        options["deterministic"] = size < 100
    run_with_gradients(lambda *args: op(*args, **options), args)
    assert launched
