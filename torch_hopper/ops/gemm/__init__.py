"""The GEMM ops."""
