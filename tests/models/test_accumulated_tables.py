"""The gradients of the head and of the embedding are added to `.grad` in place."""

import copy

import pytest
import torch

from tests.models.test_any_block import GEMMA4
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


def model_and_batches(device, family="llama", **config):
    model = build(family, dtype=torch.bfloat16, pad_token_id=1, **config).to(device)
    optimize(model)
    return model.train(), torch.randint(6, (3, 2, 9), device=device) ** 2  # many are equal


def assert_rows_close(actual, expected):
    """PyTorch rounds the sum of a token's rows, and then its sum with the head's gradient."""
    errors = (actual.float() - expected).norm(dim=1)
    assert (errors <= torch.finfo(actual.dtype).eps * expected.float().norm(dim=1)).all()


@pytest.mark.parametrize("is_tied", [False, True])
def test_micro_batches_add_up(device, added, is_tied):
    model, batches = model_and_batches(device, tie_word_embeddings=is_tied)
    tables = model.lm_head.weight, model.model.embed_tokens.weight
    apart = [torch.autograd.grad(model(x, labels=x).loss / 3, tables) for x in batches]
    added.clear()
    for x in batches:
        (model(x, labels=x).loss / 3).backward()
    assert added == [False, *[True] * 4] and "forward" not in vars(model.model.embed_tokens)
    for table, terms in zip(tables, zip(*apart, strict=True), strict=True):
        expected = torch.stack(terms).float().sum(0)
        errors = (table.grad - expected).norm(dim=1)
        assert not table.grad.is_sparse and (errors <= 0.02 * expected.norm(dim=1)).all()


def test_a_table_for_each_layer_is_added_to_as_well(device, added):
    model, batches = model_and_batches(device, "gemma4_text", **GEMMA4)
    table = model.model.embed_tokens_per_layer.weight
    expected = sum(torch.autograd.grad(model(x, labels=x).loss, table)[0].float() for x in batches)
    added.clear()
    for x in batches:
        model(x, labels=x).loss.backward()
    assert added.count(True) == 6
    assert ((table.grad - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_rows_are_added_to_the_gradient_of_a_tied_head(device, added, monkeypatch, family):
    """Gemma's table scales its rows."""
    model, (x, *_) = model_and_batches(device, family, tie_word_embeddings=True)

    def gradients():
        """Of the loss, of the rows and of late logits on a kept graph; then the usual way."""
        out = model(x, labels=x, output_hidden_states=True)
        rows = out.hidden_states[0]
        ends = out.loss, rows.square().sum(), out.logits.float().square().mean() + out.loss
        found = [torch.autograd.grad(end, table, retain_graph=True)[0] for end in ends]
        model.zero_grad()
        model(x, labels=x).loss.backward()
        found.append(table.grad)
        model.zero_grad()
        return found

    table, totals, add_rows = model.lm_head.weight, [], embeddings._add_rows
    expected = gradients()
    monkeypatch.setattr(embeddings, "_LEAST_TOKENS", 1)
    monkeypatch.setattr(
        embeddings, "_add_rows", lambda *a: totals.append(a[0].data_ptr()) or add_rows(*a)
    )
    actual = gradients()
    torch.testing.assert_close(actual[:-1], expected[:-1])
    assert_rows_close(actual[-1], expected[-1])
    assert totals == [actual[-1].data_ptr()] and model.lm_head.tied is None


def test_rows_of_a_table_that_is_not_tied(device, added, monkeypatch):
    model, (x, *_) = model_and_batches(device, tie_word_embeddings=False)
    table = model.model.embed_tokens.weight
    (expected,) = torch.autograd.grad(model(x, labels=x).loss, table)
    monkeypatch.setattr(embeddings, "_LEAST_TOKENS", 1)
    monkeypatch.delattr(embeddings, "_dense_gradient")
    model(x, labels=x).loss.backward()
    assert_rows_close(table.grad, expected)


def test_a_compiled_table_makes_its_own_lookup(added, monkeypatch):
    (model, batches), graphs = model_and_batches("cpu", tie_word_embeddings=True), []
    monkeypatch.setattr(embeddings, "_LEAST_TOKENS", 1)
    table = model.lm_head.weight
    expected = [torch.autograd.grad(model(x, labels=x).loss, table) for x in batches]
    model.model.embed_tokens.compile(backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    actual = [torch.autograd.grad(model(x, labels=x).loss, table) for x in batches]
    for (ours,), (right,) in zip(actual, expected, strict=True):
        assert_rows_close(ours, right)
    assert len(graphs) == 1


def test_hooks_and_autograd_grad_see_whole_gradients(device, added, monkeypatch):
    monkeypatch.setattr(embeddings, "_LEAST_TOKENS", 1)  # so all passes round alike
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
