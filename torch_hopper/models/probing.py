"""Models that share a block's structure need not share its arithmetic, so each block is tried.

Its children are replaced by cheap maps, which differ from each other and commute with nothing. So
a trial reads no weight, and works as well on the meta device.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.adoption import Unsuitable, check_forward

Map = Callable[[Tensor], Tensor]
_RANK = 4
ROW_SIZES = 1.0, 30.0, 0.05, 3e3, 2.0
"""Clamps and caps show only in large values, and an activation's shape only in small ones."""


@contextmanager
def trying() -> Iterator[None]:
    """Whatever a block's code raises on the samples is a reason to leave it alone."""
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Unsuitable:
            raise
        except Exception as error:
            raise Unsuitable(f"it fails on sample inputs, with {error!r}") from error


def sample_rows(width: int) -> Tensor:
    sizes = torch.tensor(ROW_SIZES, dtype=torch.float64)
    return torch.randn(1, len(sizes), width, dtype=torch.float64) * sizes[:, None]


def linear_map(in_features: int, out_features: int) -> Map:
    left, right = (torch.randn(_RANK, size).double() for size in (in_features, out_features))
    return lambda x: x.double() @ left.T @ right * (in_features * _RANK) ** -0.5


def norm_map(shape: Collection[int]) -> Map:
    weight = 100 * torch.randn(tuple(shape)).double()
    return lambda x: x * weight / (1 + x.norm(dim=-1, keepdim=True))


def stand_in(module: nn.Module, **replaced: Any) -> Any:
    """In training mode, with the module's plain attributes, but only these children and tensors."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    plain = {name: value for name, value in vars(module).items() if name not in vars(twin)}
    vars(twin).update(plain, gradient_checkpointing=False, **replaced)
    return twin


def agree(actual: Any, expected: Tensor) -> bool:
    """Row by row, and up to fp32's rounding, through which some blocks go."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=-1) <= 3e-6 * expected.norm(dim=-1)).all())


def check_block(
    module: nn.Module, arguments: Collection[str], tensors: Collection[str] = ()
) -> None:
    """Its forward's first argument is its input, and it names no others than `arguments`."""
    check_forward(module)
    _, _, *others = inspect.signature(type(module).forward).parameters.values()
    for other in others:
        if other.kind is not other.VAR_KEYWORD and other.name not in arguments:
            raise Unsuitable(f"its forward also takes {other.name}")
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if name not in tensors:
            raise Unsuitable(f"it holds a tensor of its own, {name}")


def is_linear(module: nn.Module) -> bool:
    """Adapters' wrappers and quantised layers have these too."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")
