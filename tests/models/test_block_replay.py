"""A block's call is repeated without its Python only while that would do the same again."""

import copy
import gc
import itertools
import math
import pickle
import random
import sys
import time
import types
import weakref
from collections import namedtuple
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.graphs.test_deferral import CHANGES, usual
from tests.graphs.test_rules import BLOCKS
from tests.models.test_any_block import encoder
from tests.support.blocks import WIDTH, Own, assert_alike, pair, results, sample
from tests.support.optimized_models import calls
from tests.support.surroundings import FACTORS, READINGS, VARIABLE, Mode, Prefixed, Renamed
from torch_hopper import optimize
from torch_hopper.graphs.tapes import Tape
from torch_hopper.models import any_block, block_replay


@pytest.fixture
def tapes(monkeypatch):
    """It counts the calls that a tape has served."""
    spy = mock.create_autospec(Tape.run, side_effect=Tape.run)
    monkeypatch.setattr(Tape, "run", spy)
    return spy


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(any_block, "_is_small", lambda *_: True)


def scaled_by(factor):
    return lambda m, x: x + m.out(F.gelu(m.q(m.norm(x)))) * factor(m)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_tape_gives_the_bits_of_the_first_call(tapes):
    def masked(m, x):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
        places = torch.arange(x.shape[1])
        kept = torch.rand(x.shape[0], 1, 1).add(0.5).floor_()
        out = F.scaled_dot_product_attention(q, k, v, places[:, None] >= places, 0.25)
        return x + kept * m.out(out.transpose(1, 2).flatten(2)), x, None

    ours = pair(masked)[0]
    first, *others = [results(ours, sample(), lambda x: ours(x)[:2]) for _ in range(4)]
    assert tapes.call_count == 3
    assert_identical(others, [first] * 3)


@pytest.mark.parametrize("name", sorted(BLOCKS.keys() - {"cross"}))  # that one flips
def test_the_usual_spellings_leave_a_tape(name, tapes):
    ours = pair(BLOCKS[name][0])[0]
    assert_identical(results(ours, sample()), results(ours, sample()))
    assert tapes.call_count == 1


def test_helpers_that_no_line_names_leave_a_tape(tapes):
    scaling = namedtuple("Scaling", "factor")

    @contextmanager
    def context():
        yield scaling(2.0)

    def within(m, x):
        with context() as found:
            return (1 - usual(m, x)) ** 2 * found.factor

    ours = pair(within)[0]
    assert_identical(results(ours, sample()), results(ours, sample()))
    assert tapes.call_count == 1


MARK = object()
SURROUNDINGS = READINGS | {
    "own_class": (
        lambda m: getattr(m, "factor", 2.0),
        lambda p: p.setattr(Own, "factor", 3.0, raising=False),
    ),
    "forward": (lambda m: 2.0, lambda p: p.setattr(nn.Linear, "forward", lambda _, x: x * 3)),
    "linear": (lambda m: 2.0, lambda p: p.setattr(F, "linear", lambda x, *_: x * 3)),
    "gelu": (lambda m: 2.0, lambda p: p.setattr(F, "gelu", F.relu)),
    "method": (
        lambda m: m.weight.erf(),
        lambda p: p.setattr(torch.Tensor, "erf", torch.Tensor.cos),
    ),
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_change_in_its_surroundings_is_noticed(name, monkeypatch, tapes):
    factor, change = SURROUNDINGS[name]
    ours, plain = pair(scaled_by(factor))
    before = [ours(sample()) for _ in range(2)][1]
    assert tapes.call_count == 1
    change(monkeypatch)
    assert not torch.allclose(before, plain(sample()))
    for _ in range(3):
        assert_alike(ours, plain)


def tag(tensor):
    tensor.tag = 3.0


def tie(m):
    m.k = m.q


OWN_STATE = {
    "new": (lambda m: getattr(m, "factor", 2.0), lambda m: setattr(m, "factor", 3.0)),
    "setting": (lambda m: 2.0, lambda m: setattr(m.norm, "eps", 3.0)),
    "mode": (lambda m: 2.0 + m.training, nn.Module.eval),
    "child": (lambda m: 2.0, lambda m: setattr(m, "q", nn.Tanh())),
    "identity": (lambda m: 2.0 + (m.q is m.k), tie),
    "parameter": (lambda m: 2.0, lambda m: setattr(m.q, "weight", nn.Parameter(m.k.weight * 1))),
    "no_bias": (lambda m: 2.0, lambda m: setattr(m.q, "bias", None)),
    "frozen": (lambda m: 2.0 + m.q.bias.requires_grad, lambda m: m.q.bias.requires_grad_(False)),
    "tied": (lambda m: 2.0 + (m.q.bias is m.k.bias), lambda m: setattr(m.k, "bias", m.q.bias)),
    "tag": (lambda m: getattr(m.q.weight, "tag", 2.0), lambda m: tag(m.q.weight)),
    "hook": (lambda m: 2.0, lambda m: m.q.register_forward_hook(lambda *call: call[2] * 3)),
    "wrapper": (lambda m: 2.0, lambda m: setattr(m.q, "forward", torch.tanh)),
    "buffer": (lambda m: m.cos[0, :1], lambda m: m.cos.add_(1)),
}


@pytest.mark.parametrize("name", OWN_STATE)
def test_a_change_of_its_own_is_noticed(name, tapes):
    factor, change = OWN_STATE[name]
    ours, plain = pair(scaled_by(factor))
    before = [ours(sample()) for _ in range(2)][1]
    assert tapes.call_count == 1
    change(ours), change(plain)
    assert not torch.allclose(before, plain(sample()))
    for _ in range(3):
        torch.testing.assert_close(ours(sample()), plain(sample()), rtol=1e-4, atol=1e-4)


class Scaling(nn.Module):
    factor = 2.0

    def forward(self, weight):
        return weight * self.factor


def test_a_later_parametrisation_is_followed(monkeypatch):
    ours, plain = pair(usual)
    for block in (ours, plain):
        nn.utils.parametrize.register_parametrization(block.q, "weight", Scaling())
    for factor in (2.0, 2.0, 3.0):
        monkeypatch.setattr(Scaling, "factor", factor)
        assert_alike(ours, plain)


def test_a_returned_table_keeps_its_attributes():
    def tagging(m, x):
        tag(table := m.cos * 2)
        return usual(m, x), table

    ours = pair(tagging)[0]
    assert [ours(sample())[1].tag for _ in range(3)] == [3.0] * 3


def test_a_context_variable_and_the_modes_count(tapes):
    def factor(m):
        return VARIABLE.get() + torch.is_grad_enabled() + 2 * torch.is_autocast_enabled("cuda")

    ours, plain = pair(scaled_by(factor))
    for value, has_gradients, autocast in [
        *itertools.product((2.0, 7.0), *[(False, True)] * 2)
    ] * 2:
        token = VARIABLE.set(value)
        torch.set_autocast_enabled("cuda", autocast)
        try:
            with torch.set_grad_enabled(has_gradients):
                torch.testing.assert_close(ours(sample()), plain(sample()), rtol=1e-4, atol=1e-4)
        finally:
            VARIABLE.reset(token), torch.set_autocast_enabled("cuda", False)
    assert tapes.call_count == 8


def counters():
    """Each makes a function that gives 1, 2, 3 and so on, by another means."""

    def in_a_cell(count=0):
        def factor(m):
            nonlocal count
            return (count := count + 1)

        return factor

    def in_an_attribute(m):
        m.count = getattr(m, "count", 0) + 1
        return m.count

    def in_an_object(state):
        def factor(m):
            state.count += 1
            return state.count

        return factor

    def in_a_singleton():
        find = cache(list)
        return lambda m: find().append(0) or len(find())

    def in_a_tensor(m):
        m.cos[0, 0] += 1
        return m.cos[0, :1] * 1

    def on_a_tensor(m):
        m.weight.count = getattr(m.weight, "count", 0) + 1
        return m.weight.count

    def in_a_special_method(log):
        state = type("State", (), {"__getitem__": lambda *_: log.append(0) or len(log)})()
        return lambda m: state[0]

    def in_a_setter(log):
        size = property(lambda _: 0, lambda _, tensor: tensor.add_(log.append(0) or len(log)))
        state = type("State", (), {"size": size})()

        def factor(m):
            state.size = tensor = torch.zeros(1)
            return tensor

        return factor

    def by_alias(write, m):
        write(m, "".join("count"), getattr(m, "count", 0) + 1)
        return m.count

    return {
        "cell": in_a_cell,
        "attribute": lambda: in_an_attribute,
        "object": lambda: in_an_object(types.SimpleNamespace(count=0)),
        "class": lambda: in_an_object(type("State", (), {"count": 0})),
        "list": lambda: partial(lambda log, m: log.append(0) or len(log), []),
        "dict": lambda: partial(lambda log, m: log.setdefault(len(log), len(log)), {}),
        "set": lambda: partial(lambda log, m: log.add(len(log)) or len(log), set()),
        "iterator": lambda: partial(lambda count, m: next(count), itertools.count()),
        "singleton": in_a_singleton,
        "tensor": lambda: in_a_tensor,
        "tag": lambda: on_a_tensor,
        "python_draw": lambda: partial(lambda draws, m: draws.random(), random.Random(0)),
        "numpy_draw": lambda: partial(lambda x, m: float(x.random()), np.random.default_rng(0)),
        "special_method": lambda: in_a_special_method([]),
        "setter": lambda: in_a_setter([]),
        "by_alias": lambda: partial(by_alias, object.__setattr__),
        "by_name": lambda: lambda m: vars(m).update(n=vars(m).get("n", 0) + 1) or vars(m)["n"],
    }


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("name", counters())
def test_a_side_effect_happens_once_in_every_call(name, is_small, monkeypatch):
    monkeypatch.setattr(any_block, "_is_small", lambda *_: is_small)
    ours, plain = pair(usual)
    ours.function, plain.function = (scaled_by(counters()[name]()) for _ in range(2))
    for _ in range(4):
        assert_alike(ours, plain)


@pytest.mark.parametrize(
    "factor",
    [
        lambda m: random.random(),
        lambda m: float(np.random.rand()),
        lambda m: min(time.time(), 1),
        lambda m: print(end="") or 1,
        lambda m: m.cos[0, 0].item(),
        lambda m: len(m.cos[m.cos > 0]),
        lambda m: len(torch.arange(m.cos.gt(0).sum())),
        lambda m: getattr(m, f"{'train'}{'ing'.lower()}"),
        lambda m: float("{m.norm.eps}".format_map({"m": m})),
        lambda m: Prefixed().factor,
        lambda m: {id(m): 2, **ADDRESSES}[id(m)],
        lambda m: torch.backends.cuda.matmul.allow_tf32,
    ],
)
def test_what_no_guard_could_see_leaves_no_tape(factor, tapes):
    ours, _ = pair(scaled_by(factor))
    for _ in range(3):
        ours(sample())
    assert not tapes.called


ADDRESSES = {id(MARK): 3}


def test_a_split_at_a_tensors_values_follows_them():
    blocks = pair(scaled_by(lambda m: len(m.cos.tensor_split(m.bounds)[0])))
    for first in (2, 2, 5):
        for block in blocks:
            block.bounds = torch.tensor([first, 8])
        assert_alike(*blocks)


def test_a_caught_error_is_not_taken_for_the_rule():
    def factor(m):
        try:
            return m.cos[m.rows].sum()
        except IndexError:
            return 2.0

    blocks = pair(scaled_by(factor))
    for last in (99, 99, 1):
        for block in blocks:
            block.rows = torch.tensor([0, last])
        assert_alike(*blocks)


def test_a_new_base_class_is_noticed():
    first, second = (type("Base", (), {}) for _ in range(2))
    kind = type("Derived", (first,), {})
    ours, plain = pair(scaled_by(lambda m: 2.0 + issubclass(kind, second)))
    for kind.__bases__ in [(first,), (first,), (second,)]:
        assert_alike(ours, plain)


class Taking(Own):
    def forward(self, x, *others):
        return usual(self, x), self.function(*others)


ONE, ANOTHER = Renamed(), Renamed()
IDENTITIES = {
    "sentinel": (lambda x: x is MARK, [object()], [MARK]),
    "key": (lambda x: {ONE: 1, ANOTHER: 2}[x], [ONE], [ANOTHER]),
    "list": (lambda x: x is FACTORS, [FACTORS], [[2.0]]),
    "twice": (lambda x, y: x == y, [ONE, ONE], [ONE, ANOTHER]),
    "enum": (lambda x: x.value[0], [Mode.FAST], [Mode.EXACT]),
    "zero": (lambda x: math.copysign(1, x), [0.0], [-0.0]),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_objects_that_look_alike_are_told_apart(name, tapes):
    function, first, second = IDENTITIES[name]
    optimize(ours := Taking(function))
    for others in (first, second) * 2:
        assert ours(sample(), *others)[1] == function(*others)
    assert tapes.call_count == 2


@pytest.mark.parametrize("kind", [list, dict])
def test_a_returned_container_is_the_callers_own(kind):
    optimize(ours := Taking(lambda state: state))
    for _ in range(3):
        assert ours(sample(), state := kind())[1] is state


def taking_a_tag(x):
    if has_tag := hasattr(x, "tag"):
        del x.tag
    return has_tag


def test_what_a_call_has_removed_still_counts():
    optimize(ours := Taking(taking_a_tag))
    tag(x := torch.zeros(2))
    assert [ours(sample(), x)[1] for _ in range(2)] == [True, False]


def test_a_gradient_that_a_call_has_added_was_not_there_before():
    weight = torch.ones(2, requires_grad=True)
    optimize(ours := Taking(lambda x: (x.requires_grad, x.add_(weight))))
    x = torch.zeros(2)
    assert [ours(sample(), x)[1][0] for _ in range(2)] == [False, True]


def test_an_arguments_part_is_replaced_in_every_call():
    optimize(ours := Taking(lambda state: state.update(log=[])))
    for _ in range(3):
        ours(sample(), state := {"log": (log := [])})
        assert state["log"] is not log


class Joining(Own):
    def forward(self, x, other, options):
        options["calls"] = options["calls"] + options["step"]
        return self.out(F.gelu(self.q(x)) + (x is other) * x + other * options["calls"])


def test_arguments_are_told_apart(tapes):
    optimize(ours := copy.deepcopy(plain := Joining(None)))
    x, y = sample(), sample() + 1
    for other, count, step in [(y, 1, 0), (x, 1, 0), (y, 2, 0), (y[:1], 2, 0), (y, 2, 1)] * 3:
        given = [{"calls": count, "step": step} for _ in range(2)]
        found = [m(x, other, options) for m, options in zip((ours, plain), given, strict=True)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
        assert given[0] == given[1]
    assert tapes.call_count == 8


def test_a_cache_that_is_only_read_leaves_no_tape(tapes):
    class Cache:
        def __init__(self):
            self.layers = [sample() for _ in range(20)]

    class Reading(Own):
        def forward(self, x, cache):
            return usual(self, x + cache.layers[0])

    optimize(ours := Reading(None))
    assert_identical(ours(sample(), Cache()), ours(sample(), Cache()))
    assert not tapes.called


def stack(function, count=3):
    plain = nn.Sequential(*[Own(function) for _ in range(count)])
    for index, layer in enumerate(plain):
        layer.layer_idx = index
    optimize(ours := copy.deepcopy(plain))
    return ours, plain


def indexed_if_long(m, x):
    if x.shape[1] > 8:
        return usual(m, x) * (1 + m.layer_idx)
    return usual(m, x)


def test_layers_share_a_tape_where_they_look_the_same(tapes):
    ours, plain = stack(indexed_if_long)
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        for length, replayed in ((5, 2), (6, 2), (5, 3), (12, 0), (12, 0), (12, 3)):
            tapes.reset_mock()
            x = sample(length).requires_grad_()
            torch.testing.assert_close(twin(x), plain(x), rtol=1e-4, atol=1e-4)
            assert tapes.call_count == replayed, length


def test_a_block_with_tapes_is_freed_at_once():
    ours = pair(usual)[0]
    for _ in range(3):
        ours(sample())
    gc.collect(), gc.disable()
    try:
        held = weakref.ref(ours), weakref.ref(ours.q.weight), weakref.ref(ours.cos)
        del ours
        assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()


def test_a_debugger_meets_its_python(tapes):
    ours, seen = pair(usual)[0], []
    ours(sample())
    sys.settrace(lambda frame, *_: seen.append(frame.f_code))
    try:
        ours(sample())
    finally:
        sys.settrace(None)
    assert usual.__code__ in seen and not tapes.called


def caching(m, x):
    hidden = m.q(m.norm(x))
    if "table" not in vars(m):
        m.table = m.cos[:, :1].cos()
    return x + m.out(F.gelu(hidden)) * m.table


def dropping(m, x):
    q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in m.qkv(x).chunk(3, -1))
    out = F.scaled_dot_product_attention(q, k, v, None, 0.5)
    return out * 2 if torch.is_grad_enabled() and out.sum().isnan() else out


def saving_out_of_order(m, x):
    hidden = m.q(x)
    other = x.exp()
    return hidden * other * other.sum()


SMALL_CALLS = {f.__name__: f for f in (usual, caching, dropping, saving_out_of_order)}
SMALL_CALLS |= {name: f for name, f in CHANGES.items() if name != "script"}  # it tunes itself
NEED_GRADIENTS = "hook", "hook_and_write", "two_names", "hooked_copy", "gaining", "blank_flag"


@pytest.mark.parametrize("is_reentrant", [None, False, True])
@pytest.mark.parametrize("name", SMALL_CALLS)
def test_a_small_call_repeats_its_first_run(name, is_reentrant, small):
    (ours, plain), found = pair(SMALL_CALLS[name]), []
    is_whole = is_reentrant is None or (is_reentrant and name in NEED_GRADIENTS)
    for run in (ours if is_whole else partial(checkpoint, ours, use_reentrant=is_reentrant), ours):
        torch.manual_seed(0)
        out = run(x := sample().requires_grad_())
        (out := out[0] if type(out) is tuple else out).sin().sum().backward()
        found.append((out, x.grad))
    torch.testing.assert_close(*found, rtol=0, atol=1e-4 if is_reentrant else 0)
    if name != "dropping":
        assert_alike(ours, plain)


def test_a_small_call_is_fused_only_with_tapes(small):
    for function, fused in ((usual, 1), (caching, 0)):
        ours = pair(function)[0]
        ours(sample())
        assert calls(partial(ours, sample()))["_gated_mlp"] == fused


def test_tapes_end_where_sizes_or_settings_never_come_back(monkeypatch, small, tapes):
    monkeypatch.setattr(block_replay, "_MOST_TAPES", 2)
    ours, plain = pair(scaled_by(lambda m: m.norm.eps * 1e5))
    for length in [*range(1, 7)] * 2:
        assert_alike(ours, plain, sample(length))
    assert tapes.call_count == 3
    for ours.norm.eps in (2e-5, 3e-5):
        plain.norm.eps = ours.norm.eps
        assert_alike(ours, plain, run=partial(checkpoint, ours, use_reentrant=False))
    assert tapes.call_count == 3


def test_a_dropped_path_is_a_gate(tapes):
    def dropping_paths(m, x):
        update = m.out(F.gelu(m.q(m.norm(x))))
        return x + update * update.new_empty((len(x), 1, 1)).bernoulli_(0.5).div_(0.5)

    ours, plain = pair(dropping_paths)
    for _ in range(3):
        assert_alike(ours, plain, torch.randn(8, 12, WIDTH))
    assert tapes.call_count == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_in_adapters_and_attention_keeps_its_order(is_reentrant, tapes, monkeypatch):
    model, peft = encoder("bert"), pytest.importorskip("peft")
    lora = peft.LoraConfig(r=8, lora_dropout=0.2, target_modules="all-linear")
    optimize(model := peft.get_peft_model(model, lora))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    layer, x = model.base_model.bert.encoder.layer[0], sample().requires_grad_()

    def step(run):
        torch.manual_seed(0)
        x.grad = None
        (out := run(x)).sin().sum().backward()
        return out, x.grad

    found = [step(layer), step(layer), step(partial(checkpoint, layer, use_reentrant=is_reentrant))]
    assert tapes.call_count >= 2
    monkeypatch.setattr(any_block, "device_of", lambda *_: None)
    torch.testing.assert_close(found, [step(layer)] * 3, rtol=1e-4, atol=1e-4)
