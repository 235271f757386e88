"""`optim.AdamW`, against PyTorch's."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.emulator import emulating
from torch_hopper.optim import AdamW
from torch_hopper.specs.adamw.kernels import ENTRIES_PER_LAUNCH, TILE

SHAPES = [(3, 5), (0,), (TILE + 11,), (), (8, 16)]
OPTIONS = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated", marks=pytest.mark.emulated),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def where(request):
    with emulating() if request.param == "emulated" else nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def weights_of(device, dtype=torch.float32, shapes=SHAPES):
    """The same values in every dtype."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    return [torch.nn.Parameter(draw(x).bfloat16().to(device, dtype)) for x in shapes]


def weights_in(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def give_gradients(optimizer, seed):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(100 + seed))
    for weight in weights_in(optimizer):
        weight.grad = torch.empty_like(weight).copy_(draw(weight.shape).bfloat16())


def train(optimizer, seeds, max_norm=None):
    for seed in seeds:
        give_gradients(optimizer, seed)
        if max_norm is not None:
            optimizer.grad_norm = torch.nn.utils.clip_grad_norm_(weights_in(optimizer), max_norm)
        optimizer.step()
    return optimizer


def assert_alike(ours, theirs, tolerance=2e-6):
    def tensors(optimizer):
        return [{"weight": x, **optimizer.state[x]} for x in weights_in(optimizer)]

    torch.testing.assert_close(
        *map(tensors, (ours, theirs)),
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
        check_device=False,
        equal_nan=True,
    )


@pytest.mark.parametrize("max_norm", [None, 30.0, 1e4])
def test_steps_and_clipping_over_two_groups(where, max_norm):
    def groups(dtype):
        first, *rest = weights_of(where, dtype)
        return [
            {"params": [first], "lr": 0.3, "betas": (0.0, 0.5), "maximize": True},
            {"params": rest},
        ]

    ours = train(AdamW(groups(torch.float32), **OPTIONS, max_grad_norm=max_norm), range(2))
    theirs = train(torch.optim.AdamW(groups(torch.float64), **OPTIONS), range(2), max_norm)
    assert_alike(ours, theirs)
    if max_norm:
        torch.testing.assert_close(ours.grad_norm, theirs.grad_norm.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_step_rounds_once(where, dtype):
    ours = train(AdamW(weights_of(where, dtype), **OPTIONS, max_grad_norm=90.0), [0])
    exact = train(torch.optim.AdamW(weights_of(where, torch.float64), **OPTIONS), [0], 90.0)
    for weight, expected in zip(weights_in(ours), weights_in(exact), strict=True):
        assert ours.state[weight]["exp_avg"].dtype == dtype
        rounding = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(weight.double(), expected, rtol=rounding, atol=1e-6)


def test_layouts_dtypes_and_more_weights_than_one_launch_lists(where):
    def weights():
        *many, flat, image, wide = weights_of(
            where, shapes=[(3,)] * ENTRIES_PER_LAUNCH + [(50,), (2, 3, 4, 5), (6, 6)]
        )
        image = image.contiguous(memory_format=torch.channels_last)
        odd = flat[1:], image, wide[:, ::2], wide.double(), wide.clone().T
        return [*many, *(torch.nn.Parameter(x.detach()) for x in odd)]

    ours, theirs = AdamW(weights(), max_grad_norm=2.0), torch.optim.AdamW(weights(), foreach=False)
    for optimizer in (ours, theirs):
        give_gradients(optimizer, 0)
        listed = weights_in(optimizer)
        listed[2].grad, listed[-1].grad = None, listed[-1].grad.contiguous()
    torch.nn.utils.clip_grad_norm_(weights_in(theirs), 2.0)
    ours.step(), theirs.step()
    assert_alike(ours, theirs)


def test_a_layout_that_changes_between_steps(where):
    def run(optimizer):
        (weight,) = weights_in(train(optimizer, [0]))
        weight.grad = weight.grad.T.contiguous().T
        optimizer.step()
        return optimizer

    new = partial(weights_of, where, shapes=[(4, 6)])
    assert_alike(run(AdamW(new())), run(torch.optim.AdamW(new(), foreach=False)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_gradient_that_is_not_finite_acts_as_in_pytorch(where, value, max_norm):
    ours = AdamW(weights_of(where, shapes=[(9,), (4,)]), max_grad_norm=max_norm)
    theirs = torch.optim.AdamW(weights_of(where, shapes=[(9,), (4,)]))
    for optimizer in (ours, theirs):
        give_gradients(optimizer, 0)
        weights_in(optimizer)[0].grad[3] = value
    if max_norm:
        torch.nn.utils.clip_grad_norm_(weights_in(theirs), max_norm)
    ours.step(), theirs.step()
    assert_alike(ours, theirs)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler_unscales_and_skips(where, unscales):
    def run(optimizer, clips):
        scaler, (weight,) = torch.amp.GradScaler(where), weights_in(optimizer)
        for factor in (1.0, torch.inf, 3.0):
            optimizer.zero_grad()
            scaler.scale((weight.square() * factor).sum()).backward()
            if clips or unscales:
                scaler.unscale_(optimizer)
            if clips:
                torch.nn.utils.clip_grad_norm_([weight], 10.0)
            scaler.step(optimizer), scaler.update()
        return optimizer

    new = partial(weights_of, where, shapes=[(21,)])
    ours = run(AdamW(new(), **OPTIONS, max_grad_norm=10.0), clips=False)
    assert_alike(ours, run(torch.optim.AdamW(new(), **OPTIONS), clips=True))
    assert ours.state[weights_in(ours)[0]]["step"] == 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_switches_both_ways_at_a_checkpoint(device, fused):
    plain = partial(torch.optim.AdamW, fused=fused)
    optimizer = train(plain(weights_of(device), **OPTIONS), [0])
    for seed, kind in ((1, partial(AdamW, max_grad_norm=1e9)), (2, plain)):
        stored, optimizer = copy.deepcopy(optimizer.state_dict()), kind(weights_in(optimizer))
        optimizer.load_state_dict(stored)
        train(optimizer, [seed])
    assert_alike(optimizer, train(plain(weights_of(device), **OPTIONS), range(3)))


def test_a_scheduler_a_closure_and_a_copy(device):
    def run(optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for seed in range(3):
            assert optimizer.step(lambda: give_gradients(optimizer, seed) or 7) == 7  # noqa: B023
            scheduler.step()
        return optimizer

    ours = copy.deepcopy(AdamW(weights_of(device), max_grad_norm=1e9))
    assert_alike(run(ours), run(torch.optim.AdamW(weights_of(device))))
    assert ours.grad_norm > 0


def test_a_step_raises_the_weights_version_and_leaves_the_gradients(where):
    optimizer = AdamW(weights_of(where, shapes=[(4,)]), max_grad_norm=1e-3)
    give_gradients(optimizer, 0)
    (weight,) = weights_in(optimizer)
    stale, grad = weight.square().sum(), weight.grad.clone()
    optimizer.step()
    assert_same(weight.grad, grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, -1.5), (torch.float16, 1.5), (torch.float16, 2.0**-20)]
)
def test_stochastic_rounding_is_unbiased_and_needs_no_seed(where, dtype, start):
    """Each step moves by a fifth of the spacing, which rounding to the nearest would lose."""
    spacing = max(torch.finfo(dtype).eps * abs(start) / 1.5, 2.0**-24)

    def run(device, seed):
        torch.manual_seed(seed)
        weights = [torch.full((2001,), start, dtype=dtype, device=device) for _ in range(2)]
        optimizer = AdamW(weights, spacing / 5, (0.0, 0.0), 0, 0, stochastic_rounding=True)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        weights[0].grad[0] = torch.nan
        optimizer.step(), optimizer.step()
        assert weights[0][0].isnan()
        return (start - torch.stack(weights)[:, 1:].double().cpu()) / spacing

    moves = run(where, 0)
    assert_same(moves, run(where, 1))
    shares = [(moves == count).double().mean().item() for count in range(3)]
    assert shares == pytest.approx([0.64, 0.32, 0.04], abs=0.025)
    assert (moves[0] == moves[1]).double().mean() < 0.6


def test_a_step_without_gradients_does_nothing():
    optimizer = AdamW(weights_of("cpu"), max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 0 and not optimizer.state
    before = copy.deepcopy(train(optimizer, [0]))
    optimizer.zero_grad(), optimizer.step(), optimizer.step()
    assert_alike(optimizer, before, 0)


def test_what_it_cannot_do_is_named():
    with pytest.raises(ValueError, match="max_grad_norm is -1"):
        AdamW(weights_of("cpu"), max_grad_norm=-1)
    with pytest.raises(ValueError, match="amsgrad is True"):
        train(AdamW([{"params": weights_of("cpu"), "amsgrad": True}]), [0])
    optimizer = train(AdamW(weights := weights_of("cpu")), [0])
    optimizer.state[weights[0]]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match="the shape of exp_avg is"):
        optimizer.step()
    weights[0].grad = weights[0].grad.to_sparse()
    with pytest.raises(ValueError, match="the layout of a gradient"):
        optimizer.step()


@pytest.mark.gpu
def test_a_graph_of_a_step_follows_its_learning_rate():
    """Capture fails at any host sync."""
    lr, options = (
        torch.tensor(0.5, device="cuda"),
        {"max_grad_norm": 1, "stochastic_rounding": True},
    )
    captured, eager = (AdamW(weights_of("cuda", torch.bfloat16), x, **options) for x in (lr, 0.5))
    give_gradients(captured, 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="first step"):
        lr.mul_(1), captured.step()
    for optimizer in (captured, eager):
        train(optimizer, [0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    lr.fill_(0.25)
    eager.param_groups[0]["lr"] = 0.25
    for _ in range(3):
        graph.replay(), eager.step()
    assert_alike(captured, eager, 0)
    assert_same(captured.grad_norm, eager.grad_norm)


@pytest.mark.gpu
def test_a_long_run_on_many_weights_follows_pytorchs():
    shapes = [(index * 37 % 900,) for index in range(1100)] + [(300, 1001)]
    ours = train(AdamW(weights_of("cuda", shapes=shapes), max_grad_norm=5.0), range(10))
    assert_alike(ours, train(torch.optim.AdamW(weights_of("cuda", shapes=shapes)), range(10), 5.0))


@pytest.mark.gpu
@pytest.mark.huge
def test_the_end_of_a_weight_of_four_billion_elements():
    weight = torch.ones(2**32 + 3, device="cuda", dtype=torch.bfloat16)
    weight.grad = torch.zeros_like(weight)
    weight.grad[-5:] = 2
    optimizer = AdamW([weight], lr=0.5, weight_decay=0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(20**0.5)
    assert weight[-6:].tolist() == [1, *[0.5] * 5] and weight[:-5].min() == 1
