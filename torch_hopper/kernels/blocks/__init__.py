"""The memory-bound passes that fused blocks need beside their GEMMs."""
