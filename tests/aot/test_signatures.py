"""Checks every launch against its compiled kernel's signature, which needs no GPU.

A kernel validates its arguments before it touches the driver. So a launch whose anchor claims to be
on a GPU gets as far as the driver's absence if, and only if, its arguments are right.
"""

import ctypes

import pytest
import torch
import tvm_ffi

from tests.kernels.test_kernel_values import CASES, results_of
from tests.support.compiling import compiled, one_of_each, signature_of
from torch_hopper.aot import loader
from torch_hopper.runtime.op import Call

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would run on CPU addresses"),
]
CUDA, DEVICE_TYPE_OFFSET = 2, 8


def disguised(tensor):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + DEVICE_TYPE_OFFSET).value = CUDA
    return tvm_ffi.from_dlpack(capsule)


@pytest.fixture(scope="module")
def by_signature():
    """Kernels of one signature check their arguments alike, so one stands for all."""
    specs = one_of_each(signature_of)
    compiled(specs.values())
    return specs


@pytest.mark.parametrize("case", CASES)
def test_launches_match_their_kernels(monkeypatch, by_signature, zeroed_memory, case):
    specs, load = [], loader.load
    monkeypatch.setenv("TORCH_HOPPER_JIT", "0")  # or their variants would compile too

    def checking(spec):
        def run(anchor, *arguments):
            with pytest.raises(RuntimeError, match=r"(?i)driver|cuda"):
                load(by_signature[signature_of(spec)])(disguised(anchor), *arguments)
            specs.append(spec)

        return run

    monkeypatch.setattr(loader, "load", checking)
    launch = classmethod(lambda call, args, options: call(*args, **options).launch())
    monkeypatch.setattr(Call, "run_reference", launch)
    results_of(case, "cpu")
    assert specs
