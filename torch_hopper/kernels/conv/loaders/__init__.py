"""The operand loaders of an implicit GEMM."""
