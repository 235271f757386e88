"""Latent attention is part of its layer's one call, and beside a cache it is a block."""

import copy
import pickle

import pytest
import torch

from tests.support.optimized_models import assert_steps_alike, build, calls, tokens
from torch_hopper import optimize

# The rotated end, the rest and the values each have another width.
WIDTHS = {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24, "head_dim": 16}


def pair(**settings):
    plain = build("deepseek_v3", **WIDTHS, **settings)
    report = optimize(ours := copy.deepcopy(plain))
    assert report.fused["model.layers.0.self_attn"] == "attention", str(report)
    return ours, plain


@pytest.mark.parametrize("settings", [{"q_lora_rank": None}, {"rope_interleave": False}], ids=str)
def test_it_trains_with_a_cache_and_without(settings):
    (ours, plain), ids = pair(**settings), tokens()
    for use_cache in (False, True):
        assert_steps_alike(ours, plain, ids, use_cache=use_cache)
    made = calls(lambda: ours(input_ids=ids, use_cache=False))
    assert (made["fmha"], made["_concatenate_heads"]) == (2, 2), made


def test_a_compiled_layer_and_a_pickle():
    ours, plain = pair()
    ours = pickle.loads(pickle.dumps(ours))
    ours.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_steps_alike(ours, plain, tokens(), use_cache=False)


def test_keys_that_are_expanded_in_another_way(monkeypatch):
    ours, plain = pair()
    assert_steps_alike(ours, plain, tokens(), use_cache=False)
    kind = type(plain.model.layers[0].self_attn)
    expand = kind.expand_kv
    monkeypatch.setattr(kind, "expand_kv", lambda self, kv, end: expand(self, kv, end * 3))
    assert_steps_alike(ours, plain, tokens(), use_cache=False)


def test_it_generates():
    models, ids = [model.eval() for model in pair()], tokens()[:, :6]
    assert torch.equal(
        *(model.generate(ids, max_new_tokens=3, do_sample=False) for model in models)
    )
