"""The kernels, in the CuTe DSL. Only the compile step imports this package."""
