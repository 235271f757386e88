"""Kernels are compositions of parts: what is refused, and what composes beyond the ops."""

import json
import re
from dataclasses import replace

import pytest
import torch

from tests.emulator import emulating
from tests.support.accuracy import randn
from tests.support.imports import reached
from torch_hopper.aot import kernel_list, store
from torch_hopper.ops.gemm.launch import Operands
from torch_hopper.specs.arguments import bind, packer
from torch_hopper.specs.attention import kernels as attention
from torch_hopper.specs.attention import parts as attention_parts
from torch_hopper.specs.families import FAMILIES
from torch_hopper.specs.gemm import parts
from torch_hopper.specs.gemm.compositions import WEIGHT_GRADIENT, activated, dense, grouped
from torch_hopper.specs.sets import everything

HALF, E4M3 = "bfloat16", "float8_e4m3fn"
PLAIN, STORE = dense(HALF, HALF), parts.Store(HALF)


@pytest.mark.parametrize(
    ("spec", "rule"),
    [
        (replace(PLAIN, epilogue=()), "last step is an output"),
        (replace(PLAIN, epilogue=(STORE, parts.Bias())), "last step is an output"),
        (replace(PLAIN, epilogue=(parts.Bias(), parts.Bias(), STORE)), "listed twice"),
        (replace(PLAIN, epilogue=(parts.Step(), STORE)), "only names a kind"),
        (replace(PLAIN, epilogue=(parts.Activation("swiglu"), STORE)), "needs a gated loader"),
        (replace(PLAIN, b=parts.GatedLoader(HALF), epilogue=(STORE,)), "needs a gated activation"),
        (replace(PLAIN, b=parts.TmaLoader("float16")), "no such pair"),
        (replace(PLAIN, main_loop=parts.PromotingLoop()), "only 8-bit sums"),
        (replace(PLAIN, scheduler=parts.GroupedM()), "addend needs batches"),
        (replace(PLAIN, scheduler=parts.GroupedK(), epilogue=(STORE,)), "cannot be dense in K"),
        (replace(PLAIN, scheduler=parts.Listed(), epilogue=(parts.Bias(), STORE)), "only stores"),
        (replace(PLAIN, scheduler=parts.Bias()), "scheduler is Bias"),
        (replace(PLAIN, a=parts.GatherLoader(HALF)), "rows that groups divide"),
        (replace(PLAIN, tile="256x128"), "its tile must be"),
        (PLAIN.with_output(dtype="int32"), "only plain integer sums"),
        (dense(E4M3, HALF, (True, False)), "dense in K"),
        (attention.AttentionForward(HALF, 64, 128), "heads are"),
        (attention.AttentionForward(HALF, 128, 128, tall=True), "narrow heads"),
        (attention.AttentionBackward(HALF, 96, 96, gradients="qkv"), "share a pass"),
        (attention.AttentionForward(HALF, 64, 64, mask=attention_parts.GroupedBand()), "its mask"),
        (attention.AttentionOverCache(HALF, 64, 64, (attention_parts.Alibi(),)), "not positions"),
    ],
)
def test_a_combination_that_no_kernel_supports_is_refused(spec, rule):
    with pytest.raises(ValueError, match=rule):
        spec.validate()


def test_every_kernel_of_the_sets_is_valid_and_survives_a_list():
    for spec in everything():
        assert kernel_list.decode(json.loads(json.dumps(kernel_list.encode(spec)))) == [spec]
        assert re.fullmatch(r"hopper(_[a-z0-9]+)+", spec.profiler_name)
        assert len(spec.profiler_name) <= 90


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (activated(HALF, "swiglu"), "hopper_gemm_bf16_128x256_swiglu"),
        (
            grouped("float16", "float32", WEIGHT_GRADIENT),
            "hopper_gemm_fp16_fp32_128x256_tn_grouped_k",
        ),
        (attention.AttentionForward(HALF, 192, 128), "hopper_fmha_forward_bf16_192_128"),
        (attention.ScaledAttentionForward(E4M3, 64, 64), "hopper_scaled_fmha_e4m3_64"),
    ],
)
def test_a_name_in_a_profiler(spec, name):
    assert spec.profiler_name == name


def test_run_time_arguments_reach_the_kernel_by_name_and_leave_the_spec_as_it_is():
    given = replace(PLAIN, epilogue=(parts.Scale(alpha=3.0), *PLAIN.epilogue[1:]))
    given = given.with_output(matrix=parts.Matrix(4096, stride=64))
    bound = bind(PLAIN, packer(PLAIN)(given))
    assert (bound.epilogue[0].alpha, bound.output.matrix) == (3.0, (4096, 64, 0, 0))
    assert given == PLAIN and repr(given) == repr(PLAIN)


@pytest.mark.emulated
def test_steps_and_schedulers_compose_as_no_op_has_them():
    """A gated layer for each group of rows, and a step after the activation."""
    x, weight = randn(150, 72, device="cpu"), randn(2, 2, 40, 72, device="cpu")
    ends, steps = (
        torch.tensor([70, 150], dtype=torch.int32),
        (parts.Activation("swiglu"), parts.Scale(alpha=0.5)),
    )
    with emulating() as machine, machine.memory.watching():
        operands = Operands(x, weight[:, 0], k_dim=-1)
        matrix = operands.b.matrix._replace(half_stride=weight[0, 0].nbytes)
        operands.b = parts.GatedLoader(HALF, matrix=matrix)
        operands.scheduler = parts.GroupedM(offsets=ends.data_ptr())
        out = operands.compute(steps, [150], torch.bfloat16)
    gate, up = torch.cat(
        [
            rows.float() @ expert.float().mT
            for rows, expert in zip(x.split([70, 80]), weight, strict=True)
        ],
        1,
    )
    torch.testing.assert_close(out, (torch.nn.functional.silu(gate) * up / 2).bfloat16())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_library_is_named_after_all_the_sources_of_its_kernel(family):
    """Or a change to one would leave a stale library in use."""
    sources = store.sources(family)
    needed = reached(path for path in sources if path.name != "worker.py")
    assert {path for path in needed if path.name != "__init__.py"} - set(sources) == set()
