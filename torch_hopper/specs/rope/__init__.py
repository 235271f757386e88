"""Specs of RoPE."""
