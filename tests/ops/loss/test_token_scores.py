"""What a trainer reads of each token, whether or not the gradients were computed ahead."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.loss.test_loss import head, plain_log_probs, plain_logits
from tests.support.accuracy import assert_follows
from torch_hopper.functional.token_scores import token_scores
from torch_hopper.integrations import flops
from torch_hopper.specs.loss import rules

AHEAD = {"is_mean": True, "on_miss": Mock()}
both_ways = pytest.mark.parametrize("way", [AHEAD, {}], ids=["ahead", "later"])


def check(args, way, **options):
    def ours(*args):
        scores[:] = token_scores(*args, **way, **options)
        return scores[0].mean()[None]

    def plain(*args):
        return plain_log_probs(*args, **options)[0].mean()[None]

    scores = []
    assert_follows(ours, plain, *args, floor=lambda x: 2e-6 * x.abs().max())
    x, weight, target, bias = args
    exact = x.double(), weight.double(), target, bias.double()
    logits = plain_logits(*exact[:2], exact[3], **options)
    expected = *plain_log_probs(*exact, **options), logits.mean(1), logits.argmax(1) == target
    for found, wanted in zip(scores, expected, strict=True):
        error = 3e-5 + 1e-5 * logits.abs().max() + 1e-3 * options.get("softcap", 0)
        assert (found.double() - wanted.double()).abs().max() < error


def half_predicted(args):
    x, weight, target, bias = args
    target[::2] = plain_logits(x.double(), weight, bias).argmax(1)[::2]
    return args


@pytest.mark.parametrize(
    ("way", "options"),
    [(AHEAD, {"logit_scale": 0.7, "softcap": 30.0}), ({}, {})],
    ids=["ahead", "later"],
)
def test_all_fields_and_gradients(kernel_device, way, options):
    check(half_predicted(head(kernel_device, 40, 16, 200, ignored=0)), way, **options)


def test_chunks_of_sharp_logits(kernel_device, monkeypatch):
    monkeypatch.setattr(rules, "WORKSPACE_BYTES", 2**15)
    check(half_predicted(head(kernel_device, 260, 8, 200, spread=300, ignored=0)), AHEAD)


@both_ways
def test_only_the_first_of_equal_logits_is_the_prediction(kernel_device, way):
    x, weight, _, _ = head(kernel_device, 5)
    target = torch.tensor([195, 196, 203, 396, 7], device=kernel_device)
    bias = x.new_zeros(397).index_fill(0, target[:4], 2.0)
    found = token_scores(x * 0, weight, target, bias, **way).is_top1
    assert found.tolist() == [True, False, False, False, False]


LOSSES = {
    "mean": lambda scores: scores[0].mean(),
    "weighted": lambda scores: (scores[0] * torch.linspace(-1, 1, 70)).sum(),
    "entropy": lambda scores: (scores[0] + scores[1]).mean(),
}


@pytest.mark.parametrize(
    ("loss", "is_trained", "products", "is_missed"),
    [
        ("mean", True, 3, False),
        ("weighted", False, 2, False),
        ("weighted", True, 6, True),
        ("entropy", False, 4, True),
    ],
)
def test_any_loss_is_right_and_an_expected_one_spares_a_product(
    loss, is_trained, products, is_missed
):
    flops.register()
    x, weight, target, _ = head("cpu", dtype=torch.float32, ignored=0)
    leaves, on_miss = [x, weight] if is_trained else [x], Mock()
    weight.requires_grad_(is_trained)
    expected = torch.autograd.grad(LOSSES[loss](plain_log_probs(x, weight, target)), leaves)
    with FlopCounterMode(display=False) as counter:
        value = LOSSES[loss](token_scores(x, weight, target, is_mean=True, on_miss=on_miss))
        first = torch.autograd.grad(value, leaves, retain_graph=True)
    assert counter.get_total_flops() == products * 2 * 70 * 40 * 397
    second = torch.autograd.grad(value, leaves)
    torch.testing.assert_close((first, second), (expected, expected))
    assert on_miss.called == is_missed


@pytest.mark.gpu
@both_ways
def test_a_real_vocabulary(way):
    check(half_predicted(head("cuda", 1500, 768, 50_257, ignored=0)), way)
