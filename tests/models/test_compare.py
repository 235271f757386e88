"""`compare`."""

import copy
import random
from contextlib import suppress

import pytest
import torch
from torch import nn

from tests.models.test_any_block import encoder
from tests.models.test_restore import described
from tests.support.optimized_models import build, calls, step, tokens
from torch_hopper import compare, optimize
from torch_hopper.blocks import mlp


def loss_of(model, ids):
    return lambda: model(input_ids=ids, labels=ids).loss


def test_a_language_model(device, capsys):
    plain, ids = build("qwen3", device, torch.bfloat16, num_hidden_layers=1), tokens(device)
    optimize(ours := copy.deepcopy(plain))
    expected = [step(model, ids)[0].item() for model in (ours, plain)]
    before = described(ours), calls(lambda: step(ours, ids))
    found = compare(ours, loss_of(ours, ids))
    assert (described(ours), calls(lambda: step(ours, ids))) == before
    assert [found.ours.loss, found.plain.loss] == pytest.approx(expected, rel=1e-6)
    error = found.gradients[found.worst_gradient]
    assert 0 < error.ours < 3 * error.rounding < 0.2
    assert found.ours.seconds > 0 and bool(found.ours.peak_bytes) == (device == "cuda")
    left = {entry.modules: entry.op for entry in found.not_ours}
    assert "embedding" in left["model.embed_tokens"] and "model.rotary_emb" in left
    assert not any("mlp" in name or "self_attn" in name for name in left)
    shown = capsys.readouterr().out
    assert shown == f"{found}\n" and len(shown.splitlines()) <= 14


def test_a_wrong_gradient_stands_out(monkeypatch):
    def halved(block, *args):
        weight = block.outer.weight / 2
        outer = block.outer._replace(weight=weight + weight.detach())
        return mlp.feed_forward(block._replace(outer=outer), *args)

    model = build("qwen2", dtype=torch.bfloat16, num_hidden_layers=1)
    optimize(model.model.layers[0].mlp)
    monkeypatch.setattr("torch_hopper.models.mlp.feed_forward", halved)
    found = compare(model, loss_of(model, tokens()))
    assert found.worst_gradient == "model.layers.0.mlp.down_proj.weight"
    assert found.gradients[found.worst_gradient].ours == pytest.approx(0.5, abs=0.02)


def test_dropout_is_no_error():
    peft = pytest.importorskip("peft")
    model, ids = build("llama", attention_dropout=0.3, num_hidden_layers=1), tokens()
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    optimize(model := peft.get_peft_model(model, lora))
    before = step(model, ids)
    found = compare(model, lambda: loss_of(model, ids)() * torch.rand(()))
    assert found.had_dropout and not found.draws_differ
    assert found.ours.loss == pytest.approx(found.plain.loss, rel=1e-5)
    assert max(error.ours for error in found.gradients.values()) < 1e-4
    torch.testing.assert_close(step(model, ids), before, rtol=0, atol=0)


def test_a_compiled_model():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.Tanh()), torch.randn(4, 8)
    optimize(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    found = compare(compiled, lambda: compiled(x).sum())
    assert all(error.ours < 1e-5 and error.rounding > 0 for error in found.gradients.values())


@pytest.mark.parametrize("fails_at", [None, 1, 2, 3, 13])
def test_all_is_as_it_was(device, fails_at):
    table = nn.Embedding(8, 16, max_norm=1.0)  # whose forward writes its weight
    layers = table, nn.Conv1d(32, 32, 9, padding=4), nn.BatchNorm1d(32), nn.Dropout(0.5)
    model = nn.Sequential(*layers, nn.Linear(16, 16)).to(device, torch.bfloat16)
    ids, outsider = torch.randint(8, (4, 32), device=device), torch.ones((), requires_grad=True)
    model.steps, model[1].bias.grad, count = 0, torch.ones_like(model[1].bias), []
    optimize(model, fp8=True)

    def run():
        count.append(random.random())
        model.steps += 1
        loss = model(ids).float().square().mean() * outsider
        if len(count) == fails_at:
            raise KeyboardInterrupt
        return loss

    def state():
        draws = torch.get_rng_state(), torch.get_device_module(device), random.getstate()
        on_gpu = draws[1].get_rng_state().tolist() if device == "cuda" else None
        gradients = [(id(x.grad), x._version) for x in (*model.parameters(), outsider)]
        values = [x.tolist() for x in (*model.state_dict().values(), model[1].bias.grad, draws[0])]
        return described(model), repr(model), model.steps, gradients[1:], values, draws[2], on_gpu

    before, found = state(), None
    with suppress(KeyboardInterrupt):
        found = compare(model, run)
    assert state() == before and len(count) == (fails_at or 13)
    if fails_at is None:
        left = {entry.modules: entry.op for entry in found.not_ours}
        assert left.keys() >= {"*", "outside the model"}


def test_the_time_of_a_backward_goes_to_its_module(device):
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad + 0 * (large @ large)[0, 0])

    class Block(nn.Module):
        def forward(self, x):
            return Slow.apply(x)

    large = torch.zeros([4096 if device == "cuda" else 400] * 2, device=device)
    model = nn.ModuleDict({"first": nn.Linear(8, 8), "slow": Block()}).to(device, torch.bfloat16)
    x = torch.randn(4, 8).to(model.first.weight)
    optimize(model)
    found = compare(model, lambda: model.slow(model.first(x)).sum())
    assert (found.not_ours[0].modules, found.not_ours[0].op) == ("slow", "aten::matmul")
    assert "first" not in [entry.modules for entry in found.not_ours]


def test_measuring_does_not_split_a_block():
    optimize(model := encoder("bert"))
    left = compare(model, loss_of(model, tokens())).not_ours
    assert not [entry for entry in left if "encoder" in entry.modules and "gelu" in entry.op]


def test_bad_arguments_are_named():
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    with pytest.raises(ValueError, match="optimize or convert"):
        compare(model, lambda: model(x).sum())
    optimize(model)
    for wrong in (model(x).sum(), lambda: model(x), lambda: model(x).sum().item()):
        with pytest.raises(ValueError, match="step"):
            compare(model, wrong)
