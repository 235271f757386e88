"""TRL's per-token head, which it sets as a model's `forward`, on our kernels.

That function stays TRL's: it shifts the labels, gathers a sharded head and adds the routers' loss.
The model gets a copy of it, in whose globals our `TokenHead` has the place of TRL's kernels.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_internals import never_compiled
from ...blocks.linear import gemm_dtype, is_plain
from ...functional.token_scores import token_scores
from ...recognition.attributes import home_of
from ...recognition.recognise import isolated
from ...recognition.verdicts import Unsuitable
from ...runtime.checks import HALVES
from ..report import OptimizationReport
from .unpadding import is_padded_batch, why_padding_stays, without_padding

KIND, PADDING = "TRL's per-token head", "the padding"
_KERNELS, _IS_ON = "_ChunkedLogProbFunction", "hopper_token_head"
_FIELDS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_OTHER_VERSION = "this version of TRL has another per-token head, so its own kernels run"


class TokenHead:
    """Has the `apply` of TRL's autograd function, and passes on the calls that need more."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        self.reset(OptimizationReport(), "")

    def reset(self, report: OptimizationReport, name: str, is_mean: bool = False) -> None:
        """`is_mean` says that the loss is expected to be the plain mean of the tokens'."""
        self._report, self._name = report, name
        self._is_mean, self._is_foreseeable = is_mean, True

    def skips_padding(self, model: nn.Module) -> bool:
        if reason := why_padding_stays(model):
            self._report.skipped[PADDING] = reason
        return not reason

    def _stop_computing_ahead(self) -> None:
        self._is_foreseeable = False

    @never_compiled
    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        try:
            return self.scores(*args)
        except Unsuitable as reason:
            self._report.skipped[self._name] = f"{reason} run TRL's own kernels"
            return self._kernels.apply(*args)

    def scores(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None,
    ) -> tuple[Tensor | None, ...]:
        """The arguments have TRL's names. It gives `_FIELDS`, and no scores of further tokens."""
        dtype = gemm_dtype(hidden)
        if support_ids is not None or score_ids is not None:
            raise Unsuitable("calls with support_ids or score_ids")
        if dtype is None or (hidden.is_cuda and dtype not in HALVES):
            raise Unsuitable("calls in fp32")
        if not is_plain(weight) or hasattr(weight, "ds_id"):  # ZeRO-3 gathers it in the backward
            raise Unsuitable("calls with a weight that is quantised, or sharded by DeepSpeed,")
        if vocab_size not in (None, len(weight)):
            weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
        weight = weight if weight.dtype == torch.float32 else weight.to(dtype)

        def at(temperature: float) -> Callable:
            scale, cap = logit_scale / temperature, (final_logit_softcapping or 0.0) / temperature
            head = hidden.to(dtype), weight, targets, bias
            return partial(token_scores, *head, logit_scale=scale, softcap=cap)

        on_miss = self._stop_computing_ahead if self._is_foreseeable else None
        found = at(temperature)(is_mean=self._is_mean, on_miss=on_miss)._asdict()
        if "log_sum_sq_probs" in outputs:  # squared probabilities are those of half the temperature
            with torch.no_grad():
                found["log_sum_sq_probs"] = 2 * found["log_probs"] - at(temperature / 2)().log_probs
        return *(found[x] if x in ("log_probs", *outputs) else None for x in _FIELDS), None


@cache
def _computes_alike(kernels: Any) -> bool:
    """Whether this version of TRL takes and gives what we do. It has a path for the CPU."""
    head, generator = TokenHead(kernels), torch.Generator().manual_seed(0)
    names = [list(inspect.signature(x).parameters) for x in (kernels.forward, head.scores)]
    if names[0][1:] != names[1]:
        return False
    tensors = [torch.randn(shape, generator=generator) for shape in ((9, 8), (12, 8), (12,))]
    args: Any = *tensors, torch.arange(9), 0.7, 16, 5.0, 0.6, _FIELDS, None, None, 10
    try:
        torch.testing.assert_close(head.scores(*args), kernels.apply(*args), rtol=0, atol=1e-4)
    except AssertionError:
        return False
    return True


def _nested_forwards(model: nn.Module) -> Iterator[Any]:
    """The instance's `forward`, and those that it wraps."""
    forward = vars(model).get("forward")
    while forward is not None:
        yield (forward := getattr(forward, "__func__", forward))
        forward = getattr(forward, "__wrapped__", None)


def _is_trls(forward: Any) -> bool:
    keywords = getattr(forward, "__kwdefaults__", None) or ()
    return home_of(forward).startswith("trl.") and "fused_lm_head" in keywords


def has_token_head(model: nn.Module) -> bool:
    return any(map(_is_trls, _nested_forwards(model)))


def _switch(plain: Any) -> Callable:
    """It runs our copy for as long as the model says so. So it may outlive `restore`."""
    head = TokenHead(plain.__globals__[_KERNELS])
    # Where it has Triton, TRL hands over only the tokens that count. Without a `__name__`, Dynamo
    # does not look the globals up in their real module.
    scope = {**plain.__globals__, _KERNELS: head, "_use_triton": lambda _: True}
    del scope["__name__"]
    copy = FunctionType(plain.__code__, scope, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__

    @wraps(plain)
    def forward(model: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        if not (keywords.get("fused_lm_head") and getattr(model, _IS_ON, False)):
            return plain(model, *args, **keywords)
        may_unpad = not (args or torch.compiler.is_compiling()) and is_padded_batch(keywords)
        if may_unpad and head.skips_padding(model):
            return without_padding(partial(copy, model), keywords)
        return copy(model, *args, **keywords)

    vars(forward)["token_head"] = head
    return forward


def _replace(model: nn.Module, wrapper: Any, old: Any, new: Any) -> None:
    """accelerate's autocast holds the function in a closure, and its hooks in `_old_forward`."""
    names = [name for name, x in vars(model).items() if getattr(x, "__func__", None) is old]
    cells = [x for x in getattr(wrapper, "__closure__", None) or () if x.cell_contents is old]
    if not (cells or {"forward", "_old_forward"}.intersection(names)):
        raise Unsuitable("TRL's per-token head is inside a wrapper, so its own kernels run")
    vars(model).update(dict.fromkeys(names, MethodType(new, model)))
    for cell in cells:
        cell.cell_contents = new
    if wrapper is not None:
        wrapper.__wrapped__ = new


def fuse_token_head(model: nn.Module) -> TokenHead:
    """For a model that `has_token_head`."""
    forwards: list[Any] = [None, *_nested_forwards(model)]
    index = next(index for index, forward in enumerate(forwards) if _is_trls(forward))
    outer, plain = forwards[index - 1 : index + 1]
    if home_of(outer) != __name__:
        kernels = plain.__globals__.get(_KERNELS)
        if _KERNELS not in plain.__code__.co_names or not isolated(_computes_alike, kernels):
            raise Unsuitable(_OTHER_VERSION)
        if inspect.getclosurevars(plain).nonlocals.get("cast_lm_head_to_fp32"):
            raise Unsuitable("with cast_lm_head_to_fp32, TRL's own kernels run")
        _replace(model, outer, plain, outer := _switch(plain))
    setattr(model, _IS_ON, True)
    return vars(outer)["token_head"]
