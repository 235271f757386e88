"""A layer as one autograd node gives, bit for bit, what its ops give."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.emulator import emulating
from tests.support.accuracy import randn
from torch_hopper import _torch_internals as internals
from torch_hopper.autograd.one_node import run_as_one_node
from torch_hopper.blocks import fp8_rule
from torch_hopper.blocks.attention import Attention, HeadLayout, Heads, Rope
from torch_hopper.blocks.layer import Branch, Layer, halves_of, run_whole
from torch_hopper.blocks.linear import Adapter, Linear
from torch_hopper.blocks.mlp import Mlp
from torch_hopper.blocks.norm import Norm
from torch_hopper.blocks.one_call import OneCall, Place
from torch_hopper.functional.described_attention import AttentionCall
from torch_hopper.runtime.plan_cache import CACHE

WIDTH, HEAD = 32, 16


def new_layer(device, dtype=torch.bfloat16, rank=0, dropout=0.0, is_unusual=False, fp8=None):
    def weight(*shape, trains=True):
        values = randn(*shape, device=device, dtype=dtype) * shape[-1] ** -0.5
        return values.requires_grad_(trains)

    def linear(width, in_features):
        adapter = rank and Adapter(weight(rank, in_features), weight(width, rank), 2.0, dropout)
        bias = weight(width) if is_unusual else None
        return Linear(weight(width, in_features, trains=not rank), bias, adapter or None, fp8)

    def norm(width=WIDTH):
        return Norm(weight(width, trains=not rank), None, False, 1e-6, 1.0)

    layout = HeadLayout(
        2, 1, HEAD, "flat" if is_unusual else "tokens first", Rope(False, "halves", HEAD)
    )
    norms = [norm(size if is_unusual else HEAD) for size in layout.widths()[:2]]
    heads = Heads(layout, tuple(linear(size, WIDTH) for size in layout.widths()), tuple(norms))
    blocks = (
        Attention(heads, linear(WIDTH, 2 * HEAD)),
        Mlp((linear(48, WIDTH), linear(48, WIDTH)), linear(WIDTH, 48), "swiglu"),
    )
    ends = [(norm(), 0.5) if is_unusual else (None, 1.0) for _ in blocks]
    return Layer(
        *(Branch(norm(), x, *end) for x, end in zip(blocks, ends, strict=True)), is_unusual
    )


class Stack:
    """Layers that differ in their weights alone, and so share their plans."""

    def __init__(self, device, depth=2, **options):
        self.device, self.weights = device, {}
        self.halves = [halves_of(new_layer(device, **options)) for _ in range(depth)]
        placed = tree_map_only(torch.Tensor, self._place, self.halves)
        self.calls = [OneCall(run_whole, halves) for halves in placed]
        self.dtype = options.get("dtype", torch.bfloat16)

    def _place(self, weight):
        self.weights[name := str(len(self.weights))] = weight
        return Place(self.weights, name)

    def inputs(self, length=20):
        x = randn(2, length, WIDTH, device=self.device, dtype=self.dtype, grad=True)
        angles = randn(1, length, HEAD, device=self.device)
        padding = torch.rand(2, 1, 1, length, device=self.device) < 0.9
        call = AttentionCall(length, causal=True, deterministic=True, bias=padding)
        return x, (angles.cos(), angles.sin()), call

    def by_ops(self, x, *rest):
        for halves in self.halves:
            (x,) = run_whole(halves, x, *rest)
        return x

    def in_one_call(self, x, *rest):
        for call in self.calls:
            (x,) = call.run(call.weights(), x, *rest)
        return x

    def results(self, run, x, *rest, during_backward=nullcontext):
        torch.manual_seed(1)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype == torch.float32):
            out = run(x, *rest)
        leaves = [t for t in (x, *self.weights.values()) if t.requires_grad]
        with during_backward():
            return out, *torch.autograd.grad(
                out, leaves, out.detach().sin(), materialize_grads=True
            )

    def check(self, run, inputs, **options):
        expected = self.results(self.by_ops, *inputs)
        torch.testing.assert_close(self.results(run, *inputs, **options), expected, rtol=0, atol=0)


VARIANTS = [
    {},
    {"rank": 8, "dropout": 0.25, "dtype": torch.float32},
    {"is_unusual": True},
    {"fp8": "tile"},
]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_plans_follow_their_tensors_and_their_length(device, monkeypatch, options):
    monkeypatch.setattr(fp8_rule, "fp8_gain", lambda *_: 1)
    stack = Stack(device, **options)
    for length in (20, 20, 9):
        stack.check(stack.in_one_call, stack.inputs(length))


@pytest.mark.emulated
def test_a_plan_holds_the_layers_kernels():
    stack = Stack("cpu", rank=8)
    with emulating():
        stack.check(stack.in_one_call, stack.inputs())


def test_a_layer_is_one_node_and_one_plan_each_way(device):
    stack = Stack(device, depth=3)
    out = stack.in_one_call(*stack.inputs())
    node, names = out.grad_fn, []
    while node.next_functions:
        node, names = node.next_functions[0][0], [*names, node.name()]
    out.backward(out.detach())
    assert names == ["HopperBlockBackward"] * 3 and len(CACHE.plans) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode):
    stack = Stack(device)
    with mode():
        inputs = stack.inputs()
        assert torch.equal(stack.in_one_call(*inputs), stack.by_ops(*inputs))


def test_inputs_may_be_frozen_misaligned_or_the_same_tensor(device):
    stack = Stack(device)
    x, (cos, sin), call = stack.inputs()
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x).detach().requires_grad_()
    for inputs in (
        (x, (cos, cos)),
        (x, (cos, sin)),
        (shifted, (cos, sin)),
        (x.detach(), (cos, sin)),
    ):
        stack.check(stack.in_one_call, (*inputs, call))


@pytest.mark.parametrize("watched", ["nothing", "forward", "backward"])
def test_a_checkpoint_may_recompute_in_the_other_way(device, watched):
    def run(*inputs):
        with FlopCounterMode(display=False) if watched == "forward" else nullcontext():
            return checkpoint(stack.in_one_call, *inputs, use_reentrant=False)

    stack = Stack(device, rank=8, dropout=0.25)
    context = partial(FlopCounterMode, display=False) if watched == "backward" else nullcontext
    stack.check(run, stack.inputs(), during_backward=context)


def test_saved_tensors_may_come_back_in_another_layout(device):
    def run(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(
            torch.Tensor.cpu, lambda t: t.to(device).contiguous()
        ):
            return stack.in_one_call(*inputs)

    stack = Stack(device)
    stack.check(stack.in_one_call, stack.inputs())
    stack.check(run, stack.inputs())


def test_a_retained_graph_batched_gradients_and_no_double_backward(device):
    stack = Stack(device)
    x, *rest = stack.inputs()
    out = stack.in_one_call(x, *rest)
    grad = partial(torch.autograd.grad, out, x, retain_graph=True)
    grads = torch.randn(2, *out.shape, device=device, dtype=out.dtype)
    each = torch.stack([grad(one)[0] for one in grads])
    assert torch.equal(torch.vmap(grad)(grads)[0], each)
    (first,) = grad(grads[0], create_graph=True)
    assert torch.equal(first, each[0])
    with pytest.raises(NotImplementedError, match="has no gradient"):
        first.square().sum().backward()


def test_a_weight_that_changes_before_the_backward_is_noticed(device):
    stack = Stack(device)
    out = stack.in_one_call(*stack.inputs())
    stack.weights["1"].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_plans_keep_no_tensor_alive(device, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    stack, saved = Stack(device), []

    def pack(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        stack.in_one_call(*stack.inputs()).sum().backward()
    stack.weights.clear()
    stack.halves.clear()
    assert CACHE.plans and saved and all(reference() is None for reference in saved)


@pytest.mark.gpu
def test_a_step_is_captured_cold_in_a_graph():
    stack = Stack("cuda", rank=8)
    with torch.cuda.stream(torch.cuda.Stream()):
        stack.results(stack.by_ops, *(inputs := stack.inputs()))  # loads the kernels
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            out = stack.in_one_call(*inputs)
            (gradient,) = torch.autograd.grad(out, inputs[0], out.detach().sin())
        inputs[0].detach().normal_()
        graph.replay()
        expected = stack.results(stack.by_ops, *inputs)[:2]
        torch.testing.assert_close((out, gradient), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reads_a_value", [False, True])
def test_a_function_is_recorded_once_whether_it_has_a_plan_or_not(reads_a_value):
    def doubled(_, x):
        calls.append(internals.is_watched())
        wide = x.to(torch.promote_types(x.dtype, torch.float64))
        return (wide * (x[0].item() if reads_a_value else 2),)

    calls, x = [], torch.full((3,), 2.0, requires_grad=True)
    for _ in range(3):
        run_as_one_node(doubled, None, [x])[0].sum().backward()
    assert calls == [True, False, False][: 3 if reads_a_value else 1]
    assert x.grad.tolist() == [6.0] * 3
