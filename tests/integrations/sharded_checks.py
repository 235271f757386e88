"""What each rank checks against the unsharded result: in fp64 on the CPU, and in fp16 on one GPU.

As a script, it takes a device, a back end, a number of ranks, and a folder in which each rank
leaves its failures.
"""

import copy
import io
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map

import torch_hopper
from tests.support.quantized_weights import random_weight
from torch_hopper.integrations import context_parallel, dtensor
from torch_hopper.integrations.expert_parallel import ParallelExperts, exclude_from_ddp

hopper = torch.ops.hopper
WHOLE, SUMMED = Replicate(), Partial()
RANK = SimpleNamespace(device="cpu", dtype=torch.float64, folder=None)


def leaf(*shape, dtype=None):
    return torch.randn(shape).to(RANK.device, dtype or RANK.dtype).requires_grad_()


def assert_close(actual, expected):
    if RANK.device == "cpu":
        return torch.testing.assert_close(actual, expected)
    for ours, whole in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert ours.is_cuda and ours.shape == whole.shape
        blind = whole.isneginf()
        assert torch.equal(blind, ours.isneginf())
        ours, whole = ours[~blind].double(), whole[~blind].double()
        assert (ours - whole).norm() <= 5e-3 * whole.norm()


def mesh_of(*shape):
    return init_device_mesh(RANK.device, shape)


def line():
    return mesh_of(dist.get_world_size())


def ends(*values):
    return torch.tensor(values, dtype=torch.int32, device=RANK.device)


def placements_of(mesh, split):
    """A number is the dimension to shard, and a tuple has one entry for each mesh dimension."""
    splits = split if isinstance(split, tuple) else [split] * mesh.ndim
    return tuple(Shard(s) if isinstance(s, int) else s or WHOLE for s in splits)


def compare(op, args, splits, expected, mesh=None, **options):
    """With an `expected` split of the first output, neither direction may communicate."""
    mesh = mesh or line()

    def distribute(value, split):
        if not isinstance(value, torch.Tensor):
            return value
        return distribute_tensor(value.detach(), mesh, placements_of(mesh, split)).requires_grad_(
            value.requires_grad
        )

    def run(args, as_gradient):
        outputs = [out for out in tree_leaves(op(*args, **options)) if out is not None]
        leaves = [t for t in tree_leaves(args) if getattr(t, "requires_grad", False)]
        return *outputs, *torch.autograd.grad(outputs, leaves, list(map(as_gradient, outputs)))

    def direction(out):
        whole = torch.arange(out.numel()).view(out.shape).sin().to(out.device, out.dtype)
        if not isinstance(out, DTensor):
            return whole
        placements = [WHOLE if p.is_partial() else p for p in out.placements]
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)

    sharded = [tree_map(partial(distribute, split=s), a) for a, s in zip(args, splits, strict=True)]
    with CommDebugMode() as communication:
        results = run(sharded, direction)
    if expected is not None and mesh.size() > 1:
        assert results[0].placements == placements_of(mesh, expected), results[0].placements
        assert not communication.get_total_counts(), communication.get_comm_counts()
    assert_close([result.full_tensor() for result in results], run(args, direction))


def qkv(heads=8, kv_heads=4, outer=(4, 6)):
    return [leaf(*outer, heads, 8), leaf(*outer, kv_heads, 8), leaf(*outer, kv_heads, 5)]


def attention_by_batch_and_heads():
    bias, slopes = leaf(4, 1, 6, 6).detach(), leaf(4, 8, dtype=torch.float32).detach().abs()
    args = [*qkv(), leaf(8), bias, slopes]
    compare(hopper.fmha, args, [0, 0, 0, None, 0, 0], 0, causal=True)
    compare(hopper.fmha, args, [2, 2, 2, 0, None, 1], 2, window_size=(2, 1), softcap=2.0)
    compare(hopper.fmha, qkv(outer=(5, 6)), [0, 0, 0], 0)
    compare(hopper.fmha, qkv(kv_heads=1), [2, None, None], 2)


def attention_gathers_what_does_not_split():
    compare(hopper.fmha, qkv(12, 3), [2, 2, 2], None)
    compare(hopper.fmha, qkv(), [1, 1, 1], None, causal=True)
    q, k, v = (distribute_tensor(tensor, line(), [Shard(2)]) for tensor in qkv())
    with pytest.raises((ValueError, RuntimeError), match="0 on DTensors"):
        torch_hopper.fmha(q, k, v, dropout_p=0.5)


def packed_attention_by_heads():
    args = [*qkv(outer=(9,)), ends(0, 4, 9), ends(0, 3, 9), 5, 6]
    compare(hopper.fmha_varlen, args, [1, 1, 1, *[None] * 4], 1, causal=True)
    compare(hopper.fmha_varlen, [*args, leaf(8)], [1, 1, 1, *[None] * 4, 0], 1)


def mixers_by_batch_and_heads():
    def gate(*shape):
        return leaf(*shape).detach().sigmoid().requires_grad_()

    wide = torch.promote_types(RANK.dtype, torch.float32)
    x, state, rates = leaf(4, 6, 8, 8), leaf(4, 8, 8, 8, dtype=wide), -gate(8).detach()
    args = [x, gate(4, 6, 8), rates.requires_grad_(), leaf(4, 6, 4, 8), leaf(4, 6, 4, 8), leaf(8)]
    compare(hopper.mamba2_scan, [*args, state], [0, 0, None, 0, 0, None, 0], 0)
    compare(hopper.mamba2_scan, [*args, state], [2, 2, 0, 2, 2, 0, 1], 2)
    compare(hopper.mamba2_scan, args[:5], [1, 1, None, 1, 1], None)
    decays = (-gate(6, 8)).detach().requires_grad_()
    args = [leaf(6, 1, 8), leaf(6, 1, 8), leaf(6, 8, 8), decays, gate(6, 8), None, ends(0, 2, 6)]
    compare(hopper.gated_delta_rule, args, [None, None, 1, 1, 1, None, None], 1, qk_l2norm=True)
    args = [*(leaf(4, 6, 8, 8) for _ in "qkv"), decays.expand(4, 6, 8), gate(4, 6, 8), state]
    compare(torch_hopper.gated_delta_rule, args, [0] * 6, 0, qk_l2norm=True)
    compare(hopper.gated_rms_norm, [x, leaf(4, 6, 8, 8), leaf(8)], [2, 2, None], 2)
    args = [leaf(4, 6, 16), leaf(16, 4), leaf(16), leaf(4, 16, 3)]
    compare(hopper.causal_conv1d, args, [0, None, None, 0], 0, activation="silu")
    compare(hopper.causal_conv1d, args[:2], [2, 0], 2)


def rope_by_tokens_and_heads():
    x, (cos, sin), weight = leaf(4, 6, 4, 8), leaf(2, 6, 3).detach(), leaf(8)
    compare(hopper.rope, [x, cos, sin], [0, None, None], 0)
    compare(hopper.rope, [x, cos, sin, weight], [1, 0, 0, None], 1)
    compare(hopper.rope, [x, cos, sin, weight], [2, None, None, None], 2, interleaved=True)
    compare(hopper.rope, [x, cos, sin], [3, 1, 1], None)


def symmetric_products_by_batch():
    a = leaf(4, 8, 8)
    b = a.detach().mT.contiguous().requires_grad_()
    compare(hopper.symmetric_gemm, [a, b], [0, 0], 0)
    compare(hopper.symmetric_gemm, [a, b], [1, None], None)


def sparse_and_back_to_back_layers():
    stored = hopper.sparsify(leaf(6, 8))
    compare(hopper.sparse_linear, [leaf(8, 8), *stored, leaf(6)], [0, None, None, None], 0)
    args = [leaf(8, 4), leaf(8, 4), leaf(4, 8), leaf(8), leaf(4)]
    compare(hopper._back_to_back, args, [0, None, None, None, None], 0, activation="gelu")
    compare(hopper._back_to_back, args, [None, 0, 1, 0, None], None, activation="gelu")


def norms_by_batch_and_sequence():
    x, residual, weight, bias = leaf(4, 9, 8), leaf(4, 9, 8), leaf(8), leaf(8)
    for dim in (0, 1):
        compare(hopper.rms_norm, [x, weight], [dim, None], dim, weight_offset=1.0)
        compare(hopper.layer_norm, [x, weight, bias], [dim, None, None], dim)
        compare(hopper.add_rms_norm, [x, residual], [dim, dim], dim)
        compare(hopper.add_layer_norm, [x, residual, weight, bias], [dim, dim, None, None], dim)
    compare(hopper.layer_norm, [x, weight, bias], [2, 0, 0], None)
    compare(hopper.add_rms_norm, [x.detach().float().requires_grad_(), residual], [1, 1], 1)


def images_by_batch_and_filters():
    x, weight, bias = leaf(4, 6, 5, 3), leaf(8, 6, 3, 3), leaf(8)
    args, options = [x, weight, bias, leaf(4, 8, 5, 3)], {"padding": 1, "activation": "silu"}
    compare(hopper.conv, args, [0, None, None, 0], 0, **options)
    compare(hopper.conv, args, [None, 0, 0, 1], 1, **options)
    compare(hopper.conv, args[:2], [2, 1], None, stride=2)
    compare(hopper.group_norm, [x, leaf(6), leaf(6)], [0, None, None], 0, groups=3)
    compare(hopper.group_norm, [x.detach(), leaf(6)], [0, None], 0, groups=3)
    compare(hopper.group_norm, [x], [1], None, groups=2, activation="silu")


def linear_layers():
    args = [leaf(4, 8, 12), leaf(16, 12), leaf(16), leaf(4, 8, 16)]
    compare(hopper.linear, args, [0, None, None, 0], 0)
    compare(hopper.linear, args, [None, 0, 0, 2], 2)
    compare(hopper.linear, args, [2, 1, None, None], SUMMED)
    compare(hopper.linear, args, [0, 0, 0, 2], None)
    if torch.__version__ >= "2.13":  # the backward flattens the batch with the sharded sequence
        compare(hopper.linear, args, [1, None, None, 1], None)


def quantized_layers():
    x = leaf(4, 8, 256)
    args = [x, *random_weight("nf4", 16, 256, device=x.device)[1:3], leaf(16)]
    compare(hopper.quantized_linear, args, [0, None, None, None], 0, format="nf4")
    compare(hopper.quantized_linear, args, [None, 0, 0, 0], 2, format="nf4")
    compare(hopper.quantized_linear, args, [2, 1, 1, None], SUMMED, format="nf4")
    args = [x, *random_weight("nf4", 16, 256, device=x.device, group=256)[1:3]]
    compare(hopper.quantized_linear, args, [2, 1, None], None, format="nf4")  # splits a group


def fp8_layers():
    """Shards have scales of their own, so the yardstick is the exact result."""

    def layers(linear, x, up, up_bias, down, down_bias):
        return linear(linear(linear(x, up, up_bias), down, down_bias), up, up_bias)

    mesh, fp8 = line(), torch_hopper.fp8_linear
    args = [
        t.detach().bfloat16().requires_grad_()
        for t in (leaf(4, 8, 16), leaf(32, 16), leaf(32), leaf(16, 32), 20 * leaf(16))
    ]
    expected = layers(torch.nn.functional.linear, *args)
    gradients = torch.autograd.grad(expected.square().sum(), args)
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True)
    for run, splits, out_split in (
        (layers, [1, None, None, None, None], 1),
        (layers, [None, 0, 0, 1, None], 2),
        (compiled, [0, 0, 0, 1, None], 2),
    ):
        pairs = zip(args, splits, strict=True)
        sharded = [distribute_tensor(t, mesh, placements_of(mesh, split)) for t, split in pairs]
        out = run(fp8, *sharded)
        assert out.placements == placements_of(mesh, out_split)
        results = out, *torch.autograd.grad(out.full_tensor().square().sum(), sharded)
        for result, exact in zip(results, (expected, *gradients), strict=True):
            assert (result.full_tensor() - exact).norm() < 0.15 * exact.norm()


def activated_layers():
    args = [leaf(4, 8, 12), leaf(16, 12), leaf(16)]
    compare(hopper.linear_act, args, [None, 0, 0], 2, activation="gelu")
    compare(hopper.linear_act, args, [None, 0, 0], 2, activation="gelu", save_preact=False)
    compare(hopper.linear_act, args, [None, 0, 0], None, activation="swiglu")
    compare(hopper.linear_act, args, [0, None, None], 0, activation="swiglu")
    compare(hopper.linear_act, args, [2, 1, None], None, activation="relu")
    args = [leaf(4, 8, 12), leaf(16, 12), leaf(20, 16), leaf(16)]
    compare(torch_hopper.mlp, args, [None, 0, 1, 0], Partial(), activation="gelu")
    args[2] = leaf(20, 8)
    compare(torch_hopper.mlp, [*args, leaf(20)], [0, *[None] * 4], 0, activation="swiglu")
    compare(torch_hopper.mlp, [*args, leaf(20)], [None, 0, 1, 0, None], None, activation="swiglu")


def products():
    args = [leaf(4, 8, 12), leaf(4, 12, 16), leaf(16), leaf(8, 1)]
    compare(hopper.gemm, args, [0, 0, None, None], 0, alpha=0.5, beta=2.0)
    compare(hopper.gemm, args, [1, None, None, 0], 1)
    compare(hopper.gemm, args, [None, 2, 0, None], 2)
    compare(hopper.gemm, args, [2, 1, None, None], SUMMED)
    compare(hopper.gemm, [args[0], leaf(12, 16)], [0, None], 0)


def listed_products():
    for count in (1, 2):
        lists = [leaf(8, 12), leaf(4, 8)][:count], [leaf(12, 4), leaf(8, 16)][:count]
        compare(hopper.gemm_list, lists, [0, None], 0)
        compare(hopper.gemm_list, lists, [1, 0], SUMMED)


def grouped_products():
    args = [leaf(10, 8), leaf(3, 8, 12), ends(4, 4, 9), leaf(3, 12)]
    compare(hopper.grouped_gemm, args, [None, 2, None, 1], 1)
    compare(hopper.grouped_gemm, args, [1, 1, None, None], SUMMED)
    compare(hopper.grouped_gemm, args, [0, 0, None, 0], None)
    compare(hopper.grouped_gemm, [leaf(8, 10), leaf(10, 12), args[2]], [0, None, None], 1)


def head(vocabulary=131):
    target = torch.randint(vocabulary, (4, 6), device=RANK.device)
    target[1], target[2, 0], target[2, 1] = -100, 0, vocabulary - 1
    return [leaf(4, 6, 8), leaf(vocabulary, 8), target, leaf(vocabulary)]


def losses():
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "logit_scale": 0.5}
    for splits in ([None, 0, None, 0], [0, None, 0, None], [1, 0, None, None], [2, 1, 0, 0]):
        compare(hopper.linear_log_probs, head(), splits, None)
        compare(hopper.linear_cross_entropy, head(), splits, None)
        compare(hopper.linear_cross_entropy, head(), splits, None, reduction="none", **options)
    compare(hopper.linear_cross_entropy, head(3), [None, 0, None, 0], None, reduction="sum")
    compare(hopper.linear_log_probs, head(), [0, None, 0, None], 0)


def losses_with_a_hidden_shard():
    """The bias hides the first 70 of 131 words: one of two shards, or two of four."""
    for hidden in (-torch.inf, torch.finfo(RANK.dtype).min):
        x, weight, target, bias = head()
        bias.data[:70] = hidden
        args = [x, weight, target.where(target < 0, target.clamp(min=70)), bias]
        compare(hopper.linear_log_probs, args, [None, 0, None, 0], None)
        compare(hopper.linear_cross_entropy, args, [None, 0, None, 0], None, z_loss=0.01)


def a_sharded_vocabulary_is_not_gathered():
    (x, weight, target, _), mesh = head(), line()
    shards = distribute_tensor(x, mesh, [WHOLE]), distribute_tensor(weight, mesh, [Shard(0)])
    compiled = torch.compile(torch_hopper.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    with CommDebugMode() as communication:
        loss = torch_hopper.linear_cross_entropy(*shards, target)
        gradient = torch.autograd.grad(loss, shards[1])[0]
    assert all("all_reduce" in str(op) for op in communication.get_comm_counts())
    assert gradient.placements == (Shard(0),)
    expected = torch_hopper.linear_cross_entropy(x, weight, target)
    assert_close([loss.to_local(), compiled(*shards, target).to_local()], [expected] * 2)
    with pytest.raises(ValueError, match="a DTensor like the others"):
        torch_hopper.linear_cross_entropy(x, shards[1], target)


def two_mesh_dimensions():
    mesh = mesh_of(2, dist.get_world_size() // 2)
    compare(hopper.fmha, qkv(4, 2), [(0, 2)] * 3, (0, 2), mesh)
    compare(hopper.fmha, qkv(12, 6), [(2, 2)] * 3, None, mesh)
    compare(hopper.linear, [leaf(4, 3, 8), leaf(12, 8)], [(0, None), (None, 0)], (0, 2), mesh)
    compare(hopper.rms_norm, [leaf(4, 6, 8), leaf(8)], [(0, 1), None], (0, 1), mesh)
    for of_weight in ((None, 0), (0, 0)):
        compare(hopper.linear_cross_entropy, head()[:3], [(0, None), of_weight, None], None, mesh)


def block():
    layers = torch.nn.RMSNorm(8), torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
    plain = torch.nn.Sequential(*layers)
    ours = copy.deepcopy(plain)
    assert len(torch_hopper.convert(ours).converted) == 3
    return ours.to(RANK.device, RANK.dtype), plain.to(RANK.device, RANK.dtype)


def assert_same_gradients(ours, plain):
    for sharded, whole in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_close(sharded.grad.full_tensor(), whole.grad)


def tensor_parallel_modules(compiled=False):
    (ours, plain), x = block(), leaf(2, 8, 8)
    ours[0].eps = plain[0].eps = 1e-6
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(ours, line(), plan)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    for model, rows in ((run, x.chunk(dist.get_world_size(), 1)[dist.get_rank()]), (plain, x)):
        model(rows).square().sum().backward()
    assert_same_gradients(ours, plain)


def compiled_tensor_parallel_modules():
    tensor_parallel_modules(compiled=True)


def fully_sharded_modules():
    (ours, plain), x, mesh = block(), leaf(8, 3, 8), line()
    ours[0].eps = plain[0].eps = 1e-6
    for module in (ours[1], ours):
        fully_shard(module, mesh=mesh)
    for model, rows in ((ours, x.chunk(mesh.size())[dist.get_rank()]), (plain, x)):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimiser.zero_grad()
            model(rows).square().mean().backward()
            optimiser.step()
    assert_same_gradients(ours, plain)
    # Only a layer with hooks may be tensor-parallel, so the others convert after sharding too.
    skipped = torch_hopper.convert(ours).skipped
    assert [name for name, reason in skipped.items() if "DTensor" in reason] == ["1"], skipped


def muon_on_uneven_shards():
    """Of four ranks, two have no row of the last matrix. The weights end as their updates."""
    mesh, shapes = line(), [(70, 96)] * 5 + [(200, 24), (2, 24)]
    whole = [torch.zeros_like(leaf(*shape)) for shape in shapes]
    sharded = [distribute_tensor(weight.clone(), mesh, [Shard(0)]) for weight in whole]
    for ours, weight in zip(sharded, whole, strict=True):
        weight.grad = leaf(*weight.shape).detach()
        ours.grad = distribute_tensor(weight.grad, mesh, [Shard(0)])
    for weights in (sharded, whole):
        torch_hopper.optim.Muon(weights, lr=1.0).step()
    assert all(weight.norm() > 0.5 for weight in whole)
    assert_close([ours.full_tensor() for ours in sharded], whole)


def ring(group=None, **options):
    *whole, sinks = *qkv(outer=(2, 24)), leaf(8)
    direction, cut = leaf(2, 24, 8, 5).detach(), partial(context_parallel.shard, group=group)
    expected = torch_hopper.fmha(*whole, sinks, **options)
    *gradients, grad_sinks = torch.autograd.grad(expected, [*whole, sinks], direction)

    local = list(map(cut, whole))
    out = context_parallel.attention(*local, sinks, group=group, **options)
    *local_gradients, local_sinks = torch.autograd.grad(out, [*local, sinks], cut(direction))
    dist.all_reduce(local_sinks, group=group)
    assert_close(context_parallel.unshard(out, group), expected)
    assert_close([*local_gradients, local_sinks], [*map(cut, gradients), grad_sinks])


def context_parallel_attention():
    ring(causal=True)
    ring(causal=True, softcap=1.5, softmax_scale=0.7)
    ring()
    with pytest.raises(ValueError, match="twice the group's size"):
        context_parallel.shard(torch.zeros(1, 7))


def context_parallel_attention_with_hidden_keys():
    """All scores against the keys of one rank are -inf. Its queries start with an empty softmax."""
    q, k, v = (tensor.detach() for tensor in qkv(outer=(2, 24)))
    chunk = 12 // dist.get_world_size()
    q[..., 0], k[:, :chunk, :, 0], k[:, -chunk:, :, 0] = 1, -torch.inf, -torch.inf
    for causal in (False, True):
        out = context_parallel.attention(*map(context_parallel.shard, (q, k, v)), causal=causal)
        assert_close(context_parallel.unshard(out), torch_hopper.fmha(q, k, v, causal=causal))


def context_parallel_attention_in_subgroups():
    mesh = mesh_of(dist.get_world_size() // 2, 2)
    ring(mesh.get_group(0), causal=True)


def context_parallel_work_is_balanced():
    local = [context_parallel.shard(tensor) for tensor in qkv(outer=(1, 32))]
    with torch.profiler.profile(record_shapes=True) as profile:
        context_parallel.attention(*local, causal=True)
    shapes = {
        e.time_range.start: e.input_shapes for e in profile.events() if e.name == "hopper::fmha"
    }
    pairs, length = {q[1] * k[1] for q, k, *_ in shapes.values()}, local[0].shape[1]
    assert pairs == {length**2, length**2 // 2}, pairs


def expert_parallelism():
    """Each rank has two experts, and a different number of tokens."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    build = partial(torch_hopper.nn.Experts, bias=True, device=RANK.device, dtype=RANK.dtype)
    whole, local = build(2 * ranks, 16, 8), build(2, 16, 8)
    local.load_state_dict({name: t.chunk(ranks)[rank] for name, t in whole.state_dict().items()})
    for counts, most in (([9] * ranks, None), ([5 + 3 * r for r in range(ranks)], 20)):
        x, weights, grad = leaf(sum(counts), 16), leaf(sum(counts), 3), leaf(sum(counts), 16)
        indices = torch.randint(-1, 2 * ranks, weights.shape).to(RANK.device)
        out = whole(x, indices, weights)
        expected = torch.autograd.grad(out, [x, weights, *whole.parameters()], grad)
        x, indices, weights, grad, out = (
            t.split(counts)[rank] for t in (x, indices, weights, grad, out)
        )
        ours = ParallelExperts(local, max_tokens=most)(x, indices, weights)
        actual = torch.autograd.grad(ours, [x, weights, *local.parameters()], grad)
        assert_close(ours, out)
        assert_close(actual[:2], [t.split(counts)[rank] for t in expected[:2]])
        assert_close(actual[2:], [t.chunk(ranks)[rank] for t in expected[2:]])


class Mixture(torch.nn.Module):
    """A router and 12 experts. The seed decides their weights, however they are split."""

    def __init__(self, seed, group=None, is_split=True):
        super().__init__()
        torch.manual_seed(seed)
        self.router, whole = torch.nn.Linear(16, 12), torch_hopper.nn.Experts(12, 16, 8, bias=True)
        self.experts = torch.nn.Module()
        self.experts.local = whole
        if is_split:
            local = torch_hopper.nn.Experts(12 // dist.get_world_size(group), 16, 8, bias=True)
            self.experts = ParallelExperts(local, group)
            self.experts.load_state_dict(whole.state_dict(prefix="local."))
        self.to(RANK.device, RANK.dtype)

    def forward(self, x):
        weights, indices = self.router(x).softmax(-1).topk(3)
        return self.experts(x, indices, weights)

    def optimizers(self):
        stacks = [p for p in self.parameters() if p.dim() == 3]
        others = [p for p in self.parameters() if p.dim() < 3]
        return [torch_hopper.optim.Muon(stacks), torch.optim.AdamW(others, eps=1e-3, foreach=True)]

    def trained(self):
        """Its optimizers after a step, whose gradients depend on the weights alone."""
        for parameter in self.parameters():
            parameter.grad = parameter.detach().sin()
        optimizers = self.optimizers()
        for optimizer in optimizers:
            optimizer.step()
        self.zero_grad()
        return optimizers


def held(model, optimizers):
    """Each parameter, and then its state."""
    states = {p: state for optimizer in optimizers for p, state in optimizer.state.items()}
    tensors = [t for p in model.parameters() for _, t in [("", p), *sorted(states[p].items())]]
    return [t.detach().to_local() if isinstance(t, DTensor) else t.detach() for t in tensors]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def state_of(model, optimizers, **options):
    weights, states = get_state_dict(model, optimizers, **options)
    return {"model_state_dict": weights, "optim_state_dict": states}


def save_and_load(name, saved, optimizers, *others):
    """Gives what each of the other models holds afterwards."""
    dcp.save(state_of(saved, optimizers), checkpoint_id=RANK.folder / name)
    for model in others:
        optimizers = model.optimizers()
        state = state_of(model, optimizers)
        dcp.load(state, checkpoint_id=RANK.folder / name)
        set_state_dict(model, optimizers, **state)
        yield held(model, optimizers)


def assert_checkpoint_fits_any_ranks(name, make):
    half = (
        mesh_of(2, dist.get_world_size() // 2).get_group(1) if dist.get_world_size() > 1 else None
    )
    builders = make, partial(Mixture, group=half), partial(Mixture, is_split=False)
    saved, expected = make(1), [build(1) for build in builders]
    loaded = save_and_load(name, saved, saved.trained(), *(build(2) for build in builders))
    for actual, model in zip(loaded, expected, strict=True):
        assert_close(
            *([t.to(RANK.device) for t in x] for x in (actual, held(model, model.trained())))
        )


def experts_survive_a_distributed_checkpoint():
    assert_checkpoint_fits_any_ranks("experts", Mixture)
    saved, model, whole = Mixture(1), Mixture(2), StateDictOptions(full_state_dict=True)
    optimizers, fresh = saved.trained(), model.optimizers()
    state = state_of(saved, optimizers, options=whole)
    assert len(state["model_state_dict"]["experts.local.weight_in"]) == 12
    set_state_dict(model, fresh, **state, options=whole)
    assert_equal(held(model, fresh), held(saved, optimizers))


def experts_open_the_files_of_one_rank():
    """Today's state dicts; those of c854ed2, which hold plain tensors; and pickles."""

    def through_a_file(value, weights_only=True):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)

    saved = Mixture(1)
    optimizers = saved.trained()
    today = [part.state_dict() for part in (saved, *optimizers)]
    released = tree_map(lambda t: t.to_local() if isinstance(t, DTensor) else t, today)
    for stored in (today, released):
        model = Mixture(2)
        model.experts = through_a_file(model.experts, weights_only=False)
        fresh = model.optimizers()
        for part, state in zip((model, *fresh), through_a_file(stored), strict=True):
            part.load_state_dict(state)
        assert_equal(held(model, fresh), held(saved, optimizers))
        # Without a step in between, as when a script converts old files.
        again = [part.state_dict() for part in (model, *fresh)]
        assert [*map(type, tree_leaves(again))] == [*map(type, tree_leaves(today))]
    torch.save(today[0], RANK.folder / f"experts_{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank():
        with pytest.raises(ValueError, match="only the experts of rank 0"):
            saved.load_state_dict(torch.load(RANK.folder / "experts_0.pt"))


def assert_trains_as_without_a_wrapper(model, run, group=None):
    plain, x = Mixture(1, group), leaf(dist.get_world_size(), 5, 16)[dist.get_rank()].detach()
    for function in (run, plain):
        function(x).square().sum().backward()
    for (name, ours), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        grad = ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad
        replicas = [torch.empty_like(grad) for _ in range(dist.get_world_size())]
        dist.all_gather(replicas, expected.grad)
        stride = dist.get_world_size(group) if name.startswith("experts") else 1
        assert_close(grad, torch.stack(replicas[dist.get_rank() % stride :: stride]).mean(0))


def experts_under_ddp():
    model = Mixture(1)
    with pytest.raises(ValueError, match="exclude_from_ddp"):
        DistributedDataParallel(model)
    exclude_from_ddp(model)
    assert_trains_as_without_a_wrapper(model, DistributedDataParallel(model))


def experts_under_fsdp():
    model = Mixture(1)
    for module in (copy.deepcopy(model), model.experts.local):
        with pytest.raises(ValueError, match="ignored_params"):
            fully_shard(module, mesh=line())
    with pytest.raises(ValueError, match="ignored_params"):
        ParallelExperts(fully_shard(torch_hopper.nn.Experts(4, 8, 8), mesh=line()))
    model = Mixture(1)
    fully_shard(model, mesh=line(), ignored_params={*model.experts.parameters()})
    assert_trains_as_without_a_wrapper(model, model)

    shape, names = (dist.get_world_size() // 2, 2), ("data", "experts")
    mesh = init_device_mesh(RANK.device, shape, mesh_dim_names=names)

    def sharded_over_other_ranks(seed):
        model = Mixture(seed, mesh.get_group("experts"))
        fully_shard(model.experts, mesh=mesh["data"])
        return fully_shard(model, mesh=line())

    model = sharded_over_other_ranks(1)
    assert_trains_as_without_a_wrapper(model, model, mesh.get_group("experts"))
    assert_checkpoint_fits_any_ranks("sharded_experts", sharded_over_other_ranks)


def an_unequal_split_of_experts_raises():
    options = {"device": RANK.device, "dtype": RANK.dtype}
    experts = ParallelExperts(torch_hopper.nn.Experts(2 + dist.get_rank(), 16, 8, **options))
    args = leaf(5, 16), torch.randint(5, (5, 2)).to(RANK.device), leaf(5, 2)
    with pytest.raises(ValueError, match=r"experts by rank is \[2, 3"):
        experts(*args)
    if RANK.device == "cpu":  # a GPU's assertion ends its process
        with pytest.raises(RuntimeError, match="the same on all ranks"):
            torch.compile(experts, backend="aot_eager", fullgraph=True)(*args)


CHECKS = [
    attention_by_batch_and_heads,
    attention_gathers_what_does_not_split,
    packed_attention_by_heads,
    mixers_by_batch_and_heads,
    rope_by_tokens_and_heads,
    symmetric_products_by_batch,
    sparse_and_back_to_back_layers,
    norms_by_batch_and_sequence,
    images_by_batch_and_filters,
    linear_layers,
    quantized_layers,
    fp8_layers,
    activated_layers,
    products,
    listed_products,
    grouped_products,
    losses,
    losses_with_a_hidden_shard,
    a_sharded_vocabulary_is_not_gathered,
    two_mesh_dimensions,
    tensor_parallel_modules,
    compiled_tensor_parallel_modules,
    fully_sharded_modules,
    muon_on_uneven_shards,
    expert_parallelism,
    experts_survive_a_distributed_checkpoint,
    experts_open_the_files_of_one_rank,
    experts_under_ddp,
    experts_under_fsdp,
    an_unequal_split_of_experts_raises,
    context_parallel_attention,
    context_parallel_attention_with_hidden_keys,
    context_parallel_attention_in_subgroups,
    context_parallel_work_is_balanced,
]
NEED_SEVERAL_RANKS = [
    attention_gathers_what_does_not_split,
    fp8_layers,
    two_mesh_dimensions,
    experts_under_ddp,
    experts_under_fsdp,
    an_unequal_split_of_experts_raises,
    context_parallel_attention_with_hidden_keys,
    context_parallel_attention_in_subgroups,
    context_parallel_work_is_balanced,
]


def checks_for(ranks):
    return [check for check in CHECKS if ranks > 1 or check not in NEED_SEVERAL_RANKS]


def gather_from_gpu(tensor, ranks, group):
    """In place of DTensor's own, for which gloo takes a GPU's memory for the host's."""
    group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    parts = [tensor.new_empty(tensor.shape) for _ in range(ranks)]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts)


def run_rank(rank, device, backend, ranks, folder):
    torch.set_num_threads(1)
    RANK.folder = Path(folder)
    if device == "cuda":
        RANK.device, RANK.dtype = device, torch.float16
        torch.cuda.set_device(0)
    if (device, backend) == ("cuda", "gloo"):
        torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", gather_from_gpu)
    store, timeout = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group(backend, store, timeout, ranks, rank)
    dtensor.register()
    failures = {}
    for check in checks_for(ranks):
        torch.manual_seed(0)
        print(rank, check.__name__, flush=True)  # a crash leaves no other trace
        try:
            check()
        except (Exception, pytest.fail.Exception):
            failures[check.__name__] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device, backend, ranks, folder = sys.argv[1:]
    # Forking spares each rank the imports, but CUDA does not survive it.
    torch.multiprocessing.start_processes(
        run_rank,
        (device, backend, int(ranks), folder),
        int(ranks),
        start_method="fork" if device == "cpu" else "spawn",
    )
