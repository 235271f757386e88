"""Export, CUDA graphs, selective checkpointing and FLOP counts, and what importing leaves alone."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_hopper
from tests.support import samples
from tests.support.accuracy import randn
from torch_hopper.integrations import flops
from torch_hopper.integrations.checkpoint import ATTENTION_OPS, OPS_TO_SAVE

hopper = torch.ops.hopper


class Block(torch.nn.Module):
    def __init__(self, device, dropout_p=0.0, fp8_recipe=None):
        super().__init__()
        self.norm, self.dropout_p = torch_hopper.nn.RMSNorm(128), dropout_p
        self.qkv = torch_hopper.nn.Linear(128, 384, fp8_recipe=fp8_recipe)
        self.to(device, torch.bfloat16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 64)).unbind(2)
        options = {"causal": True, "dropout_p": self.dropout_p, "deterministic": True}
        return torch_hopper.fmha(q, k, v, **options)


def step(model, x, run=None):
    out = (model if run is None else run)(x)
    gradients = torch.autograd.grad(out, list(model.parameters()), out.detach())
    return [result.clone() for result in (out, *gradients)]


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def test_an_exported_model_takes_other_lengths(device):
    model, dynamic = Block(device), [{1: torch.export.Dim("length", max=4096)}]
    program = torch.export.export(
        model, (randn(2, 20, 128, device=device),), dynamic_shapes=dynamic
    )
    loaded, x = saved_and_loaded(program), randn(2, 33, 128, device=device)
    assert hopper.fmha.default in {node.target for node in loaded.graph.nodes}
    assert torch.equal(loaded.module()(x), model(x))


@pytest.mark.parametrize("sample", samples.SAMPLES, ids=lambda sample: sample.__name__)
def test_every_op_survives_export(sample):
    op, args, options = sample("cpu", torch.bfloat16, 20)

    class Call(torch.nn.Module):
        def forward(self, *args):
            return op(*args, **options)

    loaded = saved_and_loaded(torch.export.export(Call(), tuple(args))).module()
    results = (torch.utils._pytree.tree_leaves(call(*args)) for call in (loaded, Call()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_reduce_overhead(device):
    model = Block(device)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # a warm-up, the recording, and replays
        x = randn(2, 20, 128, device=device)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(model, x, compiled), step(model, x))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("saved", "runs"), [([], [2, 2, 2]), (ATTENTION_OPS, [2, 2, 1]), (OPS_TO_SAVE, [2, 1, 1])]
)
@pytest.mark.parametrize("fp8_recipe", [None, "row"])
def test_selective_checkpointing_recomputes_only_the_rest(saved, runs, fp8_recipe):
    model, x = Block("cpu", 0.3, fp8_recipe), randn(2, 20, 128, device="cpu")
    contexts = partial(create_selective_checkpoint_contexts, saved)
    torch.manual_seed(1)
    expected = step(model, x)
    torch.manual_seed(1)
    with Calls() as calls:
        results = step(
            model, x, partial(checkpoint, model, use_reentrant=False, context_fn=contexts)
        )
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    layer = hopper._fp8_linear if fp8_recipe else hopper.linear
    calls.ops.remove(
        (hopper._fp8_linear_backward if fp8_recipe else layer).default
    )  # the input's gradient
    assert [calls.ops.count(op.default) for op in (hopper.rms_norm, layer, hopper.fmha)] == runs


def counted(function, *args, **options):
    flops.register()
    with FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("fp8_recipe", [None, "row"])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_flops_of_a_training_step(where, fp8_recipe):
    model, x = Block(where, fp8_recipe=fp8_recipe), randn(2, 20, 128, device=where)
    layer, scores = 2 * 40 * 128 * 384, 2 * (2 * 2) * 20 * 20 * 64
    assert counted(step, model, x) == 3 * layer + (2 + 5) * scores


@pytest.mark.parametrize(
    ("sample", "products"),
    [
        (samples.gemm, 2 * 20 * 28 * 24),
        (samples.linear_act, 20 * 16 * 56),
        (samples.grouped_rows, 22 * 16 * 24),
        (samples.grouped_depth, 16 * 20 * 24),
        (samples.gemm_list, 20 * 16 * 40 + 9 * 20 * 7),
        (samples.scaled_gemm, 20 * 48 * 40),
        (samples.fmha_varlen, 2 * 4 * (20 * 20 + 2 * 5) * 8),
        (samples.fmha_varlen_backward, 5 * 4 * (20 * 20 + 2 * 5) * 8),
        (samples.rms_norm, 0),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_flops_of_one_call(sample, products):
    op, args, options = sample("cpu", torch.bfloat16, 20)
    assert counted(op, *args, **options) == 2 * products


def test_flops_follow_the_filled_part_of_a_cache():
    q, cache = torch.zeros(2, 1, 4, 8), torch.zeros(2, 32, 2, 8)
    lengths = torch.tensor([3, 20], dtype=torch.int32)
    assert counted(hopper.fmha_kvcache, q, cache, cache, lengths) == 4 * 23 * 4 * 8


def test_threads_that_record_at_once_keep_their_own_options(request):
    def scales_seen(alpha):
        a = torch.ones(1, 1, requires_grad=True)
        outputs = [torch_hopper.gemm(a, a, alpha=alpha) for _ in range(300)]
        return {out.item() for out in outputs}

    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scales_seen, [2.0, 3.0, 4.0, 5.0])) == [{2}, {3}, {4}, {5}]


def test_importing_patches_nothing_and_loads_no_other_library():
    code = """
import sys, torch
def state():
    attention = torch.nn.attention.list_flash_attention_impls()
    return torch.nn.Linear.forward, torch.nn.functional.scaled_dot_product_attention, attention
before = state()
import torch_hopper
assert state() == before
heavy = {"transformers", "torch.distributed.tensor", "torch._dynamo", "peft"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
