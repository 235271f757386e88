"""Adds the gradients of an embedding's outputs to the rows of the table's gradient."""

import torch
from torch import Tensor

from ...reference.gemm import widened
from ...runtime.checks import FLOATS, check_tensor, floats_on, refuse_shape
from ...runtime.launching import address, aligned, dtype_name, is_aligned, launch, round_up
from ...runtime.op import Call
from ...specs.loss import kernels as specs
from ..gemm.matrices import describe


class AddRows(
    Call, schema="_add_rows_(Tensor(a!) table, Tensor rows, Tensor tokens, int padding) -> ()"
):
    """Equal tokens are summed in fp32. `padding`, and a token outside the table, add nothing."""

    def __init__(self, table: Tensor, rows: Tensor, tokens: Tensor, padding: int) -> None:
        self.table, self.rows, self.tokens, self.padding = table, rows, tokens, padding
        self.device = table.device
        check_tensor("table", table, self.device, floats_on(self.device, FLOATS))
        if table.dim() != 2:
            refuse_shape("table", table, "[vocabulary, width]")
        check_tensor("tokens", tokens, self.device, (torch.int32,), (tokens.numel(),))
        check_tensor("rows", rows, self.device, (table.dtype,), (tokens.numel(), table.shape[1]))

    def allocate(self) -> None:
        return None

    def reference(self) -> None:
        table, tokens = self.table, self.tokens
        counts = (tokens >= 0) & (tokens < len(table)) & (tokens != self.padding)
        found, places = tokens[counts].unique(return_inverse=True)
        sums = widened(table[found]).index_add(0, places, widened(self.rows[counts]))
        table[found] = sums.to(table.dtype)

    def launch(self) -> None:
        if self.table.numel() == 0 or self.rows.numel() == 0:
            return
        width = round_up(self.table.shape[1], 8)
        table, rows = aligned(self.table, width), aligned(self.rows, width)
        tokens, order = self.tokens.contiguous().sort(stable=True)
        source, target = describe(rows), describe(table)
        assert source and target
        spec = specs.AddRows(
            dtype_name(table.dtype),
            rows=len(rows),
            width=width,
            table_rows=len(table),
            padding=self.padding,
            tokens=address(tokens),
            order=address(order),
            source=source,
            table=target,
        )
        launch(spec, self.device)
        if width != self.table.shape[1] or not is_aligned(self.table):
            self.table.copy_(table[:, : self.table.shape[1]])
