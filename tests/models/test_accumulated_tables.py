"""The gradients of the head and of the embedding are added to `.grad` in place."""

import copy

import pytest
import torch

from tests.support.optimized_models import build
from torch_hopper import optimize
from torch_hopper.autograd import loss
from torch_hopper.models import embeddings


@pytest.fixture
def added(monkeypatch):
    """For each attempt, whether it has added in place."""
    results, add = [], loss.add_to_gradient

    def noting(*args):
        results.append((found := add(*args)) is not None)
        return found

    monkeypatch.setattr(embeddings, "_LEAST_ELEMENTS", 1)
    for module in (loss, embeddings):
        monkeypatch.setattr(module, "add_to_gradient", noting)
    return results


def model_and_batches(device, **config):
    model = build("llama", dtype=torch.bfloat16, pad_token_id=1, **config).to(device)
    optimize(model)
    return model.train(), torch.randint(6, (3, 2, 9), device=device) ** 2  # many are equal


@pytest.mark.parametrize("is_tied", [False, True])
def test_micro_batches_add_up(device, added, is_tied):
    model, batches = model_and_batches(device, tie_word_embeddings=is_tied)
    tables = model.lm_head.weight, model.model.embed_tokens.weight
    apart = [torch.autograd.grad(model(x, labels=x).loss / 3, tables) for x in batches]
    added.clear()
    for x in batches:
        (model(x, labels=x).loss / 3).backward()
    assert added == [False, *[True] * 4] and not model.model.embed_tokens._forward_hooks
    for table, terms in zip(tables, zip(*apart, strict=True), strict=True):
        expected = torch.stack(terms).float().sum(0)
        errors = (table.grad - expected).norm(dim=1)
        assert not table.grad.is_sparse and (errors <= 0.02 * expected.norm(dim=1)).all()


def test_hooks_and_autograd_grad_see_whole_gradients(device, added):
    model, (x, *_) = model_and_batches(device)
    tables, seen = (model.lm_head.weight, model.model.embed_tokens.weight), []
    model(x, labels=x).loss.backward()
    first = copy.deepcopy([table.grad for table in tables])
    torch.testing.assert_close(list(torch.autograd.grad(model(x, labels=x).loss, tables)), first)
    for table in tables:
        table.register_hook(seen.append)
    model(x, labels=x).loss.backward()
    torch.testing.assert_close(seen, first)
    torch.testing.assert_close([table.grad / 2 for table in tables], first)
    assert not any(added)
