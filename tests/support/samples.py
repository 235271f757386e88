"""One typical call of each op. `test_every_op.py` holds all of them to the same promises.

A sample takes a device, a dtype and a size, and returns the op, its arguments and its options.
"""

import torch

from tests.support.accuracy import randn
from tests.support.attention_cases import packed, qkv
from tests.support.quantized_weights import random_weight

hopper = torch.ops.hopper


def wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def fmha(device, dtype, size):
    inputs = qkv(device, size, size + 3, dims=(16, 16) if size < 16 else (64, 64), dtype=dtype)
    sinks = randn(4, device=device, dtype=wide(dtype), grad=True)
    return hopper.fmha, [*inputs, sinks], {"causal": True, "deterministic": True}


def fmha_with_options(device, dtype, size):
    inputs = qkv(device, size, size, (2, 1), (5, 7), dtype=dtype)
    bias, seed = randn(size, size, device=device, dtype=dtype), torch.tensor(5, device=device)
    options = {"softcap": 4.0, "dropout_p": 0.25, "window_size": (3, 2), "deterministic": True}
    return hopper.fmha, [*inputs, None, bias, torch.rand(2, device=device), seed], options


def fmha_with_learned_bias(device, dtype, size):
    inputs = qkv(device, size, size + 1, (2, 1), (8, 8), dtype=dtype)
    bias = randn(2, size, size + 1, device=device, dtype=dtype, grad=True)
    return hopper.fmha, [*inputs, None, bias], {"deterministic": True}


def fmha_varlen(device, dtype, size):
    inputs = packed(device, [size, 0, 2], [size, 1, 5], dims=(8, 8), dtype=dtype)
    return hopper.fmha_varlen, inputs, {"causal": True, "deterministic": True}


def flex_attention(device, dtype, size):
    """Causal in blocks of 64, up to 1,024 queries, with a slope for each head."""
    counts = torch.arange(1, 17, dtype=torch.int32, device=device)[None, None]
    indices = (counts[..., None, :] - 1).repeat(1, 1, 16, 1)
    options = {
        "block_size": (64, 64),
        "mask_program": "int key; int query; bool le 0 1",
        "score_program": "float score; int head; float load=0.float32 1; float mul 0 2",
    }
    inputs = [x.transpose(1, 2) for x in qkv(device, size, size + 3, (2, 1), (8, 8), dtype=dtype)]
    slopes = torch.rand(2, device=device)
    return hopper._flex_attention, [*inputs, [counts, indices], [], slopes], options


def _backward_sample(op, inputs, options):
    forward = hopper.fmha if inputs[0].dim() == 4 else hopper.fmha_varlen
    inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    out, lse = forward(*inputs, **options)
    args = [torch.randn_like(out), *inputs[:3], out, lse, *inputs[3:], torch.randn_like(lse)]
    return op, args, options


def fmha_backward(device, dtype, size):
    _, inputs, options = fmha(device, dtype, size)
    return _backward_sample(hopper.fmha_backward, inputs[:3], options)


def fmha_varlen_backward(device, dtype, size):
    return _backward_sample(hopper.fmha_varlen_backward, *fmha_varlen(device, dtype, size)[1:])


def leaves(device, dtype, *shapes):
    return [randn(*shape, device=device, dtype=dtype, grad=True) for shape in shapes]


def rms_norm(device, dtype, size):
    return hopper.rms_norm, leaves(device, dtype, (3, size, size + 8), (size + 8,)), {}


def layer_norm(device, dtype, size):
    args = leaves(device, dtype, (size, size + 5)) + leaves(device, wide(dtype), *[(size + 5,)] * 2)
    return hopper.layer_norm, args, {"weight_offset": 1.0}


def add_rms_norm(device, dtype, size):
    args = leaves(device, dtype, (size, 40)) + leaves(device, wide(dtype), (size, 40), (40,))
    return hopper.add_rms_norm, args, {"eps": 1e-3}


def add_layer_norm(device, dtype, size):
    return hopper.add_layer_norm, leaves(device, dtype, *[(size, 2, 24)] * 2, (24,), (24,)), {}


def rope(device, dtype, size):
    angles = randn(2, size, 8, device=device, dtype=wide(dtype))
    return hopper.rope, [*leaves(device, dtype, (2, size, 3, 24)), *angles], {}


def normalised_rope(device, dtype, size):
    x, weight = leaves(device, dtype, (size, 2, 20), (20,))
    angles = randn(2, size, 10, device=device, dtype=dtype)
    return hopper.rope, [x, *angles, weight], {"interleaved": True, "weight_offset": 1.0}


def gemm(device, dtype, size):
    args = leaves(device, dtype, (2, size, size + 8), (2, size + 8, 24), (24,), (size, 24))
    return hopper.gemm, args, {"alpha": 0.5, "beta": 2.0}


def linear(device, dtype, size):
    args = leaves(device, dtype, (2, 5, size), (size + 3, size), (size + 3,), (2, 5, size + 3))
    return hopper.linear, args, {}


def float32_gemm(device, dtype, size):
    return gemm(device, wide(dtype), size)


def sparsify(device, dtype, size):
    return hopper.sparsify, [randn(size, size + 3, device=device, dtype=dtype)], {}


def sparse_linear(device, dtype, size):
    x, bias = leaves(device, dtype, (2, size, 74), (27,))
    weight = hopper.sparsify(randn(27, 74, device=device, dtype=dtype))
    return hopper.sparse_linear, [x, *weight, bias], {}


def back_to_back(device, dtype, size):
    args = leaves(device, dtype, (2, size, 20), (24, 20), (70, 12), (24,), (70,))
    return hopper._back_to_back, args, {"activation": "swiglu"}


def linear_act(device, dtype, size):
    args = leaves(device, dtype, (size, 16), (2 * size + 16, 16), (2 * size + 16,))
    return hopper.linear_act, args, {"activation": "swiglu"}


def linear_act_recomputed(device, dtype, size):
    options = {"activation": "gelu", "save_preact": False}
    return hopper.linear_act, leaves(device, dtype, (2, size, 12), (21, 12)), options


def group_ends(device, size):
    return torch.tensor([size // 3, size // 3, size], dtype=torch.int32, device=device)


def grouped_rows(device, dtype, size):
    a, b, bias = leaves(device, dtype, (size + 2, 16), (3, 16, 24), (3, 24))
    return hopper.grouped_gemm, [a, b, group_ends(device, size), bias], {}


def grouped_depth(device, dtype, size):
    return (
        hopper.grouped_gemm,
        [*leaves(device, dtype, (16, size), (size, 24)), group_ends(device, size)],
        {},
    )


def gemm_list(device, dtype, size):
    a, b = leaves(device, dtype, (size, 16), (9, size)), leaves(device, dtype, (16, 40), (size, 7))
    return hopper.gemm_list, [a, b], {}


def scaled_gemm(device, dtype, size):
    a, b = (randn(n, 48, device=device, dtype=torch.float8_e4m3fn) for n in (size, 40))
    scales = torch.rand(size, 1, device=device), torch.rand(1, 40, device=device)
    return hopper.scaled_gemm, [a, b.T, *scales], {"recipe_a": "row", "recipe_b": "row"}


def quantize(device, dtype, size):
    return (
        hopper.quantize,
        [randn(size, 200, device=device)],
        {"dtype": torch.int8, "recipe": "row"},
    )


def fp8_linear(device, dtype, size):
    return hopper.fp8_linear, leaves(device, dtype, (2, size, 48), (40, 48), (40,)), {}


def scaled_fmha(device, dtype, size):
    inputs = qkv(device, size, size + 3, dtype=torch.float8_e4m3fn, grad=False)
    return (
        hopper.scaled_fmha,
        [*inputs, *(torch.rand(2, 2, device=device) for _ in "qkv")],
        {"causal": True},
    )


def fmha_kvcache(device, dtype, size):
    lengths = torch.tensor([size, size // 2], dtype=torch.int32, device=device)
    return hopper.fmha_kvcache, [*qkv(device, 3, size, grad=False), lengths], {}


def fmha_kvcache_in_e4m3(device, dtype, size):
    op, (q, k, v, lengths), _ = fmha_kvcache(device, dtype, size)
    narrow, scale = (t.to(torch.float8_e4m3fn) for t in (k, v)), torch.rand(2, 2, device=device)
    options = None, True, (-1, -1), "bottom_right", 0.0, 0
    rest = scale, scale.T, torch.rand(4, device=device), lengths // 3
    return op, [q, *narrow, lengths, None, None, *options, *rest], {}


def head(device, dtype, size, vocabulary=203):
    """Every third token is ignored."""
    x, weight, bias = leaves(device, dtype, (2, size, 24), (vocabulary, 24), (vocabulary,))
    target = torch.randint(vocabulary, (2, size))
    target[:, 2::3] = -100
    return [x, (weight.detach() / 4).requires_grad_(), target.to(device), bias]


def linear_cross_entropy(device, dtype, size):
    return hopper.linear_cross_entropy, head(device, dtype, size), {"z_loss": 0.01}


def smoothed_losses(device, dtype, size):
    options = {"reduction": "none", "label_smoothing": 0.1, "softcap": 3.0}
    return hopper.linear_cross_entropy, head(device, dtype, size), options


def linear_log_probs(device, dtype, size):
    return hopper.linear_log_probs, head(device, dtype, size)[:3], {"logit_scale": 0.7}


def moe(device, dtype, size):
    """Some slots are dropped, and the widths fill no vector."""
    x, *weights = leaves(device, dtype, (size, 20), (3, 24, 20), (3, 20, 12), (size, 2))
    weights = [(t.detach() / 4).requires_grad_() for t in weights]
    indices = torch.randint(-1, 3, (size, 2)).to(device)
    return hopper.moe, [x, *weights[:2], indices, weights[2]], {"activation": "swiglu"}


def moe_of_gpt_oss(device, dtype, size):
    op, args, options = moe(device, dtype, size)
    options |= {"interleaved": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.7, "swiglu_offset": 1.0}
    return op, args + leaves(device, dtype, (3, 24), (3, 20)), options


def fp8_moe(device, dtype, size):
    op, args, options = moe(device, dtype, size)
    return op, args, options | {"fp8_recipe": "row"}


def dequantize(device, dtype, size):
    _, *tensors = random_weight("nf4", size, 96, device=device, group=32)[:3]
    return hopper.dequantize, tensors, {"format": "nf4", "out_dtype": dtype}


def quantized_linear(device, dtype, size):
    x, bias, residual = leaves(device, dtype, (size, 192), (40,), (size, 40))
    _, data, scale, *_ = random_weight("nf4", 40, 192, device=device)
    return hopper.quantized_linear, [x, data, scale, bias, residual], {"format": "nf4"}


def scaled_grouped_gemm(device, dtype, size):
    a, b = (randn(*n, 48, device=device, dtype=torch.float8_e4m3fn) for n in ([size + 2], [3, 40]))
    scales = torch.rand(size + 2, 1).to(device), torch.rand(3, 1, 40).to(device)
    options = {"recipe_a": "row", "recipe_b": "row"}
    return hopper.scaled_grouped_gemm, [a, b.mT, *scales, group_ends(device, size)], options


def symmetric_gemm(device, dtype, size):
    a, c = randn(2, size, 40, device=device, dtype=dtype), randn(size, size, device=device)
    args = [a, a.mT.contiguous(), (c + c.T).to(dtype)]
    return hopper.symmetric_gemm, [x.requires_grad_() for x in args], {"alpha": 0.5, "beta": 2.0}


def newton_schulz(device, dtype, size):
    return hopper.newton_schulz, [randn(2, size, 24, device=device, dtype=dtype)], {"steps": 2}


def gated_delta_rule(device, dtype, size):
    q, k, v = leaves(device, dtype, *[(1, size, 1, 80)] * 2, (1, size, 2, 24))
    g, beta = (torch.rand(1, size, 2).to(device, x) for x in (wide(dtype), dtype))
    (state,) = leaves(device, wide(dtype), (1, 2, 80, 24))
    args = [q, k, v, (-g / 8).requires_grad_(), beta.requires_grad_(), state]
    return hopper.gated_delta_rule, args, {"qk_l2norm": True}


def packed_kimi_delta_rule(device, dtype, size):
    """The widths fill no vector, a sequence is empty, and three rows belong to none."""
    rows = size // 2 + 3
    q, k, v = leaves(device, dtype, *[(rows, 1, 68)] * 2, (rows, 1, 5))
    g, beta = (torch.rand(rows, 1, *rest).to(device, wide(dtype)) for rest in ([68], []))
    cu_seqlens = torch.tensor([2, 2, rows - 1], dtype=torch.int32, device=device)
    args = [q, k, v, (-g / 8).requires_grad_(), beta.requires_grad_(), None, cu_seqlens]
    return hopper.gated_delta_rule, args, {"qk_l2norm": True, "scale": 0.5}


def modulated_norm(device, dtype, size):
    args = leaves(device, dtype, (2, size, 16), (2, 16), (2, 16))
    return hopper._modulated_norm, args, {"centred": True, "eps": 1e-6, "weight_offset": 1.0}


def gated_sum(device, dtype, size):
    return hopper._gated_sum, leaves(device, dtype, (2, size, 16), (2, size, 16), (2, 16)), {}


def joined_heads(device, dtype, size):
    *streams, first, second = leaves(device, dtype, (2, 3, 80), (2, size, 80), (16,), (16,))
    tables = [randn(size + 3, 8, device=device, dtype=wide(dtype)) for _ in range(2)]
    weights = first, None, None, None, second, None
    return hopper._joined_heads, [*streams, *tables, *weights, [3, 1, 1], True], {}


def conv(device, dtype, size):
    args = leaves(device, dtype, (2, 40, size, 3), (12, 40, 3, 2), (12,))
    return hopper.conv, args, {"stride": [2, 1], "padding": [1, 0]}


def upsampled_conv(device, dtype, size):
    args = leaves(device, dtype, (1, 20, size, 2), (12, 20, 3, 2), (12,))
    return hopper._upsampled_conv, args, {"scale": [2, 1], "padding": [1, 0, 1, 1]}


def group_norm(device, dtype, size):
    args = leaves(device, dtype, (2, 24, size, 3)) + leaves(device, wide(dtype), (24,), (24,))
    return hopper.group_norm, args, {"groups": 3, "activation": "silu"}


def gated_rms_norm(device, dtype, size):
    args = leaves(device, dtype, *[(size, 20)] * 2) + leaves(device, wide(dtype), (20,))
    return hopper.gated_rms_norm, args, {"gate_first": True, "groups": 2}


def causal_conv1d(device, dtype, size):
    args = leaves(device, dtype, (size + 1, 12), (12, 4), (12,), (3, 12, 3))
    bounds = torch.tensor([0, size // 3, size // 3, size], dtype=torch.int32, device=device)
    return hopper.causal_conv1d, [*args, bounds], {"activation": "silu"}


def mamba2_scan(device, dtype, size):
    x, b, c = leaves(device, dtype, (1, size, 2, 12), *[(1, size, 1, 68)] * 2)
    dt, a, d, state = leaves(device, wide(dtype), (1, size, 2), (2,), (2,), (1, 2, 12, 68))
    dt, a = (t.detach().requires_grad_() for t in (dt.sigmoid(), -a.sigmoid()))
    return hopper.mamba2_scan, [x, dt, a, b, c, d, state], {}


SMOOTH = [
    *(fmha, fmha_with_options, fmha_with_learned_bias, fmha_varlen, flex_attention),
    *(rms_norm, layer_norm, add_rms_norm, add_layer_norm),
    *(gated_rms_norm, causal_conv1d, mamba2_scan),
    *(normalised_rope, joined_heads, modulated_norm, gated_sum),
    *(gemm, linear, linear_act, linear_act_recomputed, grouped_rows, grouped_depth, gemm_list),
    *(float32_gemm, back_to_back),
    *(linear_cross_entropy, smoothed_losses, linear_log_probs),
    *(conv, upsampled_conv, group_norm),
    *(moe, moe_of_gpt_oss),
    *(gated_delta_rule, packed_kimi_delta_rule),
]
DIFFERENTIABLE = [*SMOOTH, fp8_linear, fp8_moe]
SAMPLES = [
    *DIFFERENTIABLE,
    *(rope, sparse_linear),  # linear, so a gradient penalty has no term
    quantized_linear,  # likewise
    fmha_backward,
    fmha_varlen_backward,
    fmha_kvcache,
    fmha_kvcache_in_e4m3,
    scaled_gemm,
    scaled_grouped_gemm,
    quantize,
    sparsify,
    dequantize,
    scaled_fmha,
    symmetric_gemm,
    newton_schulz,
]
