"""In a green context, kernels are planned for the SMs that it has."""

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

import torch_hopper
from tests.support.accuracy import randn, run_with_gradients
from torch_hopper.aot import loader
from torch_hopper.runtime.hardware import gpu_of

pytestmark = pytest.mark.gpu


def inputs():
    """Small integers make the GEMM exact under any plan."""
    return randn(20_000, 256, device="cuda").round(), randn(2, 1024, 16, 64, device="cuda")


def run(x, q):
    return torch_hopper.linear(x, x[:512]), torch_hopper.fmha(q, q, q, causal=True)


@pytest.mark.parametrize("is_pushed", [False, True], ids=["stream", "pushed"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_context_has_plans_of_its_own(monkeypatch, is_pushed):
    (x, _), launched, load = inputs(), [], loader.load
    monkeypatch.setattr(loader, "load", lambda spec: launched.append(spec) or load(spec))
    expected = [torch_hopper.linear(x, x[:512]) for _ in range(3)][-1]
    for sms in (16, 64, 112):
        context = GreenContext.create(num_sms=sms)
        torch.cuda.synchronize()
        launched.clear()
        if is_pushed:
            context.set_context()
        try:
            with torch.cuda.stream(None if is_pushed else context.Stream()):
                assert gpu_of(x.device).sms == sms
                assert all(torch_hopper.linear(x, x[:512]).equal(expected) for _ in range(4))
        finally:
            if is_pushed:
                context.pop_context()
        assert len(launched) == 2, "the third call runs a plan"
        raster = launched[0].raster
        assert raster.clusters * raster.cluster_rows * raster.cluster_columns == sms


def test_two_contexts_at_once():
    args, contexts = inputs(), [GreenContext.create(num_sms=sms) for sms in (16, 64)]
    expected, streams, results = run(*args), [context.Stream() for context in contexts], []
    torch.cuda.synchronize()
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            results.append(run(*args))
    torch.cuda.synchronize()
    for result in results:
        torch.testing.assert_close(result, expected, atol=0.02, rtol=0)


def test_gradients_and_graphs():
    def step():
        return run_with_gradients(torch_hopper.linear, args, grads)[:2]

    args = [randn(size, 256, device="cuda").round().requires_grad_() for size in (4096, 512)]
    grads, context = [randn(4096, 512, device="cuda").round()], GreenContext.create(num_sms=16)
    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=context.Stream()):
        actual = step()
    graph.replay()
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
