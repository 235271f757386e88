"""A weight's 8-bit copy is kept between micro-batches, and no write leaves it stale."""

import ctypes

import pytest
import torch

import torch_hopper
from tests.support.accuracy import randn
from torch_hopper.blocks import fp8_rule
from torch_hopper.blocks.linear import Linear, project
from torch_hopper.blocks.one_call import OneCall, Place
from torch_hopper.runtime import kept_weights


def projected(layers, x):
    return (project(layers, x),)


class Block:
    """Two joined weights, of two tiles. They have had a micro-batch, and the next keeps a copy."""

    def __init__(self, device, dtype=torch.bfloat16):
        self.weights = [randn(n, 32, device=device, dtype=dtype, grad=True) for n in (128, 32)]
        table = dict(zip("ab", self.weights, strict=True))
        self.call = OneCall(
            projected, tuple(Linear(Place(table, x), fp8_recipe="tile") for x in table)
        )
        self.x = randn(16, 32, device=device, grad=True)
        self.grad = randn(16, 160, device=device)
        self.forward().sum().backward()

    def forward(self):
        return self.call.run(self.weights, self.x)[0]

    def without_copy(self):
        return project([Linear(x, fp8_recipe="tile") for x in self.weights], self.x)

    def results(self, out):
        return out, *torch.autograd.grad(out, self.x, self.grad)

    @property
    def copy(self):
        return kept_weights._COPIES[self.weights[0].untyped_storage()][0][1]


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(fp8_rule, "fp8_gain", lambda *_: 1)
    monkeypatch.setattr(kept_weights, "_has_room", lambda *_: True)


def through_data(weight):
    weight.data.neg_()


def as_fsdp2_gathers(weight):
    values, storage = weight.detach().flip(0), weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(weight):
        weight.copy_(values)


def to_other_memory(weight):
    weight.data = weight.detach().roll(8, 1)


def behind_pytorchs_back(weight):
    """As a CUDA graph or a foreign kernel writes. It changes the last element's sign alone."""
    if weight.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            weight.data[-1, -1].neg_()
        graph.replay()
    else:
        ctypes.c_uint8.from_address(weight.data_ptr() + weight.nbytes - 1).value ^= 128


def test_no_write_leaves_a_copy_stale(kernel_device):
    block = Block(kernel_device)
    before, copy = block.results(block.forward()), block.copy
    for write in (through_data, as_fsdp2_gathers, to_other_memory, behind_pytorchs_back):
        version = block.weights[1]._version
        write(block.weights[1])
        after = block.results(block.forward())
        assert block.weights[1]._version == version and block.copy is copy
        assert all(map(torch.equal, after, block.results(block.without_copy()))), write
        assert not any(map(torch.equal, after, before))
        before = after


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_only_the_tiles_that_changed_are_written(kernel_device, dtype):
    block = Block(kernel_device, dtype)
    block.forward()
    block.copy[0].view(torch.uint8).zero_()
    block.weights[1].data.view(torch.uint8)[5, 0] ^= 1  # an element's last bit
    block.forward()
    assert block.copy[0].view(torch.uint8).any(0).tolist() == [False] * 128 + [True] * 32


def test_a_backward_sees_the_weight_of_its_own_forward(kernel_device):
    block = Block(kernel_device)
    expected, first = block.results(block.without_copy()), block.forward()
    through_data(block.weights[0])
    assert torch.equal(block.forward(), block.without_copy())
    assert all(map(torch.equal, block.results(first), expected))


def test_a_copy_needs_accumulation_and_ends_with_its_weight(kernel_device):
    kept_weights._COPIES.clear()
    block = Block(kernel_device)
    grad, block.weights[0].grad = block.weights[0].grad, None
    block.forward()
    assert not kept_weights._COPIES
    block.weights[0].grad = grad
    block.forward()
    assert block.copy
    to_other_memory(block.weights[0])
    assert not kept_weights._COPIES


def test_restore_frees_the_copies(kernel_device):
    block = Block(kernel_device)
    block.forward()
    torch_hopper.restore(torch.nn.ParameterList(block.weights))
    assert block.weights[0].untyped_storage() not in kept_weights._COPIES
