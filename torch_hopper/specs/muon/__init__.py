"""Specs of Muon."""
