"""Compiles kernels and reads their spills, but only those that changed since they last passed.

`passed.txt` holds a digest for each that has. `python -m tests.kernels.spills` renews it.
"""

import ast
import hashlib
import math
import re
import sys
from functools import cache
from pathlib import Path

from tests.support.compiling import compiled, specs_of_cases
from tests.support.imports import reached
from torch_hopper.aot import resources, store, toolchain
from torch_hopper.specs.base import snake_case
from torch_hopper.specs.gemm.parts import LogitStep
from torch_hopper.specs.sets import core

RECORD = Path(__file__).with_name("passed.txt")


def tolerated_bytes(spec):
    """A few spills in a producer warp, once a tile, or on a rare path are off the critical one."""
    if spec.kind == "fmha_backward" and spec.gradients == "q":
        return 96 if spec.dropout else 32 if spec.head_dim == 192 or not spec.is_plain else 0
    if spec.kind == "fmha_delta" or (spec.kind == "fmha_backward" and spec.is_listed):
        return 32
    if spec.kind.startswith("norm") and getattr(spec, "centred", False):
        return 96 if spec.wide or spec.by_element else 0  # LayerNorm's widest rows are full
    if spec.kind == "gemm" and any(isinstance(step, LogitStep) for step in spec.epilogue):
        return 144  # in the epilogue, which the other warpgroup's main loop hides
    if spec.kind == "gemm" and spec.a.transposed and spec.b.transposed:
        return 24  # in the loaders' warp, which places the most boxes here
    if spec.kind.startswith("delta_rule"):
        # Nearly all in precise chunks: the backward's usual chunk has 4 such instructions in 2,400.
        return 160 if spec.kind.endswith("backward") else 128
    if spec.kind in ("mamba2_gradients", "mamba2_step_gradients", "causal_conv1d_backward"):
        return 16  # once a chunk, or at a sequence's ends
    if spec.kind == "quantized_gemm":
        return 32  # once a run of scales, outside the main loop
    return 16 if spec.kind in ("scaled_fmha", "gemm", "conv") else 0


def without_twins(specs):
    """fp16 only changes a few opcodes, and a GEMM's layout only its descriptors."""

    def twin(spec):
        return re.sub(r"(?<=TmaLoader)\(.*?'(\w{4}).*?\)", r"\1", repr(spec))

    return list({twin(spec): spec for spec in specs if "'float16'" not in repr(spec)}.values())


def limits():
    """Of the bytes that each kernel spills. Those outside the core set only have to compile."""
    of_core = {spec: tolerated_bytes(spec) for spec in without_twins(core())}
    return dict.fromkeys(specs_of_cases(), math.inf) | of_core


def is_prose(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def canonical(node):
    """Unlike `ast.dump`, it is the same in every version of Python."""
    if isinstance(node, list):
        return [canonical(member) for member in node if not is_prose(member)]
    if isinstance(node, ast.JoinedStr):  # some versions put empty strings between the pieces
        return ["f", canonical([x for x in node.values if getattr(x, "value", None) != ""])]
    if isinstance(node, ast.AST):
        fields = {name: canonical(x) for name, x in ast.iter_fields(node) if x not in (None, [])}
        return type(node).__name__, fields
    return node


@cache
def code_digest(source):
    return hashlib.sha256(ascii(canonical(ast.parse(source.read_bytes()))).encode()).hexdigest()


@cache
def sources_of(spec_type, part_names):
    """All that the kernel's module imports, and those of its parts, which are found by name."""
    package, of_family = store.PACKAGE, store.sources(spec_type.family)
    module = spec_type.kernel.partition(":")[0].replace(".", "/")
    roots = [package / "aot/worker.py", package / f"kernels/{spec_type.family}/{module}.py"]
    roots += [source for source in of_family if source.stem in part_names]
    return sorted(reached(roots) & set(of_family))


def digest(spec, limit, compiler):
    names = frozenset(snake_case(type(part).__name__) for part in spec.parts())
    code = [code_digest(source) for source in sources_of(type(spec), names)]
    return hashlib.sha256(repr([spec, limit, code, compiler]).encode()).hexdigest()[:12]


def digests(limits):
    compiler = toolchain.installed_compiler_version()
    return {spec: digest(spec, limit, compiler) for spec, limit in limits.items()}


def unrecorded(limits):
    passed = set(RECORD.read_text().split()) if RECORD.exists() else set()
    return {spec: limits[spec] for spec, line in digests(limits).items() if line not in passed}


def over_their_limit(limits):
    """With the bytes that they spill."""
    cubins = {spec: library.with_suffix(".cubin") for spec, library in compiled(limits).items()}
    spills = {spec: resources.read(cubin).spilled_bytes for spec, cubin in cubins.items()}
    return {spec: size for spec, size in spills.items() if size > limits[spec]}


def renew(limits):
    """Returns the kernels that failed, which stay out of the record."""
    failed = over_their_limit(unrecorded(limits))
    passed = (line for spec, line in digests(limits).items() if spec not in failed)
    RECORD.write_text("".join(f"{line}\n" for line in sorted(passed)))
    return failed


if __name__ == "__main__":
    failures = [f"{spec.label} spills {size} bytes" for spec, size in renew(limits()).items()]
    sys.exit("\n".join(failures) or None)
