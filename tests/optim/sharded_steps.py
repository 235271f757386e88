"""The optimizers on four gloo ranks, against one process. It takes a folder for their store."""

import copy
import os
import sys
from datetime import timedelta
from itertools import pairwise
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_hopper.optim import AdamW, Muon, muon

RANKS = 4


def layers(*widths):
    pairs = pairwise(widths)
    return torch.nn.Sequential(*(torch.nn.Linear(*pair, bias=False) for pair in pairs)).double()


def assert_same(sharded, whole):
    for ours, expected in zip(sharded, whole, strict=True):
        torch.testing.assert_close(ours.full_tensor(), expected, rtol=0, atol=1e-6)


def check_model(shard, *widths):
    """Gives how many matrices all ranks have orthogonalised in a step."""
    whole = layers(*widths)
    model, x = copy.deepcopy(whole), torch.randn(32, widths[0], dtype=torch.float64)
    shard(model)
    for each in (whole, model):
        optimizer = Muon(each.parameters(), lr=0.1)
        for _ in range(2):
            each(x).sin().sum().backward()
            with patch.object(muon, "newton_schulz", wraps=muon.newton_schulz) as spy:
                optimizer.step()
            optimizer.zero_grad()
    assert_same(model.parameters(), whole.parameters())
    count = torch.tensor(sum(len(call.args[0]) for call in spy.call_args_list))
    dist.all_reduce(count)
    return count.item()


def check_placements(mesh, shape, placements, is_partial=False):
    whole, grad = torch.randn(2, *shape)
    sharded = distribute_tensor(whole.clone(), mesh, placements)
    whole.grad, sharded.grad = grad, distribute_tensor(grad, mesh, placements)
    if is_partial:
        sharded.grad = DTensor.from_local(grad / RANKS, mesh, [Partial()])
    for weight in (whole, sharded):
        Muon([weight], lr=0.1).step()
    assert_same([sharded], [whole])


def check_adamw(shard, *widths):
    """Its norm counts each element once, also beside a weight that is no DTensor."""
    whole = layers(*widths)
    model, x, norms = copy.deepcopy(whole), torch.randn(32, widths[0], dtype=torch.float64), []
    shard(model)
    for each in (whole, model):
        scale = torch.ones((), requires_grad=True)
        optimizer = AdamW([*each.parameters(), scale], lr=0.1, eps=0.1, max_grad_norm=1.0)
        for _ in range(2):
            (each(x) * scale).sin().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        norms.append(optimizer.grad_norm)
    torch.testing.assert_close(*norms)
    assert_same(model.parameters(), whole.parameters())


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), RANKS, rank)
    torch.manual_seed(0)
    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def with_tensor_parallelism(model):
        parallelize_module(
            model, square["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
        )
        fully_shard(model, mesh=square["data"])

    # Five matrices of one shape, uneven shards, and two ranks with no row.
    widths = *[10] * 6, 24, 2
    assert check_model(lambda model: fully_shard(model, mesh=line), *widths) == 7
    with patch.object(muon, "_BATCH_BYTES", 1):
        assert check_model(lambda model: fully_shard(model, mesh=line), *widths) == 7
    assert check_model(lambda model: fully_shard(model, mesh=square), *widths) == 2 * 7
    check_model(with_tensor_parallelism, 12, 16, 12)
    for dim in range(3):
        check_placements(line, (3, 10, 13), [Shard(dim)])
    check_placements(square, (3, 10, 13), [Shard(1), Shard(0)])
    check_placements(square, (3, 11, 13), [Shard(1), Shard(2)])
    check_placements(line, (10, 13), [Replicate()], is_partial=True)
    check_adamw(lambda model: fully_shard(model, mesh=line), *widths)
    check_adamw(lambda model: fully_shard(model, mesh=square), *widths)
    check_adamw(with_tensor_parallelism, 12, 16, 12)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
