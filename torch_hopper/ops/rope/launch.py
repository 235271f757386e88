"""Runs RoPE on Hopper."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference.rope import Settings
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, launch, round_up
from ...specs.base import Spec, ceil_div
from ...specs.rope import kernels as specs
from ..norm.launch import add_up

_THREADS_PER_SM, _FLAT_THREADS_PER_SM, _SUMMING_THREADS_PER_SM = 3072, 16_384, 1024
"""Of a whole launch. A CTA that prefetches needs several steps."""


class Heads(NamedTuple):
    """[..., heads, D] tensors of one group. `out` is a view that the kernels can write."""

    source: Tensor
    out: Tensor
    weight: Tensor | None = None
    unnormalised: Tensor | None = None
    grad_weight: Tensor | None = None
    rotates: bool = True


def fills_vectors(width: int, pairs: int) -> bool:
    return width % specs.VECTOR == pairs % specs.VECTOR == 0


class _Padding:
    """Moves the parts of a head to whole vectors, with zeros between them."""

    def __init__(self, width: int, pairs: int, interleaved: bool) -> None:
        self.pairs = round_up(pairs, specs.VECTOR)
        self.width = 2 * self.pairs + round_up(width - 2 * pairs, specs.VECTOR)
        second = pairs if interleaved else self.pairs
        self._runs = (0, pairs), (second, pairs), (2 * self.pairs, width - 2 * pairs)

    def spread(self, tensor: Tensor) -> Tensor:
        out = tensor.new_zeros(*tensor.shape[:-1], self.width)
        parts = tensor.split([length for _, length in self._runs], -1)
        for (start, length), part in zip(self._runs, parts, strict=True):
            out[..., start : start + length] = part
        return out

    def gathered(self, tensor: Tensor) -> Tensor:
        return torch.cat([tensor.narrow(-1, *run) for run in self._runs], -1)


def padded_width(width: int, pairs: int) -> int:
    return _Padding(width, pairs, False).width


def run(groups: Sequence[Heads], cos: Tensor, sin: Tensor, how: Settings, backward: bool) -> None:
    width, pairs = groups[0].source.shape[-1], how.pairs(cos)
    if fills_vectors(width, pairs):
        return _Launch(groups, cos, sin, how, width).run(backward)
    padding = _Padding(width, pairs, how.interleaved)
    padded = [
        Heads._make([*(t if t is None else padding.spread(t) for t in group[:-1]), group.rotates])  # type: ignore[arg-type]
        for group in groups
    ]
    tables = (
        _Padding(2 * pairs, pairs, how.interleaved).spread(table)
        if how.has_full_tables
        else torch.nn.functional.pad(table, (0, padding.pairs - pairs))
        for table in (cos, sin)
    )
    _Launch(padded, *tables, how, width).run(backward)  # type: ignore[call-arg, arg-type]
    for group, wide in zip(groups, padded, strict=True):
        for target, result in ((group.out, wide.out), (group.grad_weight, wide.grad_weight)):
            if target is not None and result is not None:
                target.copy_(padding.gathered(result))
    return None


class _Launch:
    """For heads that fill whole vectors. It keeps the copies of its inputs alive."""

    def __init__(
        self, groups: Sequence[Heads], cos: Tensor, sin: Tensor, how: Settings, true_width: int
    ) -> None:
        self._groups, self._like, self._kept_alive = groups, groups[0].source, []  # type: ignore[var-annotated]
        *sizes, _, self._width = self._like.shape
        self._positions, self._rotary_dim = sizes[-1] if sizes else 1, 2 * how.pairs(cos)
        self._is_flat = how.is_flat and any(group.weight is not None for group in groups)
        most_heads = max(group.source.shape[-2] for group in groups)
        self._weights, has_float32_weights = self._alike([group.weight for group in groups])
        tables, has_float32_angles = self._alike([cos, sin] if self._rotary_dim else [None, None])
        cos_rows, sin_rows = (
            self._rows(t if t is None else t.expand(*sizes, -1).unsqueeze(-2)) for t in tables
        )
        self._problem = specs.Problem(
            math.prod(sizes),
            self._positions,
            self._width,
            specs.log_lanes(self._width),
            1 / true_width,
            how.eps,
            how.weight_offset,
            has_float32_weights,
            has_float32_angles,
            how.start,
            specs.flat_threads(most_heads, self._width) if self._is_flat else specs.THREADS,
        )
        self._fields: dict[str, Any] = {
            "dtype": dtype_name(self._like.dtype),
            "interleaved": how.interleaved,
            "has_full_tables": how.has_full_tables,
            "is_flat": self._is_flat,
            "problem": self._problem,
            "cos": cos_rows,
            "sin": sin_rows,
        }

    def _alike(self, tensors: Sequence[Tensor | None]) -> tuple[list[Tensor | None], int]:
        """All in the heads' dtype, or else all in fp32. The flag says whether they are fp32."""
        has_heads_dtype = all(t is None or t.dtype == self._like.dtype for t in tensors)
        alike = [
            t if t is None else aligned(t if has_heads_dtype else t.float(), t.shape[-1])
            for t in tensors
        ]
        self._kept_alive += alike
        return alike, int(not has_heads_dtype)

    def _rows(self, tensor: Tensor | None) -> specs.Rows:
        if tensor is None:
            return specs.Rows()
        if tensor.dim() != 4:
            tensor = tensor.reshape(-1, self._positions, *tensor.shape[-2:])
        tensor = aligned(tensor, tensor.shape[-1])
        self._kept_alive.append(tensor)
        pairs = zip(tensor.shape[:3], tensor.stride(), strict=False)
        return specs.Rows(address(tensor), *(s * tensor.itemsize * (n > 1) for n, s in pairs))

    def _slots(self, heads: int) -> int:
        """Under flat norms, the tokens that a CTA takes at once."""
        return specs.token_slots(self._problem.threads, heads, self._width)

    def _divide(self, threads_per_sm: int) -> list[specs.Group]:
        heads, problem = [group.source.shape[-2] for group in self._groups], self._problem
        steps = [
            ceil_div(problem.tokens, self._slots(count))
            if self._is_flat
            else ceil_div(problem.tokens * count, specs.THREADS >> problem.log_lanes)
            for count in heads
        ]
        most = threads_per_sm // problem.threads * gpu_of(self._like.device).sms
        return [
            specs.Group(
                ctas,
                group.source.shape[-2],
                self._rotary_dim * group.rotates,
                self._rows(group.source),
                self._rows(group.out),
                address(weight),
                self._rows(group.unnormalised),
            )
            for ctas, group, weight in zip(
                specs.share_ctas(steps, most), self._groups, self._weights, strict=True
            )
        ]

    def _launch(self, kind: type[Spec], groups: Sequence[specs.Group], **fields: Any) -> None:
        fields.update(zip(("first", "second", "third"), groups, strict=False))
        launch(kind(**self._fields, **fields), self._like.device)

    def run(self, backward: bool) -> None:
        if not backward or all(weight is None for weight in self._weights):
            direction = -1.0 if backward else 1.0
            groups = self._divide(_FLAT_THREADS_PER_SM if self._is_flat else _THREADS_PER_SM)
            return self._launch(specs.Rope, groups, direction=direction)
        groups, totals = self._divide(_SUMMING_THREADS_PER_SM), []
        for index, (group, heads) in enumerate(zip(groups, self._groups, strict=True)):
            if (target := heads.grad_weight) is not None:
                rows = group.ctas * (self._slots(group.heads) if self._is_flat else 1)
                sums = target.new_empty((rows, 1, len(target)), dtype=torch.float32)
                groups[index] = group._replace(sums=address(sums))
                totals.append((sums, target))
        self._launch(specs.RopeNormBackward, groups)
        for sums, target in totals:
            add_up(sums, len(target), [target, None])
        return None
