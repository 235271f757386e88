"""Specs of quantisation."""
