"""Kernels that read quantised weights, in the layouts of their checkpoints."""
