"""`torch.compile(backend="hopper")`: which of our ops it puts in, and that results stay right."""

import copy
import importlib
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tests.graphs.test_rules import attending, halves, joined
from tests.support.accuracy import randn
from tests.support.blocks import Own, pair, sample
from torch_hopper.aot import kernel_list
from torch_hopper.integrations import backend
from torch_hopper.specs.sets import core

ROOT = Path(__file__).parents[2]
BLOCK = {"fmha": 1, "_gated_mlp": 1, "layer_norm": 1, "add_layer_norm": 2}
"""With an fp32 stream."""


class Compiled:
    """The back end, with a compiler in Inductor's place that counts our ops and runs the graph."""

    def __init__(self, function, **options):
        self.ops, self.graphs = Counter(), 0
        self.run = torch.compile(function, backend=self._compile, fullgraph=True, **options)

    def _compile(self, module, inputs):
        backend.rewrite(module)
        compiler = aot_autograd(
            fw_compiler=self._count, bw_compiler=lambda graph, _: make_boxed_func(graph)
        )
        return compiler(module, inputs)

    def _count(self, module, _):
        names = (str(node.target).split(".") for node in module.graph.nodes)
        self.ops.update(name[1] for name in names if name[0] == "hopper")
        self.graphs += 1
        return make_boxed_func(module)


def results(function, inputs, leaves, autocast=None):
    with torch.autocast(leaves[0].device.type, autocast) if autocast else nullcontext():
        outputs = tree_leaves(function(*inputs))
    loss = sum(out.float().sin().sum() if out.dim() else out for out in outputs)
    return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_alike(actual, expected, tolerance=0.04):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm() + 1e-3


def check(function, *inputs, leaves=(), autocast=None, **options):
    """Against eager. Gives our ops in the forward graph."""
    leaves = [*leaves, *(x for x in inputs if torch.is_tensor(x) and x.requires_grad)]
    compiled = Compiled(function, **options)
    assert_alike(*(results(f, inputs, leaves, autocast) for f in (compiled.run, function)))
    return dict(compiled.ops)


def check_model(model, *inputs, **options):
    return check(model, *inputs, leaves=list(model.parameters()), **options)


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("plain_models")


@pytest.fixture
def gpt(models, device):
    return models.Gpt(layers=1, width=32, heads=2, vocabulary=203, length=64).to(device)


def text(device, batch=3, length=24):
    tokens, targets = (torch.randint(203, (batch, length)).to(device) for _ in range(2))
    return tokens, targets.where(targets > 20, -1)


@pytest.fixture
def layers(device):
    """An input, and the weights and biases of two layers, 16 to 48 to 16."""
    shapes = (2, 12, 16), (48, 16), (48,), (16, 48), (16,)
    return [(randn(*shape, device=device) / 3).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("autocast", [torch.bfloat16, None], ids=str)
def test_a_gpt(models, device, autocast, tmp_path, monkeypatch):
    gpt = models.Gpt(layers=2, width=32, heads=2, vocabulary=203, length=64).to(device)
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    ops = check_model(gpt if autocast else gpt.bfloat16(), *text(device), autocast=autocast)
    norms = {"layer_norm": 1, "add_layer_norm": 4} if autocast else {"layer_norm": 4}
    residuals = {} if autocast else {"_project": 2}
    assert ops == {"fmha": 2, "_gated_mlp": 2, "_summed_loss": 1, **norms, **residuals}
    if device == "cpu":
        assert set(kernel_list.read(tmp_path / "list")) <= set(core())


def test_a_vit(models, device):
    model = models.Vit(layers=2, width=32, heads=2, classes=10, patch=4, patches=16).to(device)
    images, labels = torch.randn(5, 3, 16, 16).to(device), torch.arange(5, device=device)
    ops = check_model(model, images, labels, autocast=torch.float16)
    assert ops == {"fmha": 2, "_gated_mlp": 2, "layer_norm": 1, "add_layer_norm": 4}


def test_logits_that_are_returned_keep_their_loss(gpt, device):
    assert check_model(gpt, *text(device), True, autocast=torch.bfloat16) == BLOCK


def test_fp32_is_left_alone(gpt, device):
    assert check_model(gpt, *text(device)) == {}


def test_one_graph_serves_all_sizes(gpt, device):
    compiled, leaves = Compiled(gpt, dynamic=True), list(gpt.parameters())
    for sizes in (3, 24), (5, 41):
        inputs = text(device, *sizes)
        assert_alike(*(results(f, inputs, leaves, torch.bfloat16) for f in (compiled.run, gpt)))
    assert (compiled.graphs, compiled.ops) == (1, BLOCK | {"_summed_loss": 1})


def test_inference(gpt, device):
    compiled, inputs = Compiled(gpt.bfloat16().eval()), text(device)
    with torch.no_grad():
        assert_alike(compiled.run(*inputs), gpt(*inputs))
    assert {"fmha", "_gated_mlp", "_project", "_logit_statistics"} <= set(compiled.ops)


@pytest.mark.parametrize(
    "activation",
    [
        F.relu,
        nn.ReLU(inplace=True),
        nn.SiLU(),
        nn.GELU("tanh"),
        lambda x: x.relu().square(),
        lambda x: torch.relu(x) ** 2,
    ],
    ids=["relu", "in_place", "silu", "tanh", "square", "power"],
)
def test_activations(layers, activation):
    def block(x, w1, b1, w2, b2):
        return F.linear(activation(F.linear(x, w1, b1)), w2, bias=b2)

    assert check(block, *layers) == {"_gated_mlp": 1}


def chunked(x, w1, b1, w2, _):
    gate, up = F.linear(x, w1, b1).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, w2)


def gate_second(x, w1, b1, w2, _):
    up, gate = F.linear(x, w1, b1).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, w2)


def twins(x, w1, b1, w2, _):
    (w_gate, w_up), (b_gate, b_up) = w1.chunk(2), b1.chunk(2)
    up = F.linear(x, w_up, b_up)
    return F.linear(up * F.gelu(F.linear(x, w_gate, b_gate), approximate="tanh"), w2)


@pytest.mark.parametrize("block", [chunked, twins, gate_second])
def test_gates(layers, block):
    layers[3] = layers[3].detach()[:, :24].contiguous().requires_grad_()
    assert check(block, *layers) == {"_gated_mlp": 1}


def preact_twice(x, w1, b1, w2, b2):
    preact = F.linear(x, w1, b1)
    return F.linear(F.gelu(preact), w2, b2), preact


def preact_overwritten(x, w1, b1, w2, b2):
    preact = F.linear(x, w1, b1)
    return F.relu(preact, inplace=True) + preact


def hidden_twice(x, w1, b1, w2, b2):
    hidden = F.gelu(F.linear(x, w1, b1))
    return F.linear(hidden, w2, b2), hidden.sum()


def branch_twice(x, w1, b1, w2, b2):
    branch = F.linear(x, w2[:, :16], b2)
    return x + branch, branch + branch


def residual(x, w1, b1, w2, b2):
    return x.float() + F.linear(x, w2[:, :16], b2)


def broadcast_residual(x, w1, b1, w2, b2):
    return F.linear(x, w1) + b1


def sum_twice(x, w1, b1, w2, b2):
    total = x + F.linear(x, w2[:, :16])
    return total * 2, F.rms_norm(total, (16,), b2), F.layer_norm(total, (16,))


def sum_overwritten(x, w1, b1, w2, b2):
    total = x + F.linear(x, w2[:, :16])
    total[:, 0] = 1
    return F.layer_norm(total, (16,), b2)


def norm_of_two_dimensions(x, w1, b1, w2, b2):
    return F.layer_norm(x + F.linear(x, w2[:, :16]), (12, 16))


def input_overwritten(x, w1, b1, w2, b2):
    source = x.detach().clone()
    preact = F.linear(source, w1.detach(), b1)
    source *= 0
    return F.gelu(preact)


def frozen_first_layer(x, w1, b1, w2, b2):
    with torch.no_grad():
        hidden = F.gelu(F.linear(x, w1, b1))
    return F.linear(hidden, w2, b2)


def checkpointed(x, w1, b1, w2, b2):
    return checkpoint(lambda x: F.gelu(F.linear(x, w1, b1)), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (preact_twice, []),
        (preact_overwritten, ["linear_act"]),
        (hidden_twice, ["linear_act"]),
        (branch_twice, []),
        (residual, ["_project"]),
        (broadcast_residual, []),
        (sum_twice, ["_project"]),
        (sum_overwritten, ["_project"]),
        (norm_of_two_dimensions, ["_project"]),
        (input_overwritten, ["linear_act"]),
        (frozen_first_layer, ["linear_act"]),
        (checkpointed, ["linear_act"]),
    ],
)
def test_values_that_are_shared_or_written(layers, function, ops):
    assert list(check(function, *layers)) == ops


@torch.library.custom_op("test_backend::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> torch.Tensor:
    return x.zero_().sum()


clear.register_fake(lambda x: x.sum())


@torch.compiler.allow_in_graph
def opaque(x):
    return x.view(-1).neg_().sum()


def assign(x):
    x.detach()[0] = 1


def test_writes_that_calls_hide(device):
    """Each comes between a layer and its activation, and changes the layer's input."""
    rows = torch.arange(4, device=device)
    writes = [
        lambda x: F.batch_norm(x[2:].clone(), x[0], x[1], training=True),
        lambda x: F.instance_norm(x[2:].T[None].clone(), x[0], x[1]),
        lambda x: F.embedding(rows, x, max_norm=0.1),
        lambda x: F.hardtanh(x.T, 0.0, 0.1, True),
        lambda x: torch.neg(x, out=x),
        lambda x: x.data.__imul__(-1),
        assign,
        lambda x: torch.ops.aten.neg_.default(x),
        clear,
        torch.ops.test_backend.clear,
        opaque,
    ]
    reads = [lambda x: x.sum(), lambda x: F.layer_norm(x, (16,)), lambda x: x.clone().sum(0)]

    def blocks(source, weight):
        outputs = []
        for call in (*writes, *reads):
            x = source.clone()
            preact = F.linear(x, weight)
            extra = call(x)
            outputs += [F.gelu(preact), x] + [extra] * (call in reads)
        return outputs

    compiled, inputs = Compiled(blocks), [randn(n, 16, device=device) for n in (8, 24)]
    assert_alike(compiled.run(*inputs), blocks(*inputs))
    assert compiled.ops == {"linear_act": len(reads)}


def test_out_is_written(layers):
    def blocks(x, weight, outs):
        gate, up = F.linear(x, weight.repeat(2, 1)).chunk(2, -1)
        torch.mul(F.silu(gate), up, out=outs[0])
        torch.square(F.linear(x, weight).relu(), out=outs[1])
        torch.pow(F.linear(x, weight).relu(), 2, out=outs[2])
        torch.add(F.linear(x, weight), outs[0], out=outs[3])
        return F.gelu(F.linear(x, weight, out=outs[4]))

    x, weight = layers[0][0].detach(), layers[1].detach()
    outs = [[x.new_zeros(12, 48) for _ in range(5)] for _ in range(2)]
    functions = Compiled(blocks).run, blocks
    assert_alike(*((f(x, weight, out), out) for f, out in zip(functions, outs, strict=True)))


def test_casts_of_a_norm_stay_copies(layers):
    def block(x, w1, b1, w2, b2):
        normed = F.layer_norm(x.float() + F.linear(x, w2[:, :16]), (16,))
        first, second, third = normed.bfloat16(), normed.to(x.dtype), normed.type_as(x)
        return first.mul_(2), second, third, normed[:, 0].bfloat16().view(-1)

    assert check(block, *layers) == {"add_layer_norm": 1}
    outputs = Compiled(block).run(*layers)
    assert len({out.untyped_storage() for out in outputs}) == 4


def test_what_our_backward_reads_may_be_written_later(layers):
    def block(x, w1, b1, w2, b2):
        source = x * 2
        attended = F.scaled_dot_product_attention(source, x, x)
        source[0, 0] = 0
        out = F.scaled_dot_product_attention(x, x, x)
        hidden = F.gelu(F.linear(x, w1, b1))
        return attended, source, out.mul_(2), hidden.mul_(2)

    with sdpa_kernel(SDPBackend.MATH):  # which keeps neither the query nor the result
        assert check(block, *layers) == {"linear_act": 1}


def test_a_reader_in_a_region_of_autocast_is_no_write(layers, device):
    def block(x, w1, b1, w2, b2):
        with torch.autocast(device, torch.bfloat16):
            preact, other = F.linear(x, w1), F.linear(x, w2.float().T)
            return F.gelu(preact), other, x[x > 0].sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert check(block, *layers, dynamic=True) == {"linear_act": 1}


def test_autocast_that_ends_between_two_layers(layers, device):
    def block(x, w1, b1, w2, b2):
        with torch.autocast(device, torch.bfloat16):
            hidden = F.gelu(F.linear(x, w1, b1))
        with torch.autocast(device, torch.float16):
            return F.linear(hidden, w2, b2)

    assert check(block, *(x.detach().float().requires_grad_() for x in layers)) == {"linear_act": 1}


def test_a_norm_that_is_also_read_in_fp32_is_not_narrowed(layers):
    def block(x, w1, b1, w2, b2):
        normed = F.layer_norm(x + F.linear(x, w2[:, :16]), (16,))
        return F.linear(normed, w1), normed

    inputs = [x.detach().float().requires_grad_() for x in layers]
    assert check(block, *inputs, autocast=torch.bfloat16) == {"add_layer_norm": 1}


@pytest.mark.parametrize(
    ("head_dim", "mask", "count"),
    [(16, None, 1), (12, "bool", 1), (16, "additive", 1), (16, "learnt", 0), (520, None, 0)],
)
def test_attention_keeps_its_layout(device, head_dim, mask, count):
    def attend(q, k, v, mask):
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
        return out.view(8, 10, -1) if out.is_contiguous() else out

    qkv = [randn(2, heads, 10, head_dim, device=device, grad=True) for heads in (4, 2, 2)]
    bias = randn(10, 10, device=device, grad=mask == "learnt")
    bias = {None: None, "bool": bias > -1}.get(mask, bias)
    assert check(attend, *qkv, bias).get("fmha", 0) == count


@pytest.mark.parametrize("case", ["plain", "causal", "masks", "cross", "weights"])
def test_multi_head_attention(device, case):
    layer = nn.MultiheadAttention(32, 4, batch_first=case != "cross").to(device)
    x, memory = (randn(9, 9, 32, device=device, dtype=torch.float32, grad=True) for _ in "xm")
    future = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    options = {
        "causal": {"attn_mask": future, "is_causal": True, "need_weights": False},
        "masks": {"attn_mask": future.expand(36, 9, 9), "key_padding_mask": future.flip(0)},
    }.get(case, {})

    def attend(x, memory):
        keys = memory if case == "cross" else x
        return layer(x, keys, keys, **options)[: 1 + (case == "weights")]

    ops = check(attend, x, memory, leaves=list(layer.parameters()), autocast=torch.bfloat16)
    assert ops == ({} if case == "weights" else {"fmha": 1})


LOSSES = {
    "shifted": lambda z, t: F.cross_entropy(z.float()[:, :-1].flatten(0, 1), t[:, 1:].flatten()),
    "transposed": lambda z, t: F.cross_entropy(z.transpose(1, 2), t, reduction="sum"),
    "fewer_classes": lambda z, t: F.cross_entropy(z[..., :40].flatten(0, 1), t.flatten()),
    "regrouped": lambda z, t: F.cross_entropy(z.view(12, 96), t[0]),
    "class_weights": lambda z, t: F.cross_entropy(z[0], t[0], z.new_ones(48).cumsum(0)),
    "soft_targets": lambda z, t: F.cross_entropy(z[0], F.one_hot(t[0], 48).to(z.dtype)),
    "classes_in_the_middle": lambda z, t: F.cross_entropy(z, t.repeat(1, 4)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(layers, device, name):
    def loss(x, weight, bias, targets):
        return LOSSES[name](F.linear(x, weight, bias), targets) / 100

    ops = check(loss, *layers[:3], torch.randint(12, (2, 12)).to(device))
    assert ops == ({"_summed_loss": 1} if name in ("shifted", "transposed") else {})


def test_a_residual_stream_that_is_written_after_its_norm(layers, device):
    """Under a GPU's autocast, PyTorch's norm saves a copy, where ours would save the stream."""

    def block(x, w1, b1, w2, b2):
        total = x + F.linear(x, w2[:, :16])
        total += F.linear(F.layer_norm(total, (16,)), w2[:, 16:32])
        return total

    compiled = Compiled(block)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        assert_alike(compiled.run(*layers), block(*layers))
    assert "add_layer_norm" not in compiled.ops


def dropping(q, v):
    return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)


def blank_and_identity(device):
    """With these, attention's output shows its dropout mask, and so does the values' gradient."""
    q = torch.zeros(1, 1, 16, 16, dtype=torch.bfloat16, device=device)
    return q, torch.eye(16).expand_as(q).to(q).requires_grad_()


def test_a_checkpointed_attention_drops_the_same_twice(device):
    q, v = blank_and_identity(device)
    compiled = torch.compile(
        lambda q, v: checkpoint(dropping, q, v, use_reentrant=False), backend=backend.compile_graph
    )
    out = compiled(q, v)
    out.backward(v.detach())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(q, v)
    assert "hopper::fmha" in [event.name for event in profile.events()]
    assert 0 < out.count_nonzero() < 256 and torch.equal(v.grad, out.mT)


@pytest.mark.parametrize(("budget", "count"), [(1.0, 1), (0.5, 0)])
def test_dropout_under_a_memory_budget_is_left_alone(device, budget, count):
    compiled = Compiled(dropping)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        compiled.run(*blank_and_identity(device))
    assert compiled.ops["fmha"] == count


def test_a_transform_is_left_alone(layers):
    def tangent(x, weight):
        return torch.func.jvp(lambda x: F.gelu(F.linear(x, weight)), (x,), (x,))[1]

    compiled, inputs = Compiled(tangent), [x.detach() for x in layers[:2]]
    assert_alike(compiled.run(*inputs), tangent(*inputs))
    assert not compiled.ops


def test_through_inductor(gpt, device):
    twin, inputs = copy.deepcopy(gpt), text(device)
    compiled = torch.compile(gpt, backend=backend.compile_graph, mode="reduce-overhead")
    expected = results(twin, inputs, list(twin.parameters()), torch.bfloat16)
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_alike(results(compiled, inputs, list(gpt.parameters()), torch.bfloat16), expected)


def test_the_entry_point_needs_no_import(tmp_path):
    project = (ROOT / "pyproject.toml").read_text()
    (entry,) = re.findall(r'torch_dynamo_backends\]\nhopper = "(.*)"', project)
    (info := tmp_path / "torch_hopper-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_hopper\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nhopper = {entry}\n")
    program = """
import torch
found = torch._dynamo.lookup_backend("hopper")
from torch_hopper.integrations.backend import compile_graph
assert found is compile_graph
"""
    path = os.pathsep.join([str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH", "")])
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
    )


def test_pefts_adapters_and_rope(device):
    peft = pytest.importorskip("peft")
    plain = Own(attending(halves)).to(device, torch.bfloat16)
    config = peft.LoraConfig(r=8, target_modules=["q", "v", "out"], init_lora_weights=False)
    model = peft.get_peft_model(plain, config)
    leaves = [x for x in model.parameters() if x.requires_grad]
    ops = check(model, sample().to(device, torch.bfloat16), leaves=leaves)
    assert ops == {"_project": 2, "_joined_heads": 1, "fmha": 1}


def test_both_entrances_give_the_same_ops(device):
    ours, plain = pair(joined, device, torch.bfloat16)
    x = sample().to(device, torch.bfloat16).requires_grad_()
    assert check_model(ours, x) == check_model(plain, x) | {"_project": 2}


def test_a_fused_loss_is_pytorchs_on_a_wrong_label_and_on_no_label():
    x, weight = (torch.randn(8, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    loss = Compiled(lambda target: F.cross_entropy(F.linear(x, weight).float(), target))
    assert loss.run(torch.full((8,), -100)).isnan() and "_summed_loss" in loss.ops
    with pytest.raises(RuntimeError, match="a label is out of bounds"):
        loss.run(torch.full((8,), 8))
