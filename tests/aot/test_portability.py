"""A library runs on other machines: other CPUs, drivers and versions of the DSL."""

import ctypes
import os
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import tvm_ffi

from tests.kernels.spills import tolerated_bytes
from tests.support.compiling import compiled, one_of_each
from torch_hopper.aot import (
    builder,
    driver_version,
    dsl_runtime,
    launcher,
    loader,
    resources,
    store,
    toolchain,
)
from torch_hopper.runtime.hardware import cubin_of
from torch_hopper.specs.families import SPEC_TYPES
from torch_hopper.specs.gemm.kernels import SplitSum

ROOT = Path(__file__).parents[2]
BASELINES = {"x86_64": "generic64+ibt+nop", "aarch64": "armv8-a"}
"""For the assembler. The two extensions are instructions that older CPUs skip."""
needs_compiler = pytest.mark.compiler


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def specs():
    return one_of_each(attrgetter("kind"))


@pytest.fixture(scope="module")
def libraries(specs):
    return compiled(specs.values())


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    dsl_runtime.build_standalone(folder)
    return folder / dsl_runtime.STANDALONE


def beyond_the_baseline(library):
    """The assembler's complaints about its instructions, when it is held to the oldest CPU."""
    listing = output("objdump", "-d", "--no-show-raw-insn", "--no-addresses", library)
    lines = {line.partition("# <")[0] for line in listing.splitlines() if line.startswith("\t")}
    assert lines
    done = subprocess.run(
        ["as", f"-march={BASELINES[store.ARCHITECTURE]}", "-o", f"{library}.check"],
        input="".join(f"{line}\n" for line in lines if "<" not in line),
        capture_output=True,
        text=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    Path(f"{library}.check").unlink(missing_ok=True)
    return re.findall(r".*not support.*", done.stderr)


@needs_compiler
def test_the_check_finds_newer_instructions(tmp_path):
    source, library = tmp_path / "new.s", tmp_path / "new.so"
    newer = {
        "x86_64": "vzeroupper; popcnt %eax, %eax",
        "aarch64": ".arch armv8.1-a; swp w0, w1, [x2]; cas w0, w1, [x2]",
    }
    source.write_text(f"{newer[store.ARCHITECTURE]}\n")
    toolchain.link(library, source)
    assert len(beyond_the_baseline(library)) == 2


@needs_compiler
@pytest.mark.parametrize("kind", SPEC_TYPES)
def test_a_kernel_loads_does_not_spill_and_suits_the_oldest_cpu(
    specs, libraries, monkeypatch, kind
):
    spec, library = specs[kind], libraries[specs[kind]]
    assert beyond_the_baseline(library) == []
    assert resources.read(library.with_suffix(".cubin")).spilled_bytes <= tolerated_bytes(spec)
    monkeypatch.setenv("TORCH_HOPPER_JIT", "0")
    with pytest.raises(TypeError, match="Expects"):
        loader.load(spec)()


@needs_compiler
def test_a_kernels_symbol_is_its_name_in_a_profiler(libraries):
    for spec, library in libraries.items():
        symbols = output(
            "readelf", "--syms", "--wide", library.with_suffix(".cubin"), stderr=subprocess.DEVNULL
        )
        assert re.findall(r" FUNC +GLOBAL .* (\S+)$", symbols, re.MULTILINE) == [spec.profiler_name]


@needs_compiler
def test_a_library_holds_its_whole_cubin(libraries, monkeypatch):
    monkeypatch.setenv("TORCH_HOPPER_JIT", "0")
    for spec, library in libraries.items():
        assert cubin_of(spec).startswith(library.with_suffix(".cubin").read_bytes())


@needs_compiler
def test_the_launcher_builds_loads_and_suits_the_oldest_cpu(tmp_path):
    library = launcher.build(tmp_path)
    assert beyond_the_baseline(library) == []
    run, aligned = tvm_ffi.load_module(str(library))["run"], 4096
    assert [run([[], 0, 0, 1, 0, 0], at) for at in (aligned, aligned + 2)] == [False, True]
    read = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))(lambda out: out.__setitem__(0, 7))
    reader = ctypes.cast(read, ctypes.c_void_p).value
    assert [run([[], 0, 0, 0, reader, context]) for context in (7, 8)] == [False, True]


@needs_compiler
def test_the_standalone_runtime_suits_the_oldest_cpu(standalone):
    assert beyond_the_baseline(standalone) == []


@needs_compiler
def test_both_runtimes_define_what_the_kernels_call(libraries, standalone):
    def symbols(which, *files):
        return set(re.findall(r" [TUW] (\w+)$", output("nm", "-D", which, *files), re.MULTILINE))

    called = symbols("--undefined-only", *libraries.values())
    called = {name for name in called if not name.startswith("TVMFFI")}
    assert "_cudaLaunchKernelEx" in called
    for library in (dsl_runtime.locate(), standalone):
        assert called - symbols("--defined-only", library) == set()


def name_with(monkeypatch, module, attribute, value):
    with monkeypatch.context() as patch:
        patch.setattr(module, attribute, value)
        store._source_digest.cache_clear()
        name = store.library_name(SplitSum("float32"))
    store._source_digest.cache_clear()
    return name


def test_a_name_depends_on_the_architecture_and_not_on_the_dsl(monkeypatch):
    assert len({name_with(monkeypatch, store, "ARCHITECTURE", name) for name in BASELINES}) == 2
    versions = (lambda: "4.8.0", lambda: "4.9.0", lambda: None)
    names = {name_with(monkeypatch, toolchain, "installed_compiler_version", v) for v in versions}
    assert len(names) == 1


def test_building_and_running_accept_the_same_versions():
    project = (ROOT / "pyproject.toml").read_text()
    assert project.count(f'"{toolchain.COMPILER}{toolchain.COMPILER_VERSIONS}"') == 2
    oldest = set(re.findall(r'"([\w-]+)>=([\d.]+),<[\d.]+",', project))
    assert len(oldest) == 2
    assert all(f"{name}=={version}" in (ROOT / ".ci/run").read_text() for name, version in oldest)


@pytest.mark.parametrize("version", ["4.7.1", "4.10.0"])
def test_an_untested_dsl_is_refused(monkeypatch, version):
    monkeypatch.setattr(toolchain, "installed_compiler_version", lambda: version)
    with pytest.raises(store.KernelError, match=f">=4.8.0.*version {version} is installed"):
        builder.Compiler()


def test_an_old_driver_is_refused_before_anything_compiles(monkeypatch):
    monkeypatch.setattr(driver_version, "installed", lambda: (12, 4))
    monkeypatch.setattr(loader, "find", None)
    with pytest.raises(store.KernelError, match=r"supports CUDA 12\.4.*CUDA 12\.8.*driver 570"):
        loader.load.__wrapped__(SplitSum("float32"))


def test_a_kernel_for_cuda_13_needs_its_driver(monkeypatch, tmp_path):
    library = tmp_path / "kernel.so"
    library.write_bytes(b"host code" + bytes.fromhex("7f454c46020101410800"))
    monkeypatch.setattr(driver_version, "installed", lambda: (12, 9))
    monkeypatch.setattr(loader, "find", lambda _: library)
    with pytest.raises(store.KernelError, match=r"CUDA 12\.9.*kernel\.so needs.*driver 580"):
        loader.load.__wrapped__(SplitSum("float32"))


@needs_compiler
def test_info_names_an_old_driver(tmp_path):
    source = tmp_path / "driver.c"
    source.write_text("int cuDriverGetVersion(int *version) { *version = 12020; return 0; }")
    toolchain.link(tmp_path / "libcuda.so.1", "-fPIC", source)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    report = output(sys.executable, "-m", "torch_hopper", "info", env=environment)
    assert "driver: for CUDA 12.2\n" in report
    assert "problem: the NVIDIA driver is too old: it supports CUDA 12.2" in report


@pytest.mark.gpu
def test_the_real_driver_tells_its_version():
    assert driver_version.OLDEST <= driver_version.installed() < (99, 0)
