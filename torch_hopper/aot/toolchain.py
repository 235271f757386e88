"""The programs and files that building needs: the DSL, its runtime, and a linker."""

import os
import subprocess
from importlib import metadata, util
from pathlib import Path

from packaging.specifiers import SpecifierSet

from .store import KernelError

COMPILER = "nvidia-cutlass-dsl"
COMPILER_VERSIONS = ">=4.8.0,<4.9.1"
"""The runtime of each must serve the libraries of all: check that before widening the range."""


def installed_compiler_version() -> str | None:
    return next((found.version for found in metadata.distributions(name=COMPILER)), None)


def has_compiler() -> bool:
    version = installed_compiler_version()
    return version is not None and version in SpecifierSet(COMPILER_VERSIONS)


def compiler_libraries() -> Path:
    """The folder of the DSL's runtime libraries."""
    package = util.find_spec("nvidia_cutlass_dsl")
    if not (package and has_compiler()):
        version = installed_compiler_version()
        found = f"version {version} is installed" if version else "it is not installed"
        raise KernelError(f"{COMPILER}{COMPILER_VERSIONS} is needed, but {found}")
    return Path(next(iter(package.submodule_search_locations or ()))) / "cu12" / "lib"


def link(target: Path, *inputs: Path | str) -> None:
    command = [os.environ.get("CC", "cc"), "-shared", "-s", "-o", str(target), *map(str, inputs)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise KernelError(f"linking needs a C compiler, but {command[0]} is not found") from error
    except subprocess.CalledProcessError as error:
        raise KernelError(f"linking failed: {error.stderr}") from error
