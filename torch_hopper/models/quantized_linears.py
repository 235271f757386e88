"""bitsandbytes' 4-bit linear layers, and those of transformers' fp8 checkpoints.

They compute with library code that no trial can run. So a layer is known by its class, and that
class must still have the library's own code.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_internals import PARAMETERS
from ..blocks import linear
from ..blocks.quantized import QuantizedWeight
from ..recognition.attributes import home_of, original_class
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.verdicts import Unsuitable
from ..specs.base import ceil_div
from ..specs.quantized.formats import FORMATS, NESTED_GROUP
from .parameters import Fetch, attribute_of, guard_places

FP8_HOME = "transformers.integrations.finegrained_fp8"
_NF4_PATHS = "data", "quant_state.absmax"
_NESTED_PATHS = "quant_state.state2.code", "quant_state.state2.absmax", "quant_state.offset"


class Layout(NamedTuple):
    """How a layer stores its weight. The first three are those of `QuantizedWeight`."""

    format: str
    shape: tuple[int, int]
    dtype: torch.dtype | None
    sources: tuple[tuple[str, str], ...]
    """For each of its tensors, a parameter's name and the attributes that lead on from there."""
    bias_path: str = ""


def _nf4_layout(parameters: dict[str, Any], dtype: torch.dtype | None) -> Layout:
    weight: Any = parameters.get("weight")
    if (state := getattr(weight, "quant_state", None)) is None:
        raise Unsuitable("its weight is not quantised yet; it is taken once it is on its device")
    if state.quant_type != "nf4":
        raise Unsuitable(f"no kernel reads {state.quant_type}; quantise it to nf4")
    if weight.dtype != torch.uint8 or type(weight.data) is not Tensor:
        raise Unsuitable(f"its codes are stored as {weight.dtype}, and not as plain bytes")
    if getattr(state, "packing_format_for_cpu", False):
        raise Unsuitable("its codes have been rearranged for the CPU")
    if len(state.shape) != 2 or state.shape[1] % state.blocksize or 0 in state.shape:
        raise Unsuitable(f"its rows are not whole blocks of {state.blocksize}")
    scales = (
        (state.state2.absmax, state.state2.code, state.offset) if state.nested else [state.absmax]
    )
    is_usual = all(getattr(x, "dtype", None) == torch.float32 for x in scales)
    if not is_usual or (state.nested and state.state2.blocksize != NESTED_GROUP):
        raise Unsuitable("its scales are not stored as bitsandbytes makes them")
    if dtype == torch.float32 and weight.is_cuda:
        raise Unsuitable("it computes in fp32; set bnb_4bit_compute_dtype to a 16-bit dtype")
    paths = _NF4_PATHS + _NESTED_PATHS * state.nested
    return Layout("nf4", tuple(state.shape), dtype, tuple(("weight", path) for path in paths))


def check_fp8(data: Any, scale: Any) -> None:
    """For a linear layer's weight, or for those of experts."""
    if not all(isinstance(x, Tensor) and linear.is_plain(x) for x in (data, scale)):
        raise Unsuitable("its weight is no plain parameter")
    if data.dtype != torch.float8_e4m3fn or not scale.is_floating_point():
        raise Unsuitable(f"its weight is {data.dtype} with scales of {scale.dtype}")
    blocks = (ceil_div(size, FORMATS["e4m3"].group_rows) for size in data.shape[-2:])
    if scale.shape != (*data.shape[:-2], *blocks):
        raise Unsuitable("its scales are not those of blocks of 128 x 128")


def check_fp8_settings(module: nn.Module, guard: Guard) -> None:
    if tuple(guard.read(module, "block_size") or ()) != (128, 128):
        raise Unsuitable("its scales are not those of blocks of 128 x 128")
    if guard.read(module, "activation_scheme") != "dynamic":
        raise Unsuitable("it clips its input at a static scale")


def _fp8_layout(parameters: dict[str, Any]) -> Layout:
    """Its parameters may ask for gradients, and never get one."""
    names = "weight", "weight_scale_inv"
    check_fp8(*map(parameters.get, names))
    sources = tuple((name, "data") for name in names)
    return Layout("e4m3", tuple(parameters["weight"].shape), None, sources, "data")


class _Probe:
    """A guard reads `found` at every call. It holds no weight, so a replaced one is freed."""

    def __init__(self, find: Callable, *arguments: Any) -> None:
        self._find, self._arguments = find, arguments

    @property
    def found(self) -> Any:
        try:
            return self._find(*self._arguments)
        except Unsuitable as reason:
            return str(reason)


def probed(guard: Guard, find: Callable, module: nn.Module, *arguments: Any) -> Any:
    """`find(parameters, *arguments)`, which may look at the tensors, and gives no string."""
    found = guard.attribute(
        _Probe(find, guard.entry(vars(module), PARAMETERS), *arguments), "found"
    )
    if isinstance(found, str):
        raise Unsuitable(found)
    return found


def library_class(module: nn.Module, home: str, name: str) -> Any:
    """That class, if the module is an instance of it."""
    kind = getattr(sys.modules.get(home), name, None)
    return kind if kind is not None and isinstance(module, kind) else None


def check_code(module: nn.Module, kind: type, guard: Guard, library: str, *called: Any) -> None:
    """It runs `kind.forward`. That and each (owner, name) in `called` are still the library's."""
    forward = guard.attribute(original_class(module), "forward")
    if forward is not guard.attribute(kind, "forward"):
        raise Unsuitable(
            f"{type(module).__name__} is a class of its own, which may compute otherwise"
        )
    functions = forward, *(guard.attribute(*place) for place in called)
    if not all(home_of(function).startswith(library) for function in functions):
        raise Unsuitable(f"the code of {kind.__name__} has been patched")


def _classes(module: nn.Module) -> tuple[Any, Any]:
    nf4 = library_class(module, "bitsandbytes.nn.modules", "Linear4bit")
    return nf4, library_class(module, FP8_HOME, "FP8Linear")


def is_candidate(module: nn.Module) -> bool:
    return any(_classes(module))


def layout_of(module: nn.Module, guard: Guard) -> Layout:
    """As it is now, or `Unsuitable`."""
    nf4, fp8 = _classes(module)
    guard_places(module, guard, "bias")
    if nf4:
        check_code(
            module, nf4, guard, "bitsandbytes.", (sys.modules["bitsandbytes"], "matmul_4bit")
        )
        return probed(guard, _nf4_layout, module, guard.read(module, "compute_dtype"))
    check_code(module, fp8, guard, FP8_HOME, (sys.modules[FP8_HOME], "fp8_linear"))
    check_fp8_settings(module, guard)
    return probed(guard, _fp8_layout, module)


def unless_unsuitable(find: Callable, module: nn.Module, guard: Guard) -> Any:
    try:
        return find(module, guard)
    except Unsuitable:
        return None


def describe(module: nn.Module, guard: Guard) -> Layout | None:
    return unless_unsuitable(layout_of, module, guard)


def parameters_of(module: nn.Module, layout: Layout, fetch: Fetch = getattr) -> tuple[Any, Any]:
    """The weight and the bias of its block."""
    tensors = [attribute_of(fetch(module, name), path) for name, path in layout.sources]
    weight = QuantizedWeight(layout.format, layout.shape, layout.dtype, *tensors)
    return weight, attribute_of(fetch(module, "bias"), layout.bias_path)


class FusedQuantizedLinear(nn.Module):
    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        is_usual = len(args) == 1 and not keywords and linear.is_plain(args[0])
        layout = bound(self, describe) if is_usual else None
        if layout is None or not (layout.dtype or linear.gemm_dtype(args[0])):
            return super().forward(*args, **keywords)
        return linear.project([linear.Linear(*parameters_of(self, layout))], args[0])
