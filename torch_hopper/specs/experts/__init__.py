"""Specs of the mixture of experts."""
