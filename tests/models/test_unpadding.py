"""A call of TRL's per-token head skips the padding where nothing can tell."""

import copy

import pytest
import torch

from tests.support.optimized_models import build, calls
from tests.support.trainers import trl
from torch_hopper import optimize

FIELDS = "log_probs", "entropy", "mean_logits", "is_top1"
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


def pair(family="llama", **settings):
    models = [plain := build(family, **settings), copy.deepcopy(plain)]
    for model in models:
        trl.trainer.utils.add_fused_lm_head(model, temperature=0.7, outputs=FIELDS)
    return models[1], plain, optimize(models[1])


def batch(*spans, width=24):
    """A row for each span of real tokens. All but its first are labels."""
    columns, (starts, ends) = torch.arange(width), torch.tensor(spans).T[:, :, None]
    mask = (columns >= starts) & (columns < ends)
    ids = torch.randint(1, 50, mask.shape) * mask
    labels = ids.masked_fill(~mask | (columns == starts), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def results(model, inputs):
    outputs = model(**inputs, fused_lm_head=True)
    weights = torch.linspace(-1, 1, outputs.log_probs.numel()).view_as(outputs.log_probs)
    loss = outputs.loss + (weights * outputs.log_probs).mean()
    return dict(outputs), torch.autograd.grad(loss, list(model.parameters()))


def assert_alike(ours, plain, inputs, is_unpadded):
    torch.testing.assert_close(results(ours, inputs), results(plain, inputs), rtol=1e-4, atol=2e-5)
    assert ("fmha_varlen" in calls(lambda: results(ours, inputs))) == is_unpadded


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 8}),
        ("gemma2", {}),
        ("cohere", {}),
    ],
)
def test_padding_on_either_side_is_skipped(family, settings):
    ours, plain, report = pair(family, **settings)
    assert_alike(ours, plain, batch((0, 5), (5, 21), (0, 0), (23, 24), (9, 20)), True)
    assert "the padding" not in report.skipped


def test_a_batch_stays_whole_if_its_padding_matters_or_is_little():
    ours, plain, _ = pair()
    hole, labelled = batch((0, 9), (0, 20)), batch((0, 9), (0, 20))
    hole["attention_mask"][1, 4], hole["labels"][1, 4:6] = 0, -100
    labelled["labels"][0, 12] = 3
    for inputs in (hole, labelled, batch((0, 24), (0, 23))):
        assert_alike(ours, plain, inputs, False)


def test_a_hook_sees_the_padded_batch():
    ours, plain, report = pair()
    for model in (ours, plain):
        model.model.embed_tokens.register_forward_hook(lambda _, args, out: out * out.shape[1] / 20)
    assert_alike(ours, plain, batch((0, 9), (0, 20)), False)
    assert "hook" in report.skipped["the padding"]
