"""The life cycle of a kernel: the command line, kernel lists, the cache and its accidents."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import torch_hopper
from torch_hopper.aot import kernel_list, loader, store, toolchain
from torch_hopper.specs.attention import AttentionForward, AttentionMerge
from torch_hopper.specs.gemm import SplitSum
from torch_hopper.specs.sets import SETS

SPEC = SplitSum("float16")
needs_compiler = pytest.mark.compiler


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and no kernels anywhere else."""
    for name in ("TORCH_HOPPER_KERNELS", "TORCH_HOPPER_JIT", "TORCH_HOPPER_RECORD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "BUNDLED", tmp_path / "bundled")
    loader.load.cache_clear()
    yield store.cache_folder()
    loader.load.cache_clear()


def command(*arguments, **options):
    arguments = [sys.executable, "-m", "torch_hopper", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)


@needs_compiler
def test_a_missing_kernel_is_compiled_once_with_one_line(cache, caplog):
    for _ in range(2):
        assert callable(loader.load(SPEC))
        loader.load.cache_clear()
    assert len(caplog.records) == 1
    assert [path.name for path in cache.glob("*.so")] == [store.library_name(SPEC)]
    assert "cutlass" not in sys.modules


@needs_compiler
def test_eight_processes_on_a_cold_cache_compile_once(cache, tmp_path, monkeypatch):
    linker, calls = tmp_path / "cc", tmp_path / "calls"
    linker.write_text(f'#!/bin/sh\necho >> {calls}\nexec cc "$@"\n')
    linker.chmod(0o755)
    monkeypatch.setenv("CC", str(linker))
    program = (
        "from torch_hopper.aot import loader, store; from torch_hopper.specs.gemm import SplitSum;"
        f"store.BUNDLED = store.cache_folder(); loader.load({SPEC!r})"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(8)]
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert calls.read_text() == "\n"


@needs_compiler
def test_a_truncated_library_is_named_or_rebuilt(cache, monkeypatch):
    library = cache / store.library_name(SPEC)
    loader.build([SPEC], cache)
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
    assert sorted(path.suffix for path in folder.glob("[!.]*")) == [".cubin", ".ptx", ".so", ".so"]
    folder.chmod(0o555)
    monkeypatch.setenv("TORCH_HOPPER_KERNELS", str(folder))
    assert callable(loader.load(SPEC))
    assert not cache.exists()
    assert f"{folder}: 1 kernels" in command("info").stdout


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_calls_are_recorded_without_a_gpu(cache, tmp_path, monkeypatch, device):
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    q = torch.zeros(1, 9, 2, 72, device=device, dtype=torch.float16, requires_grad=True)
    for _ in range(2):
        torch_hopper.fmha(q, q, q, softcap=5.0).sum().backward()
    kinds = [spec.kind for spec in kernel_list.read(tmp_path / "list")]
    assert kinds == ["fmha_forward", "fmha_backward", "fmha_backward"]
    assert kernel_list.read(tmp_path / "list")[0] == AttentionForward(
        "float16", 96, 96, softcap=True
    )


def test_every_spec_survives_a_list_and_has_its_own_name():
    specs = SETS["all"]()
    assert [
        kernel_list.decode(json.loads(json.dumps(kernel_list.encode(s)))) for s in specs
    ] == specs
    assert len(set(map(store.library_name, specs))) == len(specs)
    assert set(SETS["core"]()) < set(specs)


def test_a_list_of_version_1_opens_however_it_was_saved(tmp_path):
    path = tmp_path / "list"
    path.write_bytes(
        b'\xef\xbb\xbf{"version": 1, "kind": "fmha_merge", "dtype": "float16"}\r\n\r\n'
    )
    assert kernel_list.read(path) == [AttentionMerge("float16")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 1"),
        ('{"version": 2, "kind": "fmha_merge"}', "version is 2"),
        ('{"version": 1, "kind": "conv"}', "kind is 'conv'"),
        ('{"version": 1, "kind": "fmha_merge", "dtype": "int8"}', "dtype is 'int8'"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, line, message):
    (tmp_path / "list").write_text(line)
    with pytest.raises(store.KernelError, match=message):
        kernel_list.read(tmp_path / "list")


def test_a_name_depends_on_the_spec_and_its_own_family_alone(tmp_path, monkeypatch):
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
