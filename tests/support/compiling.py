"""Kernels for the tests of compiled code, which share them through the user's cache."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.kernels.test_kernel_values import CASES, results_of
from torch_hopper.aot import builder, kernel_list, store
from torch_hopper.specs.arguments import signature


@cache
def specs_of_cases():
    """They hold every kind and every part."""
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOPPER_RECORD", f"{folder}/list")
        for case in CASES:
            results_of(case, "cpu")
        return kernel_list.read(Path(folder, "list"))


def signature_of(spec):
    return spec.kind, *map(tuple, signature(spec))


def one_of_each(key):
    """The first for each key, so that those of each kind are among those of each signature."""
    return {key(spec): spec for spec in reversed(specs_of_cases())}


def compiled(specs):
    """Each one's library, beside which lies its cubin."""
    folder = store.cache_folder()
    builder.build(specs, folder, keep_ir=True)
    return {spec: folder / store.library_name(spec) for spec in specs}
