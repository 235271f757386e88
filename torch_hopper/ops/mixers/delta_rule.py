"""`gated_delta_rule` and its backward op, and the form of it that keeps more for the backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...reference import delta_rule as reference
from ...reference.sequences import dense_parts, over_sequences
from ...runtime.autocast import Autocast
from ...runtime.checks import (
    FLOATS,
    HALVES,
    check_finite,
    check_tensor,
    floats_on,
    refuse_shape,
)
from ...runtime.declarations import Checkpoint
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from ...specs.mixers.delta_rule import CHUNK, FUSED_WIDTH, MAX_HEAD_DIM, item_bytes
from .delta_rule_launch import Launcher
from .padding import padded
from .sequences import Sequences
from .sharding import mixer_sharding, shared_heads

_TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state=None,"
    " Tensor? cu_seqlens=None"
)
_OPTIONS = "float? scale=None, bool qk_l2norm=False"
_OUTPUTS = "Tensor out, Tensor final_state"


def _sharding(given: Any) -> Sharding:
    by_token = dict.fromkeys("qk", shared_heads(given.k)) | {"g": "h.", "beta": "h", "v": "h."}
    return mixer_sharding(given, by_token, {}, "h..")


class _DeltaRule(Call):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        scale: float | None = None,
        qk_l2norm: bool = False,
    ) -> None:
        self.inputs, self.state, self.device = (q, k, v, g, beta), state, q.device
        self.scale, self.qk_l2norm, device = scale, qk_l2norm, q.device
        self.sequences = Sequences("q", q, ["Hk", "Dk"], cu_seqlens)
        *tokens, key_heads, key_width = q.shape
        check_tensor("q", q, device, floats_on(device, HALVES))
        if key_heads < 1 or not 1 <= key_width <= MAX_HEAD_DIM:
            refuse_shape("q", q, f"[..., Hk, Dk] with Hk from 1, and Dk from 1 to {MAX_HEAD_DIM}")
        check_tensor("k", k, device, (q.dtype,), q.shape)
        check_tensor("v", v, device, (q.dtype,))
        if v.shape[:-2] != q.shape[:-2] or v.shape[-2] < 1 or v.shape[-2] % key_heads:
            refuse_shape("v", v, f"{tokens} + [Hv, Dv] with Hv a multiple of Hk, {key_heads}")
        if not 1 <= v.shape[-1] <= MAX_HEAD_DIM:
            refuse_shape("v", v, f"[..., Hv, Dv] with Dv from 1 to {MAX_HEAD_DIM}")
        heads, gate_dtypes = v.shape[:-1], floats_on(device, FLOATS)
        check_tensor("g", g, device, gate_dtypes)
        if g.shape != ((*heads, key_width) if g.dim() == v.dim() else heads):
            refuse_shape("g", g, f"{list(heads)} or {[*heads, key_width]}")
        check_tensor("beta", beta, device, gate_dtypes, heads)
        self.state_shape = heads[-1], key_width, v.shape[-1]
        self.sequences.check_state("state", state, self.state_shape)
        self.state_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
        if scale is not None:
            check_finite("scale", scale)

    def flops(self) -> int:
        """Of the recurrence, which has three products with the state for each token."""
        return 6 * self.state_shape[1] * self.inputs[2].numel()

    @property
    def settings(self) -> reference.Settings:
        scale = self.state_shape[1] ** -0.5 if self.scale is None else self.scale
        return reference.Settings(scale, self.qk_l2norm)

    @property
    def has_tokens(self) -> bool:
        return self.inputs[0].numel() > 0 and self.sequences.count > 0

    @property
    def prepared_bytes(self) -> int:
        """Of what the kernels make of q, k and the gates, under a gate for each head."""
        return self.sequences.slots(CHUNK) * self.state_shape[0] * item_bytes(FUSED_WIDTH, False)

    def new_states(self, dtype: torch.dtype) -> Tensor:
        return self.inputs[0].new_empty(self.sequences.count, *self.state_shape, dtype=dtype)

    def or_zeros(self, states: Tensor | None) -> Tensor:
        zeros = self.new_states(self.state_dtype).zero_()
        return zeros if states is None else zeros.copy_(states)

    def widened(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.state_dtype).contiguous() for tensor in tensors]


class _Forward(_DeltaRule):
    autocast = Autocast(("q", "k", "v"))
    checkpoint = Checkpoint.SAVE

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        return self.inputs[2].new_empty(self.inputs[2].shape), self.new_states(self.state_dtype)

    def by_reference(self) -> tuple[Tensor, ...]:
        dense, state = partial(reference.forward, self.settings), self.or_zeros(self.state)
        results = over_sequences(dense, self.widened(self.inputs), state, self.sequences.cu_seqlens)
        return tuple(map(Tensor.copy_, self.new_outputs(), results))

    def by_kernels(self, prepared: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not self.has_tokens:
            return self.inputs[2].new_zeros(self.inputs[2].shape), self.or_zeros(self.state)
        return Launcher(self.sequences, self.inputs, self.settings).forward(self.state, prepared)


class GatedDeltaRule(
    _Forward, schema=f"gated_delta_rule({_TENSORS}, *, {_OPTIONS}) -> ({_OUTPUTS})"
):
    allocate, reference, launch = _Forward.new_outputs, _Forward.by_reference, _Forward.by_kernels

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return _sharding(given)


class KeepingDeltaRule(
    _Forward,
    schema=f"_gated_delta_rule_keeping({_TENSORS}, *, {_OPTIONS})"
    f" -> ({_OUTPUTS}, Tensor? prepared)",
):
    """Only the backward's kernels read `prepared`, and only the bytes that are written.

    fp16 and gates for each channel keep nothing, as theirs would hold copies of q and k too.
    """

    def _new_prepared(self) -> Tensor | None:
        q, _, v, g, _ = self.inputs
        keeps = q.dtype == torch.bfloat16 and g.dim() < v.dim()
        return q.new_empty(self.prepared_bytes, dtype=torch.uint8) if keeps else None

    def allocate(self) -> tuple:
        return *self.new_outputs(), self._new_prepared()

    def reference(self) -> tuple:
        return *self.by_reference(), self._new_prepared()

    def launch(self) -> tuple:
        return *self.by_kernels(prepared := self._new_prepared()), prepared


class GatedDeltaRuleBackward(
    _DeltaRule,
    schema=f"_gated_delta_rule_backward(Tensor grad_out, Tensor? grad_final_state, {_TENSORS},"
    f" Tensor? prepared=None, *, {_OPTIONS})"
    " -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_g, Tensor grad_beta,"
    " Tensor? grad_state)",
):
    def __init__(self, grad_out: Tensor, grad_last: Tensor | None, *args: Any, **options: Any):
        super().__init__(*args[:7], **options)
        self.prepared: Tensor | None = args[7] if len(args) > 7 else None
        if self.prepared is not None:
            sizes = (self.prepared_bytes,)
            check_tensor("prepared", self.prepared, self.device, (torch.uint8,), sizes)
        self.grad_out, self.grad_last, v = grad_out, grad_last, self.inputs[2]
        check_tensor("grad_out", grad_out, self.device, (v.dtype,), v.shape)
        self.sequences.check_state("grad_final_state", grad_last, self.state_shape)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return _sharding(given)

    def flops(self) -> int:
        return 2 * super().flops()

    def allocate(self) -> tuple:
        grad_state = None if self.state is None else self.new_states(self.state.dtype)
        return *(tensor.new_empty(tensor.shape) for tensor in self.inputs), grad_state

    def reference(self) -> tuple:
        *inputs, grad_out = self.widened([*self.inputs, self.grad_out])
        state, grad_state = self.or_zeros(self.state), self.or_zeros(self.grad_last)
        grads = [tensor.new_zeros(tensor.shape) for tensor in self.inputs]
        for rows, entries in dense_parts(grad_out, self.sequences.cu_seqlens):
            tensors = (
                *(x[rows] for x in inputs),
                state[entries],
                grad_out[rows],
                grad_state[entries],
            )
            parts, grad_state[entries] = reference.backward(self.settings, *tensors)
            for grad, part in zip(grads, parts, strict=True):
                grad[rows] = part
        return *grads, None if self.state is None else grad_state.to(self.state.dtype)

    def launch(self) -> tuple:
        if not self.has_tokens:
            grad_state = None if self.state is None else self.or_zeros(self.grad_last)
            return *(tensor.new_zeros(tensor.shape) for tensor in self.inputs), grad_state
        launcher = Launcher(self.sequences, self.inputs, self.settings)
        prepared = padded(self.prepared, (self.prepared_bytes,), torch.uint8)
        return launcher.backward(self.grad_out, self.state, self.grad_last, prepared)
