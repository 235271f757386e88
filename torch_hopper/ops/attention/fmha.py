"""`fmha`, `fmha_varlen` and their backward ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...reference import attention as reference
from ...runtime.autocast import Autocast
from ...runtime.checks import FLOATS, check_tensor, floats_on
from ...runtime.declarations import Checkpoint
from ...runtime.op import Call
from ...runtime.sharding import Sharding
from . import launch as attention_launch
from .bias_gradient import BiasGradient
from .flops import backward_flops, forward_flops
from .inputs import AttentionInputs, check_max_seqlens
from .prepared import Prepared
from .sharding import attention_sharding

MASK = (
    "float? softmax_scale=None, bool causal=False, SymInt[2] window_size=[-1, -1],"
    ' str align="bottom_right", float softcap=0.0'
)
_TRAIN = (
    "Tensor? alibi_slopes=None, Tensor? dropout_seed=None,"
    f" *, {MASK}, float dropout_p=0.0, bool deterministic=False"
)
_SEQUENCES = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_QKV = "Tensor q, Tensor k, Tensor v"
_SAVED = f"Tensor grad_out, {_QKV}, Tensor out, Tensor lse"
OUTPUTS = "Tensor out, Tensor lse"
_GRADIENTS = "Tensor dq, Tensor dk, Tensor dv"


def _operands(inputs: AttentionInputs) -> reference.Operands:
    return reference.Operands(
        inputs.q, inputs.k, inputs.v, inputs.bias, inputs.alibi_slopes, inputs.dropout_seed
    )


class _Forward(Call):
    autocast = Autocast(("q", "k", "v"))
    checkpoint = Checkpoint.SAVE_ATTENTION

    def __init__(self, inputs: AttentionInputs, max_seqlen_k: int | None = None) -> None:
        self.inputs, self.device, self.max_seqlen_k = inputs, inputs.device, max_seqlen_k

    def flops(self) -> int:
        return forward_flops(self.inputs, self.max_seqlen_k)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return attention_sharding(given, ("out", "lse"))

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self.inputs.new_outputs()

    def reference(self) -> tuple[Tensor, Tensor]:
        inputs, outputs = self.inputs, self.allocate()
        reference.forward(_operands(inputs), inputs.bounds, inputs.sinks, inputs.options, *outputs)
        return outputs

    def launch(self) -> tuple[Tensor, Tensor]:
        return attention_launch.forward(self.inputs)


class Fmha(
    _Forward,
    schema=f"fmha({_QKV}, Tensor? sinks=None, Tensor? bias=None, {_TRAIN}) -> ({OUTPUTS})",
):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        slopes: Tensor | None = None,
        seed: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(AttentionInputs(q, k, v, None, sinks, bias, slopes, seed, **options))


class FmhaVarlen(
    _Forward,
    schema=f"fmha_varlen({_QKV}, {_SEQUENCES}, Tensor? sinks=None, {_TRAIN}) -> ({OUTPUTS})",
):
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
        seed: Tensor | None = None,
        **options: Any,
    ) -> None:
        check_max_seqlens(max_seqlen_q, max_seqlen_k)
        bounds = cu_seqlens_q, cu_seqlens_k
        inputs = AttentionInputs(q, k, v, bounds, sinks, None, slopes, seed, **options)
        super().__init__(inputs, max_seqlen_k)


def checked_saved(
    inputs: AttentionInputs, grad_out: Tensor, out: Tensor, lse: Tensor, grad_lse: Tensor | None
) -> reference.Saved:
    q = inputs.q
    for name, rows in (("grad_out", grad_out), ("out", out)):
        check_tensor(name, rows, q.device, (q.dtype,), inputs.out_shape)
    for name, statistic in (("lse", lse), ("grad_lse", grad_lse)):
        if statistic is not None:
            check_tensor(name, statistic, q.device, (inputs.lse_dtype,), inputs.lse_shape)
    return reference.Saved(grad_out, out, lse, grad_lse)


class BackwardWithDelta(
    Call,
    schema=f"_fmha_backward_with_delta({_SAVED}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k,"
    f" Tensor? grad_lse=None, Tensor? bias=None, {_TRAIN}) -> ({_GRADIENTS}, Tensor delta)",
):
    """Also returns `grad_out . out - grad_lse`, of which the gradient of the sinks is made."""

    outputs_like: tuple[str, ...] = "q", "k", "v", "lse"
    max_seqlen_k: int | None = None

    def __init__(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        queries: Tensor | None,
        keys: Tensor | None,
        grad_lse: Tensor | None = None,
        bias: Tensor | None = None,
        slopes: Tensor | None = None,
        seed: Tensor | None = None,
        **options: Any,
    ) -> None:
        bounds = None if queries is None or keys is None else (queries, keys)
        inputs = AttentionInputs(q, k, v, bounds, None, bias, slopes, seed, **options)
        self.inputs, self.device = inputs, inputs.device
        self.saved = checked_saved(inputs, grad_out, out, lse, grad_lse)

    def flops(self) -> int:
        return backward_flops(self.inputs, self.max_seqlen_k)

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        return attention_sharding(given, cls.outputs_like)

    def _allocate_all(self) -> tuple[Tensor, ...]:
        return *self.inputs.new_gradients(), self.saved.lse.new_empty(self.inputs.lse_shape)

    def allocate(self) -> tuple[Tensor, ...]:
        return self._allocate_all()[: len(self.outputs_like)]

    def reference(self) -> tuple[Tensor, ...]:
        inputs, results = self.inputs, self._allocate_all()
        reference.backward(_operands(inputs), inputs.bounds, self.saved, inputs.options, *results)
        return results[: len(self.outputs_like)]

    def launch(self) -> tuple[Tensor, ...]:
        return attention_launch.backward(self.inputs, self.saved, "lse" in self.outputs_like)


class FmhaBackward(
    BackwardWithDelta,
    schema=f"fmha_backward({_SAVED}, Tensor? grad_lse=None, Tensor? bias=None, {_TRAIN})"
    f" -> ({_GRADIENTS})",
):
    outputs_like: tuple[str, ...] = "q", "k", "v"

    def __init__(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        *optional: Tensor | None,
        **options: Any,
    ) -> None:
        super().__init__(grad_out, q, k, v, out, lse, None, None, *optional, **options)


class JoinedBackward(
    FmhaBackward,
    schema=f"_fmha_joined_backward({_SAVED}, bool joins_q, Tensor? bias=None, {_TRAIN})"
    " -> (Tensor joined, Tensor? dq)",
):
    """For heads of one width. `joined` has those of perhaps dq, of dk and of dv, side by side."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args[:6], None, *args[7:], **options)
        self.joins_q = args[6]

    def _outputs_and_targets(self) -> tuple[tuple, list[Tensor]]:
        q, k, v = self.inputs.q, self.inputs.k, self.inputs.v
        counts = [x.shape[2] for x in ((q, k, v) if self.joins_q else (k, v))]
        joined = k.new_empty(*k.shape[:2], sum(counts), k.shape[3])
        apart = [] if self.joins_q else [q.new_empty(q.shape)]
        return (joined, *apart, None)[:2], [*apart, *joined.split(counts, 2)]

    def allocate(self) -> tuple:
        return self._outputs_and_targets()[0]

    def _filled(self, compute: Callable[[list[Tensor]], Sequence[Tensor]]) -> tuple:
        outputs, targets = self._outputs_and_targets()
        for target, result in zip(targets, compute(targets), strict=True):
            if result is not target:
                target.copy_(result)
        return outputs

    def reference(self) -> tuple:
        return self._filled(lambda _: BackwardWithDelta.reference(self))

    def launch(self) -> tuple:
        return self._filled(
            partial(attention_launch.backward, self.inputs, self.saved, False, Prepared)
        )

    @classmethod
    def sharding(cls, given: Any) -> Sharding:
        """Nothing is split."""
        return Sharding({}, ["....", None if given.joins_q else "...."])


class FmhaVarlenBackward(
    BackwardWithDelta,
    schema=f"fmha_varlen_backward({_SAVED}, {_SEQUENCES}, Tensor? grad_lse=None, {_TRAIN})"
    f" -> ({_GRADIENTS})",
):
    outputs_like = "q", "k", "v"

    def __init__(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        grad_lse: Tensor | None = None,
        slopes: Tensor | None = None,
        seed: Tensor | None = None,
        **options: Any,
    ) -> None:
        check_max_seqlens(max_seqlen_q, max_seqlen_k)
        saved, self.max_seqlen_k = (grad_out, q, k, v, out, lse), max_seqlen_k
        super().__init__(
            *saved, cu_seqlens_q, cu_seqlens_k, grad_lse, None, slopes, seed, **options
        )


class BackwardWithBias(
    FmhaBackward,
    schema=f"_fmha_backward_with_bias({_SAVED}, Tensor? grad_lse, Tensor bias, {_TRAIN})"
    f" -> ({_GRADIENTS}, Tensor delta, Tensor dbias)",
):
    outputs_like = "q", "k", "v", "lse", "bias"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        assert self.inputs.bias is not None
        self.bias = self.inputs.bias
        check_tensor("bias", self.bias, self.device, floats_on(self.device, FLOATS))

    def allocate(self) -> tuple[Tensor, ...]:
        return *self._allocate_all(), self.bias.new_empty(self.bias.shape)

    def reference(self) -> tuple[Tensor, ...]:
        inputs, results = self.inputs, self._allocate_all()
        total = self.saved.lse.new_zeros(self.bias.shape)
        reference.backward(
            _operands(inputs), None, self.saved, inputs.options, *results, grad_bias=total
        )
        return *results, total.to(self.bias.dtype)

    def launch(self) -> tuple[Tensor, ...]:
        gradient = BiasGradient(self.inputs, self.bias)
        results = attention_launch.backward(self.inputs, self.saved, True, gradient.prepare)
        return *results, gradient.result()
