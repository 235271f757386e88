"""Runs unrelated GEMMs in one launch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, dtype_name, launch, trimmed
from ...runtime.tile_counters import tile_counter_for
from ...specs.base import ceil_div
from ...specs.gemm import parts
from ...specs.gemm.kernels import Gemm, Problem, Raster
from ...specs.gemm.parts import LIST_ENTRY_WORDS, Matrix
from ...specs.tile_counter import run_length
from .matrices import Matrices, new_output, rows_of


def compute(pairs: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> list[Tensor]:
    outputs = [new_output(a, a.shape[:1], b.shape[1], dtype) for a, b in pairs]
    store(pairs, outputs, parts.Listed)
    return [trimmed(out, b.shape[1]) for out, (_, b) in zip(outputs, pairs, strict=True)]


def store(
    pairs: Sequence[tuple[Tensor, Tensor]], outputs: Sequence[Tensor], kind: type[parts.Listed]
) -> None:
    """Into rows of whole vectors. It takes a launch for each layout, and for each full table."""
    inputs, tables = Matrices(), defaultdict(list)
    for (a, b), out in zip(pairs, outputs, strict=True):
        (m, k), n = a.shape, b.shape[1]
        if m * n * k == 0:
            out.zero_()
            continue
        (left, a_transposed), (right, b_transposed) = (
            inputs.as_it_lies(a, -1),
            inputs.as_it_lies(b, -2),
        )
        entry = *left[:2], *right[:2], *rows_of(out, m)[:2], m + (n << 32), k
        tables[a_transposed, b_transposed, out.dtype].append(entry)
    like, capacity = pairs[0][0], len(kind.table) // LIST_ENTRY_WORDS
    ctas = gpu_of(like.device).sms
    workspace = like.new_empty(ctas * parts.LIST_WORKSPACE_BYTES, dtype=torch.uint8)
    template, name = Matrix(address(workspace), 2**20), dtype_name(like.dtype, HALVES)
    for (*layout, dtype), entries in tables.items():
        entries.sort(key=lambda entry: -entry[-1])  # long tiles first
        a_loader, b_loader = (parts.TmaLoader(name, flag, matrix=template) for flag in layout)
        for first in range(0, len(entries), capacity):
            listed = entries[first : first + capacity]
            words = [word for entry in listed for word in entry]
            tiles = sum(ceil_div(mn % 2**32, 128) * ceil_div(mn >> 32, 128) for *_, mn, _ in listed)
            run = run_length(tiles / ctas, 8 * listed[len(listed) // 2][-1] + 1000)
            table, tile_counter = (
                (*words, *kind.table[len(words) :]),
                tile_counter_for(like.device, run),
            )
            spec = Gemm(
                a_loader,
                b_loader,
                (parts.Store(dtype_name(dtype), matrix=template),),
                kind(table=table, workspace=template.address, tile_counter=tile_counter),
                tile="128x128",
                problem=Problem(2**18, 2**18, 2**18, len(listed)),
                raster=Raster(ctas),
            )
            launch(spec, like.device)
