"""Specs of the token mixers."""
