"""Each operation of a score function or a mask function, against eager PyTorch on edge values.

A kernel takes seconds to compile, so each one here holds many operations, on values that depend on
the query alone. With one key, the log-sum-exp is the function's result.
"""

import itertools
import math
import operator
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from torch_hopper import flex_attention
from torch_hopper.functional._tracing import Tape, Untraceable
from torch_hopper.functional._tracing_compiled import call_on
from torch_hopper.reference.programs import Evaluation
from torch_hopper.specs.attention.bytecode import Layout, can_run, translated
from torch_hopper.specs.attention.programs import parsed

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = torch.bool, *INTEGERS, *FLOATS


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


INEXACT = named(torch, "exp exp2 expm1 log log2 log10 log1p rsqrt sqrt tanh sigmoid sin cos")
UNARY = {
    **named(operator, "neg abs invert"),
    **named(torch, "sign square reciprocal floor ceil trunc round relu logical_not"),
    **named(torch, "isnan isinf isfinite ones_like"),
    **{f"to {dtype}": lambda x, dtype=dtype: x.to(dtype) for dtype in DTYPES},
    "clamp to numbers": lambda x: x.clamp(1, 3),
    "clamp to floats": lambda x: x.clamp(min=-0.5),
    "fill": lambda x: x.masked_fill(x > 1, 2.5),
    "detach": lambda x: x * x.detach(),
    **{f"power {n}": lambda x, n=n: x**n for n in (0, 2, 3, 10, 11, -1, -2, -3, 0.5, -0.5, 1.75)},
    "power of 2": lambda x: 2**x,
    "power of 0.5": lambda x: 0.5**x,
    **INEXACT,
}
DIVISIONS = {
    **named(operator, "floordiv mod"),
    "fmod": torch.fmod,
    "trunc div": partial(torch.div, rounding_mode="trunc"),
}
BINARY = {
    **named(operator, "add sub mul truediv lt le eq ne gt ge and_ or_ xor lshift rshift"),
    **named(torch, "minimum maximum clamp_min clamp_max logical_and logical_xor"),
    "where": lambda x, y: torch.where(x > 1, x, y),
    "power": operator.pow,
    **DIVISIONS,
}
OPERATIONS = {**{name: lambda x, y, f=f: f(x) for name, f in UNARY.items()}, **BINARY}


def edges(dtype):
    """16 values, of which the last two are seeded."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        values = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 41, 82, math.inf, -math.inf, math.nan]
        values += [min(info.max, 1.7e9 + 0.25), info.tiny / 4, *(torch.randn(2) * 5).tolist()]
        return torch.tensor(values, dtype=torch.float64).to(dtype)
    info = torch.iinfo(torch.int64 if dtype == torch.bool else dtype)
    values = [0, 1, -1, 2, 3, -7, 8, 31, 41, 64, info.max, info.min, 2**24 + 1, 2**53 + 1]
    return torch.tensor(values + torch.randint(-(2**40), 2**40, (2,)).tolist()).to(dtype)


def pairs(first, second):
    return edges(first).repeat_interleave(16), edges(second).repeat(16)


def expectation(name, x, y):
    """PyTorch's result and where that is defined, or None where PyTorch raises."""
    defined = torch.tensor(True)
    try:
        dtype = torch.result_type(x, y)
        if name in DIVISIONS and not dtype.is_floating_point:
            a, b = (torch.as_tensor(z).to(dtype) for z in (x, y))
            defined = (b != 0) & ((a != torch.iinfo(dtype).min) | (b != -1))
            y = y.where(defined, torch.ones_like(y)) if torch.is_tensor(y) else y
        elif name in DIVISIONS:  # beyond that, the CPU's vector code gives NaN
            a, b = (torch.as_tensor(z).double() for z in (x, y))
            is_coarse = (name, dtype) == ("floordiv", torch.bfloat16)  # PyTorch rounds each step
            limit = 32 if is_coarse else torch.finfo(dtype).max
            defined = ((a / b).abs() < limit) | (b == 0) | ~(a + b).isfinite()
        result = OPERATIONS[name](x, y)
    except (RuntimeError, TypeError, AttributeError):
        return None
    if name.startswith(("to ", "fill")) and x.is_floating_point() and result.dtype in INTEGERS:
        info = torch.iinfo(result.dtype)
        defined = (x.double() > info.min - 1.0) & (x.double() < float(info.max))
    if name.endswith("0.5") and result.dtype == torch.float16:  # only the CPU takes no root
        defined = (x != -math.inf) & (x != 0)
    return result, defined.expand_as(result)


def agrees(actual, expected, dtype, name=""):
    """Bit for bit, unless the operation is inexact. It takes symbols too."""
    if not dtype.is_floating_point:
        return actual == expected
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    if name not in INEXACT and not name.startswith("power"):
        return is_same
    info, ulps = torch.finfo(dtype), 2 if dtype.itemsize == 2 else 8
    bound = ulps * info.eps * (expected.abs() + info.tiny)
    return is_same | ((actual - expected).abs() <= bound) & expected.isfinite()


def traced(function, dtype):
    """The dtype of the function's result, and its program."""
    tape = Tape(torch.empty(0))
    result = function(*tape.arguments(torch.bool))
    return result.dtype, *tape.program(result, dtype)


def operand_kinds(name):
    if name in UNARY:
        return [(edges(dtype),) * 2 for dtype in DTYPES]
    mixed = itertools.product(DTYPES, DTYPES if name in ("add", "lt", "where") else ())
    some = [(torch.int64, torch.bfloat16), (torch.uint8, torch.int8), (torch.half, torch.bfloat16)]
    cases = [pairs(*dtypes) for dtypes in (*zip(DTYPES, DTYPES, strict=True), *mixed, *some)]
    # Where the CPU rounds a number to 16 bits before it adds, the GPU and our programs do not.
    fraction = 0.375 if name in ("add", "sub") else 0.1
    numbers = itertools.product(map(edges, DTYPES), (41, -3, fraction))
    return cases + [case for pair in numbers for case in (pair, pair[::-1])]


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_program_promotes_and_rounds_as_pytorch_does(name):
    checked = 0
    for operands in operand_kinds(name):
        if not (expectations := expectation(name, *operands)):
            continue
        expected, defined = expectations

        def function(b, h, i, j, operands=operands):
            return OPERATIONS[name](*(x[j] if torch.is_tensor(x) else x for x in operands))

        try:
            dtype, text, tensors = traced(function, expected.dtype)
        except Untraceable as error:
            assert name.startswith("power") and not expected.is_floating_point(), error
            continue
        wide = torch.float32 if dtype in FLOATS[:2] else torch.int64 if dtype in INTEGERS else dtype
        actual = Evaluation(text, tensors, expected.to(wide).view(1, 1, 1, -1)).result.flatten()
        is_right = agrees(actual.to(dtype), expected, dtype, name) | ~defined
        assert dtype == expected.dtype and is_right.all(), [
            x[~is_right][:4] if torch.is_tensor(x) else x for x in (*operands, actual, expected)
        ]
        checked += 1
    assert checked >= 3


def results_by_query(score_mod, queries, device):
    q, k = (torch.zeros(1, 1, n, 64, dtype=torch.bfloat16, device=device) for n in (queries, 1))
    return flex_attention(q, k, k, score_mod, return_lse=True)[1].flatten()


def cases_of(names_by_dtype, device):
    """The name of each, and a function of an index that says whether its result there is right."""
    dtypes = list(names_by_dtype)
    wide = torch.float64 if dtypes[0].is_floating_point else torch.int64
    inputs = [pairs(dtype, dtype) for dtype in dtypes]
    operands = torch.stack([torch.stack(pair).to(wide) for pair in inputs]).to(device)
    found = [
        (name, place, *expectation(name, *pair))
        for place, pair in enumerate(inputs)
        for name in names_by_dtype[dtypes[place]]
    ]
    floats, integers = (
        torch.stack([case[2].to(dtype) for case in found]).to(device)
        for dtype in (torch.float64, torch.int64)
    )
    defined = torch.stack([case[3] for case in found]).to(device)

    def check(row, at):
        name, place, result, _ = found[row]
        actual = OPERATIONS[name](*(operands[place, side, at].to(dtypes[place]) for side in (0, 1)))
        expected = (floats if result.is_floating_point() else integers)[row, at]
        return agrees(actual, expected, result.dtype, name) | ~defined[row, at]

    return {f"{case[0]} of {dtypes[case[1]]}": partial(check, i) for i, case in enumerate(found)}


def first_failures(cases, queries, device):
    def score_mod(score, b, h, i, j):
        numbers = [torch.where(check(i), 0, n) for n, check in enumerate(cases.values(), 1)]
        while len(numbers) > 1:
            numbers = [*numbers[2:], torch.maximum(*numbers[:2])]
        return score + numbers[0]

    numbers = results_by_query(score_mod, queries, device).round().tolist()
    return {list(cases)[int(n) - 1]: query for query, n in enumerate(numbers) if n}


OF_INTEGERS = [*DIVISIONS, "add", "mul", "lshift", "rshift", "abs", "lt", "minimum", "truediv"]
OF_INT64 = ["sub", "xor", "and_", "or_", "power 11", "power of 2", "to torch.float64"]
OF_FLOATS = [
    *(*INEXACT, *DIVISIONS, "add", "sub", "mul", "truediv", "power", "le", "minimum", "maximum"),
    *("abs", "sign", "trunc", "round", "relu", "clamp to numbers", "power 10"),
    *(f"to {dtype}" for dtype in (torch.int64, *FLOATS[1:])),
]


@pytest.mark.parametrize(
    "names_by_dtype",
    [
        {
            torch.int64: OF_INTEGERS + OF_INT64,
            torch.int32: OF_INTEGERS,
            **{dtype: ["sub", "mul", "rshift"] for dtype in INTEGERS[:3]},
        },
        {torch.float32: OF_FLOATS, **{dtype: ["add", "truediv", "exp"] for dtype in FLOATS[:2]}},
        {torch.float64: OF_FLOATS},
    ],
    ids=["integers", "float32", "float64"],
)
def test_a_score_function_is_exact_before_a_comparison(kernel_device, names_by_dtype):
    assert not first_failures(cases_of(names_by_dtype, kernel_device), 256, kernel_device)


OF_POSITIONS = [
    lambda i, x: (i * 2**24 + 5) * (i - 100) // 7,
    lambda i, x: (i + (2**31 - 100)) // 3,
    lambda i, x: (x + i - 2**31 + 9) >> 2,
    lambda i, x: (x + 100 - i.int()) // 3,
    lambda i, x: (x - (-x)).long() + i,
    lambda i, x: (i * 1103515245 + 2**40 + 12345) % 256,
    lambda i, x: (i * x).int().abs() % 1009,
    lambda i, x: (1 << i % 70) - (x.long() << 31),
    lambda i, x: torch.where(i > 9, x.long() * 4, i).clamp(-(2**32), 2**31),
    lambda i, x: ((i ^ 2**31) | x) // -1,
]


def position_cases(device):
    x = edges(torch.int32).repeat(16)
    expected = torch.stack([f(torch.arange(256), x).long() for f in OF_POSITIONS]).to(device)
    x = x.to(device)
    return {
        row: lambda i, row=row, f=f: f(i, x[i]) == expected[row, i]
        for row, f in enumerate(OF_POSITIONS)
    }


def test_integers_grow_past_32_bits_and_each_dtype_loads(kernel_device):
    cases = position_cases(kernel_device)
    dtypes = torch.bool, torch.uint8, torch.int16, torch.float16, torch.bfloat16
    tensors = [edges(dtype).repeat(16).to(kernel_device) for dtype in dtypes]
    expected = torch.stack([tensor.double() for tensor in tensors])
    for row, x in enumerate(tensors):
        cases[x.dtype] = lambda i, row=row, x=x: agrees(x[i], expected[row, i], x.dtype)
    assert not first_failures(cases, 256, kernel_device)


def visible(function, device):
    """Of 16 queries and keys, by the kernel and not by PyTorch in its place."""
    v = torch.eye(16, 64, dtype=torch.bfloat16, device=device)[None, None]
    one = torch.ones(1, 1, 1, dtype=torch.int32, device=device)
    mask = BlockMask.from_kv_blocks(one, one[None] * 0, mask_mod=function, seq_lengths=(16, 16))
    assert can_run(traced(function, torch.bool)[1])
    return flex_attention(v * 0, v, v, block_mask=mask)[0, 0, :, :16] > 0


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (torch.int8, ["mul", "lshift", "trunc div"]),
        (torch.uint8, ["sub", "invert"]),
        (torch.int32, ["mul", "mod", "abs", "rshift", "truediv"]),
        (torch.int64, ["floordiv", "fmod", "to torch.int32", "to torch.float64"]),
        (torch.float16, ["mul"]),
        (torch.bfloat16, ["add"]),
        (torch.float32, ["truediv", "trunc", "relu", "to torch.int64", "to torch.float64"]),
        (torch.float64, ["add", "sub", "truediv", "mul", "minimum", "maximum", "abs", "ceil"]),
        (torch.float64, ["le", "clamp to floats", "to torch.int64", "to torch.float32"]),
    ],
    ids=str,
)
def test_the_interpreter_of_masks(kernel_device, dtype, names):
    x, y = pairs(dtype, dtype)
    a, b = (edge.contiguous().to(kernel_device) for edge in (x[::16], y[:16]))
    for name in names:
        expected, defined = (t.reshape(16, 16).to(kernel_device) for t in expectation(name, x, y))

        def function(batch, head, i, j, name=name, expected=expected):
            return agrees(OPERATIONS[name](a[i], b[j]), expected[i, j], expected.dtype)

        assert visible(function, kernel_device)[defined].all(), name


def test_the_integers_of_a_mask_grow_past_32_bits(kernel_device):
    for row, check in position_cases(kernel_device).items():
        assert visible(lambda b, h, i, j, f=check: f(i * 15), kernel_device).all(), row


SLOPES = {
    **{name: OPERATIONS[name] for name in UNARY if not name.startswith(("to ", "is", "logical"))},
    **{name: BINARY[name] for name in ("add", "sub", "mul", "truediv", "where", "power", "mod")},
    **{name: BINARY[name] for name in ("minimum", "maximum", "clamp_min", "clamp_max", "fmod")},
    "root of relu": lambda x, y: x.relu().sqrt(),
    "through other dtypes": lambda x, y: (x.double() * y.bfloat16()).float(),
    "log of sigmoid": lambda x, y: (x * 10).sigmoid().log(),
    "power near 1": lambda x, y: (1 - x / 4096) ** (y * 1000),
    "far sine": lambda x, y: (x * 2**20).sin() / 2**20 + y,
}
del SLOPES["invert"]


def values_and_slopes(operands):
    """Of PyTorch. `operands` is [2, operations, values]."""
    leaf = operands.clone().requires_grad_()
    values = torch.stack([f(*leaf[:, row]) for row, f in enumerate(SLOPES.values())])
    return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]


def assert_all(is_right, *tensors):
    """All are [operations, values]."""
    wrong = (~is_right).nonzero().tolist()
    assert not [(list(SLOPES)[row], *(t[row, at].item() for t in tensors)) for row, at in wrong]


def test_each_slope_is_that_of_pytorch():
    operands = torch.stack(pairs(torch.float32, torch.float32))
    operands = operands.where(operands.abs() != 1.7e9, 90).where(operands.abs() > 1e-30, 0)
    values, expected = values_and_slopes(operands[:, None].expand(-1, len(SLOPES), -1))
    slopes, ones = torch.zeros_like(expected), torch.ones(1, 1, 1, 256)
    for row, f in enumerate(SLOPES.values()):
        _, text, tensors = traced(
            lambda b, h, i, j, f=f: f(operands[0, j], operands[1, j]), FLOATS[2]
        )
        Evaluation(text, tensors, ones).learn(ones, {0: slopes[:, row]})
    is_right = slopes.isclose(expected, rtol=1e-2, atol=1e-30) | ~expected.isfinite()
    assert_all(
        is_right.all(0) | values.isnan(), *operands[:, None].expand_as(slopes), *slopes, *expected
    )


def test_approximations_on_edge_values(kernel_device):
    """Each query shows one of the operations that have a fast form."""
    names = [*INEXACT, "truediv", "power", "power 10", "power 11", "power near 1", "log of sigmoid"]
    x, y = pairs(torch.float32, torch.float32)
    inputs = [(x, y) if name in BINARY else (y[:16], x[112:128]) for name in names]
    expected = torch.cat([SLOPES[name](*pair) for name, pair in zip(names, inputs, strict=True)])
    rows = torch.cat([torch.full_like(pair[0], row) for row, pair in enumerate(inputs)])
    table = torch.stack([*map(torch.cat, zip(*inputs, strict=True)), rows]).to(kernel_device)

    def score_mod(score, b, h, i, j):
        result = 0.0
        for row, name in enumerate(names):
            result = torch.where(table[2, i] == row, SLOPES[name](table[0, i], table[1, i]), result)
        return score + result

    actual = results_by_query(score_mod, len(rows), kernel_device).cpu()
    # The GPU's tanh promises 11 bits. A logit of +inf makes its row NaN.
    bound = torch.where(rows == names.index("tanh"), 1e-3, 5e-5) * (expected.abs() + 1)
    is_right = ((actual - expected).abs() <= bound) & expected.isfinite() | (actual == expected)
    is_right |= actual.isnan() & ~(expected < math.inf)
    wrong = (~is_right).nonzero().flatten()
    assert not [(names[int(rows[i])], table[:2, i], actual[i], expected[i]) for i in wrong]


def test_each_gradient_in_the_kernels(kernel_device):
    """The logit is the sum of all operations, and each head has other operands for them."""
    chosen = torch.tensor([[0, 0, 1, 3, -0.5, -1.5, -2], [0, 1.5, 1, -2, 0.375, 3, -2]])
    operands = chosen[:, None].repeat(1, len(SLOPES), 1)
    operands = operands.where(values_and_slopes(operands)[0].abs() < 100, 0.75)
    values, expected = values_and_slopes(operands)
    x, y = (t.to(kernel_device).requires_grad_() for t in (operands[0], operands[1].double()))

    def score_mod(score, b, h, i, j):
        return score + sum(f(x[n, h], y[n, h].float()) for n, f in enumerate(SLOPES.values()))

    q = torch.zeros(1, chosen.shape[1], 1, 64, dtype=torch.bfloat16, device=kernel_device)
    lse = flex_attention(q, q, q, score_mod, return_lse=True)[1]
    slopes = torch.stack(torch.autograd.grad(lse.sum(), (x, y))).float().cpu()
    torch.testing.assert_close(lse.flatten().cpu(), values.sum(0), atol=2e-3, rtol=0)
    is_right = slopes.isclose(expected, rtol=5e-3, atol=1e-3, equal_nan=True)
    assert_all(is_right.all(0), *operands, *slopes, *expected)


def test_usual_functions_keep_to_32_bits():
    table, ids = torch.zeros(4, 9), torch.zeros(9, dtype=torch.int32)
    for function in (
        lambda b, h, i, j: table[h, 0] * (j - i) > table[h, (i - j).clamp(-128, 128) + 128],
        lambda b, h, i, j: ((i // 96 - j // 96).abs() < 8) & ((i % 96 - j % 96).abs() < 32),
        lambda b, h, i, j: (ids[i] - ids[j] < 5) & ((i * j) % 4 == 0),
    ):
        _, text, tensors = traced(function, torch.bool)
        layouts = tuple(Layout(tensor.shape, tensor.stride()) for tensor in tensors)
        assert not parsed(text).long_nodes and not translated(text, layouts, None).is_long


def test_the_compiler_traces_each_operator_in_each_order():
    """It has ways of its own with Python's operators, which differ between releases."""
    three, table = torch.tensor(3), torch.arange(5)
    binary = named(operator, "add sub mul truediv floordiv mod and_ or_ xor lshift rshift")
    binary |= named(operator, "lt le eq ne gt ge")
    in_place = named(operator, "iadd isub imul ifloordiv imod iand ior ixor ilshift irshift")

    cases = {
        "builtins": lambda i, j: abs(-i + 6) + (+j) * ~i + table[j] * torch.ones(i.shape[:0]),
        "powers": lambda i, j: i.float() ** j + 3 ** j.float() + i.float() ** three + j**3,
    }
    for name, f in binary.items():
        cases[name] = lambda i, j, f=f: f(i, three) * 1.5 + f(three, j) * 2.5 + f(7, j) * 3.5
    for name, f in in_place.items():
        cases[name] = lambda i, j, f=f: f(7, j) * 1.5 + f(i * 1, three) + j

    def programs():
        found = {}
        for name, f in cases.items():
            tape = Tape(three)
            result = call_on(lambda b, h, i, j, f=f: f(i + 5, j + 1), tape.arguments(torch.bool))
            found[name] = tape.program(result, torch.float32)
        return found

    i, j = torch.meshgrid(torch.arange(5, 9), torch.arange(1, 5), indexing="ij")
    found = torch.compile(programs, fullgraph=True, backend="eager")()
    actual = {name: Evaluation(*found[name], torch.ones(1, 1, 4, 4)).result[0, 0] for name in cases}
    assert not [name for name, f in cases.items() if not torch.allclose(actual[name], f(i, j))]
