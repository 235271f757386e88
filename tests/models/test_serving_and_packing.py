"""Packed batches in models whose layers have a bias of their own, and continuous batching."""

import copy

import pytest
import torch

from tests.support import tiny_models
from tests.support.optimized_models import build, transformers
from torch_hopper import optimize

LENGTHS = 5, 20, 1, 18
IDS = torch.arange(sum(LENGTHS))[None] * 7 % 29 + 4
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
BOUNDS = torch.tensor([0, *LENGTHS]).cumsum(0).int()


def results(model, logits):
    trained = list(model.parameters())
    gradients = torch.autograd.grad(logits.square().mean(), trained, materialize_grads=True)
    return logits, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.filterwarnings("ignore:torch_hopper. the model works on its attention mask")
@pytest.mark.parametrize("name", ["DeepseekV32", "GlmMoeDsa", "Llama4"])
def test_packed_documents_train_as_they_do_alone(name):
    plain = tiny_models.tiny_model(f"{name}ForCausalLM")[0].train()
    optimize(ours := copy.deepcopy(plain))
    alone = [plain(document, use_cache=False).logits for document in IDS.split(LENGTHS, 1)]
    expected = results(plain, torch.cat(alone, 1))
    bounds = {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS}
    ways = [bounds | {"use_cache": False}]
    if name == "Llama4":
        ways += [bounds | {"attention_mask": torch.ones_like(IDS)}, bounds]
    for inputs in ways:
        actual = results(ours, ours(IDS, position_ids=POSITIONS, **inputs).logits)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_generate_batch(attention):
    plain = build("llama", num_hidden_layers=1).eval()
    plain.set_attn_implementation(attention)
    optimize(ours := copy.deepcopy(plain))
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)

    def generated(model):
        sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        outputs = model.generate_batch([[5, 6, 7], [8] * 9], settings, sizes, warmup=False)
        return [output.generated_tokens for output in outputs.values()]

    expected = generated(plain)
    assert generated(ours) == expected and list(map(len, expected)) == [3, 3]
    assert ours.config._attn_implementation == "hopper"
