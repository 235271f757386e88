"""Each says which tiles a persistent CTA works on."""
