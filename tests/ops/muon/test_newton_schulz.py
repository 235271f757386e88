"""`newton_schulz` against fp64, beside the same iteration in plain bf16."""

import pytest
import torch

import torch_hopper
from tests.support.accuracy import randn
from torch_hopper.ops.muon import iteration
from torch_hopper.specs.muon.kernels import runs_of

USUAL = 3.4445, -4.775, 2.0315
STEEP = [
    (4.08, -6.89, 2.93),
    (3.95, -6.3, 2.64),
    (3.74, -5.59, 2.3),
    (2.88, -3.14, 1.2),
    (2.84, -3.05, 1.2),
]


def plain(x, steps=(USUAL,) * 5):
    if x.shape[-2] > x.shape[-1]:
        return plain(x.mT, steps).mT
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def assert_as_close_as_plain(actual, x, steps=(USUAL,) * 5):
    """Over the batch, since a single matrix may be lucky in the rounding of its norm."""
    assert (actual.shape, actual.dtype) == (x.shape, x.dtype) and actual.is_contiguous()
    actual, x = (t.cpu().reshape(-1, *x.shape[-2:]) for t in (actual, x))
    exact = plain(x.double(), steps)
    ours, theirs = ((y - exact).norm(dim=(1, 2)) for y in (actual, plain(x.bfloat16(), steps)))
    assert ours.norm() <= 1.25 * theirs.norm()
    assert (ours <= 2 * theirs + 2**-8 * exact.norm(dim=(1, 2))).all()


def hard_matrices(rows, columns):
    """Spectra that fall slowly, quickly and at once; a spike; uneven rows; uneven columns."""
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    size, noise = len(right), torch.randn(rows, columns)
    ranks = torch.arange(1.0, size + 1)
    spectra = torch.logspace(0, -2, size), torch.logspace(0, -6, size), ranks**-2, ranks <= 1
    uneven = noise / torch.arange(1, rows + 1)[:, None], noise / torch.arange(1, columns + 1)
    return torch.stack([*(left * values @ right for values in spectra), noise + 1, *uneven])


@pytest.mark.parametrize("shape", [(64, 64), (40, 136), (136, 40)], ids=str)
def test_ill_conditioned_matrices(kernel_device, shape):
    check_each_hard_matrix(kernel_device, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(520, 520), (384, 1024), (1500, 300)], ids=str)
def test_large_ill_conditioned_matrices(shape):
    check_each_hard_matrix("cuda", shape)


@pytest.mark.parametrize("steps", [3, 6])
def test_few_rows_in_a_multiple_of_three_steps(kernel_device, steps):
    x = randn(4, 4, 64, device=kernel_device)
    assert_as_close_as_plain(torch_hopper.newton_schulz(x, steps=steps), x, (USUAL,) * steps)


def check_each_hard_matrix(device, shape):
    x = hard_matrices(*shape).to(device, torch.bfloat16)
    assert_as_close_as_plain(torch_hopper.newton_schulz(x), x)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 2, 21, 19), torch.bfloat16),
        ((3, 50, 13), torch.float32),
        ((2, 24, 72), torch.float16),
        ((2, 24, 24), torch.float32),
        ((4, 1, 9), torch.bfloat16),
        ((4, 9, 1), torch.bfloat16),
        ((8, 9000), torch.bfloat16),
    ],
    ids=str,
)
def test_sizes_and_dtypes(kernel_device, shape, dtype):
    x = randn(*shape, device=kernel_device, dtype=dtype)
    before = x.clone()
    assert_as_close_as_plain(torch_hopper.newton_schulz(x), x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("steps", [STEEP, [USUAL], [(1.875, -1.25, 0.375)] * 8], ids=len)
def test_coefficients_for_each_step(kernel_device, steps):
    x = hard_matrices(16, 48)[:3].to(kernel_device, torch.bfloat16)
    out = torch_hopper.newton_schulz(x, coefficients=steps, steps=len(steps))
    assert_as_close_as_plain(out, x, steps)


@pytest.mark.parametrize("columns", [16, 40])
def test_each_matrix_has_its_own_norm(kernel_device, columns):
    x = randn(16, columns, device=kernel_device)
    scaled = torch.stack([x, x * 2.0**50, x * 2.0**-50, 0 * x, torch.nan * x])
    out = torch_hopper.newton_schulz(scaled, eps=0.0)
    assert torch.equal(out[0], out[1]) and torch.equal(out[0], out[2])
    assert not out[3].any() and out[4].isnan().all()


def test_a_norm_below_eps(kernel_device):
    x = randn(2, 16, 40, device=kernel_device) * 1e-12
    assert_as_close_as_plain(torch_hopper.newton_schulz(x), x)


def test_no_steps_only_normalise(kernel_device):
    x = randn(8, 24, device=kernel_device, dtype=torch.float32)
    torch.testing.assert_close(torch_hopper.newton_schulz(x, steps=0), x / x.norm())


def test_chunks_change_nothing(kernel_device, monkeypatch):
    x = randn(3, 16, 40, device=kernel_device)
    whole = torch_hopper.newton_schulz(x, steps=2)
    monkeypatch.setattr(iteration, "WORKSPACE_BYTES", 6000)
    assert torch.equal(torch_hopper.newton_schulz(x, steps=2), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1024, 1024), (768, 1024), (1001, 515)], ids=str)
def test_the_workspace_is_bounded(monkeypatch, shape):
    monkeypatch.setattr(iteration, "WORKSPACE_BYTES", 2**27)
    x = torch.randn(100, *shape, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(6):  # the last ones are replays
        torch_hopper.newton_schulz(x)
    assert torch.cuda.max_memory_allocated() - before <= x.nbytes + 1.1 * 2**27


def test_a_wide_matrix_is_touched_only_where_a_run_ends():
    assert list(map(len, runs_of([USUAL] * 5, 768, 2048))) == [2, 3]
    assert list(map(len, runs_of([USUAL] * 5, 2048, 2048))) == [1] * 5


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8,), {}, "shape of x"),
        ((8, 8), {"coefficients": (1.0, 2.0)}, "one triple"),
        ((8, 8), {"coefficients": [USUAL] * 4}, "one for each of 5 steps"),
        ((8, 8), {"coefficients": (1.0, 2.0, torch.nan)}, "finite"),
        ((8, 8), {"steps": -1}, "steps is -1"),
        ((8, 8), {"eps": -1.0}, "eps is -1"),
    ],
)
def test_bad_arguments_are_refused(device, shape, options, message):
    with pytest.raises(ValueError, match=message):
        torch_hopper.newton_schulz(randn(*shape, device=device), **options)
