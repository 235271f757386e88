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
    """Pads the heads to whole vectors, and keeps its copies and its workspace alive.

    A forward fills `prepared`, if it is given. A backward then need not compute that again.
    """

    def __init__(self, sequences: Sequences, inputs: Sequence[Tensor], settings: Settings) -> None:
        q, k, v, g, beta = self._given = inputs
        self._sequences, self._device = sequences, q.device
        self._gates_channels, self._sms = g.dim() == v.dim(), gpu_of(q.device).sms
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

    def forward(
        self, state: Tensor | None, prepared: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        v, (count, length, _) = self._padded[2], self._problem.sequences
        out, last = v.new_empty(v.shape), self._new_states()
        states = specs.States(first=self._states_address(state), last=address(last))
        is_dense, rows = self._sequences.cu_seqlens is None, self._sequences.rows(out)
        is_decoded = length <= (specs.DECODED_TOKENS if is_dense else count)
        if prepared is not None or not is_decoded:
            prepare = self._prepare(specs.DeltaPrepare(**self._fields), prepared)
        if is_decoded:
            launch(specs.DeltaDecode(**self._fields, states=states, out=rows), self._device)
        else:
            self._scan(replace(prepare.scan(), states=states, out=rows), 1)
        self._sequences.zero_outside(out)
        return trimmed(out, self._given[2].shape[-1]), self._trimmed_states(last)

    def backward(
        self,
        grad_out: Tensor,
        state: Tensor | None,
        grad_last: Tensor | None,
        prepared: Tensor | None,
    ) -> tuple:
        """The states of the chunks are computed again, as they are twice as large as v."""
        rows, grad_out = self._sequences.rows, aligned(grad_out.bfloat16(), self._values)
        parts = ceil_div(self._keys, specs.GRADIENT_CHANNELS)
        shapes = [tensor.shape for tensor in self._padded]
        if self._gates_channels:
            shapes[:2] = [shapes[3]] * 2
        else:
            shapes[3] = torch.Size([*shapes[3][:-1], parts])
        grads = list(map(Tensor.new_empty, self._padded, shapes))
        grad_first = None if state is None else self._new_states()
        states = specs.States(
            first=self._states_address(state),
            grad_last=self._states_address(grad_last),
            grad_first=address(grad_first),
        )
        kind = specs.DeltaPrepare if prepared is None else specs.DeltaRemainders
        prepare = self._prepare(kind(**self._fields), prepared)
        workspace = prepare.workspace._replace(
            states=self._in_two_parts(self._keys), errors=self._in_two_parts(CHUNK)
        )
        scan = replace(prepare.scan(), workspace=workspace, states=states, grad_out=rows(grad_out))
        run = self._fused_backward if specs.is_fused(prepare) else self._backward_apart
        run(scan, specs.Inputs(*map(rows, grads)))
        self._sequences.zero_outside(*grads)
        of_state = None if grad_first is None else self._trimmed_states(grad_first)
        return *self._as_given(grads, is_in_parts=parts > 1), of_state

    def _fused_backward(self, scan: specs.DeltaScan, grads: specs.Inputs) -> None:
        pieces = self._placed(specs.pieces_for(*self._chunks, self._problem.heads, self._sms))
        states = scan.states._replace(grad_first=0)
        checkpoints = replace(scan, task="checkpoints", pieces=pieces, states=states)
        self._scan(checkpoints, 2 if pieces.boundaries else 1)
        fields: dict[str, Any] = self._fields_of(scan) | {"pieces": pieces, "states": scan.states}
        launch(specs.DeltaBackward(**fields, grads=grads), self._device)

    def _backward_apart(self, scan: specs.DeltaScan, grads: specs.Inputs) -> None:
        workspace = scan.workspace._replace(
            grad_states=self._in_two_parts(self._keys), grad_updates=self._in_two_parts(CHUNK)
        )
        scan = replace(scan, task="states", workspace=workspace, out=grads.v)
        self._scan(scan, 2)
        gradients = specs.DeltaGradients(
            **self._fields_of(scan),
            grads=grads,
            inverse_root_width=self._given[0].shape[-1] ** -0.5,
        )
        works = specs.cta_works(workspace.slots * gradients.target_heads, self._sms)
        launch(replace(gradients, cta_works=works), self._device)

    @staticmethod
    def _fields_of(scan: specs.DeltaScan) -> dict[str, Any]:
        """Those that the kernel after it shares."""
        names = "dtype", "gates_channels", "problem", "inputs", "workspace", "grad_out"
        return {name: getattr(scan, name) for name in names}

    def _as_given(self, grads: list[Tensor], is_in_parts: bool) -> list[Tensor]:
        q, k, v, g, _ = self._given
        if grads[0].shape[-2] != q.shape[-2]:
            grads[:2] = (x.unflatten(-2, (q.shape[-2], -1)).sum(-2) for x in grads[:2])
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

    def _prepare(self, prepare: specs.DeltaPrepare, prepared: Tensor | None) -> specs.DeltaPrepare:
        slots, heads = self._sequences.slots(CHUNK), specs.cta_heads(prepare)
        size = specs.item_bytes(prepare.key_tile, self._gates_channels)
        items, copies = slots * self._problem.heads, prepare.operand_copies
        first = self._scratch(items, size // 2) if prepared is None else address(prepared)
        workspace = specs.Workspace(
            slots,
            size,
            prepared=first,
            factors=first + specs.PAIR_BYTES,
            remainders=self._scratch(items, specs.REMAINDER_BYTES // 2),
            copies=self._scratch(items, copies, CHUNK, self._keys) if copies else 0,
        )
        prepare = replace(prepare, workspace=workspace, cta_heads=heads)
        if isinstance(prepare, specs.DeltaRemainders):
            prepare = replace(prepare, cta_works=specs.cta_works(items // heads, self._sms))
        launch(prepare, self._device)
        return prepare

    @property
    def _chunks(self) -> tuple[int, int]:
        """Of the longest possible sequence, and of all."""
        count, length, _ = self._problem.sequences
        longest = ceil_div(length, CHUNK)
        return longest, longest * count if self._sequences.cu_seqlens is None else longest

    def _placed(self, segments: specs.Segments, directions: int = 1) -> specs.Segments:
        """With their slots, and with memory for their boundaries."""
        longest, slots = self._chunks[0], self._sequences.slots(CHUNK * segments.chunks)
        segments = segments._replace(slots=slots, directions=directions)
        if segments.chunks >= longest:
            return segments
        is_dense, rows = self._sequences.cu_seqlens is None, self._values + self._keys
        boundaries = slots if is_dense else ceil_div(longest, segments.chunks)
        summaries = self._scratch(directions, boundaries, self._problem.heads, rows, 2 * self._keys)
        return segments._replace(boundaries=boundaries, summaries=summaries)

    def _scan(self, scan: specs.DeltaScan, directions: int) -> None:
        problem, (longest, total) = self._problem, self._chunks

        def ctas(values: int) -> int:
            return directions * problem.heads * ceil_div(self._values, values)

        values = 64 * scan.warpgroups
        segments = specs.segments_for(longest, total, ctas(values), self._sms)
        if problem.sequences.count * ctas(64) <= self._sms:
            narrow = specs.segments_for(longest, total, ctas(64), self._sms)
            values, segments = (64, narrow) if narrow.chunks >= longest else (values, segments)
        scan = replace(scan, cta_values=values, segments=self._placed(segments, directions))
        if scan.segments.boundaries:
            grad_out = scan.grad_out if directions == 2 else self._inputs.v  # any, for a descriptor
            launch(replace(scan, task="summaries", grad_out=grad_out), self._device)
            combine = specs.DeltaCombine(
                problem=problem, segments=scan.segments, states=scan.states
            )
            launch(combine, self._device)
        launch(scan, self._device)

    def _in_two_parts(self, columns: int) -> int:
        """The address of room for a matrix of each item, with the values as its rows."""
        items = self._sequences.slots(CHUNK) * self._problem.heads
        return self._scratch(items, 2, self._values, columns)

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
