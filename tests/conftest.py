import pytest
import torch

from torch_hopper.ops.registry import forget_calls

HAS_GPU = torch.cuda.is_available()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "huge: needs most of a GPU's memory")
    config.addinivalue_line("markers", "compiler: needs the CuTe DSL")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(
    scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=str
)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    forget_calls()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
