"""Logits far from zero give the usual softmax, and the gradients of the output that came back."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.accuracy import randn, run_with_gradients, widened
from tests.support.attention_cases import check, hopper, packed, qkv
from tests.support.plain_attention import attention
from torch_hopper.specs.attention import rules

E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["reference", "kernels"])
def anywhere(request, kernel_device):
    """A device for the kernels, or the CPU with fp32 operands, which only the reference takes."""
    return partial(qkv, kernel_device) if request.param == "kernels" else partial(_wide, "cpu")


def _wide(*args, **options):
    tensors = qkv(*args, **options)
    return [tensor.detach().float().requires_grad_(tensor.requires_grad) for tensor in tensors]


def assert_near(actual, expected, scale=None):
    error = (actual.double() - expected.double()).norm()
    assert error <= 0.01 * (expected if scale is None else scale).double().norm()


def output_of(op, **options):
    return lambda *args: op(*args, **options)[0]


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min], ids=str)
@pytest.mark.parametrize("padding_has_gradient", [False, True])
def test_rows_that_an_additive_mask_hides_wholly(anywhere, hidden, padding_has_gradient):
    """As left padding does. In fp32, such a mask swallows the scores, so the row averages."""
    inputs = anywhere(70, 150, (2, 1), batch=(1,))
    mask = torch.zeros(70, 150, device=inputs[0].device)
    mask[:, :30] = mask[:21] = hidden
    grad = torch.randn_like(inputs[0])
    grad[:, :21] *= padding_has_gradient
    ours = run_with_gradients(output_of(hopper.fmha, bias=mask), inputs, [grad])
    wide = tree_map_only(torch.Tensor, torch.Tensor.float, inputs)
    plain = run_with_gradients(output_of(attention, bias=mask), wide, [grad])
    for actual, expected in zip([*ours[0], *ours[1]], [*plain[0], *plain[1]], strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize(
    ("dtype", "query", "key"),
    [
        (torch.bfloat16, 133_120, 133_120),
        (torch.float16, -7520, 7520),
        (torch.bfloat16, 7 * 2.0**58, 7 * 2.0**58),  # few bits, so that sums in any order are equal
    ],
    ids=str,
)
def test_equal_logits_of_any_size(anywhere, monkeypatch, one_pass, dtype, query, key):
    monkeypatch.setattr(rules, "prefers_one_pass", lambda *_: one_pass)
    q, k, v = anywhere(20, 150, (1, 1), batch=(1,), dtype=dtype, grad=False)
    inputs = [t.requires_grad_() for t in (q.fill_(query), k.fill_(key), v)]
    grads = [torch.randn_like(q) / 8]
    (out,), (dq, dk, dv), _ = run_with_gradients(output_of(hopper.fmha, causal=True), inputs, grads)
    exact = run_with_gradients(output_of(attention, causal=True), widened(inputs), grads)
    assert_near(out, exact[0][0])
    assert_near(dv, exact[1][2])
    assert_near(dk, exact[1][1])
    assert_near(dq, exact[1][0], scale=exact[1][1])  # which is a sum that cancels


def assert_consistent(function, inputs):
    """Whatever the probabilities are, each row of them sums to 1, and both directions agree."""
    (out,), (dq, dk, dv), (grad,) = run_with_gradients(function, inputs)
    values, dims = inputs[2].detach().double(), tuple(range(out.dim() - 1))
    assert all(t.isfinite().all() for t in (out, dq, dk, dv))
    assert_near(dv.double().sum(dims), grad.double().sum(dims), scale=grad)
    assert_near((dv * values).sum(dims), (out.double() * grad).sum(dims), scale=grad)


@pytest.mark.parametrize("spread", [100.0, 1e6])
@pytest.mark.parametrize(
    ("dim", "plan"),
    [(64, "one_pass"), (128, "one_pass"), (128, "split"), (256, "split"), (64, "alibi")],
)
def test_large_random_logits(kernel_device, monkeypatch, dim, plan, spread):
    """The backward needs every score's very bits again."""
    monkeypatch.setattr(rules, "prefers_one_pass", lambda *_: plan == "one_pass")
    q, k, v = qkv(kernel_device, 40, 150, (2, 1), (dim, dim), (1,), grad=False)
    slopes = torch.rand(2, device=kernel_device) if plan == "alibi" else None
    inputs = [t.requires_grad_() for t in (q * spread, k * spread, v)]
    assert_consistent(output_of(hopper.fmha, alibi_slopes=slopes), inputs)


@pytest.mark.parametrize("one_pass", [False, True])
def test_large_logits_in_packed_sequences(kernel_device, monkeypatch, one_pass):
    monkeypatch.setattr(rules, "prefers_one_pass", lambda *_: one_pass)
    q, k, v, *bounds = packed(kernel_device, [21, 3, 30], [21, 9, 40], heads=(1, 1), grad=False)
    inputs = [t.requires_grad_() for t in (q * 1e4, k * 1e4, v)]
    assert_consistent(output_of(hopper.fmha_varlen, causal=True), inputs + bounds)


def test_large_logits_under_a_larger_softcap(kernel_device):
    q, k, v = qkv(kernel_device, 40, 150, (1, 1), batch=(1,), grad=False)
    inputs = [t.requires_grad_() for t in (q * 1e3, k * 1e3, v)]
    assert_consistent(output_of(hopper.fmha, softcap=1e7), inputs)


def test_the_backward_of_some_keys_keeps_a_coarse_lse_of_all(anywhere):
    """As in ring attention. These keys lie far below the others, and get no gradient."""
    q, k, v = anywhere(20, 60, (1, 1), batch=(1,), grad=False)
    q[..., 0], k[:, :30, :, 0], k[:, 30:, :, 0] = 1024, 1024, 1000
    out, lse = hopper.fmha(q, k, v)
    gradients = hopper.fmha_backward(torch.ones_like(out), q, k[:, 30:], v[:, 30:], out, lse)
    assert not any(gradient.any() for gradient in gradients)


def test_splits_of_a_cache_count_by_their_keys(kernel_device):
    q, k, v = qkv(kernel_device, 1, 256, (2, 1), batch=(1,), grad=False)
    lengths = torch.tensor([133], dtype=torch.int32, device=kernel_device)
    out, _ = hopper.fmha_kvcache(q.fill_(133_120), k.fill_(133_120), v, lengths, num_splits=2)
    assert_near(out, v[:, :133].float().mean(1, keepdim=True).expand_as(out))


def test_large_scales_of_e4m3(kernel_device):
    q, v = (t.to(E4M3) for t in (torch.ones(1, 200, 1, 64), torch.randn(1, 200, 1, 64)))
    scales = (torch.tensor(scale, device=kernel_device) for scale in (1.3e5, -1.3e5, 1.0))
    out, _ = hopper.scaled_fmha(*(t.to(kernel_device) for t in (q[:, :9], q, v)), *scales)
    assert_near(out.cpu(), v.float().mean(1, keepdim=True).expand_as(out))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-35])
def test_a_bool_bias_with_any_scale(kernel_device, scale):
    bias = randn(40, 70, device=kernel_device) > 0
    check(*qkv(kernel_device, 40, 70, (1, 1), batch=(1,)), None, bias, softmax_scale=scale)
