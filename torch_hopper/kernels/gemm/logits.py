"""What the steps on logits share with the kernels that add up their summaries."""

from ...specs.gemm.parts import EXPONENT_AT_REFERENCE, SUMMARY_BYTES, Count
from ..common import ptx
from ..common.dsl import Float32, Int32, Value, maximum

FAR_BELOW = -1e4
"""Stands for -inf in a difference that a probability of 0 will multiply."""


def counted_rows(count: Count) -> Value:
    return maximum(maximum(ptx.load("global", count.address, Int32)[0], 0) - count.first, 0)


def ordered(bits: Value) -> Value:
    """Between a float's bits and an integer of the same order. The lowest integer is a NaN."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def reference_of(
    references: Value, raised: Value, row: Value, exists: Value, is_raised: Value
) -> Value:
    """A row that does not exist gets one from which all exponentials are 0."""
    address = ptx.advanced(references, (row, SUMMARY_BYTES))
    first = ptx.load_over("global", address, [Float32(ptx.FLOAT_MAX)], exists)[0]
    address = ptx.advanced(raised, (row, 4))
    later = ptx.load_over("global", address, [Int32(-(2**31))], exists & is_raised)[0]
    return ptx.fmax(first, ptx.as_float(ordered(later)))


def exponent(logit: Value, reference: Value) -> Value:
    return ptx.fma(logit - reference, ptx.LOG2_E, EXPONENT_AT_REFERENCE)


def softcap_derivative(logit: Value, inverse_cap: Value) -> Value:
    return ptx.fma(logit * inverse_cap, logit * -inverse_cap, 1.0)
