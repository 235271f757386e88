"""GEMM: operand loaders, a tile scheduler, a main loop and a list of epilogue steps."""
