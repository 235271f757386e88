"""Kernels that exist only for tests. They join the package as the family `kernels/samples`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from torch_hopper.specs.base import Address, Spec, runtime


@dataclass(frozen=True)
class Sample(Spec):
    kind, family, kernel = "sample", "samples", "tiles:Sample"

    program: str
    columns: int
    dtype: str
    inputs: Address = runtime(0)
    outputs: Address = runtime(0)


def join_kernels():
    folders, folder = import_module("torch_hopper.kernels").__path__, str(Path(__file__).parents[1])
    if folder not in folders:
        folders.append(folder)
