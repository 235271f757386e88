"""The attention and mask functions that transformers calls, and a sample of `model_sweep.py`."""

import sys
from functools import partial

import pytest
import torch

from tests.support.accuracy import assert_follows, randn
from tests.support.plain_attention import attention

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from tests import model_sweep  # noqa: E402
from tests.support.tiny_models import model_classes  # noqa: E402
from torch_hopper.integrations.transformers import register  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch_hopper. the model works on its attention")
SAMPLE = {
    "qwen3_5_text": model_sweep.MATCHES,  # initialises its norms by class
    "gemma4_text": model_sweep.MATCHES,  # slices its masks
    "deepseek_v32": model_sweep.MATCHES,  # chooses keys by indices
    "doge": model_sweep.MATCHES,  # edits its mask
    "bridgetower": model_sweep.MATCHES,  # calls unmasked layers causal
    "videoprism": model_sweep.MATCHES,  # its `is_causal` contradicts its masks
    "paligemma": model_sweep.MATCHES,  # is bidirectional by its layers' `is_causal`
    "t5": model_sweep.MATCHES,
    "vit": model_sweep.MATCHES,
    "longformer": model_sweep.NOT_OURS,
    "bloom": model_sweep.NOT_OURS,
    "mpt": model_sweep.NOT_OURS,
    "gpt_neo": model_sweep.REFUSED,
}


@pytest.fixture(autouse=True)
def _registered():
    register()


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_of_the_sweep(model_type):
    kind, details = model_sweep.verdict(model_classes()[model_type])
    assert kind == SAMPLE[model_type], details


@pytest.mark.parametrize("model_type", ["esmc", "gemma4_text"])
def test_a_sample_of_the_sweep_after_optimize(model_type):
    kind, details = model_sweep.verdict(model_classes()[model_type], optimizes=True)
    assert kind == model_sweep.MATCHES, details


def test_the_sweep_notices_a_wrong_result():
    right = transformers.AttentionInterface()["hopper"]
    transformers.AttentionInterface.register(
        "hopper", lambda *args, scaling, **keywords: right(*args, scaling=1.1 * scaling, **keywords)
    )
    assert model_sweep.verdict("LlamaForCausalLM")[0] == model_sweep.WRONG


class Layer(torch.nn.Module):
    is_causal = True


def attend(q, k, v, mask=None, **keywords):
    rows = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return transformers.AttentionInterface()["hopper"](Layer(), *rows, mask, **keywords)[0]


def qkv(device, length=20):
    return [randn(2, length, 4, 64, device=device, grad=True) for _ in range(3)]


@pytest.mark.parametrize("name", ["s_aux", "sinks"])
def test_sinks_for_each_head(device, name):
    assert_follows(
        lambda q, k, v, sinks: attend(q, k, v, **{name: sinks}),
        lambda *args: attention(*args, causal=True)[0],
        *qkv(device),
        randn(4, device=device, grad=True),
    )


def test_sinks_for_each_token(device):
    def plain(q, k, v, sinks):
        scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    def ours(q, k, v, sinks):
        return attend(q, k, v, sinks=sinks, is_causal=False)

    assert_follows(ours, plain, *qkv(device), randn(2, 4, 20, 1, device=device, grad=True))


def test_indices_choose_the_keys():
    indices = torch.stack([torch.arange(20), torch.arange(20) // 2, torch.full((20,), -1)], 1)
    visible = (indices[..., None] == torch.arange(20)).any(1)
    assert_follows(
        partial(attend, indices=indices.expand(2, -1, -1)),
        lambda *args: attention(*args, bias=visible)[0],
        *qkv("cpu"),
    )


def test_a_keyword_that_the_models_eager_attention_takes_is_refused(monkeypatch):
    def eager(module, query, key, value, attention_mask, temperature=None, **kwargs): ...

    monkeypatch.setattr(sys.modules[__name__], "eager_attention_forward", eager, raising=False)
    args = qkv("cpu")
    with pytest.raises(ValueError, match="temperature is given"):
        attend(*args, temperature=2.0)
    assert torch.equal(attend(*args, temperature=None, labels=args[0]), attend(*args))


def masks(function, device="cpu", **arguments):
    """Ours and eager attention's."""
    arguments = {"attention_mask": None} | arguments
    embeddings, cache = torch.empty(2, 20, 0, device=device), [None] * ("bidi" not in function)
    for name in ("hopper", "eager"):
        config = transformers.MistralConfig(sliding_window=5, attn_implementation=name)
        given = dict(arguments)
        yield getattr(masking_utils, function)(
            config, embeddings, given.pop("attention_mask"), *cache, **given
        )


PADDED = {"attention_mask": torch.arange(20) >= torch.tensor([[0], [6]])}
PACKED = {"position_ids": (torch.arange(20) % torch.tensor([[7], [20]]))}
BLOCKS = {"block_sequence_ids": torch.tensor([[-1] * 8 + [0] * 4 + [-1] * 8] * 2)}


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *(
            (function, arguments)
            for function in ("create_causal_mask", "create_sliding_window_causal_mask")
            for arguments in ({}, PADDED, PACKED, BLOCKS, PACKED | BLOCKS)
        ),
        *(("create_bidirectional_sliding_window_mask", given) for given in ({}, PADDED, PACKED)),
        ("create_bidirectional_mask", PADDED),
    ],
)
def test_a_mask_means_what_the_eager_one_does(function, arguments):
    ours, eager = masks(function, **arguments)
    assert torch.equal(torch.zeros(()) + ours, eager)
    args = [tensor.double() for tensor in qkv("cpu")]
    torch.testing.assert_close(attend(*args, ours), attention(*args, bias=eager == 0)[0])


def test_a_position_bias_keeps_packed_documents_apart():
    ours, eager = masks("create_causal_mask", **PACKED)
    args, bias = [tensor.double() for tensor in qkv("cpu")], torch.randn(1, 4, 20, 20).double()
    for _ in ("the first layer", "a later one"):
        actual = attend(*args, ours, position_bias=bias)
        torch.testing.assert_close(actual, attention(*args, bias=bias + eager)[0])


def test_a_mask_acts_as_a_tensor_but_cannot_be_edited_in_place():
    ours, eager = masks("create_causal_mask", **PADDED)
    with pytest.warns(UserWarning, match="do not run our kernels"):
        for use in (
            lambda mask: mask[:, 0, -1],
            lambda mask: mask.to(torch.bool),
            lambda mask: 1 - mask.exp() * (mask < 0),
            lambda mask: torch.cat([mask, mask]),
        ):
            assert torch.equal(use(ours), use(eager))
    with pytest.raises(AttributeError, match='masked_fill_; use attn_implementation="eager"'):
        ours.masked_fill_(eager < 0, 0)


def test_a_mask_moves_once_to_each_device(device):
    (ours, _), target = masks("create_causal_mask", **PADDED), "meta" if device == "cpu" else 0
    moved = ours.to(target, non_blocking=False)
    assert moved.bias.device == moved.device != ours.bias.device and moved.causal
    assert ours.to(target) is moved and moved.to(target) is moved and ours.to("cpu") is ours
