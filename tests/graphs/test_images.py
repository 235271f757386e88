"""Convolutions and group norms in `optimize`, `convert` and the back end."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_hopper
from tests.integrations.test_backend import Compiled, assert_alike, results
from tests.integrations.test_pytorch_features import Calls
from tests.support.accuracy import randn
from torch_hopper.blocks import images
from torch_hopper.ops.conv.conv import Conv
from torch_hopper.ops.conv.group_norm import GroupNorm

FIRST, LAST = torch.contiguous_format, torch.channels_last
layouts = pytest.mark.parametrize("layout", [FIRST, LAST], ids=["first", "last"])


@pytest.fixture(autouse=True)
def _small_images_count(monkeypatch):
    monkeypatch.setattr(images, "LEAST_OUTPUTS", 1)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.GroupNorm(8, 48)
        self.conv, self.narrow = nn.Conv2d(48, 48, 3, padding=1), nn.Conv2d(48, 3, 3)

    def forward(self, x):
        return self.function(self, x)


def residual(block, x):
    for _ in range(2):
        x = (x + block.conv(F.silu(block.norm(x)))) / 1.0
    return x


def decoder(block, x):
    hidden = F.interpolate(F.relu(block.conv(block.norm(x)), inplace=True), scale_factor=2.0)
    return block.narrow(block.norm(block.conv(F.pad(hidden, (0, 1, 0, 1)))))


def writes_through_a_view(block, x):
    hidden = block.conv(block.norm(x))
    hidden.view(2, -1)[:, :9] = 0
    return block.conv(block.norm(hidden)).view(2, -1).flip(1)


def checkpointed(block, x):
    return checkpoint(block.conv, block.norm(x), use_reentrant=False)


def pair(model, device, layout, dtype=torch.bfloat16):
    plain = nn.Module.to(model, device, dtype, memory_format=layout)
    x = randn(2, 48, 4, 5, device=device, dtype=dtype).contiguous(memory_format=layout)
    return copy.deepcopy(plain), plain, x.requires_grad_()


def check(run, ours, plain, x, autocast=None):
    actual, expected = (
        results(function, [x], [x, *model.parameters()], autocast)
        for function, model in ((run, ours), (plain, plain))
    )
    assert_alike(actual, expected)
    assert actual[0][0].stride() == expected[0][0].stride()


def calls_of(model, x):
    with torch.no_grad(), Calls() as calls:
        model(x)
    return [calls.ops.count(op.op) for op in (GroupNorm, Conv)]


@layouts
@pytest.mark.parametrize("function", [residual, decoder, checkpointed])
def test_an_optimised_block_keeps_its_values_and_its_layout(device, layout, function):
    ours, plain, x = pair(Block(function), device, layout)
    assert torch_hopper.optimize(ours).blocks == [""]
    for _ in range(3):  # the last call runs from a plan
        check(ours, ours, plain, x)
    assert function is checkpointed or calls_of(ours, x) == [2, 2]


def test_a_view_and_a_write_find_pytorchs_layout(device):
    ours, plain, x = pair(Block(writes_through_a_view), device, FIRST)
    torch_hopper.optimize(ours)
    check(ours, ours, plain, x)
    assert calls_of(ours, x) == [2, 2]


BEFORE_A_CONVOLUTION = {
    "twice": (partial(F.interpolate, scale_factor=2.0), True),
    "to a size": (partial(F.interpolate, size=(4, 20)), True),
    "nearly twice": (partial(F.interpolate, scale_factor=2.19), False),
    "unevenly": (partial(F.interpolate, size=(8, 11)), False),
    "zeros": (partial(F.pad, pad=(0, 1, 2, 3)), True),
    "along rows": (partial(F.pad, pad=(2, 1), value=0.0), True),
    "ones": (partial(F.pad, pad=(0, 1), value=1.0), False),
    "cropped": (partial(F.pad, pad=(0, -1)), False),
}


@pytest.mark.parametrize("name", BEFORE_A_CONVOLUTION)
def test_a_convolution_takes_over_scaling_and_padding(device, name):
    resample, is_taken = BEFORE_A_CONVOLUTION[name]
    ours, plain, x = pair(Block(lambda block, x: block.conv(resample(x))), device, LAST)
    torch_hopper.optimize(ours)
    for _ in range(3):
        check(ours, ours, plain, x)
    with torch.no_grad(), Calls() as calls:
        ours(x)
    assert is_taken != any("upsample_nearest" in str(op) or "pad" in str(op) for op in calls.ops)


def upsampler(block, x):
    return block.conv(F.interpolate(block.conv(F.pad(x, (0, 1))), scale_factor=2))


def test_an_upsampler_under_autocast_and_in_the_back_end(device):
    ours, plain, x = pair(Block(upsampler), device, LAST, torch.float32)
    check((compiled := Compiled(ours)).run, ours, plain, x, torch.bfloat16)
    assert compiled.ops == {"_conv": 1, "_upsampled_conv": 1}
    torch_hopper.optimize(ours)
    for _ in range(3):
        check(ours, ours, plain, x, torch.bfloat16)


def test_under_autocast(device):
    ours, plain, x = pair(Block(decoder), device, LAST, torch.float32)
    torch_hopper.optimize(ours)
    check(ours, ours, plain, x, torch.bfloat16)


def test_the_back_end_makes_a_residual_block_four_ops(device):
    ours, plain, x = pair(Block(residual), device, FIRST)
    check((compiled := Compiled(ours)).run, ours, plain, x)
    assert compiled.ops == {"_group_norm": 2, "_conv": 2}


def test_an_optimised_block_is_fused_under_any_compiler(device):
    ours, plain, x = pair(Block(decoder), device, FIRST)
    torch_hopper.optimize(ours)
    graphs = []
    compiled = torch.compile(ours, backend=lambda graph, _: graphs.append(graph) or graph)
    check(compiled, ours, plain, x)
    assert calls_of(compiled, x) == [2, 2] and graphs


def layers():
    return nn.Sequential(
        nn.Conv2d(48, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        nn.Conv2d(64, 8, 1),
        nn.Conv2d(8, 16, 2, 2),
    )


@layouts
@pytest.mark.parametrize("entrance", [torch_hopper.convert, torch_hopper.optimize])
def test_a_lone_convolution_is_ours_where_that_is_faster(device, layout, entrance):
    ours, plain, x = pair(layers(), device, layout)
    skipped = entrance(ours).skipped
    assert "without a bias" in skipped.pop("1") and "so few channels" in skipped.pop("2")
    assert layout is LAST or "torch.channels_last" in skipped.pop("0")
    assert not skipped
    torch_hopper.convert(ours)
    ours = pickle.loads(pickle.dumps(ours))
    check(ours, ours, plain, x)
    assert calls_of(ours, x) == [0, 1 + (layout is LAST)]
    torch_hopper.restore(ours)
    assert {type(layer) for layer in ours} == {nn.Conv2d}


@layouts
def test_an_autoencoder_of_diffusers(device, layout):
    diffusers = pytest.importorskip("diffusers")
    kinds = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    model = diffusers.AutoencoderKL(48, block_out_channels=[48, 64], norm_num_groups=8, **kinds)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    ours, plain, x = pair(model, device, layout, dtype)
    assert torch_hopper.optimize(ours).blocks == ["encoder", "decoder"]
    (actual,), (expected,) = (
        results(lambda x, m=m: m(x).sample, [x], [x])[0] for m in (ours, plain)
    )
    assert_alike(actual, expected)
    assert actual.stride() == expected.stride()
    assert calls_of(ours, x)[1] >= 2 * 10
