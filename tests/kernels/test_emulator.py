"""The CPU back end finds faults that are planted in the real kernels, and names their line."""

import importlib.machinery
import sys
from itertools import cycle
from pathlib import Path

import pytest
import torch

from tests.emulator import Fault, emulating, machine
from tests.kernels.test_crowded import tiles_per_fetch
from tests.ops.norm.test_norm import check as check_norm
from tests.support.accuracy import randn
from tests.support.attention_cases import check, hopper, qkv
from torch_hopper.runtime import tile_counters

pytestmark = pytest.mark.emulated


def gemm():
    a, b = (randn(n, 1096, device="cpu").round() for n in (200, 136))
    assert torch.equal(hopper.gemm(a, b.T), (a.float() @ b.float().T).bfloat16()), "the sums differ"


def gemm_with_addend():
    a, b, c = (randn(*shape, device="cpu") for shape in ((1000, 520), (520, 264), (1000, 264)))
    hopper.gemm(a, b, None, c)


def attention():
    check(*qkv("cpu", 70, 400, (1, 1), batch=(1,), grad=False))


def attention_backward():
    check(*qkv("cpu", 70, 70, (1, 1), batch=(1,)))


def norm():
    check_norm(
        "rms_norm", *(randn(*shape, device="cpu", grad=True) for shape in ((20, 2000), (2000,)))
    )


WRONG_VALUES = r"error .*, limit|the sums differ"
FAULTS = {
    "no wait for a stage": (
        gemm,
        "gemm/main_loops/main_loop.py",
        ("consumer.read.wait_full()", "consumer.read.stage"),
        r"(?s)before its wait.*gemm/(main_loops/main_loop|loaders/tma_loader).py:\d+",
    ),
    "no wait for an MMA": (
        attention,
        "attention/forward_steps.py",
        ("finish_scores(pending=int(has_previous))", "finish_scores(pending=2)"),
        r"(?s)a read before its wait: a WGMMA.*attention/(softmax|masks/band).py:\d+",
    ),
    "no wait for cp.async": (
        norm,
        "norm/slots.py",
        ("stages == pending + 1", "stages == pending + 9"),
        r"(?s)a read before its wait: a copy.*norm/slots.py:\d+",
    ),
    "a stage released early": (
        gemm,
        "gemm/main_loops/main_loop.py",
        ("wgmma.finish(pending=1)", "wgmma.finish(pending=9)"),
        r"(?s)a write before its wait.*gemm/loaders/tma_loader.py:\d+",
    ),
    "a barrier's count too high": (
        attention,
        "attention/forward.py",
        ("add_consumers(self.warps)", "add_consumers(self.warps + 1)"),
        r"(?s)a deadlock.*attention/loading.py:\d+",
    ),
    "a barrier's count too low": (
        attention,
        "attention/forward.py",
        ("add_consumers(self.warps)", "add_consumers(self.warps // 2)"),
        r"(?s)(before its wait|a deadlock).*attention/\w+.py:\d+",
    ),
    "a wrong phase": (
        gemm,
        "common/pipeline.py",
        ("self._parity ^ 1", "self._parity"),
        r"(?s)a deadlock.*common/pipeline.py:\d+",
    ),
    "a wrong count of bytes": (
        gemm,
        "gemm/gemm.py",
        ("self.b.expected_bytes)", "self.b.expected_bytes + 16)"),
        r"(?s)a deadlock.*main_loops/main_loop.py:\d+",
    ),
    "a turn never handed over": (
        attention,
        "attention/forward_steps.py",
        ("self.turns.hand_over()", "pass"),
        r"(?s)a deadlock.*barrier \d at.*attention/forward_steps.py:\d+",
    ),
    "a tail one too long": (
        attention,
        "attention/forward.py",
        ("(row < work.rows)", "(row <= work.rows)"),
        r"(?s)out of bounds.*attention/forward.py:\d+",
    ),
    "a tail one too short": (
        norm,
        "norm/rows.py",
        ("row < self.problem.rows,", "row < self.problem.rows - 1,"),
        r"(?s)element \[19, 0\].*never written.*norm/rows.py:\d+",
    ),
    "a store past shared memory": (
        norm,
        "norm/parameter_gradients.py",
        ("memory + 16 * thread", "memory + 16 * thread + 16"),
        r"(?s)out of bounds.*shared memory.*norm/parameter_gradients.py:\d+",
    ),
    "no proxy fence": (
        gemm,
        "common/writers.py",
        ("ptx.finish_shared_accesses()", "ptx.sync_warp()"),
        r"(?s)without a proxy fence.*common/writers.py:\d+",
    ),
    "a release before its loads": (
        gemm_with_addend,
        "gemm/steps/addend.py",
        ("ptx.finish_shared_accesses()", "ptx.sync_warp()"),
        r"(?s)TMA overwrites what a thread has loaded.*gemm/loaders/tma_loader.py:\d+",
    ),
    "no wait for the kernel before": (
        norm,
        "norm/forward.py",
        ("        await_earlier_kernels()\n", ""),
        r"(?s)before the wait for earlier kernels.*norm/forward.py:\d+",
    ),
    "an exit before the stores": (
        gemm,
        "gemm/gemm.py",
        ("            deferred()\n        tma.wait_sources_read()", "            deferred()"),
        "exits before the wait",
    ),
    "no barrier between warps": (
        norm,
        "norm/parameter_gradients.py",
        ("ptx.sync_threads()", "pass"),
        WRONG_VALUES,
    ),
    "a wrong swizzle": (
        gemm,
        "common/shared.py",
        ("row_offset >> 3", "row_offset >> 4"),
        WRONG_VALUES,
    ),
    "a mask one off": (
        attention_backward,
        "attention/masks/band.py",
        ("self.after + 1, work.columns)", "self.after + 1, work.columns - 1)"),
        WRONG_VALUES,
    ),
}


def forget_kernels():
    machine.trace.cache_clear()
    for name in [name for name in sys.modules if name.startswith("torch_hopper.kernels")]:
        del sys.modules[name]


@pytest.fixture
def plant(monkeypatch):
    def edit(file, old, new):
        loader = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def edited_code(self, name):
            if not self.path.endswith(f"kernels/{file}"):
                return get_code(self, name)
            source = Path(self.path).read_text()
            if source.count(old) != 1:
                raise LookupError(f"{file} holds {old!r} {source.count(old)} times")
            return compile(source.replace(old, new), self.path, "exec")

        monkeypatch.setattr(loader, "get_code", edited_code)

    forget_kernels()
    yield edit
    forget_kernels()


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(plant, name):
    run, file, change, report = FAULTS[name]
    plant(file, *change)
    with emulating(), pytest.raises(AssertionError, match=report) as found:
        run()
    assert isinstance(found.value, Fault) == (report != WRONG_VALUES)


RACE = r"(?s)a race: before the wait for earlier kernels.*common/dynamic_scheduler.py:\d+"


def gemms_with_counters(monkeypatch, counters, between=lambda: None):
    """Three on one stream, which has a ring of so many tile counters, or the usual one."""
    monkeypatch.setattr(tile_counters, "cycle", lambda ring: cycle(ring[:counters]))
    a = randn(72, 72, device="cpu")
    with emulating(), tiles_per_fetch(1):
        for _ in range(3):
            hopper.linear(a, a)
            between()


def releases_before_its_wait():
    x = randn(8, 72, device="cpu")
    hopper.linear(x, x)


def releases_after_its_wait():
    x = randn(8, 72, device="cpu")
    hopper.rms_norm(x, x[0])


@pytest.mark.parametrize("between", [lambda: None, releases_before_its_wait])
def test_a_ring_of_one_tile_counter_is_found(monkeypatch, between):
    gemms_with_counters(monkeypatch, None, between)
    with pytest.raises(Fault, match=RACE):
        gemms_with_counters(monkeypatch, 1, between)


def test_kernels_that_cannot_overlap_may_share_a_tile_counter(monkeypatch):
    gemms_with_counters(monkeypatch, 1, releases_after_its_wait)


def test_an_early_release_by_a_kernel_with_a_tile_counter_is_found(monkeypatch, plant):
    gemms_with_counters(monkeypatch, 2)
    forget_kernels()
    plant("gemm/schedulers/scheduler.py", "when(~dynamic_scheduler.is_dynamic)", "when(True)")
    with pytest.raises(Fault, match=RACE):
        gemms_with_counters(monkeypatch, 2)


@pytest.mark.parametrize("run", [gemm, attention, attention_backward, norm])
@pytest.mark.parametrize(
    "gpu", [{"seed": 1}, {"held": 2}, {"starts_late": True, "sms": 2}], ids=str
)
def test_sound_kernels_pass_in_any_order_and_on_few_sms(run, gpu):
    with emulating(**gpu) as emulated:
        run()
    assert emulated.launched
