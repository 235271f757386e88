"""The loss without the logits, against the loss with them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_hopper
from tests.support.accuracy import assert_follows, randn, run_with_gradients
from torch_hopper import linear_cross_entropy, linear_log_probs
from torch_hopper.aot import kernel_list
from torch_hopper.integrations import flops
from torch_hopper.specs.loss import rules


def head(device, tokens=70, width=40, vocabulary=397, dtype=torch.bfloat16, spread=2, ignored=0.3):
    x = randn(tokens, width, device=device, dtype=dtype, grad=True)
    weight = (randn(vocabulary, width, device=device) * spread * width**-0.5).to(dtype)
    target = torch.randint(vocabulary, (tokens,))
    target[:2] = torch.tensor([vocabulary - 1, 0])[:tokens]
    target[torch.rand(tokens) < ignored] = -100
    bias = randn(vocabulary, device=device, dtype=dtype, grad=True)
    return [x, weight.requires_grad_(), target.to(device), bias]


def plain_logits(x, weight, bias, logit_scale=1.0, softcap=0.0):
    logits = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    logits = logits.to(torch.promote_types(x.dtype, torch.float32)) * logit_scale
    return (logits / softcap).tanh() * softcap if softcap else logits


def plain_loss(x, weight, target, bias=None, *, reduction="mean", z_loss=0.0, **options):
    scaling = {name: options.pop(name) for name in ("logit_scale", "softcap") if name in options}
    logits, counts = (
        plain_logits(x, weight, bias, **scaling),
        target != options.get("ignore_index", -100),
    )
    losses = F.cross_entropy(logits, target.long(), reduction="none", **options)
    losses = losses + z_loss * logits.logsumexp(-1).square() * counts
    total = losses.sum() / (counts.sum().clamp(min=1) if reduction == "mean" else 1)
    return losses if reduction == "none" else total


def plain_log_probs(x, weight, target, bias=None, **options):
    logs = plain_logits(x, weight, bias, **options).log_softmax(-1)
    entropy = -(logs.exp() * logs.clamp(min=-1e4)).sum(-1)
    return -F.nll_loss(logs, target, reduction="none"), entropy * (target != -100)


def check(args, **options):
    def vector(function):
        return lambda *args: function(*args, **options).reshape(-1)

    # A single number can be right by luck in PyTorch, and it passes through fp32 logarithms.
    assert_follows(
        vector(linear_cross_entropy),
        vector(plain_loss),
        *args,
        floor=lambda result: 2e-6 * result.abs().max() * (result.dtype == torch.float32),
    )


ALL_OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.01, "logit_scale": 1.5, "softcap": 4.0}
OPTIONS = [
    {},
    {"reduction": "sum"},
    {"reduction": "none"},
    *({name: value} for name, value in ALL_OPTIONS.items()),
    {**ALL_OPTIONS, "label_smoothing": 0.0, "logit_scale": -0.5},
    ALL_OPTIONS,
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options_on_the_reference(options):
    check(head("cpu"), **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(kernel_device, options):
    check(head(kernel_device), **options)


@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.5, "softcap": 3.0}], ids=str)
def test_log_probs_and_entropy(kernel_device, options):
    functions = (partial(f, **options) for f in (linear_log_probs, plain_log_probs))
    assert_follows(*functions, *head(kernel_device))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("sizes", [(1, 8, 2), (3, 13, 192), (130, 72, 193), (1030, 8, 9)], ids=str)
def test_sizes(kernel_device, sizes, reduction):
    check(head(kernel_device, *sizes, ignored=0.1 * (sizes[0] > 3)), reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("ignored", [0, 0.7])
def test_chunks(kernel_device, monkeypatch, ignored, reduction):
    monkeypatch.setattr(rules, "WORKSPACE_BYTES", 2**15)
    check(head(kernel_device, 530, 16, 800, ignored=ignored), reduction=reduction)


@pytest.mark.parametrize("workspace", [2**10, 2**17])
def test_many_chunks_do_not_round_the_gradient_many_times(kernel_device, monkeypatch, workspace):
    monkeypatch.setattr(rules, "WORKSPACE_BYTES", workspace)
    check(head(kernel_device, 2100, 8, 70, ignored=0))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("spread", [30, 1000])
def test_sharp_logits(kernel_device, spread, reduction):
    check(head(kernel_device, spread=spread), reduction=reduction)


def unusual_chunks(device, monkeypatch):
    """Three chunks, of which the last is partly ignored, and two tiles of words."""
    monkeypatch.setattr(rules, "WORKSPACE_BYTES", 2**15)
    return head(device, 700, 8, 200, ignored=0.15)


@pytest.mark.parametrize("sharpness", [(1000, 1, 30), (1, 1000, 1)], ids=str)
def test_each_chunk_is_repeated_for_its_own_sharp_logits(kernel_device, monkeypatch, sharpness):
    """A chunk runs again if a token's largest logit is far above those of its first tile."""
    x, weight, target, bias = unusual_chunks(kernel_device, monkeypatch)
    weight = weight.detach() * torch.where(torch.arange(200) < 192, 1, 8).to(weight)[:, None]
    chunk = ((target != -100).cumsum(0) - 1).clamp(min=0) // 256
    x = x.detach() * x.new_tensor(sharpness)[chunk, None]
    check([x.requires_grad_(), weight.requires_grad_(), target, bias], z_loss=1e-5)


def test_every_chunk_is_repeated_behind_a_hidden_first_tile(kernel_device, monkeypatch):
    x, weight, target, bias = unusual_chunks(kernel_device, monkeypatch)
    bias = bias.detach().index_fill(0, torch.arange(192, device=x.device), -torch.inf)
    target = target.where(target < 0, 192 + target % 8)
    assert_follows(
        lambda *args: linear_cross_entropy(*args)[None],
        lambda *args: F.cross_entropy(plain_logits(*args[:2], args[3]), target)[None],
        *(x, weight, target, bias.requires_grad_()),
        floor=lambda _: 2e-6,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("word", [5, 396])
def test_a_bias_of_infinity_gives_nan_and_no_stray_write(kernel_device, word, reduction):
    x, weight, target, bias = head(kernel_device, 9)
    bias.data[word] = torch.inf
    function = partial(linear_cross_entropy, reduction=reduction)
    (loss,), gradients, _ = run_with_gradients(function, [x, weight, target, bias])
    counts = target != -100
    assert torch.equal(loss.isnan(), counts if reduction == "none" else counts.any())
    assert gradients[0][counts].isnan().all() and not gradients[0][~counts].any()


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
def test_an_infinity_does_not_reach_the_padding(kernel_device, operand, label_smoothing):
    """A softcap makes its logits finite. Those of the padding's zeros would be NaN."""
    args = head(kernel_device, 9)
    args[2][3] = 7
    args[operand].data[3, 2] = torch.inf
    args[1 - operand].requires_grad_(False)  # whose gradient is 0 * inf in PyTorch too
    check(args, softcap=4.0, label_smoothing=label_smoothing)


def test_a_confident_token_keeps_its_small_gradient(kernel_device):
    x, weight, target, _ = head(kernel_device, ignored=0)
    x = (weight[target] * 3).detach().requires_grad_()
    check([x, weight, target])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bias_of_minus_infinity_hides_words(kernel_device, reduction):
    x, weight, target, bias = head(kernel_device)
    bias = bias.detach().index_fill(0, torch.arange(200, device=x.device), -torch.inf)
    hidden = [x, weight, target.clamp(min=200), bias]
    left = [x, weight[200:], hidden[2] - 200, bias[200:]]
    function = partial(linear_cross_entropy, reduction=reduction)
    outputs, gradients, grads = run_with_gradients(function, hidden)
    expected = run_with_gradients(function, left, grads)
    torch.testing.assert_close(outputs, expected[0])
    assert not gradients[1][:200].any()
    for ours, theirs in zip((gradients[0], gradients[1][200:]), expected[1], strict=True):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_tokens_give_zeros_whatever_they_hold(kernel_device, reduction):
    x, weight, target, bias = head(kernel_device)
    function = partial(linear_cross_entropy, reduction=reduction)
    *expected, grads = run_with_gradients(function, [x, weight, target, bias])
    spoilt = x.masked_fill(target[:, None] == -100, torch.nan)
    actual = run_with_gradients(function, [spoilt, weight, target, bias], grads)[:2]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    outputs, gradients, _ = run_with_gradients(function, [spoilt, weight, target * 0 - 100, bias])
    assert not any(result.any() for result in (*outputs, *gradients))


def test_an_int32_target_and_an_ignored_word(kernel_device):
    x, weight, target, bias = head(kernel_device)
    check([x, weight, target.clamp(min=0).int(), bias], ignore_index=0)


@pytest.mark.parametrize("wrong", [-1, 397, 2**32 + 5])
def test_a_target_out_of_range_gives_nan(kernel_device, wrong):
    x, weight, target, _ = head(kernel_device, 5)
    target[3] = wrong
    losses = linear_cross_entropy(x, weight, target, reduction="none")
    for result in (losses, *linear_log_probs(x, weight, target)):
        assert result.isnan().tolist() == [False, False, False, True, False]
    assert linear_cross_entropy(x, weight, target).isnan()


def test_fp16_under_a_gradient_scaler(kernel_device):
    def scaled(function):
        return lambda *args: function(*args).reshape(1) * 2.0**12

    args = head(kernel_device, dtype=torch.float16)
    assert_follows(scaled(linear_cross_entropy), scaled(plain_loss), *args, floor=lambda _: 0.05)


def test_an_fp32_weight_tied_to_the_embedding_under_autocast(kernel_device):
    _, weight, target, _ = head(kernel_device)

    def model(loss):
        def run(weight):
            with torch.autocast(kernel_device, torch.bfloat16):
                return loss(F.embedding(target.roll(1).clamp(min=0), weight), weight, target)[None]

        return run

    weight = weight.detach().float().requires_grad_()
    # The plain function stays in fp64 under autocast, for the yardstick.
    assert_follows(model(linear_cross_entropy), model(plain_loss), weight, floor=lambda _: 1e-4)


@pytest.mark.parametrize(
    ("needs", "products"), [((0, 0), 1), ((1, 0), 2), ((0, 1), 2), ((1, 1), 3)], ids=str
)
def test_only_the_gradients_asked_for_cost_a_product(tmp_path, monkeypatch, needs, products):
    flops.register()
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    x, weight, target, _ = head("cpu")
    args = [x.requires_grad_(bool(needs[0])), weight.requires_grad_(bool(needs[1])), target]
    with FlopCounterMode(display=False) as counter:
        run_with_gradients(linear_cross_entropy, args)
    assert counter.get_total_flops() == products * 2 * 70 * 40 * 397
    gemms = [spec for spec in kernel_list.read(tmp_path / "list") if spec.kind == "gemm"]
    assert sum(spec.b.transposed for spec in gemms) == products - 1


def test_token_losses_of_a_frozen_head_take_two_products(kernel_device):
    flops.register()
    options = {"z_loss": 0.01, "softcap": 4.0}
    x, weight, target, bias = head(kernel_device, 20, 16, 200)
    args = [x, weight.detach(), target, bias.detach()]
    check(args, reduction="none", **options)
    with FlopCounterMode(display=False) as counter:
        losses = linear_cross_entropy(*args, reduction="none", **options)
        (gradient,) = torch.autograd.grad(losses, x, torch.where(target < 0, torch.nan, 1.0))
    assert counter.get_total_flops() == 2 * 2 * 20 * 16 * 200 and gradient.isfinite().all()


def test_the_module():
    args, criterion = head("cpu"), torch_hopper.nn.LinearCrossEntropyLoss(**ALL_OPTIONS)
    assert criterion(*args) == linear_cross_entropy(*args, **ALL_OPTIONS)
    assert "softcap=4.0" in repr(criterion)


@pytest.mark.parametrize(
    "options",
    [{"reduction": "all"}, {"label_smoothing": 1.5}, {"z_loss": -1.0}, {"softcap": -1.0}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        linear_cross_entropy(*head("cpu"), **options)


def test_a_bad_target_is_named():
    x, weight, target, _ = head("cpu")
    for wrong in (target[1:], target.float()):
        with pytest.raises((ValueError, TypeError), match="target"):
            linear_cross_entropy(x, weight, wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("spread", [2, 40])
def test_a_real_vocabulary(reduction, spread):
    check(head("cuda", 1500, 768, 50_257, spread=spread), reduction=reduction)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("sizes", [(8000, 4096, 131_072), (80_000, 1024, 151_936)], ids=str)
def test_memory_is_bounded(sizes, reduction):
    (tokens, width, vocabulary), options = sizes, {"device": "cuda", "dtype": torch.bfloat16}
    leaves = [
        torch.randn(n, width, **options).div(8).requires_grad_() for n in (tokens, vocabulary)
    ]
    target = torch.randint(vocabulary, (tokens,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + sum(leaf.nbytes for leaf in leaves)
    linear_cross_entropy(*leaves, target, reduction=reduction).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 2**30
