"""`torch_hopper.optim.Muon` against `torch.optim.Muon`."""

import copy
import inspect
import os
import subprocess
import sys

import pytest
import torch

from tests.optim import sharded_steps
from tests.support.accuracy import randn
from tests.test_project import losses
from torch_hopper.optim import Muon, muon

SHAPES = (24, 40), (40, 24), (24, 40), (15, 15)


def weights_of(device, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = (0.02 * torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def train(optimizer, steps):
    """Gives how far each weight has moved."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    starts = [weight.detach().clone() for weight in weights]
    for step in steps:
        torch.manual_seed(step)
        for weight in weights:
            weight.grad = randn(*weight.shape, device=weight.device, dtype=weight.dtype)
        optimizer.step()
    return [(weight - start).float() for weight, start in zip(weights, starts, strict=True)]


def assert_alike(actual, expected, tolerance=0.03):
    """PyTorch's bf16 iteration is itself about 1.5% from the exact one."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_the_arguments_are_pytorchs():
    ours, theirs = (inspect.signature(kind).parameters for kind in (Muon, torch.optim.Muon))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 5.0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "lr": torch.tensor([0.01])},
        {"adjust_lr_fn": "original", "ns_coefficients": (1.5, -0.5, 0.0), "eps": 30.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_steps_are_pytorchs(device, options):
    ours, theirs = (kind(weights_of(device), **options) for kind in (Muon, torch.optim.Muon))
    assert_alike(train(ours, range(3)), train(theirs, range(3)))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_kernels_take_pytorchs_steps(kernel_device, dtype):
    options = {"lr": 0.1, "weight_decay": 2.0, "momentum": 0.6, "ns_steps": 1}
    ours, theirs = (
        kind(weights_of(kernel_device, ((72, 40), (5, 3)), dtype), **options)
        for kind in (Muon, torch.optim.Muon)
    )
    assert_alike(train(ours, range(2)), train(theirs, range(2)), 0.02)
    buffers = ([s["momentum_buffer"] for s in each.state.values()] for each in (ours, theirs))
    assert_alike(*buffers, torch.finfo(dtype).eps)


@pytest.mark.parametrize("kinds", [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)])
def test_a_run_switches_either_way(device, kinds):
    weights = weights_of(device)
    first = kinds[0](weights, lr=0.02, momentum=0.9)
    train(first, range(2))
    second = kinds[1](copy.deepcopy(weights))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_alike(train(second, range(2, 4)), train(first, range(2, 4)))


@pytest.mark.parametrize("matrices_at_once", [2, 100])
def test_experts_are_separate_matrices(device, monkeypatch, matrices_at_once):
    monkeypatch.setattr(muon, "_BATCH_BYTES", matrices_at_once * 2 * 40 * 24)
    weights = weights_of(device, ((40, 24), (5, 40, 24), (0, 40, 24), (40, 24)))
    apart = [torch.nn.Parameter(m.clone()) for w in weights for m in w.view(-1, 40, 24)]
    moves = train(Muon(weights, lr=0.1), [0])
    grads = [matrix for weight in weights for matrix in weight.grad.view(-1, 40, 24)]
    for matrix, grad, move in zip(
        apart, grads, torch.cat([move.view(-1, 40, 24) for move in moves]), strict=True
    ):
        start, matrix.grad = matrix.detach().clone(), grad
        torch.optim.Muon([matrix], lr=0.1).step()
        assert_alike([move], [matrix - start])


def test_weights_and_gradients_in_other_layouts(kernel_device):
    dense = weights_of(kernel_device, [(16, 24)] * 2)
    flat = dense[1].new_empty(16 * 24 + 1)
    views = dense[0].detach().T.contiguous().T, flat[1:].view(16, 24).copy_(dense[1].detach())
    strided = list(map(torch.nn.Parameter, views))
    actual, expected = (train(Muon(weights, ns_steps=1), [0]) for weights in (strided, dense))
    assert_alike(actual, expected, 2e-3)


def test_groups_schedules_closures_and_missing_gradients(device):
    weights = weights_of(device)
    starts = copy.deepcopy(weights)
    optimizer = Muon([{"params": weights[:2]}, {"params": weights[2:], "lr": 0.0}], lr=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)

    def closure():
        loss = weights[0].square().sum() + weights[2].square().sum()
        loss.backward()
        return loss

    for expected in ([False] * 4, [True, False, False, False]):
        assert optimizer.step(closure) > 0
        schedule.step()
        assert [not torch.equal(*pair) for pair in zip(weights, starts, strict=True)] == expected
    assert len(optimizer.state) == 2


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.zeros(4), {}, r"shape of a weight of Muon is \[4\]"),
        (torch.zeros(4, 4, 3, 3), {}, "shape of a weight"),
        (torch.zeros(4, 4, dtype=torch.complex64), {}, "dtype of a weight"),
        (torch.zeros(4, 4), {"lr": -1.0}, "lr is -1"),
        (torch.zeros(4, 4), {"lr": torch.ones(2)}, "shape of lr"),
        (torch.zeros(4, 4), {"adjust_lr_fn": "adam"}, "adjust_lr_fn is 'adam'"),
        (torch.zeros(4, 4), {"ns_coefficients": (1.0, 2.0)}, "one triple"),
    ],
)
def test_bad_arguments_are_refused(weight, options, message):
    with pytest.raises(ValueError, match=message):
        Muon([weight], **options)


@pytest.mark.gpu
def test_a_graph_of_a_step_follows_its_learning_rate():
    """Capture fails at any host sync."""
    lr = torch.tensor(0.5, device="cuda")
    captured, eager = Muon(weights_of("cuda"), lr=lr), Muon(weights_of("cuda"), lr=0.5)
    for optimizer in (captured, eager):
        train(optimizer, [0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    lr.fill_(0.25)
    eager.param_groups[0]["lr"] = 0.25
    graph.replay()
    eager.step()
    assert_alike(captured.param_groups[0]["params"], eager.param_groups[0]["params"], 0)


def test_sharded_steps_equal_those_of_one_process(tmp_path):
    command = [sys.executable, "-m", sharded_steps.__name__, str(tmp_path)]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def test_the_example_learns_as_with_pytorchs():
    expected = losses("--ops", "torch", "--optimizer", "torch-muon")
    assert expected[1] < expected[0]
    assert losses("--ops", "torch", "--optimizer", "muon") == pytest.approx(expected, rel=0.002)
