"""Lets the training ops take DTensors."""

from .strategies import register

__all__ = ["register"]
