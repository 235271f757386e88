"""Specs of AdamW."""
