"""`moe`, which brings its arguments into the form that the private op takes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...reference.experts import Activation
from ...runtime.autocast import Autocast
from ...runtime.checks import FLOATS, check_tensor
from ...runtime.declarations import Composite
from ...runtime.launching import as_matrix, pad_hidden, round_up, trimmed
from ...specs.gemm.parts import GATED
from ..gemm.fp8_linear import saves_of
from .layer import OPTIONS, TENSORS, Layer, checked_options
from .private import Moe


def _padded(layer: Layer, activation: Activation, multiple: int) -> Layer:
    """With both widths in whole vectors. Every activation leaves zeros as they are."""
    more_width, more_hidden = (
        round_up(max(n, 1), multiple) - n for n in layer.weight_out.shape[1:]
    )
    if not (more_width or more_hidden):
        return layer
    halves = 1 + (activation.name in GATED)
    runs, more_inner = (
        (1, halves * more_hidden) if activation.interleaved else (halves, more_hidden)
    )
    inner = partial(pad_hidden, dim=1, halves=runs, more=more_inner)
    return layer._replace(
        source=F.pad(layer.source, (0, more_width)),
        weight_in=F.pad(inner(layer.weight_in), (0, more_width)),
        weight_out=F.pad(layer.weight_out, (0, more_hidden, 0, more_width)),
        bias_in=None if layer.bias_in is None else inner(layer.bias_in),
        bias_out=None if layer.bias_out is None else F.pad(layer.bias_out, (0, more_width)),
    )


def flattened(layer: Layer) -> Layer:
    """With a row for each token, and wide weights of its slots."""
    wide = torch.promote_types(layer.source.dtype, torch.float32)
    return layer._replace(
        source=as_matrix(layer.source),
        indices=as_matrix(layer.indices),
        weights=as_matrix(layer.weights).to(wide),
    )


def moe(*tensors: Any, **options: Any) -> Tensor:
    layer, (activation, recipe) = Layer(*tensors), checked_options(**options)
    layer.check(activation)
    source = layer.source
    if recipe:
        check_tensor("input", source, source.device, FLOATS)
    padded = _padded(flattened(layer), activation, 16 if recipe else 8)
    out = trimmed(Moe.op(*padded, saves_of(*layer), **options)[0], source.shape[-1])
    return out if source.dim() == 2 else out.view(source.shape)


class PublicMoe(Composite, schema=f"moe({TENSORS.format('=None')}, *, {OPTIONS}) -> Tensor"):
    autocast = Autocast(("input", "weight_in", "weight_out"))
    decompose = moe
