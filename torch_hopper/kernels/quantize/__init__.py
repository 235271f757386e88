"""Quantisation to 8 bits."""
