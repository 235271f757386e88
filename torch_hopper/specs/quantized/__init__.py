"""Specs of the kernels that read quantised weights."""
