"""Compiles one spec with the DSL. Only the compile server imports this."""

import os
from pathlib import Path
from typing import Any

import tvm_ffi  # noqa: F401  # here, or the DSL would import it in every fork
from cutlass import cute
from cutlass._mlir import ir
from cutlass.base_dsl.dsl import BaseDSL

from ..kernels.common.entry import entry_point
from ..specs.base import Spec
from .store import ARCHITECTURE

_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}

# The DSL numbers the names of a library's kernels, with no option against it. Ours hold one each.
_named = BaseDSL._customize_generated_name
BaseDSL._customize_generated_name = lambda dsl, name, options, **_: _named(dsl, name, options)


def compile_object(spec: Spec, folder: Path, keep_ir: bool) -> Path:
    """Leave an object file in `folder`, with the PTX and the cubin if `keep_ir`."""
    options = "--enable-tvm-ffi --gpu-arch sm_90a"
    if keep_ir:
        options += " --keep-cubin --keep-ptx --dump-dir ."
    os.chdir(folder)
    compiled = cute.compile(*entry_point(spec), options=options, no_jit_engine=True)
    _target_baseline_cpu(compiled.ir_module)
    compiled.export_to_c("kernel.o", function_name="run")
    return folder / "kernel.o"


def _target_baseline_cpu(module: Any) -> None:
    """The DSL compiles host code for this machine's CPU, and 4.8 has no option against it."""
    cpu = ir.StringAttr.get(_BASELINE_CPUS[ARCHITECTURE], module.context)
    no_extensions = ir.Attribute.parse("#llvm.target_features<[]>", module.context)
    for function in (op for op in module.body if op.operation.name == "llvm.func"):
        function.attributes["target_cpu"] = cpu
        function.attributes["target_features"] = no_extensions
