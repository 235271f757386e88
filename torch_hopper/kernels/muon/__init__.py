"""The passes of Muon over its weights."""
