"""Specs of the loss."""
