"""Splits fp32 numbers into the three bf16 pieces that `PiecesLoop` multiplies."""

import operator

from ...specs.gemm.float32 import PIECE_BLOCK, PIECE_SCALE, PIECES, SplitIntoPieces
from ..common import ptx
from ..common.dsl import Float32, Value, select
from .elementwise import ElementwiseKernel, Place


def _high_piece(k: Value) -> Value:
    return k + (PIECES - 1) * (k & -PIECE_BLOCK)


class SplitIntoPiecesKernel(ElementwiseKernel[SplitIntoPieces]):
    vector = 8

    def compute(self, place: Place) -> None:
        spec, rows_are_k = self.spec, self.spec.rows_are_k != 0
        width = select(rows_are_k, select(place.row < spec.k, spec.problem.n, 0), spec.k)
        source = place.address(spec.source, "float32")
        rest = [
            value * PIECE_SCALE
            for first in (0, 4)
            for value in ptx.load(
                "global", source, Float32, 4, place.column + first < width, 4 * first
            )
        ]
        target = place._replace(
            row=select(rows_are_k, _high_piece(place.row), place.row),
            column=select(rows_are_k, place.column, _high_piece(place.column)),
        )
        for piece in range(PIECES):
            words = ptx.pack(rest, "bfloat16")
            ptx.store("global", target.address(spec.out, "bfloat16", piece), words)
            rest = list(map(operator.sub, rest, ptx.unpack(words, "bfloat16")))
