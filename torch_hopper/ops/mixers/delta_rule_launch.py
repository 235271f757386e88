"""Runs the gated delta rule on Hopper."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...reference.delta_rule import Settings
from ...runtime.checks import HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, launch, round_up, trimmed
from ...specs.base import FLOATS, ceil_div
from ...specs.mixers import delta_rule as specs
from ...specs.mixers.delta_rule import CHUNK
from ..norm.norm import NormBackward
from .padding import padded, unpadded
from .sequences import Sequences

_VECTOR = 8


class Launcher:
    """Pads the heads to whole vectors, and keeps its copies and its workspace alive."""

    def __init__(self, sequences: Sequences, inputs: Sequence[Tensor], settings: Settings) -> None:
        q, k, v, g, beta = self._given = inputs
        self._sequences, self._device = sequences, q.device
        self._gates_channels = g.dim() == v.dim()
        self._dtype, self._kept_alive = dtype_name(q.dtype, HALVES), list[Tensor | None]()
        self._keys, self._values = (round_up(x.shape[-1], _VECTOR) for x in (q, v))
        self._problem = specs.Problem(
            sequences.described(),
            q.shape[-2],
            v.shape[-2],
            self._keys,
            self._values,
            settings.scale,
            int(settings.qk_l2norm),
            FLOATS.index(dtype_name(beta.dtype)),
        )
        gates = aligned(g.float(), self._keys) if self._gates_channels else g.float()[..., None]
        self._padded = (
            *(aligned(x, self._keys) for x in (q, k)),
            aligned(v, self._values),
            gates,
            beta[..., None],
        )
        self._inputs = specs.Inputs(*map(sequences.rows, self._padded))
        self._fields: dict[str, Any] = {
            "dtype": self._dtype,
            "gates_channels": self._gates_channels,
            "key_tile": specs.key_tile_for(self._keys),
            "problem": self._problem,
            "inputs": self._inputs,
        }

    def forward(self, state: Tensor | None) -> tuple[Tensor, Tensor]:
        v, (count, length, _) = self._padded[2], self._problem.sequences
        out, last = v.new_empty(v.shape), self._new_states()
        states = specs.States(first=self._states_address(state), last=address(last))
        is_dense, rows = self._sequences.cu_seqlens is None, self._sequences.rows(out)
        if length <= (specs.DECODED_TOKENS if is_dense else count):
            launch(specs.DeltaDecode(**self._fields, states=states, out=rows), self._device)
        else:
            self._scan(replace(self._prepare(), states=states, out=rows), 1)
        self._sequences.zero_outside(out)
        return trimmed(out, self._given[2].shape[-1]), self._trimmed_states(last)

    def backward(self, grad_out: Tensor, state: Tensor | None, grad_last: Tensor | None) -> tuple:
        """The states of the chunks are computed again, so that the forward saves nothing."""
        rows, grad_out = self._sequences.rows, aligned(grad_out, self._values)
        parts = ceil_div(self._keys, specs.GRADIENT_CHANNELS)
        shapes = [tensor.shape for tensor in self._padded]
        if not self._gates_channels:
            shapes[3] = torch.Size([*shapes[3][:-1], parts])
        grads = list(map(Tensor.new_empty, self._padded, shapes))
        grad_first = None if state is None else self._new_states()
        states = specs.States(
            first=self._states_address(state),
            grad_last=self._states_address(grad_last),
            grad_first=address(grad_first),
        )
        scan = self._prepare()
        items = scan.workspace.slots * self._problem.heads
        workspace = scan.workspace._replace(
            states=self._scratch(items, self._values, self._keys),
            grad_states=self._scratch(items, self._values, self._keys),
            errors=self._scratch(items, 2, CHUNK, self._values),
            grad_updates=self._scratch(items, 2, CHUNK, self._values),
        )
        scan = replace(scan, workspace=workspace, states=states, grad_out=rows(grad_out))
        self._scan(replace(scan, task="states", out=rows(grads[2])), 2)
        gradients = specs.DeltaGradients(
            self._dtype,
            self._gates_channels,
            problem=self._problem,
            inputs=self._inputs,
            workspace=workspace,
            grads=specs.Inputs(*map(rows, grads)),
            grad_out=rows(grad_out),
            inverse_root_width=self._given[0].shape[-1] ** -0.5,
        )
        launch(gradients, self._device)
        self._sequences.zero_outside(*grads)
        of_state = None if grad_first is None else self._trimmed_states(grad_first)
        return *self._as_given(grads, is_in_parts=parts > 1), of_state

    def _as_given(self, grads: list[Tensor], is_in_parts: bool) -> list[Tensor]:
        q, k, v, g, _ = self._given
        grad_q, grad_k, grad_v = (trimmed(grads[i], x.shape[-1]) for i, x in enumerate((q, k, v)))
        if is_in_parts and self._problem.normalises:
            options = None, False, specs.NORM_EPS / q.shape[-1], 0.0, None, None, None
            grad_q = NormBackward(grad_q, None, q, *options).launch()[0]
            grad_k = NormBackward(grad_k, None, k, *options).launch()[0]
            self._sequences.zero_outside(grad_q, grad_k)
        if self._gates_channels:
            grad_g = trimmed(grads[3], g.shape[-1])
        else:
            grad_g = grads[3].sum(-1) if is_in_parts else grads[3][..., 0]
        return [grad_q, grad_k, grad_v, grad_g.to(g.dtype), grads[4][..., 0]]

    def _prepare(self) -> specs.DeltaScan:
        """Returns a scan of what has been prepared."""
        slots = self._sequences.slots(CHUNK)
        size = specs.factor_bytes(self._fields["key_tile"], self._gates_channels)
        items = slots * self._problem.heads
        workspace = specs.Workspace(
            slots,
            size,
            factors=self._scratch(items, size // 2),
            pairs=self._scratch(items, 2, CHUNK, CHUNK),
            decayed=self._scratch(items, 4, CHUNK, self._keys) if self._gates_channels else 0,
        )
        prepare = specs.DeltaPrepare(**self._fields, workspace=workspace)
        launch(prepare, self._device)
        return prepare.scan()

    def _scan(self, scan: specs.DeltaScan, directions: int) -> None:
        problem, (count, length, _) = self._problem, self._problem.sequences
        longest, is_dense = ceil_div(length, CHUNK), self._sequences.cu_seqlens is None
        ctas = directions * problem.heads * ceil_div(self._values, 64 * scan.warpgroups)
        total = longest * count if is_dense else longest
        chunks = specs.segment_chunks(longest, total, ctas, gpu_of(self._device).sms)
        segments = specs.Segments(
            chunks, self._sequences.slots(CHUNK * chunks), directions=directions
        )
        if chunks < longest:
            boundaries = segments.slots if is_dense else ceil_div(longest, chunks)
            sizes = directions, boundaries, problem.heads, self._values + self._keys, 2 * self._keys
            segments = segments._replace(boundaries=boundaries, summaries=self._scratch(*sizes))
            grad_out = scan.grad_out if directions == 2 else self._inputs.v  # any, for a descriptor
            summaries = replace(scan, task="summaries", segments=segments, grad_out=grad_out)
            launch(summaries, self._device)
            combine = specs.DeltaCombine(problem=problem, segments=segments, states=scan.states)
            launch(combine, self._device)
        launch(replace(scan, segments=segments), self._device)

    def _scratch(self, *sizes: int) -> int:
        """The address of so many 16-bit elements."""
        self._kept_alive.append(self._padded[0].new_empty(sizes))
        return address(self._kept_alive[-1])

    @property
    def _states_shape(self) -> tuple[int, ...]:
        return self._sequences.count, self._problem.heads, self._keys, self._values

    def _new_states(self) -> Tensor:
        return self._padded[0].new_empty(self._states_shape, dtype=torch.float32)

    def _states_address(self, states: Tensor | None) -> int:
        self._kept_alive.append(padded(states, self._states_shape, torch.float32))
        return address(self._kept_alive[-1])

    def _trimmed_states(self, states: Tensor) -> Tensor:
        q, _, v, *_ = self._given
        return unpadded(states, (*states.shape[:2], q.shape[-1], v.shape[-1]))
