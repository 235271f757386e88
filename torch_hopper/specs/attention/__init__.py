"""Specs of attention."""
