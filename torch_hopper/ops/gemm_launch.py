"""Runs matrix products on Hopper."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ..specs import gemm as specs
from ..specs import gemm_rules as rules
from ..specs.gemm import Fusion, Gemm, Matrix, Problem, Raster, Scales
from .checks import HALVES
from .hardware import processors
from .launching import anchor, dtype_name, launch, trimmed
from .matrices import ABSENT, Matrices, describe, padded_width

_OPERAND_DTYPES = (*HALVES, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)
_NO_SCALES = Scales(), Scales()
_NO_TABLE = (0,)


@cache
def _spec(a: torch.dtype, b: torch.dtype, out: torch.dtype, *options: object) -> Gemm:
    dtypes = dtype_name(a, _OPERAND_DTYPES), dtype_name(b, _OPERAND_DTYPES), dtype_name(out)
    return Gemm(*dtypes, *options)  # type: ignore[arg-type]


def new_output(like: Tensor, sizes: Sequence[int], width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((*sizes, padded_width(width, dtype)), dtype=dtype)


def rows_of(output: Tensor, rows: int) -> Matrix:
    """A contiguous tensor as batches of `rows` rows."""
    stride = output.shape[-1] * output.itemsize
    return Matrix(output.data_ptr(), stride, rows * stride)


class Product:
    """Collects one product's inputs, and then runs it."""

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        b_depth: int = -2,
        grouping: str = "none",
        gated: bool = False,
        row_major: bool = False,
    ) -> None:
        """`b_depth` is the dimension of b that is summed over: -1 for a linear layer's weight.

        With `row_major`, operands in another layout are copied, which keeps the variants few.
        """
        self._inputs = inputs = Matrices()
        self._like, self._b_dtype, self._grouping = a, b.dtype, grouping
        self.m, self.k = a.shape[-2:]
        self.n = b.shape[-3 - b_depth]
        self.batches = (
            1 if gated else max(len(a) if a.dim() == 3 else 1, len(b) if b.dim() == 3 else 1)
        )
        # A group may start anywhere, so the dimension that is divided cannot be the dense one.
        if grouping == "depth":
            self._a, self._b = (inputs.dense_in(a, -2), True), (inputs.dense_in(b), True)
        elif row_major:
            self._a, self._b = (inputs.dense_in(a), False), (inputs.dense_in(b), b_depth == -2)
        else:
            is_8_bit = a.itemsize == 1
            self._a = (
                (inputs.dense_in(a), False)
                if is_8_bit or grouping == "rows"
                else inputs.as_it_lies(a, -1)
            )
            self._b = (
                (inputs.dense_in(b, b_depth), False)
                if is_8_bit or gated
                else inputs.as_it_lies(b, b_depth)
            )
        self.extra, self._bias, self.scales = ABSENT, ABSENT, _NO_SCALES
        self.alpha, self._beta, self.offsets = 1.0, 0.0, 0
        self._addend_is_float32 = self._bias_is_float32 = False

    def add_bias(self, bias: Tensor | None) -> None:
        if bias is not None:
            bias = bias if bias.dtype == self._like.dtype else bias.float()
            self._bias, self._bias_is_float32 = (
                self._inputs.vectors(bias),
                bias.dtype == torch.float32,
            )

    def add(self, addend: Tensor | None, beta: float) -> None:
        if addend is not None and beta != 0:
            self._addend = addend if addend.dtype == self._like.dtype else addend.float()
            self.extra, self._beta = self._inputs.dense_in(self._addend), beta
            self._addend_is_float32 = self._addend.dtype == torch.float32

    def vector(self, tensor: Tensor) -> int:
        return self._inputs.vectors(tensor).address

    def dense_scales(self, scales: Tensor, size: int) -> Scales:
        """`scales` is [blocks of K, size], or has 1 in the place of either."""
        matrix = self._inputs.whole_vectors(scales.expand(-1, size))
        return Scales(matrix.address, 1, matrix.stride // 4)

    def compute(
        self,
        sizes: Sequence[int],
        dtype: torch.dtype,
        activation: str = "none",
        scaling: str = "none",
    ) -> Tensor:
        """A new tensor of `sizes` and then the output's width."""
        out = new_output(self._like, sizes, self.n, dtype)
        self.compute_into(rows_of(out, self.m), dtype, activation, scaling)
        return trimmed(out, self.n)

    def compute_into(self, out: Matrix, dtype: torch.dtype, *variant: str) -> None:
        """Its rows must have room for a multiple of four columns.

        `variant` holds the spec's fields from `activation` on.
        """
        (a, a_transposed), (b, b_transposed), device = self._a, self._b, self._like.device
        options = a_transposed, b_transposed, self._grouping, *variant
        wanted = _spec(self._like.dtype, self._b_dtype, dtype, *options)
        problem = Problem(self.m, self.n, self.k, self.batches)
        spec, raster = rules.choose(wanted, problem, processors(device))
        fusion = (
            self.alpha,
            self._beta,
            int(self._addend_is_float32),
            int(self._bias_is_float32),
            self.offsets,
        )
        target = out
        if raster.splits > 1:
            parts = new_output(
                self._like, (self.batches, raster.splits, self.m), self.n, torch.float32
            )
            target = rows_of(parts, self.m)
        scalars = a, b, target, self.extra, self._bias, problem, raster, fusion, *self.scales
        launch(spec, anchor(device), scalars, _NO_TABLE)
        if raster.splits > 1:
            sizes = self.m, self.n, raster.splits, self.batches
            launch(specs.SplitSum(wanted.out_dtype), anchor(device), (target, out), sizes)


def accumulate(c: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> None:
    if c.stride(-1) != 1 and c.stride(-2) == 1:
        c, a, b = c.mT, b.mT, a.mT
    product = Product(a, b)
    product.alpha = alpha
    product.add(c, beta)
    # TMA and the sum of split parts write whole vectors.
    if product.n == padded_width(product.n, c.dtype) and (in_place := describe(c)):
        product.compute_into(in_place, c.dtype)
    else:
        c.copy_(product.compute(c.shape[:-1], c.dtype))


def linear_act(
    source: Tensor, weight: Tensor, bias: Tensor | None, activation: str, saves: bool
) -> tuple[Tensor, Tensor | None]:
    sizes, halves = source.shape[:-1], 2 if activation in specs.GATED else 1
    if halves == 2:
        weight, bias = (
            weight.unflatten(0, (2, -1)),
            None if bias is None else bias.unflatten(0, (2, -1)),
        )
    product = Product(as_matrix(source), weight, b_depth=-1, gated=halves == 2)
    product.add_bias(bias)
    if not saves:
        return product.compute(sizes, source.dtype, activation), None
    saved = _new_halves(source, halves, product.n)
    product.extra = _halves_of(saved, halves)
    return product.compute(sizes, source.dtype, activation), _trimmed_halves(
        saved, halves, product.n
    )


def as_matrix(tensor: Tensor) -> Tensor:
    return (
        tensor
        if tensor.dim() == 2
        else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    )


def _new_halves(like: Tensor, halves: int, width: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], halves * padded_width(width, like.dtype)))


def _halves_of(tensor: Tensor, halves: int) -> Matrix:
    """The halves of a contiguous tensor's rows, as batches."""
    stride = tensor.shape[-1] * tensor.itemsize
    return Matrix(tensor.data_ptr(), stride, stride // halves)


def _halves_as_batches(saved: Tensor, width: int) -> Tensor:
    return as_matrix(saved).unflatten(-1, (-1, width)).transpose(0, 1)


def _trimmed_halves(tensor: Tensor, halves: int, width: int) -> Tensor:
    if tensor.shape[-1] == halves * width:
        return tensor
    return torch.cat([half[..., :width] for half in tensor.chunk(halves, -1)], -1)


def activation_backward(grad_out: Tensor, saved: Tensor, activation: str) -> Tensor:
    inputs, width, halves = Matrices(), grad_out.shape[-1], 2 if activation in specs.GATED else 1
    gradient, rows = _new_halves(saved, halves, width), saved.numel() // saved.shape[-1]
    sources = as_matrix(grad_out), _halves_as_batches(saved, width)
    matrices = *map(inputs.whole_vectors, sources), _halves_of(gradient, halves)
    spec = specs.ActivationGradient(dtype_name(saved.dtype, HALVES), activation)
    launch(spec, anchor(saved.device), matrices, (rows, width, 0, 1))
    return _trimmed_halves(gradient, halves, width)


def backward_through_activation(
    grad_out: Tensor, weight: Tensor, saved: Tensor, activation: str
) -> Tensor:
    inputs, width = Matrices(), weight.shape[1]
    halves = _halves_as_batches(saved, width)
    product = Product(as_matrix(grad_out), weight, row_major=True)
    product.extra, parts = inputs.dense_in(halves), len(halves) + 1
    out = new_output(saved, (*saved.shape[:-1], parts), width, saved.dtype)
    target = _halves_of(out.flatten(-2), parts)
    product.compute_into(target, saved.dtype, "none", "none", activation)
    return trimmed(out, width)


def grouped(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    offsets, by_rows = offsets.contiguous(), b.dim() == 3
    product = Product(a, b, grouping="rows" if by_rows else "depth")
    product.offsets, product.batches = offsets.data_ptr(), len(offsets)
    product.add_bias(bias)
    return product.compute((product.m,) if by_rows else (product.batches, product.m), dtype)


def listed(pairs: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """One launch for each layout, and for each `LIST_CAPACITY` products."""
    inputs, tables, outputs = Matrices(), defaultdict(list), []
    for a, b in pairs:
        (m, k), n = a.shape, b.shape[1]
        out = new_output(a, (m,), n, dtype)
        outputs.append((out, n))
        if m * n * k == 0:
            out.zero_()
            continue
        (left, a_transposed), (right, b_transposed) = (
            inputs.as_it_lies(a, -1),
            inputs.as_it_lies(b, -2),
        )
        entry = *left[:2], *right[:2], out.data_ptr(), out.shape[1] * out.itemsize, m + (n << 32), k
        tables[a_transposed, b_transposed].append(entry)
    like = pairs[0][0]
    blocks = processors(like.device)
    workspace = like.new_empty(blocks * specs.LIST_WORKSPACE_BYTES, dtype=torch.uint8)
    for layout, entries in tables.items():
        entries.sort(key=lambda entry: -entry[-1])  # long tiles first
        for first in range(0, len(entries), specs.LIST_CAPACITY):
            part = entries[first : first + specs.LIST_CAPACITY]
            table = [word for entry in part for word in entry]
            table += [0] * (len(part[0]) * (specs.LIST_CAPACITY - len(part)))
            # The descriptors are only templates. Each tile gets its own address and sizes.
            template, sizes = (workspace.data_ptr(), 2**20, 0), (2**18, 2**18, 2**18, len(part))
            raster, fusion = Raster(blocks, 1, 1, 8, 0, 1), Fusion(offsets=template[0])
            scalars = (
                template,
                template,
                template,
                ABSENT,
                ABSENT,
                sizes,
                raster,
                fusion,
                *_NO_SCALES,
            )
            launch(
                _spec(like.dtype, like.dtype, dtype, *layout, "list"),
                anchor(like.device),
                scalars,
                tuple(table),
            )
    return [trimmed(out, n) for out, n in outputs]
