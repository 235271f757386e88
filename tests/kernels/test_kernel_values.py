"""Every kind of kernel, and every part, is reached by a test of its values."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_hopper
from tests import op_sweep
from tests.emulator import emulating
from tests.ops.test_every_op import KERNELS, assert_follows_reference
from tests.support import random_calls
from tests.support.accuracy import randn, run_with_gradients
from tests.support.attention_cases import qkv
from tests.support.samples import SAMPLES, gated_delta_rule, leaves, mamba2_scan
from torch_hopper.aot import kernel_list
from torch_hopper.ops.blocks import projections
from torch_hopper.specs.families import PART_TYPES, SPEC_TYPES

hopper = torch.ops.hopper


def long_attention(device, dtype, size):
    """The rules take one pass for it."""
    return hopper.fmha, qkv(device, 20, 900, (1, 1), batch=(1,)), {}


def long_gemm(device, dtype, size):
    """The rules split its K."""
    return hopper.gemm, [randn(8, 16_384, device=device), randn(16_384, 8, device=device)], {}


def activated_conv(device, dtype, size):
    args = leaves(device, dtype, (size, 3, 5), (16, 3, 3), (16,), (size, 16, 5))
    return hopper.conv, args, {"padding": [1], "activation": "silu"}


def few_rows(device, dtype, size):
    return hopper.linear, leaves(device, dtype, (3, 24), (720, 24)), {}


def short_rows(device, dtype, size):
    return hopper.linear, [randn(140_000, 8, device=device), randn(8, 8, device=device)], {}


def mlp(device, dtype, size):
    args = leaves(device, dtype, (size, 16), (48, 16), (16, 24))
    return torch_hopper.mlp, args, {"activation": "swiglu"}


def fp8_mlp(device, dtype, size):
    op, args, options = mlp(device, dtype, size)
    return op, args, options | {"fp8_recipe": "row"}


def fp8_mlp_of_whole_blocks(device, dtype, size):
    args = leaves(device, dtype, (size, 16), (512, 16), (16, 256))
    return torch_hopper.mlp, args, {"activation": "swiglu", "fp8_recipe": "tile"}


def gated_mlp(device, dtype, size):
    x, *weights = leaves(device, dtype, (size, 16), (24, 16), (24, 16), (16, 24))
    layers = [field for weight in weights for field in (weight, None, None, None, 1.0)]
    return lambda *args: hopper._gated_mlp(*args)[0], [x, None, "swiglu", True, *layers], {}


def gated_mlp_with_adapters(device, dtype, size):
    op, args, options = gated_mlp(device, dtype, size)
    for first in range(4, len(args), 5):
        width, in_features = args[first].shape
        args[first + 2 : first + 4] = leaves(device, dtype, (8, in_features), (width, 8))
    return op, args, options


def stacked_layers(device, dtype, size):
    def project(*args):
        with patch.object(projections, "prefers_stack", lambda *_: True):  # as at a larger size
            return hopper._project(*args)[0]

    x, *tensors = leaves(device, dtype, (size, 16), *[(256, 16), (8, 16), (256, 8)] * 2)
    layers = [[weight, None, down, up, 1.0] for weight, down, up in (tensors[:3], tensors[3:])]
    return project, [x, None, None, *layers[0], *layers[1], None, None, None, None, 1.0], {}


def gated_mlp_with_dropout(device, dtype, size):
    _, args, _ = gated_mlp_with_adapters(device, dtype, size)
    args.append(torch.tensor(7, device=device))
    return lambda *args: hopper._gated_mlp(*args, dropout_p=0.25)[0], args, {}


def gated_mlp_of_few_rows(device, dtype, size):
    return gated_mlp(device, dtype, 3)


def mlp_with_biases(device, dtype, size):
    x, *tensors = leaves(device, dtype, (size, 16), (24, 16), (24,), (16, 24), (16,))
    layers = [*tensors[:2], None, None, 1.0, *[None] * 4, 1.0, *tensors[2:], None, None, 1.0]
    return lambda *args: hopper._gated_mlp(*args)[0], [x, None, "gelu", True, *layers], {}


def flat_norms(device, dtype, size):
    x, weight = leaves(device, dtype, (1, size, 64), (32,))
    tables = [randn(size, 16, device=device) for _ in range(2)]
    args = [x, None, *tables, weight, *[None] * 5, [2, 1, 1], True]
    return hopper._joined_heads, args, {"is_flat": True, "has_full_tables": True}


def gated_branch(device, dtype, size):
    x, residual, gate, weight = leaves(device, dtype, *[(2, size, 16)] * 2, (2, 16), (16, 16))
    args = [x, residual, gate, None, None, weight, None, "none", True, False]
    return lambda *args: hopper._gated_branch(*args)[0], args, {}


def norm_then_add(device, dtype, size):
    args = [*leaves(device, dtype, (size, 16), (size, 16), (16,)), None]
    return hopper._norm_then_add, args, {"centred": False, "eps": 1e-6, "weight_offset": 0.0}


def fp8_linear_by_blocks(device, dtype, size):
    return hopper.fp8_linear, leaves(device, dtype, (size, 144), (40, 144)), {"recipe": "block"}


def fast_scaled_gemm(device, dtype, size):
    a, one = randn(size, 48, device=device, dtype=torch.float8_e5m2), torch.ones((), device=device)
    return hopper.scaled_gemm, [a, a.T, one, one], {"use_fast_accum": True, "activation": "relu"}


def muon_step(device, dtype, size):
    def step(weight, grad):
        weight.grad = grad
        torch_hopper.optim.Muon([weight], lr=1.0, ns_steps=1).step()
        return weight

    return step, [randn(size, 24, device=device) / 8 for _ in range(2)], {}


def adamw_step(device, dtype, size):
    def step(weight, grad):
        weight.grad = grad
        torch_hopper.optim.AdamW([weight], lr=0.1, max_grad_norm=1.0).step()
        return weight

    return step, muon_step(device, dtype, size)[1], {}


def long_delta_rule(device, dtype, size):
    """The rules split it."""
    op, args, options = gated_delta_rule(device, dtype, 780)
    return op, [x[:, :, :1].detach() for x in args[:5]], options


def keeping_delta_rule(device, dtype, size):
    _, args, options = gated_delta_rule(device, dtype, 9)
    return torch_hopper.gated_delta_rule, args, options


def decoding_delta_rule(device, dtype, size):
    op, args, options = gated_delta_rule(device, dtype, 1)
    return op, [x.detach() for x in args], options


def add_rows(device, dtype, size):
    def add(table, rows, tokens):
        hopper._add_rows_(table, rows, tokens, 1)
        return table

    tensors = [randn(count, 16, device=device, dtype=dtype) for count in (4, 9)]
    return add, [*tensors, torch.arange(9, device=device).int() % 3], {}


def mixer_rates(device, dtype, size):
    options = {"low": 0.0, "high": torch.inf, "multiplies": True}
    return hopper._mixer_rates, leaves(device, dtype, (size, 3), (3,), (3,)), options


def output_gate(device, dtype, size):
    return hopper._output_gate, leaves(device, dtype, *[(1, 3, 2, 8)] * 2), {}


def mamba2_decoding(device, dtype, size):
    op, args, options = mamba2_scan(device, dtype, 1)
    return op, [tensor.detach() for tensor in args], options


CASES = [
    *SAMPLES,
    mamba2_decoding,
    add_rows,
    mixer_rates,
    output_gate,
    long_attention,
    long_gemm,
    activated_conv,
    few_rows,
    short_rows,
    mlp,
    fp8_mlp,
    fp8_mlp_of_whole_blocks,
    gated_mlp,
    gated_mlp_with_adapters,
    gated_mlp_with_dropout,
    stacked_layers,
    mlp_with_biases,
    flat_norms,
    gated_branch,
    norm_then_add,
    fp8_linear_by_blocks,
    fast_scaled_gemm,
    muon_step,
    adamw_step,
    gated_mlp_of_few_rows,
    long_delta_rule,
    keeping_delta_rule,
    decoding_delta_rule,
]


def results_of(case, device, grads=None):
    torch.manual_seed(0)
    op, args, options = case("cpu", torch.bfloat16, 72)
    args, grads = tree_map_only(torch.Tensor, lambda t: t.to(device), (args, grads))
    return run_with_gradients(lambda *args: op(*args, **options), args, grads)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("where", KERNELS)
def test_the_kernels_agree_with_the_reference(where, case):
    *expected, grads = results_of(case, "cpu")
    with emulating() if where == "cpu" else torch.cuda.device(0):
        actual = results_of(case, where, grads)[:2]
    assert_follows_reference(case, actual, expected)


@pytest.mark.emulated
@pytest.mark.parametrize("call", [random_calls.moe, random_calls.project])
def test_a_sample_of_the_random_calls(call):
    assert not op_sweep.differences(call, seed=0)


def test_those_cases_reach_every_kind_and_every_part(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    for case in CASES:
        results_of(case, "cpu")
    specs = kernel_list.read(tmp_path / "list")
    assert {spec.kind for spec in specs} == set(SPEC_TYPES)
    parts = {part for family in PART_TYPES.values() for part in family.values()}
    assert {type(part) for spec in specs for part in spec.parts()} == parts
