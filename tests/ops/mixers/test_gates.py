"""The elementwise ops of hybrid layers, against their formulas."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.accuracy import assert_follows, randn

hopper = torch.ops.hopper


@pytest.mark.parametrize(("limits", "multiplies"), [((0, torch.inf), True), ((0.1, 2), False)])
def test_rates(kernel_device, limits, multiplies):
    def plain(x, bias, log_rate):
        wide = partial(torch.Tensor.to, dtype=torch.promote_types(x.dtype, torch.float32))
        steps, rates = F.softplus(wide(x) + bias).clamp(*limits), -wide(log_rate).exp()
        return steps * rates if multiplies else steps, rates

    new = partial(randn, device=kernel_device, grad=True)
    x, bias, log_rate = (10 * new(2, 21, 40))[..., 5:], new(35), new(35, dtype=torch.float32)
    ours = partial(hopper._mixer_rates, low=limits[0], high=limits[1], multiplies=multiplies)
    assert_follows(ours, plain, x, bias, log_rate)


def test_an_output_gate_between_the_queries(kernel_device):
    new = partial(randn, device=kernel_device, grad=True)
    x, gate = new(2, 9, 3, 264).transpose(1, 2), (8 * new(2, 3, 9, 2, 264))[..., 1, :]
    assert_follows(hopper._output_gate, lambda x, gate: x * gate.sigmoid(), x, gate)
