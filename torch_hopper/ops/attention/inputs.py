"""The arguments that all attention ops share, and their checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...reference.attention import Options
from ...runtime.checks import (
    FLOATS,
    HALVES,
    broadcasts,
    check_choice,
    check_finite,
    check_tensor,
    floats_on,
    refuse,
    refuse_shape,
)
from ...specs.attention.kernels import MAX_FORWARD_HEAD_DIM, MAX_HEAD_DIM
from ...specs.attention.parts import MAX_LENGTH
from ...specs.attention.programs import parsed

Bounds = tuple[Tensor, Tensor]
E4M3 = torch.float8_e4m3fn


class AttentionInputs:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Bounds | None,
        sinks: Tensor | None,
        bias: Tensor | None,
        alibi_slopes: Tensor | None,
        dropout_seed: Tensor | None,
        *,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: Sequence[int] = (-1, -1),
        align: str = "bottom_right",
        softcap: float = 0.0,
        dropout_p: float = 0.0,
        deterministic: bool = False,
        paged: bool = False,
        dtypes: tuple[torch.dtype, ...] | None = None,
        key_dtypes: tuple[torch.dtype, ...] | None = None,
    ) -> None:
        self.q, self.k, self.v, self.bounds = q, k, v, bounds
        self.sinks, self.bias, self.alibi_slopes = sinks, bias, alibi_slopes
        self.dropout_seed, self.deterministic = dropout_seed, deterministic
        self.device = q.device
        self._check_qkv(dtypes or floats_on(q.device, HALVES), key_dtypes or (q.dtype,), paged)
        self.sequences = self._count_sequences(*bounds) if bounds else q.shape[0]
        if len(window_size) != 2 or window_size[0] < -1 or window_size[1] < -1:
            refuse("window_size", list(window_size), "two integers, each -1 (no limit) or more")
        check_choice("align", align, ("bottom_right", "top_left"))
        check_finite("softcap", softcap, at_least=0)
        if softmax_scale is not None:
            check_finite("softmax_scale", softmax_scale)
        if not 0 <= dropout_p <= 1:
            refuse("dropout_p", dropout_p, "between 0 and 1")
        left, right = window_size[0], 0 if causal else window_size[1]
        self.options = Options(softmax_scale, left, right, align == "top_left", softcap, dropout_p)
        self._check_optional_tensors()

    def _check_qkv(
        self, dtypes: tuple[torch.dtype, ...], key_dtypes: tuple[torch.dtype, ...], paged: bool
    ) -> None:
        q, k, v = self.q.shape, self.k.shape, self.v.shape
        rank, outer = (3, "total") if self.bounds else (4, "batch, length")
        check_tensor("q", self.q, self.device, dtypes)
        check_tensor("k", self.k, self.device, key_dtypes)
        check_tensor("v", self.v, self.device, (self.k.dtype,))
        for name, shape in (("q", q), ("k", k), ("v", v)):
            if len(shape) != rank:
                refuse(f"the shape of {name}", list(shape), f"[{outer}, heads, head_dim]")
            if shape[-3] >= MAX_LENGTH:
                refuse(f"the length of {name}", shape[-3], f"under {MAX_LENGTH}")
            if not 1 <= shape[-1] <= MAX_FORWARD_HEAD_DIM:
                refuse(f"the head dimension of {name}", shape[-1], f"1 to {MAX_FORWARD_HEAD_DIM}")
        if k[-1] != q[-1] or (rank == 4 and not paged and k[0] != q[0]):
            refuse_shape("k", self.k, f"like q's {list(q)} in batch and head dimension")
        if v[:-1] != k[:-1]:
            refuse_shape("v", self.v, f"like k's {list(k)} in all but the head dimension")
        if (q[-2] % k[-2] if k[-2] != 0 else q[-2]) != 0:
            refuse("the number of heads of q", q[-2], f"a multiple of k's {k[-2]}")

    def _count_sequences(self, queries: Tensor, keys: Tensor) -> int:
        check_tensor("cu_seqlens_q", queries, self.device, (torch.int32,))
        if queries.dim() != 1 or queries.shape[0] < 1:
            refuse_shape("cu_seqlens_q", queries, "[sequences + 1]")
        check_tensor("cu_seqlens_k", keys, self.device, (torch.int32,), queries.shape)
        return queries.shape[0] - 1

    def _check_optional_tensors(self) -> None:
        device, heads = self.device, self.q.shape[-2]
        if self.sinks is not None:
            check_tensor("sinks", self.sinks, device, floats_on(device, FLOATS), (heads,))
        if self.bias is not None:
            check_tensor("bias", self.bias, device, (torch.bool, *floats_on(device, FLOATS)))
            scores = [self.sequences, heads, self.q.shape[1], self.k.shape[1]]
            if not broadcasts(self.bias.shape, scores):
                refuse_shape("bias", self.bias, f"broadcastable to {scores}")
        if (slopes := self.alibi_slopes) is not None:
            shape = (self.sequences, heads) if slopes.dim() > 1 else (heads,)
            check_tensor("alibi_slopes", slopes, device, {torch.float32, self.lse_dtype}, shape)
        if self.dropout_seed is not None:
            check_tensor("dropout_seed", self.dropout_seed, device, (torch.int64,))
            if self.dropout_seed.numel() != 1:
                refuse_shape("dropout_seed", self.dropout_seed, "that of a single element")
        elif self.options.dropout_p > 0:
            refuse("dropout_seed", None, "an int64 tensor when dropout_p > 0")

    def new_outputs(self, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        return self.q.new_empty(self.out_shape, dtype=dtype), self.q.new_empty(
            self.lse_shape, dtype=self.lse_dtype
        )

    def new_gradients(self) -> tuple[Tensor, ...]:
        like = self.q, self.k, self.v
        return tuple(torch.empty_like(t, memory_format=torch.contiguous_format) for t in like)

    @property
    def must_repeat(self) -> bool:
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.q.dtype == torch.float64 else torch.float32

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.v.shape[-1]

    @property
    def lse_shape(self) -> tuple[int, ...]:
        *batch, length, heads, _ = self.q.shape
        return *batch, heads, length


def check_differentiable(q: Tensor, v: Tensor) -> None:
    """For a `BlockMask`: the backward's tiles for wider heads are shorter than its cells."""
    for name, tensor in (("q", q), ("v", v)):
        if tensor.dim() and tensor.shape[-1] > MAX_HEAD_DIM:
            accepted = f"at most {MAX_HEAD_DIM} where a gradient is needed under a block_mask"
            refuse(f"the head dimension of {name}", tensor.shape[-1], accepted)


def check_program(
    name: str, text: str, kinds: Sequence[str], tensors: Sequence[Tensor], inputs: AttentionInputs
) -> None:
    """A traced function, with a result of one of these kinds, and the tensors that it reads."""
    program = parsed(text)
    check_choice(f"the result of {name}", program.nodes[program.result].kind, kinds)
    if [tensor.dim() for tensor in tensors] != program.ranks:
        refuse(f"the ranks of {name}'s tensors", [t.dim() for t in tensors], str(program.ranks))
    has_scores = inputs.q.numel() != 0 and inputs.k.numel() != 0
    for load in (program.nodes[number] for number in program.loads):
        tensor, dtype = tensors[load.tensor], getattr(torch, load.dtype)
        check_tensor(f"a tensor of {name}", tensor, inputs.device, (dtype,))
        if has_scores and not all(0 < size < 2**31 for size in tensor.shape):
            refuse_shape(f"a tensor of {name}", tensor, "1 to 2**31 - 1 in each dimension")


def check_max_seqlens(queries: int, keys: int) -> None:
    """The kernels find the true lengths themselves, so a symbolic bound needs no guard."""
    for name, bound in (("max_seqlen_q", queries), ("max_seqlen_k", keys)):
        if isinstance(bound, int) and bound < 0:
            refuse(name, bound, "at least 0")
