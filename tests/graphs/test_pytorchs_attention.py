"""PyTorch's other ways to ask for attention, as torchtitan has them."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from tests.graphs.test_rules import halves, heads, merged
from tests.support.blocks import DIM, HEADS, LENGTH, assert_alike, pair, results, sample
from tests.support.optimized_models import calls
from torch_hopper import fmha_varlen


@pytest.mark.parametrize(
    ("backend", "fused"), [(SDPBackend.FLASH_ATTENTION, 1), (SDPBackend.MATH, 0)]
)
def test_a_choice_of_back_end_within_the_block(backend, fused):
    def choosing(m, x):
        q, k, v = halves(m, heads(m.q(x))), halves(m, heads(m.k(x))), heads(m.v(x))
        with sdpa_kernel([backend], set_priority=True):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return m.out(merged(out))

    ours, plain = pair(choosing)
    for _ in range(3):
        assert_alike(ours, plain)
    made = calls(lambda: ours(sample()))
    assert made["fmha"] == fused and (made["_joined_heads"] == 1 or not fused), made
    assert torch.backends.cuda.math_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()


@pytest.fixture
def varlen_on_the_cpu():
    """PyTorch has no kernel for it there, so it borrows our reference."""

    def forward(q, k, v, of_q, of_k, most_q, most_k, causal=False, scale=None, window=None, *_):
        options = {"softmax_scale": scale, "causal": causal, "window_size": window or (-1, -1)}
        out, lse = fmha_varlen(q, k, v, of_q, of_k, most_q, most_k, **options, return_lse=True)
        return out, lse.detach(), torch.zeros(2, dtype=torch.uint64)

    library = torch.library.Library("torch_attn", "IMPL")
    library.impl("_varlen_attn", forward, "AutogradCPU")
    yield
    library._destroy()


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 4)])
@pytest.mark.parametrize("reads_lse", [False, True])
def test_packed_sequences(device, window, reads_lse, varlen_on_the_cpu):
    bounds = torch.tensor([0, 5, LENGTH, 2 * LENGTH], dtype=torch.int32, device=device)
    options = {"scale": 0.3, "window_size": window, "return_aux": AuxRequest(lse=reads_lse)}

    def packed(m, x):
        q, k = (halves(m, heads(layer(x))).transpose(1, 2) for layer in (m.q, m.k))
        q, k, v = (part.reshape(2 * LENGTH, HEADS, DIM) for part in (q, k, m.v(x)))
        out = varlen_attn(q, k, v, bounds, bounds, LENGTH, LENGTH, **options)
        out = out[0] * out[1].T[..., None].sigmoid().to(x.dtype) if reads_lse else out
        return m.out(out.reshape(x.shape))

    ours, plain = pair(packed, device, torch.bfloat16)
    expected = results(plain, sample())
    for _ in range(3):
        for actual, theirs in zip(results(ours, sample()), expected, strict=True):
            assert (actual - theirs).norm() <= 0.03 * theirs.norm() + 0.1
    made = calls(lambda: ours(sample().to(ours.weight)))
    assert made["torch_attn::_varlen_attn"] == reads_lse, made
    assert reads_lse or made["fmha_varlen"] == 1, made
