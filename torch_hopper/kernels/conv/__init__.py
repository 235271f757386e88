"""Convolution and GroupNorm."""
