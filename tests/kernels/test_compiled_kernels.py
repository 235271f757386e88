"""The core kernels compile, and keep their main loops in registers."""

import re

import pytest

from torch_hopper.aot import builder, resources, store
from torch_hopper.specs.gemm.parts import LogitStep
from torch_hopper.specs.sets import core

pytestmark = pytest.mark.compiler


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
    return 16 if spec.kind in ("scaled_fmha", "gemm") else 0


def without_twins(specs):
    """fp16 only changes a few opcodes, and a GEMM's layout only its descriptors."""

    def twin(spec):
        return re.sub(r"(?<=TmaLoader)\(.*?'(\w{4}).*?\)", r"\1", repr(spec))

    return list({twin(spec): spec for spec in specs if "'float16'" not in repr(spec)}.values())


def test_nothing_spills():
    specs, folder = without_twins(core()), store.cache_folder()
    builder.build(specs, folder, keep_ir=True)
    cubins = {spec: (folder / store.library_name(spec)).with_suffix(".cubin") for spec in specs}
    spills = {spec: resources.read(cubin).spilled_bytes for spec, cubin in cubins.items()}
    assert {spec.label: size for spec, size in spills.items() if size > tolerated_bytes(spec)} == {}
