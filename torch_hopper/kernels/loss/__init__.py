"""The kernels around the GEMMs of the loss."""
