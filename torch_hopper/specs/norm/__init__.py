"""Specs of the norms."""
