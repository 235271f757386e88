import gc
from contextlib import nullcontext

import pytest
import torch

from tests.emulator import emulating
from tests.support.replaying import always_replaying
from torch_hopper.models import any_block
from torch_hopper.runtime.plan_cache import forget_calls

HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="all tests on the CPU run the kernels")
    parser.addoption("--replay", action="store_true", help="every op runs from a launch plan")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "huge: needs most of a GPU's memory")
    config.addinivalue_line("markers", "large: a size that only kernels treat differently")
    config.addinivalue_line("markers", "compiler: needs the CuTe DSL")
    config.addinivalue_line("markers", "emulated: runs kernels on the CPU")
    config.addinivalue_line("markers", "counts_calls: would be misled by --replay's extra call")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend half a second on the libraries' objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    runs_kernels = item.get_closest_marker("gpu") or item.config.getoption("--emulate")
    if item.get_closest_marker("large") and not runs_kernels:
        pytest.skip("the reference is the same at every size")


ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="session", params=["cpu", ON_GPU], ids=str)
def device(request):
    """On the CPU, ops run their reference."""
    return request.param


@pytest.fixture(params=[pytest.param("emulated", marks=pytest.mark.emulated), ON_GPU], ids=str)
def kernel_device(request):
    """On the CPU too, ops run their kernels."""
    with nullcontext() if request.param == "cuda" else emulating():
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def zeroed_memory(monkeypatch):
    """Where no kernel runs, the indices that one would write must still be valid."""
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)


@pytest.fixture(autouse=True)
def _fresh_state(request, monkeypatch):
    monkeypatch.setattr(any_block, "LEAST_WORK", 0)  # the tests' blocks are tiny
    torch.manual_seed(0)
    torch.compiler.reset()
    forget_calls()
    emulates, replays = map(request.config.getoption, ("--emulate", "--replay"))
    replays = replays and not request.node.get_closest_marker("counts_calls")
    with (
        emulating() if emulates else nullcontext(),
        always_replaying() if replays else nullcontext(),
    ):
        yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
