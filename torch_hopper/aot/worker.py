"""The compile step, run as a script: the only process that imports the DSL.

It reads one job a line, and answers each with an empty line. A failure ends it.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def compile_object(kernel: Any, folder: Path, keep_ir: bool) -> None:
    from cutlass import cute

    options = "--enable-tvm-ffi --gpu-arch sm_90a"
    if keep_ir:
        options += " --keep-cubin --keep-ptx --dump-dir ."
    os.chdir(folder)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    compiled = cute.compile(kernel, *kernel.arguments(), stream, options=options)
    compiled.export_to_c("kernel.o", function_name="run")


def main() -> None:
    # Stands in for the package's `__init__`, which would import torch.
    package = sys.modules["torch_hopper"] = ModuleType("torch_hopper")
    package.__path__ = [str(Path(__file__).parent.parent)]
    del sys.path[0]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    from torch_hopper.aot.kernel_list import decode

    for line in sys.stdin:
        job = json.loads(line)
        spec = decode(job["spec"])
        module, name = spec.kernel.split(":")
        kernels = importlib.import_module(f"torch_hopper.kernels.{spec.family}.{module}")
        compile_object(getattr(kernels, name)(spec), Path(job["folder"]), job["keep_ir"])
        print(file=answers, flush=True)


if __name__ == "__main__":
    main()
