"""Linear layers whose weight is [in_features, out_features], as in GPT-2's `Conv1D`."""

from typing import Any

from torch import Tensor, nn

from ..blocks.linear import gemm_dtype, is_plain
from ..functional.gemm import linear
from ..recognition.attributes import runs_as_recognised
from ..recognition.binding import bound
from ..recognition.guards import Guard
from ..recognition.recognise import recognise
from ..recognition.trial import Trial
from ..recognition.verdicts import Unsuitable
from ..runtime.checks import FLOATS


def is_candidate(module: nn.Module) -> bool:
    """It consists of a matrix, and a bias for each of its columns."""
    parameters = dict(module.named_parameters())
    if isinstance(module, nn.Linear) or parameters.keys() != {"weight", "bias"}:
        return False
    weight, bias = parameters["weight"], parameters["bias"]
    if nn.parameter.is_lazy(weight) or weight.dtype not in FLOATS:
        return False
    return weight.dim() == 2 and weight.shape[1:] == bias.shape


def _recognise(trial: Trial) -> bool:
    trial.check_arguments()
    shape = trial.peek(trial.module, "weight").shape
    trial.choose_length(shape)
    weight = trial.sample(trial.randn(*shape) * shape[0] ** -0.5)
    bias, x = trial.sample(trial.randn(shape[1])), trial.rows(shape[0])
    trial.replace_tensor(trial.module, "weight", by=weight)
    trial.replace_tensor(trial.module, "bias", by=bias)
    actual = trial.run_on_rows(x, functions=("addmm", "matmul"))
    if len(trial.functions()) != 1 or not trial.agree(actual, x @ weight + bias):
        raise Unsuitable("it computes something other than `x @ weight + bias`")
    return True


def plan_of(module: nn.Module, guard: Guard, **assumed: Any) -> bool:
    return recognise(module, _recognise, guard, **assumed)


def _is_usual(module: nn.Module, guard: Guard) -> bool:
    try:
        return plan_of(module, guard)
    except Unsuitable:
        return False


def is_ours(module: nn.Module, guard: Guard) -> bool:
    """Whether a block may compute with its parameters instead of calling it."""
    is_fused = issubclass(guard.kind(module), FusedTransposedLinear)
    return is_fused and runs_as_recognised(module, guard) and _is_usual(module, guard)


class FusedTransposedLinear(nn.Module):
    weight: Tensor
    bias: Tensor

    def forward(self, *args: Any, **keywords: Any) -> Tensor:
        is_taken = len(args) == 1 and not keywords and is_plain(args[0]) and gemm_dtype(args[0])
        if is_taken and is_plain(weight := self.weight) and bound(self, _is_usual):
            return linear(args[0], weight.T, self.bias)
        return super().forward(*args, **keywords)
