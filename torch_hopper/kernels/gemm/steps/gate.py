"""Multiplies each row by its batch's vector."""

import operator

from .bias import Bias


class Gate(Bias):
    combine = operator.mul
