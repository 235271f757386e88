"""The op that adds an embedding's gradient to the rows that were looked up."""

import pytest
import torch

from tests.support.accuracy import randn


@pytest.mark.parametrize(
    ("count", "width", "dtype"),
    [
        (23, 520, torch.bfloat16),
        (5, 13, torch.float32),
        (0, 8, torch.bfloat16),
        pytest.param(9000, 2560, torch.float16, marks=pytest.mark.large),
    ],
)
def test_equal_tokens_are_summed_and_rounded_once(kernel_device, count, width, dtype):
    """Token 2 is the padding, 5 makes a long run, and some lie outside the table."""
    table, rows = (randn(n, width, device=kernel_device, dtype=dtype) for n in (7, count))
    tokens = torch.arange(count, device=kernel_device) * 7 % 10 - 1
    tokens[1::2] = 5
    is_added = (tokens[:, None] == torch.arange(7, device=kernel_device)) & (tokens[:, None] != 2)
    expected = table.double() + is_added.T.double() @ rows.double()
    rows[~is_added.any(1)] = torch.nan
    torch.ops.hopper._add_rows_(table, rows, tokens.int(), 2)
    torch.testing.assert_close(table.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-3)
