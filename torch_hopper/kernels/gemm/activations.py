"""Activations and their derivatives, accurate to well under a 16-bit rounding."""

import math

from ...specs.gemm.parts import GATED
from ..common import ptx
from ..common.dsl import Float32, Value, select

# A least-squares fit of log2(Phi(-t)) + 1, in powers of t from the first up. It falls for all
# t >= 0, and GELU is off by under 3e-6.
_NORMAL_TAIL = -1.1506807, -0.46077278, -0.050740997, 0.0065340955, -0.00038109998
_TANH_LINEAR = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_LINEAR


def _normal_tail(t: Value) -> Value:
    exponent: Value = Float32(_NORMAL_TAIL[-1])
    for coefficient in (*_NORMAL_TAIL[-2::-1], -1.0):
        exponent = ptx.fma(exponent, t, coefficient)
    return ptx.exp2(exponent)


def _sigmoid(x: Value, factor: Value) -> Value:
    """Of `x * factor / -log2(e)`."""
    return ptx.reciprocal(ptx.exp2(x * factor) + 1.0)


def _positive_part(x: Value) -> Value:
    return ptx.fmax_nan(x, 0.0)


def _gate(name: str, x: Value) -> Value:
    """What multiplies x in `silu` and `gelu_tanh`."""
    if name == "silu":
        return _sigmoid(x, -ptx.LOG2_E)
    return _sigmoid(x, ptx.fma(x * x, -ptx.LOG2_E * _TANH_CUBIC, -ptx.LOG2_E * _TANH_LINEAR))


def activate(name: str, x: Value) -> Value:
    if name == "relu":
        return _positive_part(x)
    if name == "relu2":
        return _positive_part(x) * _positive_part(x)
    if name == "gelu":
        return ptx.fma(-ptx.fabs(x), _normal_tail(ptx.fabs(x)), _positive_part(x))
    return x * _gate(name, x)


def derivative(name: str, x: Value) -> Value:
    if name == "relu":
        return select(x <= 0, Float32(0), 1.0)
    if name == "relu2":
        return 2.0 * _positive_part(x)
    if name == "gelu":
        tail, density = _normal_tail(ptx.fabs(x)), ptx.exp2(x * x * (-0.5 * ptx.LOG2_E))
        return ptx.fma(x * (2 * math.pi) ** -0.5, density, select(x < 0, tail, 1.0 - tail))
    gate = _gate(name, x)
    spread = ptx.fma(-gate, gate, gate) * x
    if name == "silu":
        return gate + spread
    return gate + ptx.fma(spread * x, x * (3 * _TANH_CUBIC), spread * _TANH_LINEAR)


def differentiate(name: str, grad: Value, x: Value, up: Value = None) -> list[Value]:
    """The gradient of `x`, under a gate also that of `up`, and then the activation's output."""
    if name not in GATED:
        return [grad * derivative(name, x), activate(name, x)]
    gate = activate(GATED[name], x)
    return [grad * up * derivative(GATED[name], x), grad * gate, gate * up]


def differentiate_swiglu(form: tuple, grad: Value, x: Value, up: Value) -> list[Value]:
    """`differentiate` for the general form, a `specs.experts.Swiglu`."""
    limit, alpha, offset, gradient_limit = form
    held, factor = ptx.fmin_nan(x, limit), ptx.fmax_nan(ptx.fmin_nan(up, limit), -limit) + offset
    gate = _sigmoid(held, alpha * -ptx.LOG2_E)
    slope = ptx.fma(ptx.fma(-gate, gate, gate), held * alpha, gate)
    return [
        select(x > gradient_limit, Float32(0), grad * (factor * slope)),
        select(ptx.fabs(up) > gradient_limit, Float32(0), grad * (held * gate)),
        held * gate * factor,
    ]
