"""Has the compile server build specs into a folder."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from multiprocessing import Pipe
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from ..specs.base import Spec
from .store import PACKAGE, KernelError, is_built
from .toolchain import compiler_libraries

# Importing torch takes longer than most kernels, and both our `__init__` and tvm_ffi's would.
_SERVER = """
import sys
sys.path[:] = filter(None, sys.path)
sys.modules.update(torch=None, torch_hopper=type(sys)("torch_hopper"))
sys.modules["torch_hopper"].__path__ = sys.argv[1:]
del sys.argv[1:]
from torch_hopper.aot.server import main
main()
"""


class Job(NamedTuple):
    spec: Spec
    folder: Path
    keep_ir: bool = False
    is_awaited: bool = True
    """Otherwise it runs in the background, and only if the server lives long enough."""


def cores() -> int:
    return len(os.sched_getaffinity(0))


class Compiler:
    """A running compile server."""

    def __init__(self) -> None:
        compiler_libraries()
        # Neither the user's DSL settings nor the GPU are in the digest, so neither may shape the
        # code. And a process that forks must have no CUDA context and no threads.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("CUTE_DSL_")}
        environment.update(
            CUTE_DSL_ARCH="sm_90a", CUDA_VISIBLE_DEVICES="", OPENBLAS_NUM_THREADS="1"
        )
        self._log = TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._connection, other_end = Pipe()
        with other_end:
            self._server = subprocess.Popen(
                [sys.executable, "-c", _SERVER, str(PACKAGE)],
                stdin=other_end.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment,
            )

    @property
    def is_running(self) -> bool:
        return self._server.poll() is None

    def submit(self, *jobs: Job) -> None:
        with suppress(ConnectionError):  # `wait` tells why
            self._connection.send(jobs)

    def wait(self) -> None:
        """Waits for one of the awaited jobs, and raises its error."""
        try:
            error = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._server.wait()
            self._log.seek(0)
            error = f"the compiler ended with status {status}:\n{self._log.read()[-4000:]}"
        if error:
            raise KernelError(error)

    def close(self) -> None:
        """Drops the jobs that are not done."""
        self._server.terminate()
        self._server.wait()
        self._connection.close()
        self._log.close()


def build(
    specs: Iterable[Spec],
    folder: Path,
    *,
    jobs: int | None = None,
    keep_ir: bool = False,
    advance: Callable[[], object] = lambda: None,
) -> None:
    """Compile what `folder` lacks, `jobs` at a time, and call `advance` after each."""
    missing = [
        Job(s, folder.absolute(), keep_ir) for s in specs if not is_built(s, folder, keep_ir)
    ]
    if not missing:
        return
    jobs = jobs or cores()
    with closing(Compiler()) as compiler:
        compiler.submit(*missing[:jobs])
        for following in range(jobs, jobs + len(missing)):
            compiler.wait()
            compiler.submit(*missing[following : following + 1])
            advance()
