"""Runs the kernels that apply or differentiate an activation."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.launching import address, as_matrix, dtype_name, launch
from ...specs.gemm import parts
from ...specs.gemm.kernels import Activate, ActivationGradient, Problem
from ...specs.gemm.parts import GATED, Matrix
from .launch import Operands
from .matrices import Matrices, as_halves, new_output, padded_width, trimmed


def _halves_in(activation: str) -> int:
    return 2 if activation in GATED else 1


def _halves_first(preact: Tensor, width: int) -> Tensor:
    return as_matrix(preact).unflatten(-1, (-1, width)).transpose(0, 1)


def _new_halves(like: Tensor, halves: int, width: int) -> tuple[Tensor, Matrix]:
    """Rows of `halves` runs of a padded `width`."""
    padded = padded_width(width, like.dtype)
    tensor, size = like.new_empty((*like.shape[:-1], halves * padded)), padded * like.itemsize
    return tensor, Matrix(address(tensor), halves * size, half_stride=size)


def _trimmed_halves(tensor: Tensor, halves: int, width: int) -> Tensor:
    if tensor.shape[-1] == halves * width:
        return tensor
    return trimmed(tensor.unflatten(-1, (halves, -1)), width).flatten(-2)


def layer_operands(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    second: Tensor | None = None,
    transposed: bool | None = None,
) -> tuple[Operands, parts.Bias]:
    """Of the GEMM before an activation. `transposed` demands that layout of both operands."""
    if activation not in GATED:
        operands = Operands(source, weight, -1, (transposed, transposed))
        return operands, operands.bias(bias)
    weight = weight.unflatten(0, (2, -1)) if second is None else weight
    operands = Operands(source, weight, -1, (transposed, False))
    dtype, matrix = operands.b.dtype, operands.b.matrix
    operands.b = (
        parts.GatedLoader(dtype, matrix=as_halves(matrix))
        if second is None
        else parts.PairedLoader(dtype, matrix=matrix, second=operands.inputs.dense_in(second))
    )
    operands.problem = operands.problem._replace(batches=1)
    added = operands.bias(None if bias is None else bias.unflatten(0, (2, -1)))
    return operands, replace(added, vectors=as_halves(added.vectors))


def linear_act(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    saves: bool,
    second: Tensor | None = None,
    low_rank: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor | None]:
    """With `second`, `weight` is only the gate's half."""
    operands, added = layer_operands(as_matrix(source), weight, bias, activation, second)
    halves, width = _halves_in(activation), operands.problem.n
    saved, matrix = _new_halves(source, halves, width) if saves else (None, Matrix())
    steps = operands.low_rank(low_rank)
    steps += added, parts.SavePreact(matrix=matrix), parts.Activation(activation)
    out = operands.compute(steps, source.shape[:-1], source.dtype)
    return out, None if saved is None else _trimmed_halves(saved, halves, width)


def activate(preact: Tensor, activation: str) -> Tensor:
    inputs, width = Matrices(), preact.shape[-1] // _halves_in(activation)
    out, matrix = _new_halves(preact, 1, width)
    spec = Activate(
        dtype_name(preact.dtype, HALVES),
        activation,
        problem=Problem(preact.numel() // preact.shape[-1], width),
        out=matrix,
        preact=as_halves(inputs.whole_vectors(_halves_first(preact, width))),
    )
    launch(spec, preact.device)
    return trimmed(out, width)


def activation_backward(grad_out: Tensor, saved: Tensor, activation: str) -> Tensor:
    inputs, width, halves = Matrices(), grad_out.shape[-1], _halves_in(activation)
    gradient, matrix = _new_halves(saved, halves, width)
    spec = ActivationGradient(
        dtype_name(saved.dtype, HALVES),
        activation,
        problem=Problem(saved.numel() // saved.shape[-1], width),
        out=matrix,
        grad_out=inputs.whole_vectors(as_matrix(grad_out)),
        preact=as_halves(inputs.whole_vectors(_halves_first(saved, width))),
    )
    launch(spec, saved.device)
    return _trimmed_halves(gradient, halves, width)


def backward_through_activation(
    grad_out: Tensor, weight: Tensor, saved: Tensor, activation: str, low_rank: Sequence[Tensor]
) -> Tensor:
    """It has one layout, which keeps the variants few."""
    operands = Operands(as_matrix(grad_out), weight, transposed=(False, True))
    width, results = weight.shape[1], _halves_in(activation) + 1
    halves = _halves_first(saved, width)
    out = new_output(saved, (*saved.shape[:-1], results), width, saved.dtype)
    size = out.shape[-1] * out.itemsize
    step = parts.ActivationBackward(
        dtype_name(saved.dtype),
        activation,
        matrix=Matrix(address(out), results * size, half_stride=size),
        preact=as_halves(operands.inputs.dense_in(halves)),
    )
    operands.run(*operands.low_rank(low_rank), step)
    return trimmed(out, width)
