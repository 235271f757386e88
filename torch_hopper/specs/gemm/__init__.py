"""Specs of the GEMMs."""
