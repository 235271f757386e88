"""Ops on quantised weights."""
