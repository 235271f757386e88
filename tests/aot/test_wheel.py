"""Builds the wheel from a copy of the sources whose `core` set is cut down to two kernels."""

import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SMALL_CORE = """
def core():
    from .attention.kernels import AttentionMerge, AttentionRounding
    return [AttentionMerge("bfloat16"), AttentionRounding("bfloat16", 64)]
"""
FINDS_KERNELS = """
from torch_hopper.aot import launcher, store
from torch_hopper.specs.sets import core
print(*(store.find(store.library_name(spec)) for spec in core()))
print(store.find(launcher.library_name()))
"""

pytestmark = [
    pytest.mark.compiler,
    pytest.mark.skipif(not find_spec("nvidia_cutlass_dsl"), reason="needs the CuTe DSL"),
]


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "sources"
    unwanted = shutil.ignore_patterns("__pycache__", "compiled")
    shutil.copytree(ROOT / "torch_hopper", folder / "torch_hopper", ignore=unwanted)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    with (folder / "torch_hopper/specs/sets.py").open("a") as sets:
        sets.write(SMALL_CORE)
    return folder


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(hook, sources):
    without_torch = "import sys; sys.modules['torch'] = None"
    python(
        f"{without_torch}; from setuptools import build_meta; build_meta.{hook}('dist')", sources
    )
    (wheel,) = (sources / "dist").glob("*.whl")
    return wheel


def test_the_wheel_holds_the_core_kernels_the_launcher_and_no_other_library(sources, tmp_path):
    wheel, site = build("build_wheel", sources), tmp_path / "site"
    assert "-py3-none-linux_" in wheel.name
    zipfile.ZipFile(wheel).extractall(site)
    found = set(map(Path, python(FINDS_KERNELS, site).split()))
    assert len(found) == 3
    assert (site / "torch_hopper/py.typed").exists()
    assert not list(site.rglob("emulator"))
    assert found == set(site.rglob("*.so*")) == set((site / "torch_hopper/compiled").iterdir())


def test_an_editable_install_compiles_nothing(sources):
    names = zipfile.ZipFile(build("build_editable", sources)).namelist()
    assert not [name for name in names if name.endswith(".so")]
    assert not list(sources.rglob("*.so"))
