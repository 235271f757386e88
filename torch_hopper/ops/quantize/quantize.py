"""`quantize`, and the private op that also gives the quantised transpose."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...reference import quantize as reference
from ...runtime.checks import FLOAT8, FLOATS, check_choice, check_sizes, check_tensor, refuse_shape
from ...runtime.hardware import gpu_of
from ...runtime.launching import (
    address,
    aligned,
    as_matrix,
    dtype_name,
    is_aligned,
    launch,
    round_up,
    trimmed,
)
from ...runtime.op import Call
from ...specs.quantize.kernels import Continuation, Quantize, Side
from .recipes import RECIPES, scale_shape

BOTH = "(Tensor data, Tensor scale, Tensor? transposed, Tensor? transposed_scale)"


class QuantizeBoth(
    Call,
    schema=f"_quantize_both(Tensor input, ScalarType dtype, str recipe, bool transposes) -> {BOTH}",
):
    """The transpose is that of the input as a matrix, quantised along its own rows."""

    results = 4
    scales_by_block = True
    """Whether a matrix's "1x128" scales are column-major, as the GEMM reads them."""
    batch: tuple[int, ...] = ()
    """The leading dimensions of a batch of matrices."""

    def __init__(
        self, source: Tensor, dtype: torch.dtype, recipe: str, transposes: bool, other: str = ""
    ) -> None:
        """`other` is the transpose's recipe, if it differs. Then both must have scale blocks."""
        self.source, self.dtype, self.device = source, dtype, source.device
        self.recipes = recipe, other or recipe
        check_tensor("input", source, source.device, FLOATS)
        check_choice("dtype", dtype, (*FLOAT8, torch.int8))
        check_choice("recipe", recipe, RECIPES)
        if source.dim() != 2 if recipe == "128x128" else source.dim() == 0:
            refuse_shape("input", source, "[rows, columns]" if source.dim() else "[..., columns]")
        *sizes, width = shape = self.shape_of(source)
        rows = math.prod(sizes)
        check_sizes(rows=rows, columns=width)
        scales = scale_shape(recipe, rows, width)
        self.shapes = [(shape, (*sizes, scales[1]) if RECIPES[recipe][0] == 1 else scales)]
        """The shapes of the data and the scales: of the input, and then of its transpose."""
        if transposes:
            self.shapes.append(((width, rows), scale_shape(self.recipes[1], width, rows)))

    def shape_of(self, source: Tensor) -> tuple[int, ...]:
        """The shape of what is quantised."""
        return tuple(source.shape)

    def matrix(self) -> Tensor:
        """What is quantised, by plain PyTorch."""
        return as_matrix(self.source)

    def new_spec(self, **fields: Any) -> Quantize:
        return Quantize(**fields)

    def _outputs(self, sides: list[tuple[Tensor, Tensor]]) -> Any:
        return (*(tensor for side in sides for tensor in side), None, None)[: self.results]

    def _new_scales(self, side: int) -> Tensor:
        shape = self.shapes[side][1]
        if self.scales_by_block and self.recipes[side] == "1x128":
            return self.source.new_empty(shape[::-1], dtype=torch.float32).T
        return self.source.new_empty((*self.batch, *shape), dtype=torch.float32)

    def allocate(self) -> Any:
        return self._outputs(
            [
                (
                    self.source.new_empty((*self.batch, *data), dtype=self.dtype),
                    self._new_scales(side),
                )
                for side, (data, _) in enumerate(self.shapes)
            ]
        )

    def reference(self) -> Any:
        matrix, sides = self.matrix(), []
        for side, (shape, scales) in enumerate(self.shapes):
            source, block = matrix.T if side else matrix, RECIPES[self.recipes[side]]
            data, scale = reference.quantize(source, self.dtype, block, scales)
            sides.append((data.reshape(shape).clone(), self._new_scales(side).copy_(scale)))
        return self._outputs(sides)

    def new_sides(self, padding: int, amax: Tensor | None = None) -> tuple[list, list[Side]]:
        """The tensors, for `finished`, and both sides as a kernel takes them."""
        outputs, sides, batches = [], [Side(), Side()], math.prod(self.batch)
        rows, sharing = math.prod(self.shapes[0][0][:-1]), RECIPES[self.recipes[0]][0]
        for index, (shape, scales) in enumerate(self.shapes):
            data = self.source.new_empty(
                (*self.batch, *shape[:-1], round_up(shape[-1], padding)), dtype=self.dtype
            )
            scale = self._new_scales(index)
            line, block = as_matrix(scale).stride() if scales else (0, 0)
            sides[index] = Side(
                address(data),
                data.shape[-1],
                address(scale),
                line,
                block * (amax is None),
                0 if amax is None else address(amax) + 4 * index * (rows if sharing else 1),
                data.numel() // batches,
                scale.numel() // batches,
                0 if amax is None else len(amax) // batches,
                int(RECIPES[self.recipes[index]][0] != 1),
            )
            outputs.append((data, scale))
        return outputs, sides

    def finished(self, outputs: list[tuple[Tensor, Tensor]]) -> Any:
        sides = zip(outputs, self.shapes, strict=True)
        return self._outputs([(trimmed(x, shape[-1]), scale) for (x, scale), (shape, _) in sides])

    def launch(self) -> Any:
        if self.source.numel() == 0:
            return self.reference()
        source = self.source if self.batch else as_matrix(self.source)
        source, batches = aligned(source, round_up(source.shape[-1], 8)), math.prod(self.batch)
        (*sizes, width), (sharing, span) = self.shapes[0][0], RECIPES[self.recipes[0]]
        rows = math.prod(sizes)
        lines = rows + width if sharing else 2
        amax = None if span else source.new_zeros(batches * lines, dtype=torch.float32)
        outputs, sides = self.new_sides(8, amax)
        spec = self.new_spec(
            dtype=dtype_name(source.dtype),
            out_dtype="none",
            source=address(source),
            source_stride=source.stride(-2) * source.itemsize,
            source_batch_stride=source.stride(0) * source.itemsize,
            batches=batches,
            rows=rows,
            columns=width,
            plain=sides[0],
            transposed=sides[1],
            ahead=gpu_of(self.device).sms,
        )
        if amax is not None:
            launch(spec, self.device)
        launch(
            replace(spec, out_dtype=dtype_name(self.dtype), has_amax=amax is not None), self.device
        )
        return self.finished(outputs)


class QuantizeBatch(QuantizeBoth):
    """Each matrix by itself, by "row" or by "128x128"."""

    def __init__(self, source: Tensor, dtype: torch.dtype, recipe: str, transposes: bool) -> None:
        super().__init__(source[0], dtype, recipe, transposes)
        self.source, self.batch = source, tuple(source.shape[:1])

    def reference(self) -> Any:
        options = self.dtype, self.recipes[0], len(self.shapes) > 1
        results = zip(*(QuantizeBoth(x, *options).reference() for x in self.source), strict=True)
        return tuple(None if each[0] is None else torch.stack(each) for each in results)


class QuantizeJoined(QuantizeBoth):
    """Up to three matrices, one below the other."""

    def __init__(self, pieces: Sequence[Tensor], *options: Any) -> None:
        self.pieces = pieces
        super().__init__(pieces[0], *options)

    def shape_of(self, source: Tensor) -> tuple[int, ...]:
        return sum(piece.shape[0] for piece in self.pieces), source.shape[1]

    def matrix(self) -> Tensor:
        return torch.cat(list(self.pieces))

    def new_spec(self, **fields: Any) -> Quantize:
        firsts = accumulate(map(len, self.pieces))
        later = map(Continuation, map(address, self.pieces[1:]), firsts)
        fields.update(zip(("second", "third"), later, strict=False))
        return Quantize(**fields)

    def launch(self) -> Any:
        def is_read_in_place(piece: Tensor) -> bool:
            is_whole = piece.numel() and len(piece) % 32 == piece.shape[1] % 8 == 0
            is_alike = (piece.dtype, piece.stride()) == (self.source.dtype, self.source.stride())
            return bool(is_whole and is_alike and is_aligned(piece))

        if len(self.pieces) > 1 and not all(map(is_read_in_place, self.pieces)):
            self.source = self.matrix()
            self.pieces = [self.source]
        return super().launch()


class PublicQuantize(
    QuantizeBoth,
    schema='quantize(Tensor input, *, ScalarType dtype, str recipe="tensor")'
    " -> (Tensor data, Tensor scale)",
):
    results, scales_by_block = 2, False

    def __init__(self, source: Tensor, *, dtype: torch.dtype, recipe: str = "tensor") -> None:
        super().__init__(source, dtype, recipe, transposes=False)
