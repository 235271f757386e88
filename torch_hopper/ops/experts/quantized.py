"""`moe` on quantised weights. Each weight's argument is its data."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import refuse
from ..gemm.fp8_linear import saves_of
from ..quantized import launch as kernels
from ..quantized.quantized import Dequantize
from ..quantized.steps import Widen
from ..quantized.weights import Quantized
from .launch import HalfSteps
from .layer import OPTIONS, TENSORS, Layer, checked_options
from .moe import PublicMoe, flattened
from .private import TRANSPOSES, Moe, MoeBackward

_SCALES = f"Tensor scale_in, Tensor scale_out, *, str format, {OPTIONS}"


class QuantizedSteps(HalfSteps):
    """Few rows widen the weights in registers. Otherwise one at a time is widened, for its GEMM."""

    def dense(self, weight: Any) -> Tensor:
        return Widen([weight], self.layer.source.dtype).launch()

    def forward(self, out: Tensor, saved: Tensor | None) -> None:
        layer: Any = self.layer
        routes, weights = self.routes, (layer.weight_in, layer.weight_out)
        first, second = (kernels.plan_for(routes.count, out.dtype, weight) for weight in weights)
        if first is None or second is None:
            return super().forward(out, saved)
        routes.sort()
        preact = self.new_rows(self.inner) if saved is None else saved
        rows = routes.dispatch(layer.source, "none").data
        kernels.multiply(first, preact, rows, layer.weight_in, layer.bias_in, ends=routes.ends)
        hidden = self.activated(preact)
        kernels.multiply(second, rows, hidden, layer.weight_out, layer.bias_out, ends=routes.ends)
        routes.combine(rows, layer.weights, out)


def _with_scales(layer: Any, scales: Any, format: str) -> tuple:
    """The arguments, with a `Quantized` in the place of each weight."""
    source, *data = layer[:3]
    weights = [Quantized(format, *pair) for pair in zip(data, scales, strict=True)]
    for side, weight in zip(("in", "out"), weights, strict=True):
        weight.check(source.device, 3, (f"weight_{side}", f"scale_{side}"))
    return source, *weights, *layer[3:]


class _WithScales:
    layer: Layer
    steps = QuantizedSteps

    def __init__(self, *args: Any, format: str, **options: Any) -> None:
        super().__init__(*_with_scales(args[:-2], args[-2:], format), **options)

    def reference(self) -> tuple:
        layer: Any = self.layer
        weight_in, weight_out = (Widen([x], layer.source.dtype).reference() for x in layer[1:3])
        self.layer = layer._replace(weight_in=weight_in, weight_out=weight_out)
        return super().reference()  # type: ignore[misc]


class QuantizedMoe(
    _WithScales,
    Moe,
    schema=f"_quantized_moe({TENSORS.format('')}, bool saves, {_SCALES})"
    f" -> (Tensor out, Tensor routing, Tensor? preact, {TRANSPOSES})",
):
    pass


class QuantizedMoeBackward(
    _WithScales,
    MoeBackward,
    schema=f"_quantized_moe_backward({TENSORS.format('')}, Tensor routing, Tensor preact,"
    f" {TRANSPOSES}, Tensor grad_out, int[] needs, {_SCALES}) -> ({', '.join(['Tensor?'] * 7)})",
):
    pass


def quantized_moe(layer: Layer, scales: Any, format: str, **options: Any) -> Tensor:
    """Brings the arguments into the form that the private op takes."""
    source, device = layer.source, layer.source.device.type
    if options["fp8_recipe"] is not None:
        refuse("fp8_recipe", repr(options["fp8_recipe"]), "None beside quantised weights")
    if any(scale is None for scale in scales):
        refuse("scale_in or scale_out", None, f"a tensor, as the format is {format!r}")
    if torch.is_autocast_enabled(device) and source.dtype != torch.float64:
        source = source.to(torch.get_autocast_dtype(device))
    data = {name: getattr(layer, name).detach() for name in ("weight_in", "weight_out")}
    layer, scales = layer._replace(source=source, **data), [scale.detach() for scale in scales]
    checked = Layer(*_with_scales(layer, scales, format))
    checked.check(checked_options(**options)[0])
    if any(size % 8 or not size for size in checked.weight_out.shape[1:]):  # which `moe` pads
        pairs = zip(data.values(), scales, strict=True)
        weights = (Dequantize.op(*pair, format=format, out_dtype=source.dtype) for pair in pairs)
        return PublicMoe.op(source, *weights, *layer[3:], **options)
    flat = flattened(layer)
    out = QuantizedMoe.op(*flat, saves_of(*flat), *scales, format=format, **options)[0]
    return out if source.dim() == 2 else out.view(source.shape)
