"""Along which dimensions each op can be split, written as in einsum.

A rule takes the op's arguments by name, and gives a letter to each dimension of each tensor. A mesh
dimension splits one letter in all tensors that have it. Inputs without that letter are replicated,
and outputs without it are partial sums. A dot marks a dimension that stays whole.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...runtime.checks import refuse
from ...specs.gemm.parts import GATED

Arguments = dict[str, Any]


class Rule(NamedTuple):
    inputs: dict[str, str]
    outputs: list[str | None]
    """None for an optional output that is absent."""
    addends: tuple[str, ...] = ()
    """Inputs that are added to the output, so that a partial output needs them partial too."""
    even: str = ""
    """Letters whose size differs among the tensors, so that only an even split lines up."""


def _rows(tensor: Any) -> str:
    """Letters for all dimensions but the last."""
    return "".join(chr(ord("A") + dim) for dim in range(tensor.ndim - 1))


def _broadcast(tensor: Any, letters: str) -> str:
    if tensor is None:
        return ""
    pairs = zip(tensor.shape, letters[len(letters) - tensor.ndim :], strict=True)
    return "".join("." if size == 1 else letter for size, letter in pairs)


def _attention(arguments: Arguments, outputs: tuple[str, ...]) -> Rule:
    if arguments["dropout_p"] > 0:
        # The mask depends on a head's index, which a shard does not know.
        refuse("dropout_p", arguments["dropout_p"], "0 on DTensors; call it on local tensors")
    batch = "b" if arguments["q"].ndim == 4 else ""
    rows, statistic = f"{batch}.h.", f"{batch}h."
    slopes = arguments["alibi_slopes"]
    inputs = {
        **dict.fromkeys(("q", "k", "v", "out", "grad_out"), rows),
        **dict.fromkeys(("lse", "grad_lse"), statistic),
        "sinks": "h",
        "bias": _broadcast(arguments.get("bias"), "bh.."),
        "alibi_slopes": f"{batch or '.'}h" if slopes is not None and slopes.ndim == 2 else "h",
    }
    if arguments["k"].shape[-2] == 1:  # every shard needs the one head, and adds to its gradient
        inputs["k"] = inputs["v"] = f"{batch}..."
    return Rule(inputs, [inputs[name] for name in outputs], even="h")


def _norm(arguments: Arguments) -> Rule:
    rows = _rows(arguments["input"]) + "."
    return Rule({"input": rows, "residual": rows}, [rows] * (1 + ("residual" in arguments)))


def _norm_backward(arguments: Arguments) -> Rule:
    source = arguments["source"]
    rows = _rows(source) + "."
    differs = arguments["input_dtype"] not in (None, source.tensor_meta.dtype)
    sums = ["." if arguments[f"grad_{name}_dtype"] else None for name in ("weight", "bias")]
    inputs = dict.fromkeys(("grad_out", "grad_residual_out", "source"), rows)
    return Rule(inputs, [rows, rows if differs else None, *sums])


def _gemm(arguments: Arguments) -> Rule:
    a, b = arguments["a"], arguments["b"]
    out = "bmn"[-max(a.ndim, b.ndim) :]
    inputs = {"a": "bmk"[-a.ndim :], "b": "bkn"[-b.ndim :], "bias": "n"}
    return Rule({**inputs, "c": _broadcast(arguments["c"], out)}, [out], ("bias", "c"))


def _grouped_gemm(arguments: Arguments) -> Rule:
    """The grouped dimension stays whole, as `offs` counts along all of it."""
    if arguments["b"].ndim == 2:
        return Rule({"a": "m.", "b": ".n"}, [".mn"])
    return Rule({"a": ".k", "b": ".kn", "bias": ".n"}, [".n"], ("bias",))


def _linear(arguments: Arguments) -> Rule:
    rows = _rows(arguments["input"])
    inputs = {"input": rows + "k", "weight": "nk", "bias": "n", "residual": rows + "n"}
    return Rule(inputs, [rows + "n"], ("bias", "residual"))


def _activated(tensor: Any, activation: str) -> str:
    """A split would part the gates from their values."""
    return _rows(tensor) + ("." if activation in GATED else "n")


def _linear_act(arguments: Arguments) -> Rule:
    out = _activated(arguments["input"], arguments["activation"])
    inputs = {"input": out[:-1] + ".", "weight": out[-1] + ".", "bias": out[-1]}
    return Rule(inputs, [out, out if arguments["save_preact"] else None])


def _activation_backward(arguments: Arguments) -> Rule:
    letters = _activated(arguments["preact"], arguments["activation"])
    return Rule({"grad_out": letters, "preact": letters}, [letters])


def _linear_of_activation(arguments: Arguments) -> Rule:
    hidden = _activated(arguments["input"], arguments["activation"])
    inputs = {"input": hidden, "preact": hidden, "weight": "o" + hidden[-1], "bias": "o"}
    return Rule(inputs, [hidden[:-1] + "o"], ("bias",))


def _backward_through_activation(arguments: Arguments) -> Rule:
    hidden = _activated(arguments["preact"], arguments["activation"])
    inputs = {"grad_out": hidden[:-1] + ".", "weight": "." + hidden[-1], "preact": hidden}
    return Rule(inputs, [f"{hidden[:-1]}.{hidden[-1]}"])


LISTED_PRODUCT = Rule({"a": "mk", "b": "kn"}, ["mn"])
RULES: dict[str, Callable[[Arguments], Rule]] = {
    "fmha": lambda arguments: _attention(arguments, ("out", "lse")),
    "fmha_varlen": lambda arguments: _attention(arguments, ("out", "lse")),
    "fmha_backward": lambda arguments: _attention(arguments, ("q", "k", "v")),
    "fmha_varlen_backward": lambda arguments: _attention(arguments, ("q", "k", "v")),
    "_fmha_backward_with_delta": lambda arguments: _attention(arguments, ("q", "k", "v", "lse")),
    "_fmha_backward_with_bias": lambda arguments: _attention(
        arguments, ("q", "k", "v", "lse", "bias")
    ),
    **dict.fromkeys(("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"), _norm),
    "_norm_backward": _norm_backward,
    "gemm": _gemm,
    "grouped_gemm": _grouped_gemm,
    "linear": _linear,
    "linear_act": _linear_act,
    "_activation_backward": _activation_backward,
    "_linear_of_activation": _linear_of_activation,
    "_backward_through_activation": _backward_through_activation,
}
