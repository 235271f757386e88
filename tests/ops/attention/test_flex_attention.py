"""`flex_attention` against PyTorch's own evaluation of the same functions."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

from tests.support.accuracy import assert_follows, randn, run_with_gradients
from tests.support.attention_cases import floor
from tests.support.plain_attention import attention_of_logits
from torch_hopper import flex_attention
from torch_hopper.aot import kernel_list


def heads_first(device, queries, keys, heads=(2, 1), batch=1, dim=64, **options):
    make = partial(randn, device=device, **{"grad": True, **options})
    return [make(batch, heads[0], queries, dim), *(make(batch, heads[1], keys, dim) for _ in "kv")]


def plain(q, k, v, score_mod=None, visible=None):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    logits = q @ k.mT * q.shape[3] ** -0.5
    if score_mod:
        positions = [torch.arange(size, device=q.device) for size in logits.shape]
        grids = torch.meshgrid(*positions, indexing="ij")
        logits = score_mod(logits, *grids).expand_as(logits).to(logits.dtype)
    if visible is not None:
        logits = logits.masked_fill(~visible, -math.inf)
    weights, lse = attention_of_logits(logits)
    return weights.to(v.dtype) @ v, lse


def block_mask(function, q, k, per=(None, None), **options):
    return flex.create_block_mask(function, *per, q.shape[2], k.shape[2], q.device, **options)


def dense(function, q, k):
    return flex.create_mask(function, *q.shape[:3], k.shape[2], q.device)


def ours(q, k, v, score_mod=None, mask=None):
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True)


def check_mask(function, inputs, score_mod=None, **options):
    mask, visible = block_mask(function, *inputs[:2], **options), dense(function, *inputs[:2])
    assert_follows(
        partial(ours, score_mod=score_mod, mask=mask),
        partial(plain, score_mod=score_mod, visible=visible),
        *inputs,
        floor=floor,
    )


def causal(b, h, i, j):
    return j <= i


def documents(device, length):
    starts = torch.tensor([length // 7, length // 2 + 9], device=device)
    document = torch.bucketize(torch.arange(length, device=device), starts, right=True)
    return lambda b, h, i, j: (j <= i) & (document[i] == document[j])


@pytest.mark.parametrize(
    ("sizes", "block_size"),
    [
        ((300, 300, (1, 1)), 128),
        ((140, 300, (1, 1), 1, 128), (48, 100)),
        ((130, 130, (1, 1), 1, 256), 256),
    ],
)
def test_documents_with_any_block_size(kernel_device, sizes, block_size):
    inputs = heads_first(kernel_device, *sizes)
    check_mask(documents(kernel_device, 300), inputs, BLOCK_SIZE=block_size)


@pytest.mark.parametrize(
    ("dim", "score_mod"), [(64, None), (128, lambda s, b, h, i, j: s + (i - j).abs() / -256)]
)
def test_one_pass_with_full_partial_and_empty_rows(kernel_device, dim, score_mod):
    def function(b, h, i, j):
        return (i < 128) & ((j < 128) | ((j > 700) & ((i + j) % 3 == 0)))

    check_mask(function, heads_first(kernel_device, 150, 820, (1, 1), dim=dim), score_mod)


def test_a_mask_for_each_batch_and_query_head(kernel_device):
    reach = torch.tensor([[3, 150], [-1, 40]], device=kernel_device)
    inputs = heads_first(kernel_device, 70, 200, batch=2, dim=32)
    check_mask(lambda b, h, i, j: (i - j).abs() <= reach[b, h], inputs, per=(2, 2))


def mask_functions(device):
    chosen = torch.rand(9, 7, device=device) < 0.5
    times, ids = torch.rand(128, device=device), torch.randint(3, (128,), device=device)
    far = torch.where(ids == 0, 2**61, ids * 2**40 - 2**41)
    seconds = times.double() + 1.7e9
    return {
        "neighbours": lambda b, h, i, j: (
            ((i // 16 - j // 16).abs() < 2) & ((i % 10 - j % 10).abs() < 4)
        ),
        "blocks": lambda b, h, i, j: chosen.T[j // 19][i // 15],
        "negative": lambda b, h, i, j: (ids[-1 - i] != (j - 70) // 3 % 3) | ((j - i) % -5 == -1),
        "floats": lambda b, h, i, j: times[i] - times.half()[j] / 3 < (i / 128).clamp(max=0.4),
        "where": lambda b, h, i, j: torch.where(i < 50, j * j < i, ~(ids.byte()[j] > 0)),
        "wide": lambda b, h, i, j: (far[i] - 2**40 <= far[j] // 2 * 3) ^ (far[-j] > 2**41 + j),
        "hashed": lambda b, h, i, j: ((i * 1103515245 + j << 9) % 1009 < 500) | (j << i % 70 == 8),
        "combined": flex.or_masks(
            flex.and_masks(causal, lambda b, h, i, j: (i ^ j) >> np.int64(4) == 0)
        ),
        "keys alone": lambda b, h, i, j: far[j] + h > ids[j],
        "queries alone": lambda b, h, i, j: times[i] < 0.5,
        "inexact": lambda b, h, i, j: (i * i + j * j).sqrt() <= 100,
        "fp64 times": lambda b, h, i, j: seconds[i] - seconds[j] < 0.25,
        "float remainder": lambda b, h, i, j: (i + j).float() % 41 < 1,
        "untraceable": lambda b, h, i, j: torch.erf(times[i] - times[j]) > 0.1,
    }


@pytest.mark.parametrize("name", mask_functions("cpu"))
def test_each_bit_of_a_mask(kernel_device, name):
    """Equal scores, and a value for each key, give the mask back."""
    function, v = mask_functions(kernel_device)[name], torch.eye(128, device=kernel_device)
    v = v.bfloat16()[None, None]
    out = flex_attention(v * 0, v, v, block_mask=block_mask(function, v, v))
    assert torch.equal(out > 0, dense(function, v, v))


def test_lists_count_and_not_only_the_function(kernel_device):
    """Repeats, entries past the count and entries out of range have no effect."""
    counts = torch.tensor([[[3, 0, 9]]], dtype=torch.int32, device=kernel_device)
    indices = counts.new_tensor([[[[2, 2, -1, 1], [0, 1, 2, 3], [0, 77, 3, 0]]]])
    mask = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=32, compute_q_blocks=False)
    listed = counts.new_tensor([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]]).bool()
    visible = listed.repeat_interleave(32, 0).repeat_interleave(32, 1)
    inputs = heads_first(kernel_device, 96, 128, (1, 1))
    assert_follows(partial(ours, mask=mask), partial(plain, visible=visible), *inputs, floor=floor)


def test_a_mask_sees_the_present_values_of_what_it_captures(kernel_device):
    q, k, v = heads_first(kernel_device, 20, 100, (1, 1), grad=False)
    offset, step = torch.tensor(5, device=kernel_device), 2

    def function(b, h, i, j):
        return (j <= i + offset) & (j % step == 0)

    mask = block_mask(function, q, k)
    for step in (2, 2, 2, 2, 2, 2, 3):  # noqa: B007  (the fifth call is a replay)
        offset += 7
        expected = plain(q, k, v, visible=dense(function, q, k))[0]
        torch.testing.assert_close(ours(q, k, v, mask=mask)[0], expected, atol=0.03, rtol=0.03)


def relative(table):
    return lambda score, b, h, i, j: score + table[h, (i - j).clamp(-20, 19) + 20]


SCORE_FUNCTIONS = {
    "alibi": ([(2,)], lambda slopes: lambda s, b, h, i, j: s + slopes[h] * (j - i).abs() / -64),
    "relative": ([(2, 40)], relative),
    "softcap": ([(1,)], lambda cap: lambda s, b, h, i, j: (cap + 4) * torch.tanh(s / (cap + 4))),
    "by_position": (
        [(70, 2), (1, 150)],
        lambda rows, columns: (
            lambda s, b, h, i, j: s * rows.T[h, i].sigmoid() - columns[b, -j].square()
        ),
    ),
    "hiding": ([], lambda: lambda s, b, h, i, j: torch.where(j % 3 < 2, s.relu(), -math.inf)),
    "logarithm": (
        [],
        lambda: lambda s, b, h, i, j: s * h.cos() + (s * s + 1).log() * 0.5 ** (h + 1),
    ),
}


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_a_score_function_and_the_gradients_of_its_tensors(kernel_device, name):
    shapes, make = SCORE_FUNCTIONS[name]
    inputs = heads_first(kernel_device, 70, 150, dim=32)
    tensors = [randn(*s, device=kernel_device, dtype=torch.float32, grad=True) for s in shapes]
    function = (lambda b, h, i, j: j <= i + 60) if name != "alibi" else None
    mask, visible = (function and f(function, *inputs[:2]) for f in (block_mask, dense))

    def run(attend, q, k, v, *tensors):
        return attend(q, k, v, make(*tensors))

    assert_follows(
        partial(run, partial(ours, mask=mask)),
        partial(run, partial(plain, visible=visible)),
        *inputs,
        *tensors,
        floor=lambda result: 0.05 if result.dim() < 3 else 1e-4,
    )


def test_fp64_queries_have_fp64_scores():
    def score_mod(score, b, h, i, j):
        return (
            score.exp() - 2**score + score % 0.7 + torch.ones_like(score) / (7 - i).to(score.dtype)
        )

    inputs = heads_first("cpu", 6, 5, dim=4, dtype=torch.float64)
    *actual, grads = run_with_gradients(partial(ours, score_mod=score_mod), inputs)
    expected = run_with_gradients(partial(plain, score_mod=score_mod), inputs, grads)[:2]
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=1e-12)


def test_operations_in_place_and_dtypes_under_the_compiler_too():
    table = torch.randn(9, dtype=torch.bfloat16)

    def score_mod(score, b, h, i, j):
        bias = table[(i - j).abs()] * 3
        alias = bias
        bias += score.detach() / 3
        bias.clamp_(max=1)
        result = score * 1
        result -= 41 / (j + 1).type_as(alias)
        return torch.nn.functional.relu(result + 30, inplace=True) + alias.to(score.dtype)

    inputs = heads_first("cpu", 6, 5, dim=4, dtype=torch.float32, grad=False)
    attend = partial(ours, score_mod=score_mod)
    for form in (attend, torch.compile(attend, fullgraph=True, backend="eager")):
        torch.testing.assert_close(form(*inputs), plain(*inputs, score_mod))


def test_programs_of_the_last_release_keep_their_meaning(kernel_device):
    text = (
        "float score; float constant=1.4426950408889634; float mul 0 1; float exp2 2; int key;"
        " int constant=3; int floordiv 4 5; float to_float 6; int to_int 7; float to_float 8;"
        " float min 3 9"
    )
    inputs = heads_first(kernel_device, 5, 9, (1, 1), grad=False)
    assert_follows(
        lambda *x: torch.ops.hopper._flex_attention(*x, [], [], score_program=text),
        partial(plain, score_mod=lambda s, b, h, i, j: torch.minimum(s.exp(), j // 3)),
        *inputs,
    )


@pytest.mark.parametrize("has_functions", [False, True])
def test_return_aux_gives_each_rows_largest_logit(kernel_device, has_functions):
    """Row 0 sees nothing, and the logits of row 1 are the least finite float."""
    q, k, v = heads_first(kernel_device, 20, 200, (1, 1))
    logits, options = q.double() @ k.double().mT / 8, {}

    def score_mod(score, b, h, i, j):
        return torch.where(i == 1, torch.finfo(torch.float32).min, score + j / 64)

    def function(b, h, i, j):
        return j < 9 * i

    if has_functions:
        options = {"score_mod": score_mod, "block_mask": block_mask(function, q, k)}
        i, j = (torch.arange(n, device=kernel_device) for n in (20, 200))
        logits = score_mod(logits, 0, 0, i[:, None], j).where(dense(function, q, k), -math.inf)
    request = flex.AuxRequest(lse=has_functions, max_scores=True)
    _, aux = flex_attention(q, k, v, **options, kernel_options={"BLOCK_M": 64}, return_aux=request)
    expected = logits.amax(-1).float()
    torch.testing.assert_close(aux.max_scores, expected, atol=1e-4, rtol=1e-5)
    assert not aux.max_scores.requires_grad
    assert aux.lse.requires_grad if has_functions else aux.lse is None


def test_a_score_function_of_int64_times(kernel_device):
    times = (torch.rand(100, device=kernel_device) * 2**33).long() + 2**40
    table = torch.randn(20, device=kernel_device)

    def score_mod(score, b, h, i, j):
        return score + table[(times[i] - times[j]) // 10**9] + (times[j] / 2**33 - 128) * 2

    inputs = heads_first(kernel_device, 20, 100, (1, 1), grad=False)
    assert_follows(*(partial(f, score_mod=score_mod) for f in (ours, plain)), *inputs)


def test_the_results_are_those_of_pytorchs_function(device):
    q, k, v = heads_first(device, 150, 150, (4, 2), batch=2, grad=False)
    arguments = relative(torch.randn(4, 40, device=device)), block_mask(causal, q, k, (2, None))
    options = {"scale": 0.2, "enable_gqa": True, "return_lse": True}
    out, lse = flex_attention(q, k[:1], v[:1], *arguments, **options)
    with pytest.warns(Warning):
        expected = flex.flex_attention(
            q.float(), k[:1].float(), v[:1].float(), *arguments, **options
        )
    torch.testing.assert_close((out.float(), lse), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("keys", [200, 830])
def test_logits_far_from_zero(kernel_device, keys):
    """Both kernels that find a coarse row's max again must keep to the mask."""
    q, k, v = (t.detach() for t in heads_first(kernel_device, 20, keys, (1, 1)))
    q[..., 0], k[..., 0] = 512, -512
    function, inputs = lambda b, h, i, j: (j < 128) | (j % 7 == i), [q, k, v.requires_grad_()]
    mask, visible = block_mask(function, q, k), dense(function, q, k)
    _, (actual,), grads = run_with_gradients(lambda *x: ours(*x, mask=mask)[0], inputs)
    wide = [t.double() for t in inputs]
    (expected,) = run_with_gradients(lambda *x: plain(*x, visible=visible)[0], wide, grads)[1]
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_one_graph_for_all_lengths(device):
    table = torch.randn(2, 40, device=device, requires_grad=True)
    document = torch.arange(400, device=device) // 90

    def function(b, h, i, j):
        return (document[i] == document[j]) & (j % 3 < 2)

    def attend(q, k, v, table, mask):
        return ours(q, k, v, relative(table), mask)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (260, 390):
            inputs = heads_first(device, length, length)
            args = [*inputs, table]
            mask = block_mask(function, *inputs[:2])
            *expected, grads = run_with_gradients(partial(attend, mask=mask), args)
            actual = run_with_gradients(partial(compiled, mask=mask), args, grads)[:2]
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_only_a_score_function_adds_to_a_kernel_list(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    q, k, v = heads_first("cpu", 128, 128, grad=False)

    def kernels_after(score_mod, function):
        ours(q, k, v, score_mod, block_mask(function, q, k))
        return kernel_list.read(tmp_path / "list")

    first = kernels_after(None, causal)
    assert all(kernels_after(None, other) == first for other in mask_functions("cpu").values())
    *_, spec = with_function = kernels_after(relative(torch.randn(2, 40)), causal)
    assert with_function == [*first, spec] == kernels_after(relative(torch.randn(5, 50)), causal)
    entry = json.dumps(kernel_list.encode(spec))
    with pytest.raises(ValueError, match="is no operation"):
        kernel_list.decode(json.loads(entry.replace("int sub", "int erf")))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(kernel_device, queries, keys):
    inputs = heads_first(kernel_device, queries, keys)
    outputs, gradients, _ = run_with_gradients(
        lambda *x: ours(*x, lambda s, b, h, i, j: s * 2)[0], inputs
    )
    assert not any(tensor.any() for tensor in (*outputs, *gradients))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"score_mod": lambda s, b, h, i, j: torch.erf(s)}, "the operation `erf`"),
        ({"score_mod": lambda s, b, h, i, j: s if i < j else -s}, "a branch"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(3)}, r"whole tensor of shape \[3\]"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(3, 2)[h]}, r"a part of shape \[2\]"),
        ({"score_mod": lambda s, b, h, i, j: s * [1, 2][h]}, "as a Python number"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(0)[h]}, "a tensor of score_mod"),
        ({"score_mod": lambda s, b, h, i, j: s + i**j}, r"`pow` with the arguments \(int64, int64"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(3)[i < j]}, r"an index .* \(bool\)"),
        ({"score_mod": lambda s, b, h, i, j: torch.ones(()).add_(s)}, "`add_` in place"),
        ({"return_lse": True, "return_aux": flex.AuxRequest()}, "return_lse is True"),
        ({"score_mod": torch.ones(4, 4)}, "score_mod is a Tensor"),
        ({"block_mask": torch.ones(4, 4)}, "block_mask is a Tensor"),
        ({"block_mask": flex.create_block_mask(causal, 1, 1, 9, 4, "cpu")}, "seq_lengths"),
        ({"block_mask": flex.create_block_mask(causal, 1, 3, 4, 4, "cpu")}, "kv_num_blocks"),
        ({"enable_gqa": False}, "heads of key"),
    ],
)
def test_an_error_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        flex_attention(*heads_first("cpu", 4, 4), **{"enable_gqa": True, **arguments})
