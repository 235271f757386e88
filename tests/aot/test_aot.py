"""The life cycle of a kernel: the command line, kernel lists, the cache and its accidents."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torch_hopper
from torch_hopper.aot import builder, kernel_list, launcher, loader, on_demand, store, toolchain
from torch_hopper.runtime.recorder import Address
from torch_hopper.specs.attention.kernels import (
    AttentionForward,
    AttentionMerge,
    AttentionOverCache,
)
from torch_hopper.specs.attention.parts import Softcap
from torch_hopper.specs.gemm.kernels import SplitSum
from torch_hopper.specs.sets import SETS, likely_after

SPEC = SplitSum("float16")
WITH_VARIANT = AttentionOverCache("float16", 32, 32)
needs_compiler = pytest.mark.compiler


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and no kernels anywhere else."""
    for name in ("TORCH_HOPPER_KERNELS", "TORCH_HOPPER_JIT", "TORCH_HOPPER_RECORD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "BUNDLED", tmp_path / "bundled")
    loader.load.cache_clear()
    on_demand.stop()
    yield store.cache_folder()
    on_demand.stop()
    loader.load.cache_clear()


def command(*arguments, **options):
    arguments = [sys.executable, "-m", "torch_hopper", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)


@needs_compiler
def test_a_missing_kernel_is_compiled_once_with_one_line(cache, linker, tmp_path, caplog):
    (tmp_path / "hold").touch()  # or its variant, in the background, may finish first
    for _ in range(2):
        assert callable(loader.load(SPEC))
        loader.load.cache_clear()
    assert len(caplog.records) == 1
    assert [niceness for niceness, _ in linker()].count(os.nice(0)) == 1
    assert [path.name for path in cache.glob("*.so")] == [store.library_name(SPEC)]
    assert "cutlass" not in sys.modules


@needs_compiler
def test_a_launch_that_is_being_recorded_gets_its_kernel(cache):
    spec = replace(SPEC, out=SPEC.out._replace(address=Address(64, None)))
    assert callable(loader.load(spec))


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def are_found(specs):
    return all(store.find(store.library_name(spec)) for spec in specs)


@pytest.fixture
def linker(tmp_path, monkeypatch):
    """Notes each call's niceness and parent. A call in the background waits while `hold` exists."""
    script, calls = tmp_path / "cc", tmp_path / "calls"
    script.write_text(
        f"#!/bin/sh\necho $(nice) $PPID >> {calls}\n"
        f"while [ $(nice) != {os.nice(0)} -a -e {tmp_path}/hold ]; do sleep 0.05; done\n"
        'exec cc "$@"\n'
    )
    script.chmod(0o755)
    calls.touch()
    monkeypatch.setenv("CC", str(script))
    yield lambda: [tuple(map(int, line.split())) for line in calls.read_text().splitlines()]
    (tmp_path / "hold").unlink(missing_ok=True)


def rank(spec):
    """A process that loads a kernel, says so, and ends with its input. It spares torch's import."""
    program = f"""
import sys
sys.modules.update(torch=None, torch_hopper=type(sys)("torch_hopper"))
sys.modules["torch_hopper"].__path__ = [{str(store.PACKAGE)!r}]
from torch_hopper.aot import kernel_list, loader, store
store.BUNDLED = store.cache_folder()
loader.load(*kernel_list.decode({kernel_list.encode(spec)}))
print("loaded", flush=True)
sys.stdin.read()
"""
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe, text=True)


@needs_compiler
def test_four_processes_on_a_cold_cache_compile_once(cache, linker):
    ranks, following = [rank(WITH_VARIANT) for _ in range(4)], likely_after(WITH_VARIANT)
    eventually(lambda: are_found([WITH_VARIANT, *following]))
    assert [process.communicate()[0] for process in ranks] == ["loaded\n"] * 4
    assert [process.returncode for process in ranks] == [0] * 4
    nicenesses = sorted(niceness for niceness, _ in linker())
    assert nicenesses == [os.nice(0), *[min(os.nice(0) + 10, 19)] * len(following)]


@needs_compiler
@pytest.mark.parametrize("ending", [None, signal.SIGKILL], ids=["exit", "kill"])
def test_the_background_holds_up_neither_a_call_nor_the_end(
    cache, linker, tmp_path, monkeypatch, ending
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "hold").touch()
    with rank(WITH_VARIANT) as process:
        assert process.stdout.readline() == "loaded\n"
        eventually(lambda: len(linker()) > 1)
        if ending:
            process.send_signal(ending)
    assert process.returncode == -(ending or 0)
    eventually(lambda: not any(Path(f"/proc/{fork}").exists() for _, fork in linker()))
    eventually(lambda: not list(scratch.glob("torch_hopper*")))
    assert [path.name for path in cache.glob("[!.]*")] == [store.library_name(WITH_VARIANT)]


@needs_compiler
def test_a_later_run_finishes_the_variants(cache, caplog):
    builder.build([WITH_VARIANT], cache)
    loader.load(WITH_VARIANT)
    eventually(lambda: are_found(WITH_VARIANT.variants()))
    assert not caplog.records


@needs_compiler
def test_a_call_after_an_interrupt_or_a_dead_compiler_gets_its_kernel(cache, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builder.Compiler, "wait", interrupt)
        loader.load(SplitSum("float32"))
    assert callable(loader.load(SPEC))
    on_demand._compiler._server.kill()
    on_demand._compiler._server.wait()
    assert callable(loader.load(SplitSum("bfloat16")))


@needs_compiler
def test_a_kernel_that_does_not_compile_is_named_with_its_cause(cache):
    with pytest.raises(store.KernelError, match=r"(?s)gemm_split_sum-float64 failed.*KeyError"):
        builder.build([SplitSum("float64"), SPEC], cache)


@needs_compiler
def test_a_truncated_library_is_named_or_rebuilt(cache, monkeypatch):
    library = cache / store.library_name(SPEC)
    builder.build([SPEC], cache)
    os.truncate(library, library.stat().st_size // 2)
    with monkeypatch.context() as patch, pytest.raises(store.KernelError, match="is damaged"):
        patch.setenv("TORCH_HOPPER_JIT", "0")
        loader.load(SPEC)
    assert callable(loader.load(SPEC))
    assert store.is_whole(library)


def test_a_cache_that_cannot_be_written(cache, tmp_path):
    (tmp_path / "cache").touch()  # unlike a read-only folder, this stops root too
    with pytest.raises(store.KernelError, match=f"(?s){SPEC.label}.*torch_hopper build"):
        loader.load(SPEC)


def test_no_compiler(cache, monkeypatch):
    monkeypatch.setattr(toolchain, "installed_compiler_version", lambda: None)
    with pytest.raises(store.KernelError, match=f"{SPEC.label}.*not installed"):
        loader.load(SPEC)


@needs_compiler
def test_no_linker(cache, monkeypatch):
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(store.KernelError, match="absent-cc is not found"):
        loader.load(SPEC)


@needs_compiler
def test_the_error_gives_a_command_whose_folder_works_read_only(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOPPER_JIT", "0")
    with pytest.raises(store.KernelError, match="TORCH_HOPPER_JIT is 0") as error:
        loader.load(SPEC)
    line = str(error.value).splitlines()[-1].replace("python", sys.executable, 1)
    report = subprocess.check_output(
        f"{line} --standalone --keep-ir", shell=True, cwd=tmp_path, text=True
    )
    assert "0 bytes spilled" in report
    folder = tmp_path / "DIR"
    count, suffixes = len(SPEC.variants()), Counter(path.suffix for path in folder.glob("[!.]*"))
    assert suffixes == {".cubin": count, ".ptx": count, ".so": count + 2}
    folder.chmod(0o555)
    monkeypatch.setenv("TORCH_HOPPER_KERNELS", str(folder))
    assert callable(loader.load(SPEC))
    assert callable(launcher.load.__wrapped__())
    assert not cache.exists()
    assert f"{folder}: {count} kernels" in command("info").stdout


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_calls_are_recorded_without_a_gpu(cache, tmp_path, monkeypatch, device):
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    q = torch.zeros(1, 9, 2, 80, device=device, dtype=torch.float16, requires_grad=True)
    for _ in range(2):
        torch_hopper.fmha(q, q, q, softcap=5.0).sum().backward()
    kinds = [spec.kind for spec in kernel_list.read(tmp_path / "list")]
    assert kinds == ["fmha_forward", "fmha_backward", "fmha_backward"]
    assert kernel_list.read(tmp_path / "list")[0] == AttentionForward(
        "float16", 96, 96, (Softcap(),)
    )


def test_every_spec_has_its_own_name():
    specs = SETS["all"]()
    assert len(set(map(store.library_name, specs))) == len(specs)
    assert set(SETS["core"]()) < set(specs)


def test_a_name_depends_on_the_spec_and_its_family_alone(tmp_path, monkeypatch):
    def names():
        store._source_digest.cache_clear()
        return [store.library_name(spec) for spec in (SPEC, AttentionMerge("float16"))]

    with monkeypatch.context() as patch:
        patch.setattr(store, "PACKAGE", tmp_path)
        before = names()
        (tmp_path / "kernels/gemm").mkdir(parents=True)
        (tmp_path / "kernels/gemm/edited.py").write_text("pass")
        assert [old == new for old, new in zip(before, names(), strict=True)] == [False, True]
    assert names()[0] != store.library_name(replace(SPEC, out_dtype="float32"))
