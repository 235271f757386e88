"""The compile server: a subprocess that imports the DSL once, and forks for each kernel.

Its standard input is a connection that brings lists of jobs. An awaited job starts at once, and is
answered with None or its error. The others get no answer. They wait for a lane, which is a core
for background work, and the newest goes first.
The server ends with the connection, and takes its forks with it.
"""

import gc
import multiprocessing
import os
import shutil
import signal
import sys
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from .builder import Job, cores
from .store import KernelError, is_built, library_name
from .toolchain import link
from .worker import compile_object

_MAX_LANES = 16
_BACKGROUND_NICENESS = 10


def _build(job: Job, scratch: Path) -> None:
    """Only one process compiles a kernel, and the library appears atomically."""
    library = job.folder / library_name(job.spec)
    lock = job.folder / ".locks" / library.stem
    with FileLock(lock, timeout=-1 if job.is_awaited else 0):
        if is_built(job.spec, job.folder, job.keep_ir):
            return
        link(scratch / "kernel.so", compile_object(job.spec, scratch, job.keep_ir))
        for suffix in (".ptx", ".cubin", ".so"):
            for product in scratch.glob(f"*{suffix}"):
                copy = shutil.copy(product, f"{lock}.partial")
                os.replace(copy, library.with_suffix(suffix))


class _Fork(multiprocessing.context.ForkProcess):
    def __init__(self, job: Job, lane: int | None = None) -> None:
        super().__init__()
        self.job, self.lane = job, lane
        self._scratch = TemporaryDirectory(prefix="torch_hopper-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        self._log.touch()
        self.start()

    def run(self) -> None:
        with self._log.open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        if self.lane is not None:
            os.nice(_BACKGROUND_NICENESS)
        try:
            # Ranks that share a cache share its lanes, so that eight take no more cores than one.
            lane = self.job.folder / ".locks" / f"lane-{self.lane}"
            with nullcontext() if self.lane is None else FileLock(lane):
                _build(self.job, self._log.parent)
        except (KernelError, OSError) as error:
            sys.exit(str(error))

    def finish(self) -> str | None:
        """Wait for it, and return its error."""
        self.join()
        log = self._log.read_text(errors="replace")[-4000:].strip()
        self._scratch.cleanup()
        if not self.exitcode:
            return None
        return f"compiling {self.job.spec.label} failed with status {self.exitcode}:\n{log}"


def _serve(client: Connection, forks: list[_Fork]) -> None:
    lanes = set(range(min(max(cores() - 1, 1), _MAX_LANES)))
    waiting: list[Job] = []
    while True:
        ready = wait([client, *(fork.sentinel for fork in forks)])
        for fork in [fork for fork in forks if fork.sentinel in ready]:
            forks.remove(fork)
            error = fork.finish()
            if fork.job.is_awaited:
                client.send(error)
        for job in client.recv() if client in ready else ():
            if job.is_awaited:
                forks.append(_Fork(job))
            else:
                waiting.append(job)
        for lane in sorted(lanes - {fork.lane for fork in forks})[: len(waiting)]:
            forks.append(_Fork(waiting.pop(), lane))


def main() -> None:
    gc.disable()  # a fork lives for seconds, and collecting would copy the pages that it shares
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the client decides what Ctrl-C ends
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    forks: list[_Fork] = []
    try:
        with suppress(EOFError, ConnectionError):
            _serve(Connection(0), forks)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for fork in forks:
            fork.kill()
        for fork in forks:
            fork.finish()
