"""Which keys a query sees after `optimize`, against the attention that it replaced."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

import torch_hopper

transformers = pytest.importorskip("transformers")

from tests.integrations.test_transformers import LENGTH, SIZES, padding, tokens  # noqa: E402
from torch_hopper.integrations.transformers.attention import attention_forward  # noqa: E402

ONES = torch.ones(2, LENGTH, dtype=torch.long)
INPUTS = {
    "nothing": {},
    "no cache": {"use_cache": False},
    "ones": {"attention_mask": ONES},
    "left": {"attention_mask": padding("left")},
    "right": {"attention_mask": padding("right")},
    "packed": {"position_ids": torch.arange(LENGTH)[None] % 10, "use_cache": False},
}


def model_of(implementation="sdpa", window=None):
    config = transformers.MistralConfig(**SIZES, sliding_window=window)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


def optimized(plain):
    ours = copy.deepcopy(plain)
    torch_hopper.optimize(ours)
    assert ours.config._attn_implementation == "hopper"
    return ours


def make_layers_bidirectional(*models):
    for model in models:
        for layer in model.layers:
            layer.self_attn.is_causal = False


def assert_same(ours, plain, ids, **inputs):
    with torch.no_grad():
        actual, expected = (model(ids, **inputs).last_hidden_state for model in (ours, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 7, LENGTH + 1])
@pytest.mark.parametrize("told_by", ["layer", "keyword", "config"])
def test_is_causal_acts_as_under_sdpa(told_by, window):
    plain = model_of(window=window)
    ours, keywords = optimized(plain), {"is_causal": False} if told_by == "keyword" else {}
    if told_by == "layer":
        make_layers_bidirectional(ours, plain)
    if told_by == "config":
        ours.config.is_causal = plain.config.is_causal = False
    for inputs in INPUTS.values():
        assert_same(ours, plain, tokens(), **inputs, **keywords)


def test_a_graph_finds_out_whether_padding_keeps_a_layer_causal():
    plain = model_of()
    ours = optimized(plain)
    make_layers_bidirectional(ours, plain)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for name in ("ones", "left"):
        assert_same(compiled, plain, tokens(), **INPUTS[name], use_cache=False)


def test_eager_attention_ignores_a_layers_is_causal():
    plain = model_of("eager")
    ours = optimized(plain)
    make_layers_bidirectional(ours, plain)
    assert_same(ours, plain, tokens())


def test_flash_attention_honours_a_layers_is_causal_beside_padding():
    plain = model_of()
    flash = copy.deepcopy(plain)
    flash.config._attn_implementation_internal = "flash_attention_2"
    ours = optimized(flash)
    make_layers_bidirectional(ours)
    plain.config.is_causal = False
    assert_same(ours, plain, tokens(), **INPUTS["right"])


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 9), (9, 4), (1, 9)])
def test_a_layer_without_a_mask_acts_as_under_sdpa(queries, keys):
    layer, sdpa = torch.nn.Module(), transformers.AttentionInterface()["sdpa"]
    q, k, v = torch.randn(1, 2, queries, 8), *torch.randn(2, 3, 2, keys, 8)
    actual, expected = (
        f(layer, q, k, v, None, sliding_window=2) for f in (attention_forward, sdpa)
    )
    torch.testing.assert_close(actual, expected)


def test_beside_a_cache_only_the_lowest_position_starts_a_document():
    plain, positions = model_of(), torch.cat([torch.arange(6), torch.arange(3, 9)])[None]
    assert_same(optimized(plain), plain, tokens()[:, :12], position_ids=positions, use_cache=True)


def test_an_expanded_mask_can_hide_whole_rows():
    plain = model_of()
    for visible in (torch.tensor([[True], [False]]), torch.tensor(False)):
        assert_same(optimized(plain), plain, tokens(), attention_mask=visible.expand(2, LENGTH))


def test_bounds_may_come_with_a_mask_of_ones():
    model, ids, bounds = optimized(model_of()), tokens(), torch.tensor([0, 10, 24, 48])
    packed = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    assert torch.equal(model(ids, ONES, **packed)[0], model(ids, **packed)[0])


class Reads(TorchFunctionMode):
    """Of a tensor's value by the host, each of which would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("__bool__", "__int__", "item", "tolist", "nonzero")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["nothing", "no cache", "ones", "left"])
def test_a_forward_without_positions_never_waits_for_the_device(name):
    model, ids = optimized(model_of(window=7)), tokens()
    model(ids, **INPUTS[name])
    with Reads() as reads:
        model(ids, **INPUTS[name])
    assert reads.count == 0


def test_a_layer_that_derives_is_causal_from_its_mask_stays_causal():
    sizes = {f"{side}_num_hidden_layers": 1 for side in ("encoder", "decoder")}
    config = transformers.MoonshineConfig(hidden_size=64, intermediate_size=64, **sizes)
    plain = transformers.MoonshineModel(config).eval()
    torch_hopper.optimize(ours := copy.deepcopy(plain))
    inputs = {"input_values": torch.randn(1, 2000), "decoder_input_ids": torch.arange(8)[None]}
    torch.testing.assert_close(ours(**inputs)[0], plain(**inputs)[0], atol=1e-4, rtol=1e-4)
