"""Late logits under DDP, FSDP2 and collectives, on two gloo ranks. `test_logits.py` runs it."""

import copy
import os
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.optimized_models import calls, pair, tokens

RANKS = 2


def run(model, seed=0):
    torch.manual_seed(RANKS * seed + dist.get_rank())
    return model(input_ids=(ids := tokens()), labels=ids)


def other_loss(outputs):
    return outputs.logits.logsumexp(-1).square().mean() / 10


def hooked_loss(outputs):
    outputs.logits.register_hook(lambda grad: None if grad is None else 2 * grad)
    return outputs.loss


def usual_loss(outputs):
    return outputs.loss


def trained(model, losses):
    """Its parameters after one step with each loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed, loss in enumerate(losses):
        optimizer.zero_grad()
        loss(run(model, seed)).backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def check_training(models, wrap, losses=(other_loss, usual_loss, hooked_loss)):
    results = (trained(wrap(copy.deepcopy(model)), losses) for model in models)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    ours = wrap(copy.deepcopy(models[0]))
    made = calls(lambda: run(ours).loss.backward())
    assert made["_project"] == 2 and "gemm" not in made, made


def sharded(model, **options):
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    fully_shard(model.model.layers[0], mesh=mesh)
    return fully_shard(model, mesh=mesh, **options)


def check_ddp(models):
    for options in ({"static_graph": True}, {"find_unused_parameters": True}):
        check_training(models, partial(DistributedDataParallel, **options))


def check_fsdp(models):
    widening = MixedPrecisionPolicy(output_dtype=torch.float64)
    check_training(models, sharded)
    check_training(models, partial(sharded, mp_policy=widening), [other_loss])
    ours = sharded(copy.deepcopy(models[0]))
    unused = run(ours)
    ours.reshard()
    trained(ours, [usual_loss])
    run(ours)  # which gathers the newer weight into the same memory
    with pytest.raises(RuntimeError, match="since changed"):
        other_loss(unused)


def check_resharded_root(models):
    wrap = partial(sharded, reshard_after_forward=True)
    check_training(models, wrap, (usual_loss, hooked_loss))
    with pytest.raises(RuntimeError, match="reshard_after_forward=False"):
        other_loss(run(wrap(copy.deepcopy(models[0]))))


def check_collectives(models):
    results = []
    for model in models:
        summed, gathered = run(model).logits, run(model).logits
        parts = [torch.empty(gathered.shape) for _ in range(RANKS)]
        with torch.no_grad():
            dist.all_reduce(summed)
            dist.all_gather(parts, gathered)
        dist.all_gather_object(objects := [None] * RANKS, run(model).logits)
        results.append((summed, parts, objects))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def run_rank(rank, folder, models):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), RANKS, rank)
    for check in (check_ddp, check_fsdp, check_resharded_root, check_collectives):
        check(models)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    models = pair(num_hidden_layers=1, use_cache=False, tie_word_embeddings=True)
    # Forking spares each rank the imports.
    torch.multiprocessing.start_processes(
        run_rank, (sys.argv[1], models), RANKS, start_method="fork"
    )
