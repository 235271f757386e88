"""`nn.Experts`, and our entry among transformers' functions of experts."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_hopper
from tests.support.accuracy import assert_accurate, randn
from torch_hopper.integrations import flops

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 24,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt_oss": {"num_local_experts": 4},
}


def test_the_module_trains_its_own_parameters(device):
    flops.register()
    experts = torch_hopper.nn.Experts(4, 16, 8, True, device, torch.bfloat16, activation="geglu")
    x, (weights, indices) = (
        randn(9, 16, device=device, grad=True),
        torch.rand(9, 4).to(device).topk(3),
    )
    with FlopCounterMode(display=False) as counter:
        out = experts(x, indices, weights)
        out.sum().backward()
    own = list(experts.parameters())
    assert torch.equal(
        out, torch_hopper.moe(x, *own[:2], indices, weights, *own[2:], activation="geglu")
    )
    assert all(0 < t.abs().max() <= 8**-0.5 + 0.01 and t.grad.any() for t in own)
    assert counter.get_total_flops() == 18 * 27 * 16 * 8
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        torch_hopper.nn.Experts(4, 16, 8, activation="tanh")


def model_of(family, implementation):
    transformers = pytest.importorskip("transformers")
    from torch_hopper.integrations.transformers import register

    register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for parameter in model.model.layers[0].mlp.experts.parameters():
        # gpt-oss reaches its limit, and no rounding decides on which side of it a sum falls.
        parameter.data = torch.randint(-4, 5, parameter.shape) / 4
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_experts_equal_their_eager_selves(device, family):
    models = [model_of(family, name).to(device, torch.bfloat16) for name in ("hopper", "eager")]
    ours, plain = (model.model.layers[0].mlp.experts for model in models)
    x, grad = torch.randint(-1, 2, (2, 50, 32)).to(device, torch.bfloat16)
    weights, indices = torch.rand(50, 4).to(device, torch.bfloat16).topk(2)

    def results(experts, dtype, run=None):
        leaves = [t.to(dtype).requires_grad_() for t in (x.clone(), weights.clone())]
        out = (experts if run is None else run)(leaves[0], indices, leaves[1])
        return out.detach(), *torch.autograd.grad(
            out, [*leaves, *experts.parameters()], grad.to(dtype)
        )

    exact, expected = (
        results(copy.deepcopy(plain).double(), torch.float64),
        results(plain, torch.bfloat16),
    )
    for run in (torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager"), ours):
        for triple in zip(results(ours, torch.bfloat16, run), exact, expected, strict=True):
            assert_accurate(*triple, factor=3)
    tokens = torch.randint(64, (2, 9)).to(device)
    losses = [model(tokens, labels=tokens).loss.item() for model in models]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_an_activation_that_moe_lacks_is_refused():
    experts = model_of("mixtral", "hopper").model.layers[0].mlp.experts
    experts.act_fn = torch.nn.Tanh()
    with pytest.raises(ValueError, match=r"MixtralExperts .*, but must be one whose activation"):
        experts(torch.ones(1, 32), torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 2))


@torch._dynamo.config.patch(recompile_limit=3)
def test_alike_layers_share_a_graph_and_others_do_not():
    first, eager = (
        model_of("gpt_oss", name).model.layers[0].mlp.experts for name in ("hopper", "eager")
    )
    args = torch.randn(5, 32), torch.randint(4, (5, 2)), torch.rand(5, 2)
    for limit in (0.5, 0.5, 0.5, 0.5, 0.5, 0.25):
        layer = copy.deepcopy(first)
        layer.limit = eager.limit = limit
        layer.compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(layer(*args), eager(*args))
