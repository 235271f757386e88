"""Checkpoints that transformers itself has quantised, saved and loaded."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.integrations.test_transformers import tokens
from tests.models.test_layer_calls import with_lora
from tests.models.test_quantized_bases import assert_near
from tests.support.optimized_models import build, step
from torch_hopper import optimize

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMATS = {
    "nf4": NF4,
    "nested nf4": NF4 | {"bnb_4bit_use_double_quant": True},
    "fp8": {},
    "fp8 with powers of two": {"scale_fmt": "ue8m0"},
}


def stored(model, folder):
    """transformers cannot save a 4-bit checkpoint that it has loaded in its original format."""
    model.save_pretrained(folder, save_original_format=False)
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor.flatten().view(torch.uint8) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_adapters_train_and_the_base_is_saved_as_it_came(device, name, tmp_path, monkeypatch):
    dtype, tolerance = (torch.bfloat16, 0.05) if device == "cuda" else (torch.float32, 1e-4)
    if "nf4" in name:
        narrowing = transformers.BitsAndBytesConfig(**FORMATS[name], bnb_4bit_compute_dtype=dtype)
        widening = None
    else:  # its own kernels come from the hub
        narrowing = transformers.FineGrainedFP8Config(**FORMATS[name])
        widening = transformers.FineGrainedFP8Config(dequantize=True)

    def load(folder, config=None):
        options = {"quantization_config": config} if config else {}
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / folder, dtype=dtype, device_map=device, **options
        )

    # Without a GPU it would widen the weights.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
    build("qwen2", initializer_range=0.03, **sizes).save_pretrained(tmp_path / "wide")
    load("wide", narrowing).save_pretrained(tmp_path / "narrow")
    ours, plain, ids = (
        with_lora(load("narrow")),
        with_lora(load("narrow", widening)),
        tokens(device),
    )
    plain.load_state_dict({k: x for k, x in ours.named_parameters() if "lora" in k}, strict=False)
    assert not optimize(ours).skipped
    assert_near(step(ours, ids), step(plain, ids), tolerance)
    after, before = stored(ours.unload(), tmp_path / "a"), stored(load("narrow"), tmp_path / "b")
    torch.testing.assert_close(after, before)
