"""Symmetric products, the Newton-Schulz iteration, and the passes of Muon around it."""
