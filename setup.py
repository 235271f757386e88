"""Compiles the `core` kernels and the launcher into the wheel. It needs no GPU and no torch."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

PACKAGE = Path(__file__).absolute().parent / "torch_hopper"


def compile_core(package_copy: Path) -> None:
    # Stands in for the package's `__init__`, which would import torch.
    package = sys.modules[PACKAGE.name] = ModuleType(PACKAGE.name)
    package.__path__ = [str(PACKAGE)]
    from torch_hopper.aot import builder, launcher, store
    from torch_hopper.specs import sets

    specs, folder = sets.core(), package_copy / store.BUNDLED.name
    folder.mkdir(exist_ok=True)
    # Built apart, so that neither locks nor the kernels of older sources get into the wheel.
    with TemporaryDirectory(dir=package_copy.parent) as name:
        scratch, names = Path(name), [store.library_name(spec) for spec in specs]
        for earlier in folder.iterdir():
            earlier.replace(scratch / earlier.name)
        print(f"compiling {len(specs)} kernels", flush=True)
        builder.build(specs, scratch)
        for library in names:
            (scratch / library).replace(folder / library)
    launcher.build(folder)


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            compile_core(Path(self.build_lib).absolute() / PACKAGE.name)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The kernels are machine code, but use neither Python's ABI nor torch's."""
        return "py3", "none", super().get_tag()[2]


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": WheelForAnyPython},
)
