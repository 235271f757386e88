"""A router that widens its input and its weight multiplies on the tensor cores, as exactly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.optimized_models import calls
from torch_hopper import optimize
from torch_hopper.models import any_block


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        # With rows so alike, a rounded gradient of the logits would not cancel.
        self.weight = nn.Parameter(torch.randn(12, 64) / 64 + torch.randn(64) / 8)

    def forward(self, x):
        logits = F.linear(x.view(-1, 64).type(torch.float32), self.weight.float())
        return logits, logits.softmax(-1).topk(3).values


def results(router, x):
    logits, scores = router(x := x.detach().requires_grad_())
    return logits, *torch.autograd.grad(scores.log().sum(), [x, router.weight])


@pytest.mark.parametrize("compiles", [False, True])
def test_a_widening_router(device, monkeypatch, compiles):
    monkeypatch.setattr(any_block, "LEAST_WORK", 0)
    plain, x = Router().to(device, torch.bfloat16), torch.randn(2, 50, 64).to(device).bfloat16()
    report = optimize(ours := copy.deepcopy(plain))
    assert report.blocks == [""]
    if compiles:
        ours.compile(backend="aot_eager", fullgraph=True)
    actual, expected = results(ours, x), results(copy.deepcopy(plain).float(), x.float())
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-5)
    for ours_of, plain_of, exact in zip(
        actual[1:], results(plain, x)[1:], expected[1:], strict=True
    ):
        assert (ours_of - exact).norm() <= 1.1 * (plain_of - exact).norm()
    made = calls(lambda: ours(x.requires_grad_()))
    assert made["linear"] == 1 and not made.keys() & {"aten::linear", "aten::mm"}, made
