"""The models of diffusers and of timm, eager and compiled block by block."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.optimized_models import calls
from torch_hopper import optimize

LEFT = {f"aten::{name}" for name in ("linear", "gelu", "layer_norm", "rms_norm", "softmax")}
LEFT |= {"aten::scaled_dot_product_attention"}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 1}


def flux():
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 16, "axes_dims_rope": (16, 24, 24)}
    kind = pytest.importorskip("diffusers").FluxTransformer2DModel
    model = kind(in_channels=16, num_single_layers=1, **HEADS, **sizes)
    inputs = {
        "hidden_states": torch.randn(2, 20, 16),
        "encoder_hidden_states": torch.randn(2, 9, 32),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, 4, 5))).float(),
        "txt_ids": torch.zeros(9, 3),
    }
    return model, [*model.transformer_blocks, *model.single_transformer_blocks], inputs


def wan():
    model = pytest.importorskip("diffusers").WanTransformer3DModel(ffn_dim=96, text_dim=32, **HEADS)
    inputs = {
        "hidden_states": torch.randn(1, 16, 2, 6, 4),
        "encoder_hidden_states": torch.randn(1, 9, 32),
        "timestep": torch.tensor([500]),
    }
    return model, model.blocks, inputs


def vit():
    sizes = {"depth": 1, "embed_dim": 128, "num_heads": 2, "img_size": 64, "num_classes": 16}
    model = pytest.importorskip("timm").create_model("vit_base_patch16_224", init_values=1, **sizes)
    return model, model.blocks, {"x": torch.randn(2, 3, 64, 64)}


MODELS = {
    "flux": (flux, {"fmha": 2, "_joined_heads": 2, "_modulated_norm": 6}),
    "wan": (wan, {"fmha": 2, "_joined_heads": 3, "_modulated_norm": 2}),
    "vit": (vit, {"fmha": 1, "_gated_mlp": 1}),
}


def run(model, inputs):
    like = next(model.parameters())
    moved = {
        name: x.to(like if x.is_floating_point() else like.device) for name, x in inputs.items()
    }
    out = model(**moved)
    return out if isinstance(out, torch.Tensor) else out.sample


def results(model, inputs):
    """The output, and all the gradients as one."""
    out = run(model, inputs).float()
    signs = torch.arange(out.numel(), device=out.device).cos().view_as(out)
    gradients = torch.autograd.grad(out, [*model.parameters()], signs, materialize_grads=True)
    return out, torch.cat([gradient.flatten() for gradient in gradients]).float()


@pytest.mark.parametrize(
    ("name", "is_compiled"), [*((name, False) for name in MODELS), ("vit", True)]
)
def test_a_model_is_fused_and_right(device, name, is_compiled):
    make, expected = MODELS[name]
    ours, blocks, inputs = make()
    plain = copy.deepcopy(ours.to(device, torch.bfloat16))
    report = optimize(ours)
    assert not any("attention" in cost for cost in report.largest_costs), str(report)
    for block in blocks if is_compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN's gives NaN in Flux's backward
        others = [results(model, inputs) for model in (plain, copy.deepcopy(plain).float())]
    for factor, actual, theirs, exact in zip((2, 3), results(ours, inputs), *others, strict=True):
        assert (actual - exact).norm() <= factor * (theirs - exact).norm()
    made = calls(lambda: run(ours, inputs))
    assert made.items() >= expected.items() and not made.keys() & LEFT, made
