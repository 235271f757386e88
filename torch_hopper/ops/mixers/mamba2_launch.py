"""Runs Mamba-2's scan on Hopper."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...runtime.checks import HALVES
from ...runtime.hardware import gpu_of
from ...runtime.launching import address, aligned, dtype_name, launch, round_up, trimmed
from ...specs.base import FLOATS, ceil_div
from ...specs.mixers import mamba2 as specs
from ..norm.launch import add_up
from .padding import padded, unpadded
from .sequences import Sequences

_Recurrence = TypeVar("_Recurrence", specs.Mamba2Scan, specs.Mamba2Decode)


class Inputs(NamedTuple):
    x: Tensor
    dt: Tensor
    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor | None
    state: Tensor | None


def _dtype_index(tensor: Tensor) -> int:
    return FLOATS.index(dtype_name(tensor.dtype))


def described_floats(tensor: Tensor) -> specs.Floats:
    return specs.Floats(address(tensor), _dtype_index(tensor))


class Launcher:
    """Pads both widths to whole vectors, and keeps all copies and workspaces alive."""

    def __init__(self, sequences: Sequences, inputs: Inputs) -> None:
        x, dt, a, b, c, d, state = self._given = inputs
        self._sequences, self._device, self._dtype = (
            sequences,
            x.device,
            dtype_name(x.dtype, HALVES),
        )
        self._kept_alive: list[Tensor | None] = []
        heads, groups = x.shape[-2], b.shape[-2]
        width, state_width = round_up(x.shape[-1], 8), round_up(b.shape[-1], 8)
        self._x, self._b, self._c = aligned(x, width), *(aligned(t, state_width) for t in (b, c))
        self._state_shape = heads, width, state_width
        self._strips = heads // groups * ceil_div(width, specs.STRIP)
        self._problem = specs.Problem(
            sequences.described(),
            heads,
            groups,
            width,
            state_width,
            sequences.rows(dt[..., None]),
            _dtype_index(dt),
            self._floats(a),
            self._floats(d),
        )
        self._state, self._sms = self._states_address(state), gpu_of(self._device).sms

    def forward(self) -> tuple[Tensor, Tensor]:
        sequences, rows = self._sequences, self._sequences.rows
        out, final = self._x.new_empty(self._x.shape), self._new_states()
        longest_decoded = specs.DECODED_TOKENS if sequences.cu_seqlens is None else sequences.count
        if sequences.shape[-1] <= longest_decoded:
            decode = self._recurrence(specs.Mamba2Decode)
            launch(replace(decode, out=rows(out), last_state=address(final)), self._device)
        else:
            scan = self._recurrence(specs.Mamba2Scan)
            self._scan(replace(scan, out=rows(out), last_state=address(final)))
        sequences.zero_outside(out)
        return trimmed(out, self._given.x.shape[-1]), self._unpadded_states(final)

    def backward(self, grad_out: Tensor, grad_final: Tensor | None) -> tuple:
        """The chunks' states are computed again, so that the forward saves nothing."""
        given, problem, rows = self._given, self._problem, self._sequences.rows
        grad_out, slots = aligned(grad_out, problem.head_width), self._sequences.slots(specs.CHUNK)
        states, grad_states = (
            self._scratch(torch.bfloat16, slots, *self._state_shape) for _ in "12"
        )
        of_x = self._x.new_empty(self._x.shape)
        of_state = None if given.state is None else self._new_states()
        scan = replace(self._recurrence(specs.Mamba2Scan), chunk_slots=slots)
        self._scan(replace(scan, states_only=True, chunk_states=states))
        reversed_scan = replace(
            scan,
            is_reversed=True,
            queries=scan.keys,
            keys=scan.queries,
            values=rows(grad_out),
            out=rows(of_x),
            first_state=self._states_address(grad_final),
            last_state=address(of_state),
            chunk_states=grad_states,
        )
        self._scan(reversed_scan)

        parts = ceil_div(problem.state_width, specs.GRADIENT_COLUMNS)
        terms = self._scratch(
            torch.uint8, slots, problem.groups, self._strips, parts, specs.TERM_BYTES
        )
        jobs = 2 * slots * problem.groups * parts
        splits = specs.strip_splits(self._strips, jobs, self._sms)
        shape = *self._sequences.shape, problem.groups * splits, problem.state_width
        of_b, of_c = self._x.new_empty(shape), self._x.new_empty(shape)
        gradients = specs.Mamba2Gradients(
            self._dtype,
            problem=problem,
            x=scan.values,
            b=scan.keys,
            c=scan.queries,
            grad_out=rows(grad_out),
            grad_b=rows(of_b),
            grad_c=rows(of_c),
            states=states,
            grad_states=grad_states,
            terms=terms,
            chunk_slots=slots,
            ctas=min(jobs * splits, self._sms & -2),
            splits=splits,
        )
        launch(gradients, self._device)
        of_dt, of_a, of_d = self._step_gradients(gradients, reversed_scan.first_state)
        self._sequences.zero_outside(of_x, of_dt, of_b, of_c)
        if splits > 1:
            of_b, of_c = (t.unflatten(-2, (problem.groups, splits)).sum(-2) for t in (of_b, of_c))
        of_b, of_c = (trimmed(t, given.b.shape[-1]) for t in (of_b, of_c))
        of_state = None if of_state is None else self._unpadded_states(of_state)
        return trimmed(of_x, given.x.shape[-1]), of_dt, of_a, of_b, of_c, of_d, of_state

    def _step_gradients(self, gradients: specs.Mamba2Gradients, grad_final: int) -> list:
        """Those of dt, a and d."""
        given, problem, pitch = self._given, self._problem, round_up(self._problem.heads, 8)
        warps = specs.head_warps(problem, self._sms)
        sums, totals, exact = (
            self._x.new_empty(shape, dtype=torch.float32)
            for shape in ((gradients.chunk_slots, 1, 3 * pitch), (3 * pitch,), (warps, 2, pitch))
        )
        grads = [None if t is None else t.new_empty(t.shape) for t in (given.a, given.d)]
        of_dt = given.dt.new_empty(given.dt.shape)
        by_chunk = specs.Mamba2StepGradients(
            problem=problem,
            terms=gradients.terms,
            chunk_slots=gradients.chunk_slots,
            grad_dt=self._sequences.rows(of_dt[..., None]),
            sums=address(sums),
        )
        launch(by_chunk, self._device)
        add_up(sums, 3 * pitch, [totals, None])
        again = specs.Mamba2ExactRates(
            self._dtype,
            problem=problem,
            x=gradients.x,
            b=gradients.b,
            c=gradients.c,
            grad_out=gradients.grad_out,
            first_state=self._state,
            grad_last_state=grad_final,
            totals=address(totals),
            head_warps=warps,
            sums=address(exact),
        )
        launch(again, self._device)
        add_up(exact, problem.heads, grads)
        return [of_dt, *grads]

    def _recurrence(self, kind: type[_Recurrence]) -> _Recurrence:
        rows = self._sequences.rows
        return kind(
            self._dtype,
            specs.state_tile_for(self._problem.state_width),
            problem=self._problem,
            queries=rows(self._c),
            keys=rows(self._b),
            values=rows(self._x),
            first_state=self._state,
        )

    def _scan(self, scan: specs.Mamba2Scan) -> None:
        sequences, length, sms = self._sequences, self._sequences.shape[-1], self._sms
        is_packed = sequences.cu_seqlens is not None
        width = specs.Width(self._problem.groups, self._strips, scan.most_strips)
        rows = specs.segment_rows(width, sequences.count, length, sms, is_packed)
        boundaries = ceil_div(length, rows) if is_packed else sequences.slots(rows)
        segments = specs.Segments(rows, boundaries, boundaries)
        if rows < length:
            segments = segments._replace(
                summaries=self._scratch(torch.float32, boundaries, *self._state_shape),
                decays=self._scratch(torch.float32, boundaries, self._problem.heads),
            )
            summaries = replace(
                scan,
                states_only=True,
                cta_strips=width.cta_strips(
                    boundaries - (1 if is_packed else sequences.count), sms
                ),
                summarises=1,
                segments=segments,
                first_state=0,
                last_state=0,
                chunk_states=0,
            )
            launch(summaries, self._device)
        cta_strips = width.cta_strips(sequences.slots(rows), sms)
        segments = segments._replace(slots=boundaries + is_packed * sequences.count)
        launch(replace(scan, cta_strips=cta_strips, segments=segments), self._device)

    def _kept(self, tensor: Tensor | None) -> int:
        self._kept_alive.append(tensor)
        return address(tensor)

    def _scratch(self, dtype: torch.dtype, *sizes: int) -> int:
        return self._kept(self._x.new_empty(sizes, dtype=dtype))

    def _floats(self, vector: Tensor | None) -> specs.Floats:
        if vector is None:
            return specs.Floats()
        self._kept_alive.append(vector := vector.contiguous())
        return described_floats(vector)

    def _new_states(self) -> Tensor:
        return self._x.new_empty(self._sequences.count, *self._state_shape, dtype=torch.float32)

    def _states_address(self, states: Tensor | None) -> int:
        return self._kept(
            padded(states, (self._sequences.count, *self._state_shape), torch.float32)
        )

    def _unpadded_states(self, states: Tensor) -> Tensor:
        x, b = self._given.x, self._given.b
        return unpadded(states, (*states.shape[:2], x.shape[-1], b.shape[-1]))
