"""Each operation on register tiles, by the kernels in `samples/tiles.py`."""

import operator
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.emulator import Machine
from tests.kernels.samples import Sample, join_kernels
from torch_hopper.aot import resources
from torch_hopper.specs.arguments import packer
from torch_hopper.specs.base import HALVES

pytestmark = pytest.mark.emulated
WIDTHS = [16, 64, 96]
"""Each has its own swizzle."""
ROWS = torch.arange(64.0)[:, None]


def run(program, inputs, count, dtype="bfloat16"):
    join_kernels()
    machine, columns = Machine(), inputs.shape[-1]
    with machine.memory.watching():
        outputs = inputs.new_empty(count, 64, columns)
        spec = Sample(program, columns, dtype, inputs=inputs.data_ptr(), outputs=outputs.data_ptr())
    machine.load(spec)(None, *packer(spec)(spec))
    return outputs


def check(program, inputs, expected, dtype="bfloat16"):
    actual = run(program, inputs, len(expected), dtype)
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=0, equal_nan=True)


def integers(count, columns, largest=100):
    """Their sums are exact in any order."""
    return torch.randint(-largest, largest + 1, (count, 64, columns)).float()


def test_arithmetic_broadcasts():
    a, b = inputs = torch.randn(2, 64, 24)
    columns = torch.arange(24.0)
    on_tiles = [a + b, a - b, a * b, -a, 1 + a, 1 - a, 2 * a, a.maximum(b)]
    check("arithmetic", inputs, [*on_tiles, a * (2 * ROWS), columns**2 - a, ROWS - columns])


@pytest.mark.parametrize("width", [24, 72])
def test_masks_by_row_and_column(width):
    inputs, columns = torch.randn(2, 64, width), torch.arange(width)
    inputs[0, 3, 20], inputs[0, 50, 2] = torch.inf, torch.nan
    a, b = inputs.clone()
    comparisons = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
    expected = [a.where(compare(ROWS, columns), b) for compare in comparisons]
    expected += [triangle(diagonal) for diagonal in (0, -1, 19) for triangle in (a.tril, a.triu)]
    exists = (ROWS < 37) & (columns < 10)
    check("masks", inputs, [*expected, a.where(exists, 0)])
    torch.testing.assert_close(inputs[0], b.where(exists, a), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_reductions_and_vectors_in_shared_memory(width):
    inputs = integers(1, width)
    a, by_warp = inputs[0], inputs.view(4, 16, width)
    vectors = [
        a.sum(1, keepdim=True),
        a.amax(1, keepdim=True),
        by_warp.amax(1).repeat_interleave(16, 0),
        a.sum(0),
        by_warp.sum(1).view(-1, 1)[:64],
    ]
    check("reductions", inputs, [a - vector for vector in vectors])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", WIDTHS)
def test_shared_memory_gives_a_tile_back_rounded(width, dtype):
    inputs = torch.randn(1, 64, width)
    check("round_trips", inputs, [inputs[0].to(getattr(torch, dtype)).float()] * 2, dtype)


def test_a_load_or_a_store_transposes():
    inputs = integers(1, 64)
    check("transposes", inputs, [inputs[0].T] * 2)


@pytest.mark.parametrize(("width", "dtype"), [(16, "bfloat16"), (64, "float16"), (96, "bfloat16")])
def test_products_of_every_kind_of_operand(width, dtype):
    a, b, c = inputs = integers(3, width, largest=1)
    product = a @ b.T @ c
    check("products", inputs, [product, product, a + 3 * product], dtype)


def test_a_chunk_of_the_delta_rule_follows_its_recurrence():
    q, k, v, state = torch.randn(4, 64, 64)
    k = torch.nn.functional.normalize(k, dim=1)
    log_decay, beta = -0.1 * torch.rand(64, 1), 2 * torch.rand(64, 1)
    inputs = torch.stack(torch.broadcast_tensors(q, k, v, state, log_decay.cumsum(0), beta))
    out = torch.empty(64, 64)
    for token in range(64):
        state = state * log_decay[token].exp2()
        state = state + beta[token] * k[token].outer(v[token] - k[token] @ state)
        out[token] = q[token] @ state
    for actual, expected in zip(run("delta_rule", inputs, 2), (out, state), strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


COMPILE = """
import sys
from pathlib import Path
from tests.kernels.samples import Sample, join_kernels
from torch_hopper.aot.worker import compile_object
join_kernels()
for folder in map(Path, sys.argv[1:]):
    compile_object(Sample(folder.name, 64, "bfloat16"), folder, keep_ir=True)
"""


@pytest.mark.compiler
def test_the_dsl_compiles_every_operation_without_spills(tmp_path, monkeypatch):
    programs = "arithmetic", "masks", "reductions", "transposes", "products", "delta_rule"
    folders = [tmp_path / program for program in programs]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    subprocess.run([sys.executable, "-c", COMPILE, *folders], check=True)
    cubins = tmp_path.glob("*/*.cubin")
    spills = {cubin.parent.name: resources.read(cubin).spilled_bytes for cubin in cubins}
    assert spills == dict.fromkeys(programs, 0)
