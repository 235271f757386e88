"""`_joined_heads`: `_split_heads` for one or two streams of tokens, whose heads it joins.

Any of q, k and v may have a norm or no heads, and the part that rotates may start inside a head.
`reference.rope.Settings` explains the options.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from ...runtime.checks import check_tensor, refuse, refuse_shape
from ...specs.rope.kernels import LANE_ELEMENTS, MAX_HEAD_DIM, MAX_TOKEN_THREADS, token_threads
from . import launch as rope_launch
from .launch import Heads
from .rope import RopeCall, heads_of

WEIGHTS = [f"{stream}_{name}_weight" for stream in ("first", "second") for name in "qkv"]
_SHARED = "Tensor cos, Tensor sin, " + ", ".join(f"Tensor? {name}" for name in WEIGHTS)
_OPTIONS = (
    "bool interleaved=False, float? eps=None, float weight_offset=0.0, int start=0,"
    " bool has_full_tables=False, bool is_flat=False"
)


def is_taken(heads: Sequence[int], width: int, pairs: int, start: int, is_flat: bool) -> bool:
    """Only a plain head is padded to whole vectors."""
    if start == 0 and not is_flat:
        return rope_launch.padded_width(width, pairs) <= MAX_HEAD_DIM
    is_whole = start % LANE_ELEMENTS == 0 and rope_launch.fills_vectors(width, pairs)
    if not (is_whole and 0 <= start <= width - 2 * pairs and width <= MAX_HEAD_DIM):
        return False
    return not is_flat or token_threads(max(heads), int(width)) <= MAX_TOKEN_THREADS


class _Joined(RopeCall):
    heads: Sequence[int]
    """Of q, k and v."""

    def __init__(
        self,
        like: Tensor,
        shape: Sequence[int],
        lengths: Sequence[int],
        *shared: Any,
        **options: Any,
    ) -> None:
        """`shape` is that of all heads together."""
        cos, sin, *weights = shared
        super().__init__(like.new_empty(()).expand(shape), cos, sin, weights, **options)
        self.lengths = lengths
        how = self.settings
        if not is_taken(self.heads, shape[-1], how.pairs(cos), how.start, how.is_flat):
            accepted = "of whole vectors, and under a flat norm at most 8,192 elements a token"
            refuse("the heads and the part that rotates", (list(shape[2:]), how.start), accepted)

    def norm_width(self, index: int) -> int:
        return self.x.shape[-1] * (self.heads[index % 3] if self.settings.is_flat else 1)

    def launches(self, outputs: Any) -> list[tuple[list[Heads], Tensor, Tensor]]:
        found, sizes = [], self.x.shape[:2]
        for index, span in enumerate(
            zip(accumulate([0, *self.lengths]), self.lengths, strict=False)
        ):
            cos, sin = (t.expand(*sizes, -1).narrow(1, *span) for t in (self.cos, self.sin))
            found.append((self.groups_of(outputs, index, span), cos, sin))
        return found

    def groups_of(self, outputs: Any, stream: int, span: tuple[int, int]) -> list[Heads]:
        """`span` is the stream's first token and its length."""
        raise NotImplementedError


class JoinedHeads(
    _Joined,
    schema=f"_joined_heads(Tensor first, Tensor? second, {_SHARED}, int[] heads,"
    f" bool copies_values, *, {_OPTIONS}) -> (Tensor q, Tensor k, Tensor v)",
):
    """A stream is [batch, length, sum(heads) D]. Unless it `copies_values`, v has no heads."""

    def __init__(self, first: Tensor, second: Tensor | None, *rest: Any, **options: Any) -> None:
        *shared, self.heads, copies_values = rest
        if first.dim() != 3 or len(self.heads) != 3 or first.shape[2] % max(sum(self.heads), 1):
            refuse_shape("first", first, f"[batch, length, a multiple of {sum(self.heads)}]")
        self.streams, (batch, _, width) = [first], first.shape
        if second is not None:
            check_tensor(
                "second", second, first.device, [first.dtype], (batch, *second.shape[1:2], width)
            )
            self.streams.append(second)
        lengths = [stream.shape[1] for stream in self.streams]
        shape = batch, sum(lengths), sum(self.heads), width // sum(self.heads)
        super().__init__(first, shape, lengths, *shared, **options)
        self.counts = [*self.heads[:2], self.heads[2] * copies_values]

    def allocate(self) -> tuple:
        *sizes, _, width = self.x.shape
        return tuple(self.x.new_empty(*sizes, count, width) for count in self.counts)

    def groups_of(self, outputs: Any, stream: int, span: tuple[int, int]) -> list[Heads]:
        sources, weights = heads_of(self.streams[stream], self.heads), self.weights[3 * stream :]
        return [
            Heads(sources[i], outputs[i].narrow(1, *span), weights[i], rotates=i < 2)
            for i in range(3)
            if self.counts[i]
        ]


class JoinedHeadsBackward(
    _Joined,
    schema="_joined_heads_backward(Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor? first,"
    f" Tensor? second, {_SHARED}, SymInt[] lengths, *, {_OPTIONS})"
    f" -> (Tensor, {', '.join(['Tensor?'] * (1 + len(WEIGHTS)))})",
):
    """Gives the gradients of the streams and of the weights. Only norms need the streams."""

    is_backward = True

    def __init__(self, *args: Any, **options: Any) -> None:
        self.grads, self.streams, (*shared, lengths) = args[:3], args[3:5], args[5:]
        self.heads, (*sizes, _, width) = [grad.shape[2] for grad in self.grads], args[0].shape
        super().__init__(args[0], (*sizes, sum(self.heads), width), lengths, *shared, **options)

    def allocate(self) -> tuple:
        batch, _, heads, width = self.x.shape
        streams = [self.x.new_empty(batch, length, heads * width) for length in self.lengths]
        return *[*streams, None][:2], *self.new_weight_gradients()

    def groups_of(self, outputs: Any, stream: int, span: tuple[int, int]) -> list[Heads]:
        targets, source = heads_of(outputs[stream], self.heads), self.streams[stream]
        sources = [None] * 3 if source is None else heads_of(source, self.heads)
        weights, of_weights = self.weights[3 * stream :], outputs[2 + 3 * stream :]
        return [
            Heads(grad.narrow(1, *span), targets[i], weights[i], sources[i], of_weights[i], i < 2)
            for i, grad in enumerate(self.grads)
        ]
