"""The logits and the loss of an optimised language model, against the plain model's."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support.optimized_models import (
    assert_steps_alike,
    calls,
    pair,
    step,
    tokens,
    transformers,
)


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_logits_can_be_read_until_the_backward(family):
    (ours, plain), ids = pair(family), tokens()
    results = []
    for model in (ours, plain):
        outputs = model(input_ids=ids, labels=ids)
        assert isinstance(outputs.logits, torch.Tensor) and outputs.logits.shape[:2] == ids.shape
        (outputs.loss + outputs.logits.float().square().mean()).backward()
        as_tuple = model(input_ids=ids, labels=ids, return_dict=False)
        results.append((as_tuple[1] * 1, model.model.norm.weight.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    outputs = ours(input_ids=ids, labels=ids)
    outputs.loss.backward()
    with pytest.raises(RuntimeError, match="without labels"):
        outputs.logits.argmax(-1)


def test_logits_lose_no_gradient_in_an_autograd_function():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x.sum())[1])
        backward = staticmethod(lambda ctx, grad: grad.expand(ctx.saved_tensors[0].shape))

    outputs = pair()[0](input_ids=tokens(), labels=tokens())
    with pytest.raises(RuntimeError, match="contiguous"):
        (outputs.loss + Total.apply(outputs.logits)).backward()


def test_widening_the_outputs_computes_no_logits():
    accelerate = pytest.importorskip("accelerate.utils")
    ours, ids = pair(dtype=torch.bfloat16)[0], tokens()
    outputs = ours(input_ids=ids, labels=ids)
    assert "_project" not in calls(lambda: accelerate.convert_to_fp32(outputs))
    assert accelerate.convert_to_fp32(outputs).logits.sum().dtype == torch.float32


@pytest.mark.parametrize("owner", ["user", "transformers"])
def test_another_loss_gets_real_values(monkeypatch, owner):
    def loss(logits, labels, **_):
        return torch.logsumexp(logits[:, :-1], -1).mean() + (logits * logits).mean()

    models = pair()
    for model in models:
        if owner == "user":
            model.loss_function = loss
        else:
            monkeypatch.setitem(transformers.modeling_utils.LOSS_MAPPING, model.loss_type, loss)
    assert_steps_alike(*models)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_that_looks_for_unused_parameters_makes_no_logits(one_rank):
    ours, plain = pair()
    ours = nn.parallel.DistributedDataParallel(ours, find_unused_parameters=True)
    assert_steps_alike(ours, plain)
    assert calls(lambda: step(ours, tokens()))["_project"] == 4


def test_a_resized_head_makes_no_logits_either():
    models = pair()
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(131, mean_resizing=False)
    assert_steps_alike(*models)
    assert calls(lambda: step(models[0], tokens()))["linear_cross_entropy"] == 1
