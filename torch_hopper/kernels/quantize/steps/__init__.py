"""The steps of a GEMM's epilogue that quantise."""
