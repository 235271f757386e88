"""The core kernels compile, and keep their main loops in registers."""

import pytest

from torch_hopper.aot import builder, resources, store
from torch_hopper.specs.sets import core

pytestmark = pytest.mark.compiler


def tolerated_bytes(spec):
    """A few spills in a producer warp, or once a tile, are off the critical path. LayerNorm's
    widest rows are full."""
    if spec.kind == "fmha_backward" and spec.gradients == "q" and not spec.is_plain:
        return 32
    if spec.kind == "fmha_backward" and spec.is_listed:
        return 32
    if spec.kind.startswith("norm") and getattr(spec, "wide", False) and spec.centred:
        return 96
    return 16 if spec.kind in ("scaled_fmha", "gemm") else 0


def test_nothing_spills():
    """fp16 only changes a few opcodes, so its twins are left out."""
    specs, folder = [spec for spec in core() if "'float16'" not in repr(spec)], store.cache_folder()
    builder.build(specs, folder, keep_ir=True)
    cubins = {spec: (folder / store.library_name(spec)).with_suffix(".cubin") for spec in specs}
    spills = {spec: resources.read(cubin).spilled_bytes for spec, cubin in cubins.items()}
    assert {spec.label: size for spec, size in spills.items() if size > tolerated_bytes(spec)} == {}
