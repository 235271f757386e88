"""Specs of the passes that fused blocks need beside their GEMMs."""
