"""Token mixers: the gated delta rule, Mamba-2, and the short convolution between two gates.

    x --sources--> mixed --convolution--> --scan--> --gated norm--> --output-->
              `--> the scan's rates ---------'           |
              `--> gate ---------------------------------'

The kernels read their operands where the projections have left them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_internals import are_transforms_active
from ..functional.delta_rule import gated_delta_rule
from . import linear
from .linear import AnyLinear, Linear

_ops = torch.ops.hopper
Operands = dict[str, Tensor]
"""By their role."""


class DeltaRule(NamedTuple):
    """Its operands are "mixed", "gate", "beta" and "decay"."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    qk_l2norm: bool
    beta_scale: float = 1.0

    def widths(self) -> list[int]:
        """Of the parts of "mixed"."""
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]

    def arguments(self, parts: Sequence[Tensor], operands: Operands, vectors: tuple) -> tuple:
        """`vectors` is the rates' logarithm and the bias of "decay". Without, that is the gate."""
        q, k, v = parts
        q, k = [x.unflatten(-1, (self.key_heads, self.key_dim)) for x in (q, k)]
        g, beta = operands["decay"], operands["beta"].sigmoid()
        if vectors:
            g = _rates(g, vectors, (0.0, math.inf), multiplies=True)[0]
        beta = beta if self.beta_scale == 1 else beta * self.beta_scale
        return q, k, v.unflatten(-1, (self.heads, self.value_dim)), g, beta

    def run(self, arguments: tuple, cu_seqlens: Tensor | None) -> Tensor:
        q, k, v, g, beta = arguments
        return gated_delta_rule(q, k, v, g, beta, None, cu_seqlens, qk_l2norm=self.qk_l2norm)


class Mamba2(NamedTuple):
    """Its operands are "mixed", "gate" and "step"."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    step_limits: tuple[float, float]

    def widths(self) -> list[int]:
        return [self.heads * self.head_dim] + [self.groups * self.state_dim] * 2

    def arguments(self, parts: Sequence[Tensor], operands: Operands, vectors: tuple) -> tuple:
        """`vectors` is the rates' logarithm, the bias of "step", and the weight of the skip."""
        x, b, c = parts
        b, c = [t.unflatten(-1, (self.groups, self.state_dim)) for t in (b, c)]
        dt, a = _rates(operands["step"], vectors, self.step_limits, multiplies=False)
        x = x.unflatten(-1, (self.heads, self.head_dim))
        return x, dt, a, b, c, vectors[2]

    def run(self, arguments: tuple, cu_seqlens: Tensor | None) -> Tensor:
        return _ops.mamba2_scan.default(*arguments, None, cu_seqlens)[0]


def _rates(x: Tensor, vectors: tuple, limits: tuple[float, float], multiplies: bool) -> tuple:
    options = {"low": float(limits[0]), "high": float(limits[1]), "multiplies": multiplies}
    return _ops._mixer_rates.default(x, vectors[1], vectors[0], **options)


class Source(NamedTuple):
    """Layers on the mixer's input. Their outputs, side by side, hold some of its operands."""

    layers: tuple[AnyLinear, ...]
    operands: tuple[tuple[str, int], ...]
    """Their roles and widths."""
    then: tuple[AnyLinear, ...] = ()
    """What their output goes through, as the second half of a low-rank projection."""
    head_parts: tuple[int, ...] = ()
    """Of one layer that gives head after head: the widths of the parts of each."""


class Convolution(NamedTuple):
    weight: Tensor
    """[channels, 1, taps]."""
    bias: Tensor | None
    activation: str
    is_masked: bool
    """Whether padding is zeroed in its output, as it is in the mixer's input."""


class GatedNorm(NamedTuple):
    weight: Tensor
    eps: float
    activation: str
    gate_first: bool
    groups: int


class Mixer(NamedTuple):
    sources: tuple[Source, ...]
    convolution: Convolution
    scan: DeltaRule | Mamba2 | None
    """Without one, "before" multiplies the convolution's input, and "gate" its output."""
    vectors: tuple[Tensor, ...]
    """The scan's parameters."""
    norm: GatedNorm | None
    output: AnyLinear


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask.unsqueeze(-1)).to(x.dtype)


def _part_after_part(tensor: Tensor, head_parts: tuple[int, ...], dim: int) -> Tensor:
    parts = tensor.unflatten(dim, (-1, sum(head_parts))).split(list(head_parts), dim + 1)
    return torch.cat([part.flatten(dim, dim + 1) for part in parts], dim)


def _reordered(layer: AnyLinear, head_parts: tuple[int, ...], x: Tensor) -> Tensor:
    """A weight's rows are fewer to move than its output's columns."""
    if not isinstance(layer, Linear) or linear.is_quantized(layer):
        return _part_after_part(linear.apply(layer, x), head_parts, 2)
    weight, bias, adapter, *settings = layer
    weight = _part_after_part(weight, head_parts, 0)
    bias = None if bias is None else _part_after_part(bias, head_parts, 0)
    if adapter is not None:
        up = _part_after_part(adapter.up, head_parts, 0)
        adapter = linear.Adapter(adapter.down, up, adapter.scale, adapter.dropout)
    return linear.apply(Linear(weight, bias, adapter, *settings), x)  # type: ignore[arg-type]


def _projected(source: Source, x: Tensor) -> Tensor:
    layers: Any = source.layers
    if source.head_parts:
        return _reordered(layers[0], source.head_parts, x)
    if len(layers) == 1:
        return linear.apply(layers[0], x)
    if linear.fit_one_op(layers):
        return linear.project(layers, x)
    return torch.cat([linear.apply(layer, x) for layer in layers], -1)


def _output_of(source: Source, x: Tensor) -> Tensor:
    joined = _projected(source, x)
    for layer in source.then:
        joined = linear.apply(layer, joined)
    return joined


def _operands_in(layout: Sequence[tuple[str, int]], joined: Tensor) -> Operands:
    roles, widths = zip(*layout, strict=True)
    return dict(
        zip(roles, joined.split(list(widths), -1) if len(widths) > 1 else [joined], strict=True)
    )


def operands_of(sources: tuple[Source, ...], x: Tensor) -> Operands:
    each = (_operands_in(source.operands, _output_of(source, x)) for source in sources)
    return {role: tensor for operands in each for role, tensor in operands.items()}


def convolution_input(operands: Operands) -> Tensor:
    return operands["before"] * operands["mixed"] if "before" in operands else operands["mixed"]


def gated_norm(norm: GatedNorm, x: Tensor, gate: Tensor) -> Tensor:
    weight, eps, activation, gate_first, groups = norm
    return _ops.gated_rms_norm.default(
        x, gate, weight, eps=eps, activation=activation, gate_first=gate_first, groups=groups
    )


def _convolved(convolution: Convolution, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    weight, bias, activation, _ = convolution
    tensors = x, weight.squeeze(1), bias, None, cu_seqlens
    return _ops.causal_conv1d.default(*tensors, activation=activation)[0]


class _ConvolveInParts(torch.autograd.Function):
    """Gives a source's operands, with the parts of the convolution in the place of "mixed".

    Its backward reads their gradients where they lie, and writes the source's as one tensor.
    """

    @staticmethod
    def forward(
        ctx: Any, joined: Tensor, weight: Tensor, bias: Any, cu_seqlens: Any, *settings: Any
    ) -> Any:
        layout, widths, activation = settings
        operands = _operands_in(layout, joined)
        first, x, pieces = list(operands).index("mixed"), operands["mixed"], [*operands.values()]
        ctx.save_for_backward(x, weight, bias, cu_seqlens)
        ctx.options = {"first": first, "activation": activation}
        out = _ops.causal_conv1d.default(x, weight, bias, None, cu_seqlens, activation=activation)[
            0
        ]
        return *pieces[:first], *out.split(widths, -1), *pieces[first + 1 :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        op = _ops._causal_conv1d_parts_backward.default
        return *op(*ctx.saved_tensors, list(grads), **ctx.options), None, None, None, None


def _scan_operands(
    mixer: Any, outputs: list[Tensor], cu_seqlens: Tensor | None
) -> tuple[Sequence[Tensor], Operands]:
    """The parts of the convolution's output, and the others."""
    (weight, bias, activation, _), widths, operands = mixer.convolution, mixer.scan.widths(), {}
    is_traced = torch.compiler.is_compiling() or are_transforms_active()
    for source, joined in zip(mixer.sources, outputs, strict=True):
        roles = [role for role, _ in source.operands]
        if "mixed" not in roles:
            operands.update(_operands_in(source.operands, joined))
        elif is_traced or linear.gemm_dtype(joined) != joined.dtype:
            operands.update(_operands_in(source.operands, joined))
            parts = _convolved(mixer.convolution, operands["mixed"], cu_seqlens).split(widths, -1)
        else:
            tensors, first = (joined, weight.squeeze(1), bias, cu_seqlens), roles.index("mixed")
            pieces = _ConvolveInParts.apply(*tensors, source.operands, widths, activation)
            parts = pieces[first : first + 3]
            others = *pieces[:first], *pieces[first + 3 :]
            operands.update(zip([x for x in roles if x != "mixed"], others, strict=True))
    return parts, operands


def _between_gates(
    mixer: Mixer, outputs: list[Tensor], mask: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    (weight, bias, activation, _), joined, operands = mixer.convolution, outputs[0], {}
    is_plain = mask is None and linear.gemm_dtype(joined) == joined.dtype
    if is_plain and len(outputs) == 1 and weight.shape[0] % 8 == 0:
        gate = [role for role, _ in mixer.sources[0].operands].index("gate")
        tensors = joined, weight.squeeze(1), bias, cu_seqlens
        return _ops._gated_conv1d.default(*tensors, gate=gate, activation=activation)
    for source, joined in zip(mixer.sources, outputs, strict=True):
        operands.update(_operands_in(source.operands, joined))
    mixed = _convolved(mixer.convolution, convolution_input(operands), cu_seqlens)
    return operands["gate"] * masked(mixed, mask)


def mix(mixer: Mixer, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """The input of the output's layer.

    Args:
        x: [batch, length, width].
        mask: [batch, length], zero for padding.
        cu_seqlens: of the documents in the flattened batch.
    """
    sources, convolution, scan, vectors, norm, _ = mixer
    x, mask = masked(linear.narrowed(x), mask), mask if convolution.is_masked else None
    outputs = [_output_of(source, x) for source in sources]
    if cu_seqlens is not None:
        outputs = [joined.flatten(0, 1) for joined in outputs]
        mask = None if mask is None else mask.flatten()
    if scan is None or norm is None:
        out = _between_gates(mixer, outputs, mask, cu_seqlens)
    else:
        parts, operands = _scan_operands(mixer, outputs, cu_seqlens)
        parts, gate = [masked(part, mask) for part in parts], operands["gate"]
        scanned = scan.run(scan.arguments(parts, operands, vectors), cu_seqlens)
        rows = *gate.shape[:-1], gate.shape[-1] // norm.weight.shape[0], norm.weight.shape[0]
        out = gated_norm(norm, scanned.view(rows), gate.view(rows)).flatten(-2)
    return out if cu_seqlens is None else out.unflatten(0, x.shape[:2])


def run_mixer(
    mixer: Mixer, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor]:
    return (linear.apply(mixer.output, mix(mixer, x, mask, cu_seqlens)),)
