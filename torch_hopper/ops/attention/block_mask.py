"""A mask of `flex_attention`: lists of blocks, and a function for those that are partial."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference.programs import Evaluation
from ...runtime.checks import check_tensor, refuse, refuse_shape
from ...runtime.launching import address, launch
from ...specs.attention import masks as specs
from ...specs.attention import parts
from ...specs.attention.bytecode import Blocks, Layout, translated
from ...specs.attention.parts import CELL, CELL_BYTES, LIST_HEADER
from ...specs.attention.programs import parsed
from ...specs.base import ceil_div
from .inputs import AttentionInputs, check_program
from .prepared import Prepared, padded

_LISTS = "kv", "full_kv"
_LIMIT = 2**29


class BlockMaskInputs:
    def __init__(
        self,
        inputs: AttentionInputs,
        lists: Sequence[Tensor],
        block_size: Sequence[int],
        program: str,
        tensors: Sequence[Tensor],
    ) -> None:
        """`lists` is the counts and the indices of the partial blocks, and perhaps of the full."""
        self.lists = list(zip(lists[::2], lists[1::2], strict=True))
        self.block_size, self.program, self.tensors = block_size, program, tensors
        batches, queries, heads, _ = inputs.q.shape
        self.shape = batches, heads, queries, inputs.k.shape[1]
        if min(block_size) < 1:
            refuse("BLOCK_SIZE", list(block_size), "at least 1")
        self.rows, self.columns = map(ceil_div, self.shape[2:], block_size)
        outer = lists[0].shape
        is_shaped = len(outer) == 3 and outer[2] >= self.rows
        if not (is_shaped and all(outer[i] == 1 or outer[i] == self.shape[i] for i in (0, 1))):
            accepted = f"[1 or {batches}, 1 or {heads}, {self.rows}]"
            refuse_shape("block_mask.kv_num_blocks", lists[0], accepted)
        for name, (counts, indices) in zip(_LISTS, self.lists, strict=False):
            for field, tensor, shape in (
                ("num_blocks", counts, outer),
                ("indices", indices, (*outer, *indices.shape[-1:])),
            ):
                dtypes = torch.int32, torch.int64
                check_tensor(f"block_mask.{name}_{field}", tensor, inputs.device, dtypes, shape)
        check_program("mask_mod", program, ("bool",), tensors, inputs)

    def visible(self, like: Tensor) -> Tensor:
        """In plain PyTorch."""

        def listed(counts: Tensor, indices: Tensor) -> Tensor:
            counts, indices = counts[:, :, : self.rows, None], indices[:, :, : self.rows].long()
            is_entry = torch.arange(indices.shape[3], device=like.device) < counts
            is_entry &= (indices >= 0) & (indices < self.columns)
            grid = like.new_zeros((*indices.shape[:3], self.columns + 1), dtype=torch.bool)
            grid.scatter_(3, indices.where(is_entry, self.columns), True)
            queries, keys = (
                torch.arange(length, device=like.device) // size
                for length, size in zip(self.shape[2:], self.block_size, strict=True)
            )
            return grid[:, :, queries.unsqueeze(1), keys]

        scores = like.new_empty((), dtype=torch.bool).expand(self.shape)
        visible = listed(*self.lists[0]) & Evaluation(self.program, self.tensors, scores).result
        return visible | listed(*self.lists[1]) if self.lists[1:] else visible

    def prepare(self, ready: Prepared) -> parts.BitMask:
        """Launches the kernels that list its cells and write their bits."""
        program, device = parsed(self.program), ready.q.device
        batches, heads, rows = self.lists[0][0].shape
        uses = program.inputs[program.result]
        masks = (
            self.shape[0] if "batch" in uses else batches,
            self.shape[1] if "head" in uses else heads,
        )
        queries, keys = (ceil_div(length, CELL) for length in self.shape[2:])
        cells = math.prod(masks) * queries * keys
        if cells >= _LIMIT:
            refuse(f"the number of {CELL} x {CELL} cells of block_mask", cells, f"under {_LIMIT}")
        sizes = [
            *[CELL_BYTES // 4 * cells] * 2,
            cells + LIST_HEADER * cells // keys,
            cells + LIST_HEADER * cells // queries,
            *(cells, cells + 1, batches * heads * rows * self.columns),
        ]
        first = ready.dense(ready.q.new_empty(sum(sizes), dtype=torch.int32))
        places = [first + 4 * sum(sizes[:index]) for index in range(len(sizes))]
        by_query, by_key = (parts.CellTables(places[2 + side], places[side]) for side in (0, 1))
        block_size = tuple(min(size, parts.MAX_LENGTH) for size in self.block_size)
        shared: dict[str, Any] = {
            "grid": specs.Grid(places[6], batches, heads, rows, self.columns, *block_size),
            "problem": ready.problem,
            "cells": parts.Cells(*masks, places[4], by_query, by_key),
            "pending": places[5],
        }
        lists = [
            specs.BlockList(ready.dense(counts.int()), ready.dense(indices.int()), indices.shape[3])
            for counts, indices in self.lists
        ]
        partial, full = [*lists, specs.BlockList()][:2]
        state = parts.FULL if program.nodes[program.result].constant else parts.PARTIAL
        launch(specs.BlockStates(**shared, partial=partial, full=full, partial_state=state), device)
        launch(specs.CellLists(**shared), device)
        shape = batches, heads, rows, self.columns
        grid = Layout(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(4)))
        blocks = Blocks(grid, block_size) if any(size % CELL for size in block_size) else None
        layouts = tuple(Layout(tensor.shape, tensor.stride()) for tensor in self.tensors)
        code, is_long, slots = translated(self.program, layouts, blocks)
        form = specs.MaskBits(min(n for n in specs.MaskBits.choices["slots"] if n >= slots))
        bits = replace(
            form,
            **shared,
            is_long=int(is_long),
            ctas=min(form.ctas_per_sm * ready.sms, 4 * cells),
            instructions=len(code),
            code=padded(code, specs.MaskBits.code),
            tensors=padded([*map(address, self.tensors), places[6]], specs.MaskBits.tensors),
        )
        launch(bits, device)
        return parts.BitMask(cells=shared["cells"])
