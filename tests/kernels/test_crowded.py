"""Persistent kernels fetch their tiles from a counter, and so share a GPU with other streams."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tests.emulator import emulating
from tests.ops.gemm.test_gemm import every_plan
from tests.ops.test_every_op import tensors_of
from tests.support.accuracy import randn, run_with_gradients
from tests.support.samples import (
    SAMPLES,
    flex_attention,
    fmha,
    fmha_kvcache,
    fmha_varlen,
    gemm,
    gemm_list,
    grouped_rows,
)
from torch_hopper.aot import loader
from torch_hopper.runtime.plan_cache import forget_calls
from torch_hopper.specs.attention import rules
from torch_hopper.specs.gemm import rules as gemm_rules

hopper = torch.ops.hopper
PERSISTENT = [fmha, fmha_varlen, fmha_kvcache, flex_attention, gemm, gemm_list, grouped_rows]


@contextmanager
def tiles_per_fetch(run):
    """0 schedules the tiles statically."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("specs.attention.rules", "specs.gemm.rules", "ops.gemm.listed"):
            patch.setattr(f"torch_hopper.{module}.run_length", lambda *_: run)
        gemm_rules.choose.cache_clear()
        forget_calls()
        yield
    gemm_rules.choose.cache_clear()
    forget_calls()


def results_of(sample, device, size):
    torch.manual_seed(0)
    op, args, options = sample(device, torch.bfloat16, size)
    return tensors_of(run_with_gradients(partial(op, **options), args)[:2])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=True)


@pytest.mark.emulated
@pytest.mark.parametrize("sample", PERSISTENT)
@pytest.mark.parametrize(("run", "gpu"), [(1, {"held": 2}), (2, {"starts_late": True})], ids=str)
def test_a_counter_changes_no_bit_on_a_crowded_gpu(sample, run, gpu):
    with emulating(), tiles_per_fetch(0):
        expected = results_of(sample, "cpu", 40)
    with emulating(**gpu), tiles_per_fetch(run):
        assert_same_bits(results_of(sample, "cpu", 40), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("run", [1, 3])
def test_a_counter_changes_no_bit(sample, run):
    with tiles_per_fetch(0):
        expected = results_of(sample, "cuda", 700)
    with tiles_per_fetch(run):
        assert_same_bits(results_of(sample, "cuda", 700), expected)


def test_every_plan_of_a_gemm_computes_all_its_tiles(kernel_device, monkeypatch):
    m, n = (2600, 2824) if kernel_device == "cuda" else (400, 264)
    a, b = (randn(size, 72, device=kernel_device).round() for size in (m, n))
    expected = (a.float() @ b.float().T).bfloat16()
    with tiles_per_fetch(1):
        outputs = every_plan(monkeypatch, partial(hopper.linear, a, b))
        assert all(torch.equal(out, expected) for out in outputs)
        monkeypatch.undo()


def long_calls():
    x, q = randn(4096, 4096, device="cuda"), randn(2, 2048, 16, 128, device="cuda")
    return lambda: (
        hopper.linear(x, x),
        hopper.linear(x, x.T),
        hopper.fmha(q, q, q, causal=True)[0],
    )


@pytest.mark.gpu
def test_two_streams_and_their_graphs_at_once():
    run, streams = long_calls(), [torch.cuda.Stream() for _ in range(2)]
    expected, graphs, captured = run(), [torch.cuda.CUDAGraph() for _ in streams], []
    for graph in graphs:
        with torch.cuda.graph(graph, stream=streams[0]):
            captured.append([run() for _ in range(6)][-1])
    torch.cuda.synchronize()
    eager = []
    for _ in range(8):
        for stream, graph, outputs in zip(streams, graphs, captured, strict=True):
            with torch.cuda.stream(stream):
                torch._foreach_zero_(outputs)
                graph.replay()
                eager.append(run())
    torch.cuda.synchronize()
    assert_same_bits([*eager, *captured], [expected] * (len(eager) + 2))


@pytest.fixture
def carveout():
    yield torch._C._set_sm_carveout_experimental
    torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize("left_free", [1, 2])
def test_the_carveout_leaves_sms_free(kernel_device, monkeypatch, carveout, left_free):
    is_real = kernel_device == "cuda"
    sms = torch.cuda.get_device_properties().multi_processor_count if is_real else 4
    x, q = (
        randn(20_000 if is_real else 600, 64, device=kernel_device).round(),
        randn(1, 20, 200 if is_real else 5, 64, device=kernel_device),
    )
    launched, load = [], loader.load
    monkeypatch.setattr(loader, "load", lambda spec: launched.append(spec) or load(spec))
    monkeypatch.setattr(rules, "prefers_tall", lambda *_: False)

    def run():
        return hopper.linear(x, x[:128]), hopper.fmha(q, q, q)

    expected = [run() for _ in range(5 if is_real else 1)][-1]
    carveout(left_free)
    assert_same_bits(run(), expected)
    raster, scheduler = launched[-2].raster, launched[-1].scheduler
    assert raster.clusters * raster.cluster_rows * raster.cluster_columns <= sms - left_free
    assert scheduler.ctas == sms - left_free
