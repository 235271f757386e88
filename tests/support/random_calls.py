"""Random calls of each op: sizes that fill no tile, any layout, and options in any combination.

Each function takes a `Draw`, and gives a function, its arguments and its options.
"""

import random

import torch
from torch.nn.attention.flex_attention import create_block_mask

import torch_hopper
from tests.support.quantized_weights import random_weight
from torch_hopper.specs.gemm.parts import GATED, UNGATED

hopper = torch.ops.hopper
E4M3, FP32 = torch.float8_e4m3fn, torch.float32
EMPTY_LAYER = [None, None, None, None, 1.0]


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.half = self.one(torch.bfloat16, torch.float16)

    def one(self, *choices):
        return self.choice(choices)

    def maybe(self, value, otherwise=None):
        return value if self.random() < 0.4 else otherwise

    def size(self, most):
        """Small, any, aligned, or beside the edge of a tile."""
        size = self.randint(1, most)
        edge = size // 64 * 64 + self.one(-1, 0, 1)
        return min(max(self.one(size % 17, size, size // 8 * 8, edge), 1), most)

    def laid_out(self, tensor):
        """The same values, perhaps transposed in memory or as a slice of more."""
        form = self.one("dense", "dense", "transposed", "sliced") if tensor.dim() else "dense"
        if form == "transposed" and tensor.dim() > 1:
            dim = self.randrange(tensor.dim() - 1)
            return tensor.transpose(dim, dim + 1).contiguous().transpose(dim, dim + 1)
        if form == "sliced":
            skipped = self.one(1, 16)
            wider = torch.zeros(*tensor.shape[:-1], tensor.shape[-1] + skipped, dtype=tensor.dtype)
            return wider[..., skipped:].copy_(tensor)
        return tensor

    def tensor(self, *shape, dtype=None, scale=1.0, learns=True):
        values = self.laid_out((torch.randn(shape) * scale).to(dtype or self.half))
        return values.requires_grad_(learns and values.itemsize > 1 and self.random() < 0.85)

    def rows(self, most):
        """Leading dimensions."""
        return self.maybe([2, self.size(most // 2)], [self.size(most)])

    def weight(self, *shape, **options):
        return self.tensor(*shape, scale=shape[-1] ** -0.5, **options)

    def side(self, *shape, **options):
        """A bias or the like, which may be fp32 or missing."""
        return self.maybe(self.tensor(*shape, dtype=self.one(self.half, FP32), **options))

    def scales(self, *shape):
        return self.laid_out(torch.rand(shape) + 0.5)

    def ends(self, count, total):
        ends = sorted(self.randint(0, total) for _ in range(count))
        return torch.tensor(ends, dtype=torch.int32)


def _heads(draw, widest):
    width = draw.one(draw.size(widest), draw.size(136), 64, 128, widest)
    kv_heads = draw.one(1, 2)
    return kv_heads * draw.one(1, 1, 3), kv_heads, width, draw.maybe(draw.size(widest), width)


def _mask_options(draw):
    return {
        "causal": draw.maybe(True, False),
        "window_size": draw.maybe((draw.size(100), draw.one(-1, 0, 9)), (-1, -1)),
        "align": draw.maybe("top_left", "bottom_right"),
        "softcap": draw.maybe(4.0, 0.0),
    }


def _training(draw, heads):
    """The slopes and the seed, and all options."""
    options = {"dropout_p": draw.maybe(0.2, 0.0), "deterministic": draw.maybe(True, False)}
    return [draw.maybe(torch.rand(heads) / 8), torch.tensor(7)], options | _mask_options(draw)


def fmha(draw):
    heads, kv_heads, width, value_width = _heads(draw, 512)
    batch, queries = draw.one(1, 2), draw.size(200)
    keys = draw.size(1100 if queries * heads * width < 10_000 else 200)
    q, k = draw.tensor(batch, queries, heads, width), draw.tensor(batch, keys, kv_heads, width)
    v = draw.tensor(batch, keys, kv_heads, value_width)
    shape = [draw.one(1, size, size) for size in (batch, heads, queries, keys)]
    bias = draw.side(*shape)
    bias = draw.maybe(draw.laid_out(torch.rand(shape) < 0.8)) if bias is None else bias
    others, options = _training(draw, heads)
    return hopper.fmha, [q, k, v, draw.side(heads), bias, *others], options


def fmha_varlen(draw):
    heads, kv_heads, width, value_width = _heads(draw, 512)
    queries, keys, count = draw.size(250), draw.size(250), draw.randint(2, 5)
    q, k = draw.tensor(queries, heads, width), draw.tensor(keys, kv_heads, width)
    bounds = draw.ends(count, queries), draw.ends(count, keys), queries, keys
    others, options = _training(draw, heads)
    args = [q, k, draw.tensor(keys, kv_heads, value_width), *bounds, draw.side(heads), *others]
    return hopper.fmha_varlen, args, options


def fmha_kvcache(draw):
    heads, kv_heads, width, value_width = _heads(draw, 256)
    dtype, is_paged = draw.maybe(E4M3), draw.maybe(True)
    batch, pages = draw.one(1, 3), draw.randint(1, 5) if is_paged else 1
    slots = 16 * draw.one(1, 3, 8) if is_paged else draw.size(600)
    q = draw.tensor(batch, draw.size(40), heads, width, learns=False)
    caches = [
        draw.tensor(batch * pages, slots, kv_heads, size, dtype=dtype, learns=False)
        for size in (width, value_width)
    ]
    table = torch.randperm(batch * pages).view(batch, pages).int() if is_paged else None
    options = _mask_options(draw) | {
        "num_splits": draw.one(0, 1, 3),
        "alibi_slopes": draw.maybe(torch.rand(heads) / 8),
        "cache_leftpad": None if is_paged else draw.maybe(draw.ends(batch, slots // 2)),
    }
    if dtype:
        options |= {"scale_k": draw.scales(), "scale_v": draw.scales(batch, kv_heads)}
    args = [q, *caches, draw.ends(batch, pages * slots), draw.side(heads, learns=False), table]
    return hopper.fmha_kvcache, args, options


def scaled_fmha(draw):
    heads, kv_heads, width, value_width = _heads(draw, 256)
    batch, keys, dtype = draw.one(1, 2), draw.size(300), draw.one(E4M3, torch.int8)
    shapes = (draw.size(200), heads, width), (keys, kv_heads, width), (keys, kv_heads, value_width)
    tensors = [draw.tensor(batch, *shape, dtype=dtype, scale=16) for shape in shapes]
    scales = [draw.scales(*draw.maybe([batch, kv_heads], [])) / 16 for _ in shapes]
    return hopper.scaled_fmha, [*tensors, *scales], _mask_options(draw)


def flex_attention(draw):
    heads, kv_heads, width, value_width = _heads(draw, 256)
    batch, queries, keys = draw.one(1, 2), draw.size(270), draw.size(270)
    q, k = draw.tensor(batch, heads, queries, width), draw.tensor(batch, kv_heads, keys, width)
    v, table = draw.tensor(batch, kv_heads, keys, value_width), draw.tensor(540, dtype=FP32)
    reach = draw.size(200)
    mask = draw.one(
        lambda b, h, i, j: (i - j).abs() <= reach,
        lambda b, h, i, j: (j <= i + 40 * h) & (j >= 30 * b),
        lambda b, h, i, j: i // reach == j // reach,
    )
    sizes = batch, heads, queries, keys
    mask = draw.maybe(None, create_block_mask(mask, *sizes, "cpu", draw.one(128, 32, (64, 256))))
    change = draw.one(None, lambda s, t: s + t, lambda s, t: torch.tanh(s / 4) * (4 + t))

    def attend(q, k, v, table):
        score_mod = change and (lambda s, b, h, i, j: change(s, table[i - j + 270]))
        lists = mask and mask.to(q.device)
        return torch_hopper.flex_attention(q, k, v, score_mod, lists, None, True, True)

    return attend, [q, k, v, table], {}


def gemm(draw):
    m, n, k = draw.size(400), draw.size(400), draw.size(draw.one(200, 1500))
    batches = [draw.maybe([2], []) for _ in range(2)]
    a, b = draw.tensor(*batches[0], m, k), draw.tensor(*batches[1], k, n, scale=k**-0.5)
    options = {"alpha": draw.maybe(-0.5, 1.0), "beta": draw.one(0.0, 1.0, 2.0)}
    options["out_dtype"] = draw.maybe(FP32)
    return hopper.gemm, [a, b, draw.side(n), draw.side(draw.one(1, m), n)], options


def linear(draw):
    m, n, k = draw.rows(300), draw.size(800), draw.size(300)
    args = [draw.tensor(*m, k), draw.weight(n, k), draw.side(n), draw.side(*m, n)]
    return hopper.linear, args, {"out_dtype": draw.maybe(FP32)}


def float32_linear(draw):
    m, n, k = draw.rows(200), draw.size(200), draw.size(300)
    operands = draw.tensor(*m, k, dtype=FP32), draw.weight(n, k, dtype=FP32)
    return hopper.linear, [*operands, draw.side(n), draw.side(*m, n)], {}


def sparse_linear(draw):
    m, n, k = draw.rows(300), draw.size(600), draw.size(300)

    def layer(x, weight, bias):
        return hopper.sparse_linear(x, *hopper.sparsify(weight), bias)

    return layer, [draw.tensor(*m, k), draw.weight(n, k, learns=False), draw.side(n)], {}


def back_to_back(draw):
    x, weights, biases, options = _block(draw)
    return hopper._back_to_back, [x, *weights, *biases], {"activation": options["activation"]}


def symmetric_gemm(draw):
    rows = draw.size(400)
    x, c = draw.weight(*draw.maybe([2], []), rows, draw.size(200)), draw.side(rows, rows)

    def square(x, c, **options):
        return hopper.symmetric_gemm(x, x.mT, None if c is None else c + c.T, **options)

    return square, [x, c], {"alpha": draw.maybe(-0.5, 1.0), "out_dtype": draw.maybe(FP32)}


def gemm_list(draw):
    sizes = [[draw.size(200) for _ in range(3)] for _ in range(3)]
    args = [draw.tensor(m, k) for m, _, k in sizes] + [draw.tensor(k, n) for _, n, k in sizes]
    return lambda *x: hopper.gemm_list(x[:3], x[3:]), args, {}


def grouped_gemm(draw):
    rows, n, k, groups = draw.size(400), draw.size(300), draw.size(200), draw.randint(1, 5)
    a, b = draw.tensor(rows, k), draw.tensor(groups, k, n, scale=k**-0.5)
    args = [a, b, draw.ends(groups, rows), draw.side(groups, n)]
    return hopper.grouped_gemm, args, {"out_dtype": draw.maybe(FP32)}


def _block(draw, *experts):
    """An input, the weights and biases of an MLP or of experts, and the options."""
    rows, width, hidden = draw.rows(200), draw.size(200), draw.size(200)
    activation = draw.one(*GATED, *UNGATED)
    inner = hidden * (1 + (activation in GATED))
    weights = [draw.weight(*experts, inner, width), draw.weight(*experts, width, hidden)]
    biases = [draw.side(*experts, inner), draw.side(*experts, width)]
    options = {"activation": activation, "fp8_recipe": draw.maybe(draw.one("row", "block"))}
    return draw.tensor(*rows, width), weights, biases, options


def mlp(draw):
    x, weights, biases, options = _block(draw)
    return torch_hopper.mlp, [x, *weights, *biases], options


def moe(draw):
    experts, top = draw.randint(1, 5), draw.randint(1, 3)
    x, weights, biases, options = _block(draw, experts)
    slots = *x.shape[:-1], top
    indices = torch.randint(-1, experts + 1, slots, dtype=draw.one(torch.int32, torch.long))
    routes = draw.laid_out(indices), draw.tensor(*slots, dtype=draw.maybe(FP32))
    options["interleaved"] = options["activation"] in GATED and draw.maybe(True, False)
    if options["activation"] == "swiglu":
        options |= draw.maybe({"swiglu_alpha": 1.7, "swiglu_offset": 1.0, "swiglu_limit": 7.0}, {})
    return torch_hopper.moe, [x, *weights, *routes, *biases], options


def _layer(draw, width, in_features):
    """The fields of a layer of `optimize`, perhaps with LoRA's."""
    kept, rank = {"dtype": draw.maybe(FP32)}, draw.one(0, 3, 16)
    adapter = [
        draw.weight(*shape, **kept) for shape in ((rank or 1, in_features), (width, rank or 1))
    ]
    weight = draw.weight(width, in_features, dtype=draw.maybe(FP32))
    return weight, draw.side(width), *(adapter if rank else (None, None)), 0.5


def project(draw):
    rows, width, count = draw.rows(200), draw.size(200), draw.randint(1, 3)
    layers = [_layer(draw, draw.size(800 // count), width) for _ in range(count)]
    residual = draw.side(*rows, len(layers[0][0])) if count == 1 else None
    fields = [field for layer in layers for field in layer] + EMPTY_LAYER * (3 - count)
    return (
        lambda *x: hopper._project(*x)[0],
        [draw.tensor(*rows, width), residual, None, *fields],
        {},
    )


def gated_mlp(draw):
    rows, width, hidden = draw.rows(200), draw.size(200), draw.size(300)
    apart = [*_layer(draw, hidden, width), *_layer(draw, hidden, width)]
    inner = draw.maybe([*_layer(draw, 2 * hidden, width), *EMPTY_LAYER], apart)
    args = [draw.tensor(*rows, width), draw.side(*rows, width), draw.one(*GATED), True, *inner]
    return lambda *x: hopper._gated_mlp(*x)[0], [*args, *_layer(draw, width, hidden)], {}


def fp8_linear(draw):
    m, n, k = draw.rows(300), draw.size(300), draw.size(400)
    args = [draw.tensor(*m, k), draw.weight(n, k, dtype=draw.maybe(FP32)), draw.side(n)]
    return hopper.fp8_linear, args, {"recipe": draw.one("tensor", "row", "block", "tile")}


def scaled_gemm(draw):
    m, n, k = draw.size(300), draw.size(300), draw.size(400)
    groups, blocks = draw.maybe([draw.randint(1, 4)], []), -(-k // 128)
    of_a = {"tensor": (), "row": (m, 1), "1x128": (m, blocks)}
    of_b = {"tensor": (), "row": (1, n), "1x128": (blocks, n), "128x128": (blocks, -(-n // 128))}
    options = {"recipe_a": draw.one(*of_a), "recipe_b": draw.one(*of_b)}
    a = draw.tensor(m, k, dtype=draw.one(E4M3, torch.float8_e5m2))
    scales = (
        draw.scales(*of_a[options["recipe_a"]]),
        draw.scales(*groups, *of_b[options["recipe_b"]]),
    )
    args = [a, draw.tensor(*groups, k, n, dtype=E4M3), *scales]
    options |= {"out_dtype": draw.one(draw.half, FP32), "use_fast_accum": draw.maybe(True, False)}
    bias = draw.side(*groups, n, learns=False)
    if groups:
        return hopper.scaled_grouped_gemm, [*args, draw.ends(*groups, m), bias], options
    return hopper.scaled_gemm, [*args, bias], options | {"activation": draw.one("none", *UNGATED)}


def quantized_linear(draw):
    format, group = draw.one("nf4", "mxfp4", "e4m3"), draw.one(6, 64, 64, 128)
    rows, n, k = draw.rows(300), draw.size(draw.one(40, 600)), group * draw.randint(1, 12)
    n += -n % draw.one(1, 8, 8)
    weight = map(draw.laid_out, random_weight(format, n, k, device="cpu", group=group)[1:3])
    args = [draw.tensor(*rows, k), *weight, draw.side(n), draw.side(*rows, n)]
    return hopper.quantized_linear, args, {"format": format}


def loss(draw):
    tokens, words, width = draw.rows(300), draw.size(700), draw.size(200)
    target = torch.randint(words, tokens, dtype=draw.one(torch.int32, torch.long))
    target[torch.rand(tokens) < draw.one(0, 0.3, 0.95)] = -100
    weight = draw.weight(words, width, dtype=draw.maybe(FP32))
    args = [draw.tensor(*tokens, width), weight, draw.laid_out(target), draw.side(words)]
    options = {"logit_scale": draw.maybe(3.0, 1.0), "softcap": draw.maybe(4.0, 0.0)}
    if draw.maybe(True):
        return hopper.linear_log_probs, args, options
    options |= {"label_smoothing": draw.maybe(0.1, 0.0), "z_loss": draw.maybe(0.01, 0.0)}
    return (
        hopper.linear_cross_entropy,
        args,
        options | {"reduction": draw.one("mean", "sum", "none")},
    )


def norm(draw):
    width = 7 + draw.size(draw.one(300, 5000, 40_000))
    shape = *draw.rows(300 if width < 300 else 9), width
    adds, is_centred = draw.maybe(True, False), draw.maybe(True, False)
    inputs = [draw.tensor(*shape, dtype=draw.maybe(FP32)) for _ in range(1 + adds)]
    op = getattr(hopper, "add_" * adds + ("layer_norm" if is_centred else "rms_norm"))
    options = {"weight_offset": draw.maybe(1.0, 0.0), "out_dtype": draw.maybe(draw.half)}
    return op, [*inputs, *(draw.side(width) for _ in range(1 + is_centred))], options


def rope(draw):
    batch, length, width = draw.one(1, 2), draw.size(70), 2 + draw.size(draw.one(130, 480))
    x = draw.tensor(batch, length, draw.randint(1, 5), width, dtype=draw.maybe(FP32))
    angles = torch.randn(*draw.maybe([batch], []), length, width // draw.one(2, 2, 3))
    tables = [draw.laid_out(table) for table in (angles.cos(), angles.sin())]
    return hopper.rope, [x, *tables, draw.side(width)], {"interleaved": draw.maybe(True, False)}


def newton_schulz(draw):
    """A lower rank would magnify the roundings of 16 bits beyond the tolerance."""
    shape = *draw.maybe([2], []), 15 + draw.size(270), 15 + draw.size(270)
    x = draw.tensor(*shape, dtype=draw.maybe(FP32), learns=False)
    return torch_hopper.newton_schulz, [x], {"steps": draw.randint(1, 3)}


CALLS = [
    *(fmha, fmha_varlen, fmha_kvcache, scaled_fmha, flex_attention),
    *(float32_linear, sparse_linear, back_to_back),
    *(gemm, linear, symmetric_gemm, gemm_list, grouped_gemm, mlp, moe, project, gated_mlp),
    *(fp8_linear, scaled_gemm, quantized_linear, loss, norm, rope, newton_schulz),
]
