"""The kernels around the GEMMs of a mixture of experts."""
