"""Argument checks. An error names the argument, its value and what is accepted."""

import math
from collections.abc import Collection, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..specs.gemm.kernels import MAX_SIZE

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_REFERENCE_FLOATS = (*FLOATS, torch.float64)


def refuse(name: str, value: object, accepted: str) -> NoReturn:
    raise ValueError(f"torch_hopper: {name} is {value}, but must be {accepted}")


def floats_on(device: torch.device, on_gpu: tuple[torch.dtype, ...]) -> tuple[torch.dtype, ...]:
    """Off the GPU, wider types are taken too, for `gradcheck`."""
    return on_gpu if device.type == "cuda" else _REFERENCE_FLOATS


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        refuse(name, repr(value), " or ".join(map(repr, choices)))


def check_finite(name: str, value: float, at_least: float = -math.inf) -> None:
    if not (math.isfinite(value) and value >= at_least):
        refuse(
            name, value, "finite" if at_least == -math.inf else f"finite and at least {at_least}"
        )


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size > MAX_SIZE:
            refuse(name, size, f"at most {MAX_SIZE}")


def check_tensor(
    name: str,
    tensor: Tensor,
    device: torch.device,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int] | None = None,
) -> None:
    if tensor.device != device:
        refuse(f"the device of {name}", tensor.device, f"{device}, as for the first argument")
    if tensor.dtype not in dtypes:
        check_choice(f"the dtype of {name}", tensor.dtype, dtypes)
    if shape is not None and tensor.shape != shape:
        refuse_shape(name, tensor, str(list(shape)))


def refuse_shape(name: str, tensor: Tensor, accepted: str) -> NoReturn:
    refuse(f"the shape of {name}", list(tensor.shape), accepted)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == full or size == 1 for size, full in pairs)
