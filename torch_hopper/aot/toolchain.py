"""The programs and files that building needs: the DSL, its runtime, and a linker."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib import metadata, util
from pathlib import Path
from tempfile import TemporaryFile

from ..specs.base import Spec
from .kernel_list import encode
from .store import COMPILER, COMPILER_VERSION, KernelError


def installed_compiler_version() -> str | None:
    return next((found.version for found in metadata.distributions(name=COMPILER)), None)


def compiler_libraries() -> Path:
    """The folder of the DSL's runtime libraries."""
    version, package = installed_compiler_version(), util.find_spec("nvidia_cutlass_dsl")
    if version != COMPILER_VERSION or not package:
        found = f"version {version} is installed" if version else "it is not installed"
        raise KernelError(f"{COMPILER} {COMPILER_VERSION} is needed, but {found}")
    return Path(next(iter(package.submodule_search_locations or ()))) / "cu12" / "lib"


def link(target: Path, *inputs: Path | str) -> None:
    command = [os.environ.get("CC", "cc"), "-shared", "-s", "-o", str(target), *map(str, inputs)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise KernelError(f"linking needs a C compiler, but {command[0]} is not found") from error
    except subprocess.CalledProcessError as error:
        raise KernelError(f"linking failed: {error.stderr}") from error


class Compiler(ExitStack):
    """A worker process, started at the first job and kept, as importing the DSL takes seconds."""

    _worker: subprocess.Popen[str] | None = None

    def compile(self, spec: Spec, folder: Path, keep_ir: bool) -> Path:
        """Leave an object file in `folder`, with the PTX and the cubin if `keep_ir`."""
        worker = self._worker or self._start()
        assert worker.stdin and worker.stdout
        job = {"spec": encode(spec), "folder": str(folder), "keep_ir": keep_ir}
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            self._worker = None
            self._log.seek(0)
            raise KernelError(f"compiling {spec.label} failed:\n{self._log.read()[-4000:]}")
        return folder / "kernel.o"

    def _start(self) -> subprocess.Popen[str]:
        compiler_libraries()
        self._log = self.enter_context(TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        command = [sys.executable, str(Path(__file__).with_name("worker.py"))]
        # The user's own DSL settings are not part of the digest, so they must not shape the code.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CUTE_DSL_")}
        pipe = subprocess.PIPE
        self._worker = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, text=True
        )
        return self.enter_context(self._worker)
