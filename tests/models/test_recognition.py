"""Blocks that look usual, and are not. On a few sample tokens, most would pass."""

import copy
import math
import random
from collections import OrderedDict, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.optimized_models import assert_steps_alike, build, tokens
from tests.support.surroundings import LIBRARY, READINGS, Mode, Prefixed, Settings
from torch_hopper import optimize
from torch_hopper.recognition import recognise

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
SEEN, SETTINGS = [], {"gain": 1.0}


class Mlp(nn.Module):
    SENTINEL = object()

    def __init__(self, twist):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.twist, self.log, self.counts = twist, [], {"calls": 0}
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        return self.down(self.twist(self, F.silu(self.gate(x)) * self.up(x)))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: grad.clamp(-1e9, 1e9))


def remember(self, h):
    self.last = h
    return h


def count(self, h):
    self.counts["calls"] += 1
    return h


def without_gradient(self, h):
    with torch.no_grad():
        small = h * 1e-9
    return h + small


def tagged(self, h):
    try:
        return h * h.tag
    except AttributeError:
        return h


def late_tokens(self, h):
    h[:, 4096:] = 0
    return h


TWISTS = {
    "with detach": lambda self, h: h + 1e-9 * h.detach(),
    "with clamp": lambda self, h: h.clamp(-1e30, 1e30),
    "other than SwiGLU": lambda self, h: torch.tanh(h / 1e15) * 1e15,
    "with rand_like": lambda self, h: h * (torch.rand_like(h) > 1e-12),
    "reach a Random": lambda self, h: h if random.random() > 1e-12 else 0 * h,
    "with item": lambda self, h: h if h.sum().item() < 1e30 else 0 * h,
    "on the length": lambda self, h: h * 2 if h.shape[1] > 4096 else h,
    "the length or": lambda self, h: h * max(1, math.log(h.size(1)) / math.log(4096)),
    "size of the batch": lambda self, h: h * len(range(0, h.shape[0], 64)),
    "some tokens": late_tokens,
    "on the dtype": lambda self, h: h * 2 if h.dtype == torch.float16 else h,
    "the dtype, or": lambda self, h: h * 2 if h.dtype == torch.float32 else h,
    "how many dimensions": lambda self, h: h * 2 if h.dim() == 4 else h,
    "many dimensions": lambda self, h: -h if len(h.shape) == 2 else h,
    "length or the size": lambda self, h: h * 2 if h.shape[0] == h.shape[-2] else h,
    "its tag": lambda self, h: h * getattr(h, "tag", 1.0),
    "for its tag": tagged,
    "rounds to": lambda self, h: h.to(torch.bfloat16).to(h.dtype),
    "kind of device": lambda self, h: h if h.device.type == "cpu" else 2 * h,
    "with is_cuda": lambda self, h: 2 * h if h.is_cuda else h,
    "with register_hook": lambda self, h: (h.register_hook(torch.neg), h)[1],
    "_FunctionBase": lambda self, h: Reversed.apply(h),
    "calls torch.": without_gradient,
    "sets last": remember,
    "a container": count,
    "of the module": lambda self, h: (self.log.append(h), h)[1],
    "writes to a global": lambda self, h: (SEEN.append(h), h)[1],
    "the tensor peak": lambda self, h: (self.peak.add_(1), h)[1],
    "reach print": lambda self, h: (print("called"), h)[1],
    "calls up twice": lambda self, h: (self.up(h[..., :8]), h)[1],
    "in training, it has dropout": lambda self, h: F.dropout(h, 1e-12, self.training),
    "in evaluation": lambda self, h: h if self.training else 2 * h,
}


@pytest.mark.parametrize("reason", TWISTS)
def test_an_mlp_with_a_twist_is_left_alone_and_untouched(reason, capsys):
    mlp, state = Mlp(TWISTS[reason]).eval(), random.getstate()
    assert reason in optimize(mlp).skipped[""]
    assert not (SEEN or mlp.log or mlp.counts["calls"] or mlp.peak or hasattr(mlp, "last"))
    assert random.getstate() == state and not capsys.readouterr().out


def test_globals_and_closures_are_guarded(monkeypatch):
    factor = 1.0
    plain, x = Mlp(lambda self, h: h * SETTINGS["gain"] * factor), torch.randn(3, 8)
    ours = copy.deepcopy(plain)
    assert optimize(ours).fused[""] == "gated MLP"
    torch.testing.assert_close(ours(x), plain(x))
    monkeypatch.setitem(SETTINGS, "gain", 0.5)
    torch.testing.assert_close(ours(x), plain(x))
    monkeypatch.undo()
    ours(x)
    factor = 3.0
    torch.testing.assert_close(ours(x), plain(x))


def branching(question):
    """Two equal MLPs, which are SwiGLU while the answer is false."""
    plain = Mlp(lambda self, h: 3 * h if question(self) else h)
    return copy.deepcopy(plain), plain


@pytest.mark.parametrize("name", sorted(READINGS.keys() - {"name"}))
def test_a_change_in_its_surroundings_is_noticed(name, monkeypatch):
    read, change = READINGS[name]
    first, x = read(None), torch.randn(3, 8)
    ours, plain = branching(lambda self: read(self) != first)
    assert ("" in optimize(ours).fused) == (name != "environment")
    torch.testing.assert_close(before := ours(x), plain(x))
    change(monkeypatch)
    assert not torch.allclose(before, plain(x))
    torch.testing.assert_close(ours(x), plain(x))


ARRAY, REGISTRY, ADDRESSES = np.zeros(1), set(), set()
HOLDINGS = {
    "class": (lambda m: m.held.factor > 2, Settings, lambda p: p.setattr(Settings, "factor", 3)),
    "library": (lambda m: m.held.factor > 2, LIBRARY, lambda p: p.setattr(LIBRARY, "factor", 3)),
    "enum": (
        lambda m: m.held.value[0] > 2,
        Mode.FAST,
        lambda p: p.setattr(Mode.FAST, "_value_", [3]),
    ),
    "array": (lambda m: ARRAY[0] > 0, None, lambda p: p.setitem(globals(), "ARRAY", ARRAY + 1)),
    "own_class": (
        lambda m: hasattr(m.__class__, "flag"),
        None,
        lambda p: p.setattr(Mlp, "flag", True, raising=False),
    ),
    "computed_name": (
        lambda m: m.held[0]().factor > 2,
        [Prefixed],
        lambda p: p.setattr(Prefixed, "_factor", 3),
    ),
}


@pytest.mark.parametrize("name", HOLDINGS)
def test_a_change_in_what_it_holds_is_noticed(name, monkeypatch):
    question, held, change = HOLDINGS[name]
    (ours, plain), x = branching(question), torch.randn(3, 8)
    ours.held = plain.held = held
    optimize(ours)
    before = ours(x)
    change(monkeypatch)
    assert not torch.allclose(before, plain(x))
    torch.testing.assert_close(ours(x), plain(x))


class Options(dict):
    flag = True


@pytest.mark.parametrize(
    "question, held",
    [
        (lambda m: type(m.held) is nn.Tanh, nn.Tanh()),
        (lambda m: any(type(x).__name__ == "Tanh" for x in [m.held]), nn.Tanh()),
        (lambda m: m.held is Mlp.SENTINEL, Mlp.SENTINEL),
        (lambda m: m.held == 2, np.int64(2)),
        (lambda m: "Tanh" in str(m.held), nn.Tanh()),
        (lambda m: not callable(m.held), object()),
        (lambda m: m in REGISTRY, None),
        (lambda m: id(m) in ADDRESSES, None),
        (lambda m: getattr(m.held, "flag", False), Options()),
        (lambda m: getattr(m.held, "flag", False), namedtuple("Options", "flag")(True)),
    ],
)
def test_a_proxy_never_answers_for_itself(question, held, monkeypatch):
    (ours, plain), x = branching(question), torch.randn(3, 8)
    ours.held = plain.held = held
    monkeypatch.setitem(globals(), "REGISTRY", {ours, plain})
    monkeypatch.setitem(globals(), "ADDRESSES", {id(ours), id(plain)})
    optimize(ours)
    assert question(plain)
    torch.testing.assert_close(ours(x), plain(x))


def test_a_setting_that_the_forward_sets_back_is_no_side_effect():
    state = Settings()
    state.depth = 0

    def nested(self, h, last=0):
        state.depth = 1
        state.depth = last
        return h

    assert "" in optimize(Mlp(nested)).fused
    assert "a global" in optimize(Mlp(partial(nested, last=2))).skipped[""] and not state.depth


@pytest.mark.parametrize("write", [lambda x: x.move_to_end("b"), lambda x: x.update(c=3)])
def test_a_trial_leaves_an_ordered_dict_in_its_order(write):
    recent = OrderedDict(a=1, b=2)
    recent.move_to_end("a")
    assert "a global" in optimize(Mlp(lambda self, h: (write(recent), h)[1])).skipped[""]
    assert list(recent.items()) == [("b", 2), ("a", 1)]


@pytest.mark.parametrize("reason", ["a container", "of the module", "writes to a global"])
def test_a_side_effect_that_comes_later_happens_and_soon_needs_no_trials(reason, monkeypatch):
    mlp, x = Mlp(lambda self, h: h), torch.randn(3, 8)
    optimize(mlp)
    mlp.twist = TWISTS[reason]
    for calls in range(10):
        if calls == 6:
            monkeypatch.setattr(recognise, "_try", None)
        mlp(x)
    seen, SEEN[:] = len(SEEN), []
    assert seen + len(mlp.log) + mlp.counts["calls"] == 10


class NormOfAnAxis(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(2, keepdim=True) + 1e-6)


class TaggedNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * getattr(self.weight, "gain", 1.0)


@pytest.mark.parametrize("kind", [NormOfAnAxis, TaggedNorm])
def test_a_norm_that_is_usual_only_on_samples_keeps_its_forward(kind, monkeypatch):
    monkeypatch.setattr(kind, "__module__", llama.__name__)
    ours, plain, x = nn.Sequential(kind(8)), kind(8), torch.randn(2, 3, 4, 8)
    ours[0].weight.gain = plain.weight.gain = 3.0
    optimize(ours)
    torch.testing.assert_close(ours(x), plain(x))


class WithDropPath(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **keywords):
        out = super().forward(hidden_states, **keywords)
        if not self.training:
            return out
        return torch.where(torch.rand(out.shape[0], 1, 1) < 0.9, hidden_states, out)


class LengthScaledAttention(llama.LlamaAttention):
    def forward(self, hidden_states, **keywords):
        factor = max(1.0, math.log(hidden_states.shape[1]) / math.log(12))
        return super().forward(hidden_states * factor, **keywords)


class PositionScaledAttention(llama.LlamaAttention):
    def forward(self, hidden_states, position_ids=None, **keywords):
        return super().forward(hidden_states * (1 + (position_ids[..., None] == 9)), **keywords)


class TemperedAttention(llama.LlamaAttention):
    def forward(self, hidden_states, **keywords):
        return super().forward(hidden_states * keywords.pop("temperature", 1.0), **keywords)


@pytest.mark.parametrize(
    "kind", [WithDropPath, LengthScaledAttention, PositionScaledAttention, TemperedAttention]
)
def test_a_layer_with_a_twist_trains_alike_after_optimize_in_eval_mode(kind):
    plain = build("llama", num_hidden_layers=1, use_cache=False).eval()
    name = "model.layers.0" + ".self_attn" * issubclass(kind, llama.LlamaAttention)
    plain.get_submodule(name).__class__ = kind
    report = optimize(ours := copy.deepcopy(plain))
    assert (name in report.fused) == (kind is TemperedAttention), str(report)
    assert_steps_alike(ours.train(), plain.train(), tokens(), temperature=3.0)
